"""The interface behind which each kind of model file stands."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from nqk._model.options import Options
from nqk._model.plan import Plan, Sensitivity, Step
from nqk._model.publisher import Publisher
from nqk._model.request import Request
from nqk._model.results import PresetSize
from nqk._model.tensors import Model, StoredTensor


class Container(ABC):
    """The class reads files of its kind. An instance plans one output, from headers alone."""

    name: ClassVar[str]
    formats: ClassVar[str] = ""
    """What the help says of its formats and its models."""
    suffix: ClassVar[str]
    other_suffixes: ClassVar[Sequence[str] | None] = ()
    """Other files' suffixes that an output may have too. None if it must have its own."""
    writes_folders: ClassVar[bool] = False
    converts: ClassVar[Sequence[str]] = ()
    """The names of the other containers that may be its source."""
    options: ClassVar[type[Options]] = Options
    publisher: ClassVar[Publisher | None] = None
    """Only a `MixedContainer` may have one."""

    @classmethod
    def holds(cls, path: Path) -> bool:
        """Whether the path is a model of this kind, by its content or its suffix."""
        return path.suffix.lower() == cls.suffix and not path.is_dir()

    @staticmethod
    @abstractmethod
    def open(path: Path) -> Model: ...

    @classmethod  # noqa: B027
    def check_request(cls, request: Request) -> None:
        """Refuses options that suit no model. It runs before the source is opened."""

    @classmethod
    def view(cls, source: Model, request: Request) -> Model:
        """The source with the names and shapes that its tensors have in this container."""
        return source

    @classmethod
    def preset_sizes(cls, source: Model) -> Iterator[PresetSize]:
        """The file size that each preset would give the source, for `nqk report`."""
        return iter(())

    def __init__(self, model: Model, request: Request) -> None:
        self.model, self.request = model, request

    @abstractmethod
    def candidates(self) -> list[list[Step]]:
        """Each tensor's possible steps: one for a format, or smallest first for a budget."""

    @abstractmethod
    def lay_out(self, steps: Sequence[Step]) -> Plan:
        """Gives each byte of the output its place, for one candidate of each tensor."""


class MixedContainer(Container):
    """A container that allows a format for each tensor, and so can meet a size budget."""

    basis = "weights"
    """What `sensitivity` is estimated from, such as "imatrix". Saved measurements record it."""

    @abstractmethod
    def stored_as(self, step: Step) -> tuple[str, int]:
        """The name of the step's type, and the bytes that it takes of the budget."""

    def sensitivity(self, tensor: StoredTensor) -> Sensitivity:
        """Estimates the relative cost of errors in each row and column, without calibration."""
        rows = tensor.size // tensor.shape[-1]
        return Sensitivity(*(np.ones((1, n), np.float32) for n in (rows, tensor.shape[-1])))

    def kl_for_squared_error(self, tensor: StoredTensor, mean_square: float) -> float:
        """The factor from the tensor's summed squared error to predicted KL divergence."""
        return 1 / (tensor.size * mean_square or 1)

    def activation_costs(self, tensor: StoredTensor, mean_square: float) -> dict[str, float]:
        """The KL divergence that rounding the tensor's inputs adds, by the type that they get."""
        return {}

    def basis_fingerprint(self) -> str:
        """Tells apart the files that `basis` may stand for."""
        return ""

    def label(self, plan: Plan) -> str:
        """What the name of a release's file calls its types."""
        return plan.format

    def advice_for_better(self) -> str:
        """A sentence that follows a choice of types from the weights alone."""
        return ""

    def advice_for_less(self, candidates: Sequence[Sequence[Step]]) -> str:
        """The end of the message that refuses too small a budget."""
        return ""
