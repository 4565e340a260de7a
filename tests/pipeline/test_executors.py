"""Tensors written by other threads, processes and a Dask cluster equal those written here."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import nqk
from devtools import gguf_models as models
from devtools.generate_checkpoint import generate
from tests import ROOT
from tests.cli.support import matrix, run_process
from tests.support.checkpoints import DOWN, contents, save_llama

SCHEDULER = """
import asyncio, sys
sys.modules["nqk"] = None  # as if it were not installed
from distributed import Scheduler
async def serve():
    options = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    async with Scheduler(port=0, **options) as scheduler:
        print(scheduler.address, flush=True)
        await asyncio.to_thread(sys.stdin.read)
asyncio.run(serve())
"""
# A doomed one is killed in the middle of its third tensor, with garbage half written. It leaves a
# mark, for which any other waits, so that a quicker worker cannot take all the tensors.
WORKER = """
import asyncio, os, pathlib, signal, sys, time
from distributed import Worker
from nqk._pipeline import write
mark, is_doomed = pathlib.Path(sys.argv[2]), sys.argv[3:] == ["doomed"]
def write_tensor(step, slot, root, begun=[], real=write.write_tensor):
    begun.append(step)
    if is_doomed and len(begun) == 3:
        with (root / slot.file).open("r+b") as file:
            file.seek(slot.ranges[0].start)
            file.write(b"\\xff" * (len(slot.ranges[0]) // 2))
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    while not (is_doomed or mark.exists()):
        time.sleep(0.01)
    return real(step, slot, root)
write.write_tensor = write_tensor
async def serve():
    async with Worker(sys.argv[1], nthreads=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)
asyncio.run(serve())
"""


@pytest.fixture(params=["gguf", "folder", "folder to gguf"])
def job(request, llama, tmp_path, monkeypatch):
    """Its paths are relative, and workers have another current folder."""
    monkeypatch.chdir(tmp_path)
    if request.param == "folder":
        return {"source": llama.name, "format": "int4"}
    if request.param == "folder to gguf":
        generate(tmp_path / "mixtral", width=64, num_local_experts=8)
        return {"source": "mixtral", "format": "Q4_0"}
    sums = models.importance_sums(models.llama_shapes())
    imatrix = models.save_imatrix(tmp_path / "imatrix.gguf", sums).name
    return {
        "source": models.save_llama(tmp_path / "in.gguf").name,
        "format": "Q4_0",
        "imatrix": imatrix,
    }


def written(path):
    return contents(path) if path.is_dir() else path.read_bytes()


@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_pool(job, out, processes):
    out = out.with_suffix(".gguf" if job["format"] == "Q4_0" else "")
    local, seen = nqk.quantize_file(destination=out.with_stem("local"), **job), []
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(2, spawn, os.chdir, [ROOT])
        if processes
        else ThreadPoolExecutor(3) as pool
    ):
        result = nqk.quantize_file(
            destination=f"work/{out.name}",
            executor=pool,
            progress=lambda n, of: seen.append(n / of),
            **job,
        )
    assert written(out) == written(out.with_stem("local"))
    assert (result.tensors, result.relative_error) == (local.tensors, local.relative_error)
    assert (len(seen), seen[-1]) == (len(result.tensors) + 1, 1)


@pytest.fixture
def start():
    """Starts a program, and returns it with its first line. It ends with the test."""

    def run(program, *arguments):
        command, pipe = [sys.executable, "-c", program, *arguments], subprocess.PIPE
        process = subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process, process.stdout.readline().strip()

    with ExitStack() as stack:
        yield run


@pytest.mark.slow
def test_dask_cluster(start, llama, out, tmp_path):
    model = models.save_llama(tmp_path / "in.gguf", layers=4)
    broken = save_llama(tmp_path / "broken", **{DOWN: matrix() * np.nan})
    options = "--json", "--force", "--scheduler", (address := start(SCHEDULER)[1])
    assert (
        "has no workers" in run_process("quantize", llama, out, "--format=int4", *options).refusal()
    )
    mark = tmp_path / "killed"
    doomed, _ = start(WORKER, address, mark, "doomed"), start(WORKER, address, mark)
    generate(mixtral := tmp_path / "mixtral", width=64, num_local_experts=8)
    jobs = (model, "out.gguf", "Q4_0"), (mixtral, "experts.gguf", "Q4_0"), (llama, "out", "int4")
    for source, name, format in jobs:
        nqk.quantize_file(source, local := tmp_path / name, format)
        done = run_process("quantize", source, out.with_name(name), "--format", format, *options)
        assert done.json()["relative_error"] > 0
        assert written(out.with_name(name)) == written(local)
        assert doomed[0].wait(10) == -9
    failed = run_process("quantize", broken, out, "--format=int4", *options)
    assert f"{DOWN} holds NaN" in failed.refusal()
    assert written(out) == written(local)
    assert {path.name for path in out.parent.iterdir()} == {name for _, name, _ in jobs}


@pytest.mark.slow
@pytest.mark.parametrize("results_are_lost", [False, True])
def test_a_cluster_that_loses_its_last_worker(start, out, tmp_path, monkeypatch, results_are_lost):
    from distributed import Client

    monkeypatch.setattr("nqk._pipeline.write._SECONDS_WITHOUT_WORKERS", 2)
    doomed, _ = start(WORKER, address := start(SCHEDULER)[1], tmp_path / "killed", "doomed")
    # The first report comes before any result is fetched.
    progress = (lambda *_: doomed.wait(120)) if results_are_lost else None
    source = models.save_llama(tmp_path / "in.gguf")
    with Client(address) as client, pytest.raises(ValueError, match="has had no workers"):
        nqk.quantize_file(source, out, "Q4_0", executor=client, progress=progress)
    assert not contents(out.parent)


@pytest.mark.slow
def test_a_worker_lost_just_after_its_result_arrived(start, out, tmp_path, monkeypatch):
    from distributed import Client

    async def gather(client, futures, real=Client._gather):
        results = await real(client, futures)
        if not lost:
            lost.append(futures[0].key)
            futures[0]._state.lose()  # as the scheduler's message would
        return results

    lost, source = [], models.save_llama(tmp_path / "in.gguf")
    nqk.quantize_file(source, local := tmp_path / "local.gguf", "Q4_0")
    start(WORKER, address := start(SCHEDULER)[1], tmp_path)  # a mark that exists
    monkeypatch.setattr(Client, "_gather", gather)
    with Client(address) as client:
        nqk.quantize_file(source, out, "Q4_0", executor=client)
    assert (len(lost), written(out)) == (1, written(local))


def test_a_workers_own_timeout_is_an_error(llama, out, monkeypatch):
    def time_out(*_):
        raise TimeoutError("the disk did not answer")

    monkeypatch.setattr("nqk._pipeline.write.write_tensor", time_out)
    with ThreadPoolExecutor(1) as pool, pytest.raises(OSError, match="did not answer"):
        nqk.quantize_file(llama, out, "int4", executor=pool)


def test_a_worker_with_another_release(llama, out, monkeypatch):
    class Older(ThreadPoolExecutor):
        def submit(self, *arguments):
            monkeypatch.setattr(nqk, "__version__", f"{nqk.__version__}.1")
            return super().submit(*arguments)

    with Older(1) as pool, pytest.raises(ValueError, match="a worker has nqk"):
        nqk.quantize_file(llama, out, "int4", executor=pool)


def test_scheduler_without_dask(quantize, llama, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "needs Dask" in quantize(llama, out, "--format=int4", "--scheduler=unused").refusal()
