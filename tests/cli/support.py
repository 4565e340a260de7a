"""Small checkpoints, and ways to run the command."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

import nqk
from nqk._cli import main
from tests import ROOT

COMMAND = [sys.executable, "-m", "nqk"]
INDEX = "model.safetensors.index.json"
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
NOTICE = "nqk: compiling kernels for this CPU, which happens once\n"


def without_notice(err):
    """Whether a run compiles depends on the tests before it."""
    return err.removeprefix(NOTICE)


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    has_compiled: bool = False

    def __post_init__(self):
        self.has_compiled, self.err = self.err.startswith(NOTICE), without_notice(self.err)

    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        assert (self.status, self.err) == (0, "")
        return json.loads(self.out, parse_constant=refuse)

    def refusal(self, status=1):
        """The message, which must be one line with nothing else printed."""
        assert (self.status, self.out) == (status, ""), self.err
        assert self.err.startswith("nqk: error: ")
        assert self.err[-1] == "\n"
        assert self.err[:-1].isprintable(), self.err
        return self.err


def run_here(capsys, *arguments):
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as stop:
        status = stop.code
    finally:
        nqk.set_num_threads(None)
    return Outcome(status, *capsys.readouterr())


def run_process(*arguments, command=COMMAND, **environment):
    done = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def matrix(rows=8, columns=64, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, columns), dtype=np.float32)


def save(path, **tensors):
    save_file(tensors, path)
    return path


def save_sharded(folder):
    folder.mkdir(exist_ok=True)
    save(folder / SHARDS[0], first=matrix())
    save(folder / SHARDS[1], second=matrix(16, seed=1))
    write_index(folder, first=SHARDS[0], second=SHARDS[1])
    return folder


def write_index(folder, **weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
