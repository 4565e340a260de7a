"""The options of a calibration. This file needs no torch."""

import errno
import importlib.util
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nqk._errors import (
    NO_SUCH_FILE,
    CheckpointError,
    MissingExtraError,
    OptionError,
    how_to_install,
    keyword,
)
from nqk._model.options import Options, as_path, at_least, option, positive_up_to

SAMPLES, CONTEXT = 64, 512
SHORTEST_CONTEXT = 4
_EXTRA = ("torch", "transformers", "greenlet", "filelock", "pyarrow")


def _count(least: int, help: str) -> Any:
    return option(None, help, "N", convert=at_least(least), parse=int)


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    title = "calibration"
    about = (
        "Runs the model on text and fits each layer with GPTQ, for less error at the same size."
        " It needs the `calibrate` extra, and goes on from the last finished block if it is"
        " stopped."
    )

    calibrate: bool | Path = option(
        False,
        "plain text, or JSON, CSV or Parquet of text or chats; with no file, the model's own",
        "[TEXT]",
        convert=lambda value, name: value is True or as_path(value, name),
    )
    samples: int | None = _count(1, f"sequences (default: {SAMPLES})")
    context: int | None = _count(SHORTEST_CONTEXT, f"tokens in a sequence (default: {CONTEXT})")
    seed: int | None = _count(0, "for the model's own text (default: 0)")
    damp: float | None = option(
        None,
        "more trusts the text less (default: by layer)",
        "X",
        convert=positive_up_to(100),
        parse=float,
    )
    smoothing: bool = option(
        True,
        "for GGUF: rescale channels as SmoothQuant does, for less error (default); or keep the"
        " original's, so that its LoRA adapters fit the output",
    )

    @property
    def text(self) -> Path | None:
        """None if the text is to be sampled from the model."""
        return self.calibrate if isinstance(self.calibrate, Path) else None

    @property
    def shape(self) -> tuple[int, int]:
        """The number of sequences, and the tokens in each."""
        return self.samples or SAMPLES, self.context or CONTEXT

    def inputs(self) -> list[Path]:
        return [self.text] if self.text else []

    def check(self, *, has_executor: bool) -> None:
        option = keyword("calibrate")
        if not self.calibrate:
            for name in self.given():
                given = keyword(name, False if getattr(self, name) is False else None)
                raise OptionError(f"{given} applies only with {option}")
            return
        if self.text and self.seed is not None:
            raise OptionError(f"{keyword('seed')} applies only to sampled text, not to a file")
        if has_executor:
            raise OptionError(f"{option} runs on one machine, so it takes no {keyword('executor')}")
        require_extra(option)
        try:
            is_folder = self.text and stat.S_ISDIR(self.text.stat().st_mode)  # before any download
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL):
                raise
            raise CheckpointError(
                f"{self.text!s:.200}: {NO_SUCH_FILE}. {option} takes a local file's name, and not"
                " a data set's, or the text itself"
            ) from None
        if is_folder:
            raise OptionError(f"{option}: {self.text} is a folder; name a text file")


def require_extra(feature: str, extra: str = "calibrate", packages: Sequence[str] = ()) -> None:
    """`packages` are those of the extra that the feature needs, if it is not `calibrate`."""
    if missing := [name for name in packages or _EXTRA if importlib.util.find_spec(name) is None]:
        raise MissingExtraError(f"{feature} needs {', '.join(missing)}; {how_to_install(extra)}")
