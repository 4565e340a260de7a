"""An encoder's checkpoint or GGUF file, run by transformers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray

from nqk._containers.gguf.families.encoders import ENCODERS, POOLINGS
from nqk._containers.gguf.from_checkpoint.side_files import SideFiles
from nqk._containers.gguf.model import GgufModel
from nqk._containers.safetensors.model import Checkpoint
from nqk._errors import CheckpointError, cannot_run_error, keyword
from nqk._inference.encoders.encoder import Encoder
from nqk._inference.encoders.tokens import (
    TOKENIZER,
    Encode,
    Encoded,
    encode_as_gguf,
    encode_with,
    read_tokenizer,
)
from nqk._inference.folder_source import folder_source, is_encoder_type, load_tokenizer
from nqk._inference.gguf_source import gguf_encoder_source
from nqk._inference.model import StreamedModel, borrowed_torch
from nqk._inference.source import Source, Weight
from nqk._model.tensors import Model


def is_encoder(model: Model) -> bool:
    if isinstance(model, GgufModel):
        return model.architecture in (family.architecture for family in ENCODERS)
    return isinstance(model, Checkpoint) and is_encoder_type(
        (model.config() or {}).get("model_type")
    )


class _WholeEncoder(StreamedModel):
    """It has no head for tokens, and is read all at once."""

    def __init__(self, model: Model, source: Source) -> None:
        self.is_reranker = "ForSequenceClassification" in str(source.config.architectures)
        is_t5 = source.config.model_type in (f.model_type for f in ENCODERS if "t5" in f.model_type)
        task = "ForTextEncoding" if is_t5 else "ForSequenceClassification" * self.is_reranker
        if is_t5 and self.is_reranker:
            raise cannot_run_error(
                f"{source.path} scores with T5's decoder, which nqk does not run"
            )
        super().__init__(model, replace(source, auto_class=f"AutoModel{task}"))

    def _find_blocks(self) -> list[Any]:
        return []

    def _match_weights(self) -> dict[str, Weight]:
        """An embedding uses no pooler. A checkpoint with a head has a prefix on all other names."""
        if not self.is_reranker and isinstance(getattr(self.body, "pooler", None), torch.nn.Module):
            self.body.pooler = None
        prefix, weights = f"{self.network.base_model_prefix}.", self.source.weights
        bare = {name.removeprefix(prefix): weight for name, weight in weights.items()}
        self.source = replace(self.source, weights=bare | {**weights})
        return super()._match_weights()


class TorchEncoder(Encoder):
    def __init__(self, name: str, model: Model) -> None:
        if not is_encoder(model):
            raise CheckpointError(
                f"{name} is not a text encoder that nqk runs, so it cannot be compared with one, or"
                f" with ONNX; compare ONNX files alone with {keyword('inputs')}, and a decoder with"
                " its GGUF or safetensors copies"
            )
        self.name, self._model = name, model.downloaded(None)
        with borrowed_torch():
            if isinstance(model := self._model, Checkpoint):
                source = folder_source(model, is_encoder=True)
                self.notes = [*model.folder.notes, *source.notes]
                self.read_settings(model.folder, source.config.to_dict())
            else:
                assert isinstance(model, GgufModel)
                source, self.notes = gguf_encoder_source(model), []
                self.longest, number = map(model.setting, ("context_length", "pooling_type"))
                self.pooling = next((name for name in POOLINGS if POOLINGS[name] == number), None)
            self._whole = _WholeEncoder(model, source)
        self.is_reranker, self.nbytes = self._whole.is_reranker, sum(f.size for f in model.files)
        if "ForConditionalGeneration" in str(source.config.architectures):
            self.notes.append(f"Only the encoder of {name} was run.")

    def tokenizer(self, longest: int) -> Encode:
        if isinstance(model := self._model, GgufModel):
            return encode_as_gguf(model.metadata, model.path, longest)
        assert isinstance(model, Checkpoint)
        files = SideFiles(model.folder)
        with model.tokenizer_folder() as folder, borrowed_torch():
            if files.has(TOKENIZER):
                built = read_tokenizer(files)
            elif not (built := getattr(load_tokenizer(folder), "backend_tokenizer", None)):
                raise CheckpointError(f"{self.name} has no {TOKENIZER}; copy one into it")
        return encode_with(built, files.json("tokenizer_config.json"), longest)

    def run(self, texts: Sequence[Encoded]) -> Iterator[NDArray[Any]]:
        whole = self._whole
        # llama.cpp gives every token the first type.
        has_types = isinstance(self._model, Checkpoint) and (
            getattr(whole.network.config, "type_vocab_size", 0) > 1
        )
        with borrowed_torch(), whole.streaming(), whole.rounding_activations():
            for ids, types in texts:
                whole.check_tokens(tokens := torch.tensor([ids]))
                more = {"token_type_ids": torch.tensor([types])} if has_types else {}
                try:
                    output = whole.network(input_ids=tokens, **more)[0][0]
                except (IndexError, RuntimeError) as error:  # It may take fewer positions.
                    raise CheckpointError(
                        f"{self.name} fails on a text of {len(ids):,} tokens: {error!s:.300}; lower"
                        f" {keyword('context')}"
                    ) from None
                yield output.numpy()
