"""The time and memory of whole processes, and the manual's table of several that do one job.

Private memory is the peak of Linux's RssAnon, read every 10 ms. It leaves out a process's children.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.publish.pages import Rows, paragraph, table
from benchmarks.saved import setting_here

Cost = tuple[float, int]
"""Seconds, and the peak of private bytes."""

NQK_QUANTIZE = sys.executable, "-m", "nqk", "quantize"


def _private_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status")
    found = status.exists() and re.search(r"RssAnon:\s*(\d+) kB", status.read_text())
    return 1024 * int(found[1]) if found else 0


def measure(*command: object) -> Cost:
    with tempfile.TemporaryFile() as log:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, _private_bytes(process.pid))
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read()[-1000:].decode(errors="replace"))
    return seconds, peak


def in_turns(commands: Mapping[str, tuple[Path, Sequence[object]]], rounds: int) -> dict[str, Cost]:
    """By name, the median time and the highest peak of a command, which is given after its output.

    No run has an earlier file to replace, or another run's writes to wait for.
    """
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, (output, command) in commands.items():
            if output.is_file():
                output.unlink()
            if hasattr(os, "sync"):
                os.sync()
            seconds, peak = measure(*command)
            costs[name].append((seconds, peak))
            print(f"{name:20}{seconds:7.2f} s{peak / 1e6:6.0f} MB private", flush=True)
    return {
        name: (statistics.median(run[0] for run in runs), max(run[1] for run in runs))
        for name, runs in costs.items()
    }


def weights_in_words(count: int) -> str:
    amount = f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count / 1e6:.0f} million"
    return f"{amount} weights"


@dataclass(frozen=True)
class Job:
    """One job, done in several ways. The first way is the baseline."""

    description: str
    setting: str
    costs: dict[str, Cost]


def _table(jobs: Sequence[Job]) -> str:
    [job] = jobs
    baseline, _ = next(iter(job.costs.values()))
    rows = (
        (way, f"{seconds:.1f}", f"{seconds / baseline:.2f}", f"{peak / 1e6:,.0f}")
        for way, (seconds, peak) in job.costs.items()
    )
    heads = "Run", "Seconds", "Time, of the first", "Private memory, MB"
    return f"{table(heads, rows)}\n\n{paragraph(f'{job.description}, on {job.setting}.')}"


def job_results(name: str) -> Rows[Job]:
    return Rows(name, {"costs": _table}, row=Job, key=lambda _: "the only one")


def job_here(description: str, costs: dict[str, Cost]) -> Job:
    return Job(description, setting_here(None).text, costs)
