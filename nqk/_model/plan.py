"""What is to become of each tensor."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nqk._errors import CheckpointError
from nqk._formats import BlockFormat
from nqk._model.blueprint import Blueprint
from nqk._model.tensors import Model, StoredTensor
from nqk._storage import Quantized, Storage


class Importance(Protocol):
    def read(self, columns: int) -> NDArray[np.float32]:
        """Each column's weight in the squared error, as in an imatrix. A row for each expert."""


class Sensitivity(NamedTuple):
    """An error `e` at `[i, j]` adds `rows[i] * columns[j] * e^2` to the KL divergence.

    Both are in the file's order, and have a first axis with an entry for each expert, or just one.
    """

    rows: NDArray[np.float32]
    columns: NDArray[np.float32]


class Fit(NamedTuple):
    """How a calibrated layer fared. The errors are relative ones of its output."""

    error: float
    round_to_nearest_error: float
    damp: float
    was_damp_raised: bool
    refit_share: float


class Calibrated(Protocol):
    """A tensor's codes, which wait on disk."""

    @property
    def fit(self) -> Fit: ...

    def read(self) -> Quantized: ...


@dataclass(frozen=True)
class Step:
    """What becomes of one tensor. It pickles, so that another machine can take it."""

    tensor: StoredTensor
    storage: Storage | None
    """The format to write, with its group size and other options. None copies the tensor."""
    reason: str | None = None
    """Why it is copied, or does not get the format that was chosen for it."""
    is_eligible: bool = False
    """Whether a preset would quantize this copied tensor, so a saved plan must name its type."""
    allows_infinity: bool = False
    """Whether a copy or a cast may hold infinities, as an attention mask does."""
    importance: Importance | None = None
    calibrated: Calibrated | None = None
    fused_with: tuple[StoredTensor, ...] = ()
    """The tensors that servers fuse with this one, and that must share its global scale."""

    @property
    def uses_importance(self) -> bool:
        """Whether the format's scale search can weight its columns by an importance matrix."""
        format = self.storage and self.storage.format
        return isinstance(format, BlockFormat) and format.uses_importance


def check_some_quantized(steps: Sequence[Step]) -> None:
    if all(step.reason and not step.storage for step in steps):
        reasons = Counter(step.reason for step in steps).most_common()
        listed = "; ".join(f"{count} x {reason}" for reason, count in reasons) or "there is none"
        raise CheckpointError(
            f"no tensor can be quantized ({listed}); choose another format or other tensors,"
            " or start from float weights"
        )


def targets_of(steps: Iterable[Step]) -> dict[str, Storage]:
    """How each tensor that is not copied is to be stored, by its name."""
    return {step.tensor.name: step.storage for step in steps if step.storage}


@dataclass(frozen=True)
class Plan:
    """A step for each tensor, and the output's layout. Planning reads no weights."""

    model: Model
    format: str
    steps: Sequence[Step]
    blueprint: Blueprint
    notes: Sequence[str] = ()
    divergences: tuple[float, float | None] | tuple[None, None] = None, None
    """After calibration: the held-out KL divergence, and that of round-to-nearest."""
    is_rescaled: bool = False
    """Whether a calibration rescaled channels, so that the original's adapters do not fit."""
    beside: Mapping[str, "Plan"] = field(default_factory=dict)
    """Further files that the model needs, by their names beside the destination."""

    def origins(self, name: str) -> list[Path]:
        """The paths whose permissions limit those of a file or a folder in the output."""
        model, blueprint = self.model, self.blueprint
        folders = [path for path in model.paths() if path.is_dir()]  # An adapter has its base's.
        if blueprint.names is None:
            return [model.path, *folders, *(file.path for file in model.files)]
        twin = (model.path if model.path.is_dir() else model.path.parent) / name
        if name not in blueprint.files or (not blueprint.files[name][1] and twin.exists()):
            copied = [blueprint.copies[name].path] if name in blueprint.copies else []
            return [twin, *copied] if name else [twin, *folders]  # It holds no tensors.
        stored = {step.tensor.file.path for step in self.steps}
        return [twin, *stored, *(file.path for file in model.merged_files)]
