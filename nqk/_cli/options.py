"""Options that several commands take, and what they do."""

import argparse
import ctypes
import dataclasses
import json
import os
import platform
from collections.abc import Callable
from typing import Any

import nqk
from nqk._cli.progress import quieten_hub

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MALLOC_SETTINGS = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 4 << 20}


def at_least(least: int) -> Callable[[str], int]:
    """An argparse type for whole numbers from `least` up."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--revision", metavar="NAME", help="a hub model's branch, tag or commit (default: main)"
    )
    parser.add_argument(
        "--base", metavar="MODEL", help="to merge a LoRA adapter into (default: as its config says)"
    )
    parser.add_argument(
        "--onnx-file",
        metavar="PATTERN",
        help="which of a folder's or a hub model's ONNX files to read (default: the float model)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--threads", type=at_least(1), metavar="N", help="threads to use (default: every core)"
    )


def prepare_process(arguments: argparse.Namespace) -> None:
    """Applies the shared options. Call it before opening a model."""
    quieten_hub()
    if getattr(arguments, "shard_by_shard", False):  # The hub's bars would fight ours for the line.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # torch's idle threads would spin against nqk's, and its large arrays fault in small pages.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    may_tune = platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ
    if getattr(arguments, "calibrate", False) and may_tune:
        # In glibc's heap, arrays that are aligned to those pages leave gigabytes of holes.
        for parameter, size in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, size)
    if arguments.threads:
        nqk.set_num_threads(arguments.threads)


def print_json(result: Any) -> None:
    print(json.dumps(result, default=dataclasses.asdict, indent=2, allow_nan=False))
