"""What the user asks for, and what is to become of each tensor."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from concurrent.futures import Executor
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import TypeAlias

from nqk._calibration.settings import Settings, StageProgress
from nqk._calibration.store import Solved
from nqk._containers.gguf.edits import Override
from nqk._containers.gguf.imatrix import GuessedImportance, Importance
from nqk._containers.registry import paths_of
from nqk._containers.safetensors.names import CONFIG, base_of
from nqk._errors import CheckpointError, OptionError
from nqk._model.blueprint import Blueprint
from nqk._model.destination import check_apart, check_destination
from nqk._model.tensors import Model, StoredTensor, StoredType
from nqk._patterns import unmatched
from nqk._storage import Storage

EXCLUDED = "matches --exclude"

Progress: TypeAlias = Callable[[int, int], None]
"""Takes the weights written so far, and their total. It is called on the caller's thread."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `quantize_file`. Making one refuses those that suit no model."""

    source: str
    destination: str
    format: str
    """MIX if `size` or `bits` is given."""
    size: int | None = None
    bits: float | None = None
    types: Sequence[str] = ()
    measurements: str | None = None
    block: int | str | None = None
    symmetric: bool | None = None
    """None leaves it to the format."""
    search_scales: bool = False
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    executor: Executor | None = None
    pure: bool = False
    imatrix: str | None = None
    tensor_types: Mapping[str, str] = field(default_factory=dict)
    token_embedding_type: str | None = None
    output_tensor_type: str | None = None
    allow_requantize: bool = False
    leave_output_tensor: bool = False
    include_weights: Sequence[str] = ()
    exclude_weights: Sequence[str] = ()
    tensor_type_file: str | None = None
    override_kv: Mapping[str, Override] = field(default_factory=dict)
    prune_layers: Set[int] = frozenset()
    keep_split: bool = False
    split_max_size: int | None = None
    dry_run: bool = False
    force: bool = False
    progress: Progress | None = None
    stage_progress: StageProgress | None = None
    calibration: Settings | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.format, str):
            raise TypeError(
                f"format must be a name, such as 'int4' or 'Q4_K_M', not {self.format!r}"
            )
        self._check_budget()
        if not self.destination:
            raise OptionError("the destination's name is empty")
        if self.imatrix == "":
            raise OptionError("--imatrix: the file's name is empty")
        if self.calibration and self.imatrix is not None:
            raise OptionError(
                "--calibrate measures all that --imatrix would tell; pass one of them"
            )
        if self.include_weights and self.exclude_weights:
            raise OptionError("pass --include-weights or --exclude-weights, not both")
        if (self.include_weights or self.exclude_weights) and self.imatrix is None:
            raise OptionError("--include-weights and --exclude-weights apply only with --imatrix")
        if self.keep_split and self.split_max_size:
            raise OptionError("pass --keep-split or --split-max-size, not both")
        if self.calibration and self.prune_layers:
            raise OptionError("--prune-layers first, with --format COPY, and calibrate the result")
        if self.calibration and self.executor is not None:
            raise OptionError(
                "--calibrate runs on one machine, so it takes no --scheduler (executor=)"
            )

    def _check_budget(self) -> None:
        if self.bits is not None and not (isinstance(self.bits, Real) and 0 < self.bits <= 64):
            raise OptionError(f"--bits must be above 0 and at most 64, not {self.bits!r}")
        if self.measurements == "":
            raise OptionError("--measurements: the file's name is empty")
        if self.measurements and self.destination:
            check_apart(Path(self.destination), [Path(self.measurements)])
        if self.has_budget and self.pure:
            raise OptionError("--pure needs a --format; with --size or --bits, use --types")
        if not self.has_budget and (self.types or self.measurements):
            raise OptionError("--types and --measurements apply only with --size or --bits")

    @property
    def has_budget(self) -> bool:
        return self.size is not None or self.bits is not None

    @property
    def compiles_ahead(self) -> bool:
        """Workers compile for themselves, and a calibration has every core busy."""
        return not (self.executor or self.calibration)

    def refuse(self, given: Mapping[str, object], container: str) -> None:
        """Raises for the first option that is `given`, since it is for another container."""
        for option in (option for option, value in given.items() if value):
            fact = "does not end in .gguf" if container == "GGUF" else "will be GGUF"
            raise OptionError(
                f"{option} applies only to {container}, and {self.destination} {fact}"
            )

    def refuse_gguf_options(self) -> None:
        given = {
            "--size": self.size is not None,
            "--bits": self.bits is not None,
            "--pure": self.pure,
            "--imatrix": self.imatrix is not None,
            "--tensor-type": self.tensor_types,
            "--token-embedding-type": self.token_embedding_type is not None,
            "--output-tensor-type": self.output_tensor_type is not None,
            "--allow-requantize": self.allow_requantize,
            "--leave-output-tensor": self.leave_output_tensor,
            "--tensor-type-file": self.tensor_type_file is not None,
            "--override-kv": self.override_kv,
            "--prune-layers": self.prune_layers,
            "--keep-split": self.keep_split,
            "--split-max-size": self.split_max_size,
        }
        self.refuse(given, "GGUF")

    def check_patterns(self, names: Sequence[str]) -> None:
        for option, patterns in (("--include", self.include), ("--exclude", self.exclude)):
            for pattern in unmatched(patterns, names):
                example = f", and names like {names[-1]}" if names else ""
                raise OptionError(
                    f"{option} {pattern!r} matches no tensor; patterns are like the shell's"
                    + example
                )


@dataclass(frozen=True)
class Step:
    """What becomes of one tensor. It pickles, so that another machine can take it."""

    tensor: StoredTensor
    storage: Storage | None
    """None if it is copied."""
    reason: str | None = None
    """Why it is copied, or does not get the format that was chosen for it."""
    allows_infinity: bool = False
    """In a copy or a cast, as a checkpoint's attention mask needs."""
    importance: Importance | GuessedImportance | None = None
    solved: Solved | None = None
    peers: tuple[StoredTensor, ...] = ()
    """The tensors with which it shares a global scale."""


def check_some_quantized(steps: Sequence[Step]) -> None:
    if all(step.reason for step in steps):
        reasons = Counter(step.reason for step in steps).most_common()
        listed = "; ".join(f"{count} x {reason}" for reason, count in reasons) or "there is none"
        raise CheckpointError(f"no tensor can be quantized ({listed})")


def targets_of(steps: Iterable[Step]) -> dict[str, Storage]:
    """How each tensor that is not copied is to be stored, by its name."""
    return {step.tensor.name: step.storage for step in steps if step.storage}


@dataclass(frozen=True)
class Plan:
    """It is made from settings and headers alone."""

    model: Model
    format: str
    steps: Sequence[Step]
    blueprint: Blueprint
    notes: Sequence[str]
    options: Mapping[str, Sequence[StoredType]] = field(default_factory=dict)
    """Under a budget, the types that each tensor may have, smallest first, unless it is pinned."""

    def sources(self, request: Request) -> list[Path]:
        """Every file and folder here that the run reads."""
        text = request.calibration and request.calibration.text
        named = [Path(name) for name in (request.imatrix, request.tensor_type_file, text) if name]
        copies = [file.path for file in self.blueprint.copies.values() if file.location]
        return list(dict.fromkeys([*paths_of(request.source, self.model), *named, *copies]))

    def origins(self, name: str) -> list[Path]:
        """The paths whose permissions limit those of a file or a folder in the output."""
        model, blueprint = self.model, self.blueprint
        if blueprint.names is None:
            return [model.path, *(file.path for file in model.files)]
        twin = (model.path if model.path.is_dir() else model.path.parent) / name
        if name not in blueprint.files or base_of(name) == CONFIG:
            return [twin]
        return [twin, *{step.tensor.file.path for step in self.steps}]

    def check_destination(self, request: Request) -> None:
        paths = Path(request.destination), self.sources(request)
        names, shards = self.blueprint.names, self.blueprint.shards
        check_destination(*paths, force=request.force, names=names, shards=shards)
