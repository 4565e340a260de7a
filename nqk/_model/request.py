"""What the caller of `quantize_file` asks for, whatever the container."""

import os
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nqk._model.options import Options, as_names, as_path, as_size, having, option, positive_up_to
from nqk._model.selection import Selection

Progress = Callable[[int, int], None]
"""Takes the weights written so far, and their total. It is called on the caller's thread."""
StageProgress = Callable[[str, int, int], None]
"""Takes a stage's name, the work done in it so far, and its total."""


@dataclass(frozen=True, kw_only=True)
class Budget(Options):
    title = "a chosen size"
    about = (
        "In place of a format, gives each tensor of a GGUF or ONNX file its own type, for the"
        " least predicted error in all. For GGUF, calibration predicts best, and then an importance"
        " matrix; and with a folder as the destination, a list such as 2GB,3GB gives a file for"
        " each."
    )

    size: int | None = option(
        None, "of the whole file, such as 4.5GB or 800MiB", "SIZE", convert=as_size, several=True
    )
    bits: float | None = option(
        None,
        "for each weight, such as 3.2",
        "N",
        convert=positive_up_to(64),
        parse=float,
        several=True,
    )
    measurements: Path | None = option(
        None, "keep them here, or use them for another size", "FILE", convert=as_path
    )


def _patterns(help: str) -> Any:
    return option((), help, "PATTERN", convert=as_names, repeats=True)


@dataclass(frozen=True, kw_only=True)
class Request(Options):
    source: str
    destination: str
    is_folder: bool = False
    """Whether the destination is to be a folder."""
    format: str = ""
    """Empty under a budget."""
    budget: Budget | None = None
    options: Any = None
    """An instance of the output container's `options` class, such as `GgufOptions`."""
    is_calibrated: bool = False

    dry_run: bool = option(False, "show the sizes and choices, and write nothing")
    force: bool = option(False, "replace the destination if it exists")
    include: tuple[str, ...] = _patterns("also quantize these, such as lm_head or ffn_gate_inp")
    exclude: tuple[str, ...] = _patterns("keep these as they are, such as down_proj or 'blk.[01]'")
    revision: str | None = option(None)
    base: str | None = option(None, convert=lambda value, _: os.fspath(value))
    onnx_file: str | None = option(None, convert=lambda value, _: os.fspath(value))
    shard_by_shard: bool = option(
        False, "keep one of a hub model's shards on the disk at a time, and none afterwards"
    )
    executor: Executor | None = option(None, convert=having("submit", "an Executor or a Client"))
    progress: Progress | None = option(None, convert=having("__call__", "a function"))
    calibration_progress: StageProgress | None = option(
        None, convert=having("__call__", "a function")
    )

    @property
    def selection(self) -> Selection:
        return Selection(self.include, self.exclude)

    @property
    def compiles_ahead(self) -> bool:
        """Whether to compile kernels up front. Workers do their own; calibration fills the CPU."""
        return not (self.executor or self.is_calibrated)

    def report_stage(self, stage: str, done: int, total: int) -> None:
        if self.calibration_progress:
            self.calibration_progress(stage, done, total)
