"""Inside a torch program, each in a process of its own."""

import pytest

from tests.runtime.support import run_python

pytestmark = pytest.mark.torch


def test_data_loader_workers_after_the_parent_has_used_its_threads():
    program = """
        from torch.utils.data import DataLoader
        from tests.runtime.support import use_in_a_worker

        use_in_a_worker(0)
        for method in ("fork", "spawn"):
            loader = DataLoader(
                range(3),
                batch_size=None,
                collate_fn=use_in_a_worker,
                num_workers=1,
                multiprocessing_context=method,
            )
            print(list(loader))
    """
    assert run_python(program).splitlines() == [str([(3, True)] * 3)] * 2


def test_torch_keeps_its_thread_count_and_its_flushing():
    program = """
        import os, torch

        def state():
            threads = torch.get_num_threads(), torch.get_num_interop_threads()
            return threads, (least * 2).view(torch.int32)[0].item(), dict(os.environ)

        torch.set_num_threads(5)
        least = torch.ones(1, dtype=torch.int32).view(torch.float32)
        many = least.repeat(1 << 21)
        torch.set_flush_denormal(True)
        before = state()

        import nqk

        nqk.set_num_threads(3)
        print(nqk.round(many, "ceil").min(), state() == before, torch.get_num_threads())
    """
    assert run_python(program) == "1.0 True 5"
