"""A checkpoint under the names and keys that llama.cpp's converter gives it."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from nqk._containers.gguf.converter.faults import dense_modules, faults
from nqk._containers.gguf.converter.job import Entry, Job, NeedsWeights, data_files
from nqk._containers.gguf.converter.moved import Moved
from nqk._containers.gguf.converter.process import Computed, Converter, converter_in
from nqk._containers.gguf.from_checkpoint.computed import Literal
from nqk._containers.gguf.header import DEFAULT_ALIGNMENT
from nqk._containers.gguf.metadata import first_integer, first_string
from nqk._containers.gguf.model import GgufModel, in_file_order
from nqk._containers.gguf.tensor_types import FLOAT_ALIASES, TYPE_OF_NUMBER
from nqk._containers.safetensors.model import Checkpoint
from nqk._containers.safetensors.names import is_companion
from nqk._errors import CheckpointError, config_error
from nqk._model.tensors import StoredTensor

_NOT_IN_TRANSFORMERS = (
    "transformers cannot build this model, so only the main sizes in its config were checked"
    " against its weights. Load the file in llama.cpp before you share it."
)


class ConvertedModel(GgufModel):
    """The file that the converter would write with these flags. Its tensors are read lazily."""

    def __init__(
        self, checkpoint: Checkpoint, checkout: Path, *flags: str, checks_all: bool = False
    ) -> None:
        self.path, self._flags, converter = checkpoint.path, flags, converter_in(checkout)
        try:
            entries = self._describe(checkpoint, converter, checkout, checks_all)
        except NeedsWeights:
            entries = self._describe(checkpoint.downloaded(), converter, checkout, checks_all)
        self.entries = {entry.name: entry for entry in entries}
        self.architecture = first_string(self.metadata, "general.architecture") or ""
        for fault in () if "--mmproj" in flags else faults(checkpoint, self.metadata, self.entries):
            raise CheckpointError(f"{self.job.place} {fault}")
        for fault in (misfits := converter.misfits(self.job, checkpoint.config(), entries)) or ():
            raise config_error(f"{self.job.place} {fault}")
        self.alignment = first_integer(self.metadata, "general.alignment") or DEFAULT_ALIGNMENT
        stored = {tensor.name: tensor for tensor in self.job.tensors}
        tensors = [self._tensor(entry, stored, converter) for entry in entries]
        # llama-quantize sorts a model's tensors, and never sees an mmproj file.
        self.tensors = tensors if self.architecture == "clip" else in_file_order(tensors)
        used = (file for name, file in self.job.files.items() if is_companion(name))
        self.files = [*dict.fromkeys([*self.checkpoint.files, *used])]
        self.notes = [*self.checkpoint.notes, *[_NOT_IN_TRANSFORMERS] * (misfits is None)]

    def _describe(
        self, checkpoint: Checkpoint, converter: Converter, checkout: Path, checks_all: bool
    ) -> list[Entry]:
        folder, tensors = checkpoint.folder, checkpoint.tensors
        flags = "--outtype", _float_type(tensors), *self._flags
        flags += ("--sentence-transformers-dense-modules",) * bool(dense_modules(checkpoint))
        names = folder.describe(), folder.model_name
        self.job = Job(checkout, *names, data_files(checkpoint), tensors, flags, checks_all)
        self.checkpoint, (self.metadata, entries) = checkpoint, converter.describe(self.job)
        return entries

    def _tensor(
        self, entry: Entry, stored: dict[str, StoredTensor], converter: Converter
    ) -> StoredTensor:
        if (kind := TYPE_OF_NUMBER.get(entry.ggml_type)) is None:
            raise CheckpointError(
                f"{self.job.place}: the converter gives {entry.name} the ggml type"
                f" {entry.ggml_type}, which nqk does not know; upgrade nqk, or use an older"
                " checkout"
            )
        sources = [stored[name] for name in entry.sources]
        first = (sources or self.job.tensors)[0]
        fields = entry.name, entry.shape, kind, first.file, first.offset
        if entry.move:
            return Moved(*fields, sources, entry.move)
        if entry.data is not None:
            return Literal(*fields, entry.data)
        return Computed(*fields, entry.name, self.job, converter)

    def paths(self) -> list[Path]:
        return [*self.checkpoint.paths(), *super().paths()]

    def downloaded(self, copies: Iterable[str] | None = ()) -> "ConvertedModel":
        here, job = self.checkpoint.downloaded(), self.job
        if all(tensor.file.location for tensor in job.tensors):
            return self
        twin = ConvertedModel(here, job.checkout, *self._flags, checks_all=job.checks_all)
        twin.notes, twin.without_projector = self.notes, self.without_projector
        twin.projector = self.projector and self.projector.downloaded()
        return twin


def _float_type(tensors: Iterable[StoredTensor]) -> str:
    """The type of most of the weights. Quantized ones are restored to bfloat16."""
    weights: Counter[str] = Counter()
    for tensor in tensors:
        wide = "f32" if tensor.type.is_float else "bf16"
        weights[FLOAT_ALIASES.get(str(tensor.type.dtype), wide)] += tensor.size
    return max(weights, key=weights.__getitem__, default="bf16")
