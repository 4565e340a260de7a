"""An encoder in ONNX Runtime."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nqk._containers.gguf.from_checkpoint.side_files import SideFiles
from nqk._containers.onnx_folders.model import Export
from nqk._containers.onnx_folders.names import home_of
from nqk._containers.safetensors.names import CONFIG
from nqk._errors import CheckpointError, keyword
from nqk._inference.encoders.encoder import Encoder
from nqk._inference.encoders.tokens import TOKENIZER, Encode, Encoded, encode_with, read_tokenizer
from nqk._inference.onnx_session import Session

_FROM_TEXT = "input_ids", "attention_mask", "token_type_ids", "position_ids"
_TOKEN_VECTORS = "last_hidden_state", "token_embeddings"
_NARROWEST_EMBEDDING = 16


class OnnxEncoder(Encoder):
    def __init__(self, name: str, export: Export) -> None:
        self.name, self.notes, self._export = name, [*export.notes], export
        self._session = session = Session(name, export)
        self.nbytes = sum(file.size for file in export.files)
        for other in (given for given in session.inputs if given not in _FROM_TEXT):
            raise self._no_encoder(f"takes {other}, which a text does not give")
        # Tokens' vectors come first, since any kind of file has them.
        self._output = min(session.outputs, key=lambda output: output not in _TOKEN_VECTORS)
        trial = self._run(Encoded([0] * 4, [0] * 4))
        is_narrow = trial.ndim == 1 and trial.size < _NARROWEST_EMBEDDING
        self.is_reranker = self._output == "logits" or is_narrow
        if trial.ndim > (1 if self.is_reranker else 2) or trial.dtype.kind != "f":
            raise self._no_encoder(f"gives {self._output} of the shape {trial.shape} for 4 tokens")
        if (home := home_of(export.folder, export.names[0])) is not None:
            self.read_settings(export.folder, SideFiles(export.folder).json(home + CONFIG))

    def _no_encoder(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} {cause}, so it is no text encoder; pass arrays with {keyword('inputs')}"
        )

    def tokenizer(self, longest: int) -> Encode | None:
        files = SideFiles(self._export.folder)
        if (home := home_of(files.folder, self._export.names[0], TOKENIZER)) is None:
            return None
        if self._export.path.is_file():  # It may be another model's.
            self.notes.append(f"The tokenizer is {files.folder.describe(home + TOKENIZER)}.")
        config = files.json(f"{home}tokenizer_config.json")
        return encode_with(read_tokenizer(files, home), config, longest)

    def _run(self, text: Encoded) -> NDArray[Any]:
        session, count = self._session, len(text.ids)
        given = dict(
            zip(_FROM_TEXT, (text.ids, [1] * count, text.types, range(count)), strict=True)
        )
        feed = {name: np.array([given[name]], session.dtype_of(name)) for name in session.inputs}
        return np.asarray(np.atleast_2d(session.run(feed)[self._output])[0])

    def run(self, texts: Sequence[Encoded]) -> Iterator[NDArray[Any]]:
        return map(self._run, texts)

    def seconds(self) -> float:
        return self._session.seconds()
