"""`nqk warmup`. Its failures are in test_cache.py."""

import numpy as np

from devtools.gguf_models import save_llama
from tests.cli.support import run_here, run_process


def test_a_later_process_compiles_nothing(python, tmp_path):
    cache = tmp_path / "cache"
    arguments = "warmup", "--format=Q8_0", "--dtype=float32", "--plain"
    outcome = run_process(*arguments, NQK_CACHE_DIR=str(cache))
    [folder] = cache.iterdir()
    count = len(list(folder.iterdir()))
    assert outcome.status == 0, outcome.err
    assert outcome.out.startswith(f"{count} kernels ({count} new, ")
    assert outcome.out.endswith(f" in {folder}\n")

    source = save_llama(tmp_path / "model.gguf", dtype=np.float32)
    program = f"""
        import numpy as np, nqk
        from tests.runtime.support import compiled_kernels

        x = np.ones((3, 64), np.float32)
        with compiled_kernels() as compiled:
            nqk.dequantize(nqk.quantize(x, "q8_0"))
            nqk.quantize_file({str(source)!r}, {str(tmp_path / "out.gguf")!r}, "Q8_0")
        with compiled_kernels() as not_warmed:
            nqk.round(x)
        print(compiled, "round_range" in not_warmed)
    """
    assert python(program, NQK_CACHE_DIR=cache) == "[] True"


def test_an_unknown_format_is_named(capsys):
    message = run_here(capsys, "warmup", "--format=q8_0,Q4_K_M").refusal(status=2)
    assert "'q4_k_m'; the nearest are q4_k" in message
