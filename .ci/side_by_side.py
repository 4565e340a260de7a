"""Runs the commands on standard input, one on each core, and fails if any of them does.

A line is `make TARGET [SETTING...] [after TARGET...]`. Each command's output is printed whole as it
ends, and the last lines give every target's time.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from typing import IO

MOST_AT_ONCE = 4  # for the sake of memory


@dataclass
class Job:
    command: list[str]
    needs: list[str]
    outcome: str = "not run"
    began: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    output: IO[bytes] = field(default_factory=tempfile.TemporaryFile)

    def start(self) -> int:
        self.outcome, self.began = "running", time.monotonic()
        print(f"==== started: {' '.join(self.command)}", flush=True)
        self.process = subprocess.Popen(
            self.command, stdin=subprocess.DEVNULL, stdout=self.output, stderr=self.output
        )
        return self.process.pid

    def finish(self, status: int, cpu_seconds: float) -> None:
        self.process.returncode = status
        self.outcome = "FAILED" if status else "passed"
        self.seconds, self.cpu_seconds = time.monotonic() - self.began, cpu_seconds
        self.output.seek(0)
        print(f"==== {self.outcome} in {self.seconds:.0f} s: {' '.join(self.command)}", flush=True)
        sys.stdout.buffer.write(self.output.read())
        sys.stdout.flush()


def read_jobs(lines: list[str]) -> dict[str, Job]:
    jobs = {}
    for line in lines:
        command, _, needs = (part.split() for part in line.partition(" after "))
        if command[1] in jobs or not jobs.keys() >= set(needs):
            sys.exit(f"a target must come once, and below those that it waits for: {line}")
        jobs[command[1]] = Job(command, needs)
    return jobs


def run(jobs: dict[str, Job], at_once: int) -> None:
    running: dict[int, Job] = {}
    while True:
        for job in jobs.values():
            is_ready = all(jobs[name].outcome == "passed" for name in job.needs)
            if job.outcome == "not run" and is_ready and len(running) < at_once:
                running[job.start()] = job
        if not running:
            return
        pid, status, usage = os.wait4(-1, 0)
        if pid in running:
            running.pop(pid).finish(status, usage.ru_utime + usage.ru_stime)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def main() -> int:
    jobs, began = read_jobs(sys.stdin.read().splitlines()), time.monotonic()
    run(jobs, min(cores(), MOST_AT_ONCE))
    print(f"\n{'target':16}{'outcome':>8}{'seconds':>9}{'of CPU':>8}")
    for name, job in jobs.items():
        print(f"{name:16}{job.outcome:>8}{job.seconds:9.0f}{job.cpu_seconds:8.0f}")
    print(f"{(time.monotonic() - began) / 60:.1f} minutes in all")
    return 0 if {job.outcome for job in jobs.values()} == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
