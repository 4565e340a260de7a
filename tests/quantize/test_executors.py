"""Shards written by other threads, processes and a Dask cluster equal those written here."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import nqk
from tests import ROOT
from tests.cli.support import matrix, run_process
from tests.quantize.support import DOWN, contents, save_llama

CLUSTER = """
import sys
from distributed import LocalCluster
loopback = "127.0.0.1"
with LocalCluster(
    n_workers=2, threads_per_worker=1, host=loopback, dashboard_address=None,
    scheduler_kwargs={"dashboard": False, "dashboard_address": f"{loopback}:0"},
) as cluster:
    print(cluster.scheduler_address, flush=True)
    sys.stdin.read()
    print(cluster.scheduler.n_tasks)
"""


@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_pool(llama, out, processes):
    local, seen = nqk.quantize_file(llama, out.with_name("local"), "int4"), []
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, spawn) if processes else ThreadPoolExecutor(2) as pool:
        result = nqk.quantize_file(
            llama,
            out,
            "int4",
            executor=pool,
            progress=lambda done, total: seen.append(done / total),
        )
    assert contents(out) == contents(out.with_name("local"))
    assert (result.tensors, result.relative_error) == (local.tensors, local.relative_error)
    assert seen[-1] == 1


@pytest.mark.slow
def test_dask_cluster(llama, out, tmp_path):
    nqk.quantize_file(llama, out.with_name("local"), "int4")
    broken = save_llama(tmp_path / "broken", **{DOWN: matrix() * np.nan})
    pipe = subprocess.PIPE
    command = [sys.executable, "-c", CLUSTER]
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as cluster:
        options = ("--format=int4", "--json", "--scheduler", cluster.stdout.readline().strip())
        done = run_process("quantize", llama, out, *options)
        failed = run_process("quantize", broken, out, "--force", *options)
        tasks = int(cluster.communicate()[0])
    assert done.json()["relative_error"] > 0
    assert f"{DOWN} holds NaN" in failed.refusal()
    assert tasks == 4
    assert contents(out) == contents(out.with_name("local"))
    assert {path.name for path in out.parent.iterdir()} == {"local", "out"}


def test_scheduler_without_dask(quantize, llama, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "`dask` extra" in quantize(llama, out, "--format=int4", "--scheduler=unused").refusal()
