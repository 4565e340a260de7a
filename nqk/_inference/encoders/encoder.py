"""What a comparison needs of an encoder, whatever runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from nqk._containers.gguf.from_checkpoint.pooling import pooling_modes, sentence_modules
from nqk._containers.gguf.from_checkpoint.side_files import SideFiles
from nqk._errors import cannot_run_error
from nqk._inference.encoders.tokens import Encode, Encoded
from nqk._model.folders import Folder

POOLINGS = {
    "mean": lambda vectors: vectors.mean(0),
    "max": lambda vectors: vectors.max(0),
    "cls": lambda vectors: vectors[0],
    "lasttoken": lambda vectors: vectors[-1],
}
_SKIPPED_POSITIONS = 2  # RoBERTa and its kin start counting there.


class Encoder(ABC):
    name: str
    nbytes: int
    is_reranker: bool
    notes: list[str]
    longest: int | None = None
    """The most tokens that it takes, if that is known."""
    pooling: str | None = None
    """One of `POOLINGS`, if the model names it."""

    @abstractmethod
    def tokenizer(self, longest: int) -> Encode | None:
        """None if it comes without one."""

    @abstractmethod
    def run(self, texts: Sequence[Encoded]) -> Iterator[NDArray[Any]]:
        """For each text, a row for each token, or else one vector: its embedding or its scores."""

    def seconds(self) -> float | None:
        """The time of a run, if it ran in its own runtime."""
        return None

    def read_settings(self, folder: Folder, config: dict[str, Any]) -> None:
        """Takes the limit from a config, and the pooling from a sentence model's modules."""
        if isinstance(positions := config.get("max_position_embeddings"), int):
            self.longest = positions - _SKIPPED_POSITIONS
        for kind, module in sentence_modules(files := SideFiles(folder)):
            if kind == "Pooling":
                name, modes = pooling_modes(files, module)
                self.pooling = "+".join(mode.split("_token")[0] for mode in modes)
                if self.pooling not in POOLINGS:
                    raise cannot_run_error(
                        f"{folder.describe(name)} pools by {modes!r:.80}, and nqk compares by one"
                        f" of {', '.join(POOLINGS)}"
                    )
            elif kind not in ("Transformer", "Normalize"):
                self.notes.append(f"The {kind} module of {self.name} was not run.")
