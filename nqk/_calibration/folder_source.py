"""Describes a safetensors checkpoint, plain or quantized, to transformers."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import transformers

import nqk
from nqk._calibration.folder_tokenizer import folder_tokenizer
from nqk._calibration.source import Floats, Source, Weight
from nqk._files.errors import CheckpointError
from nqk._files.safetensors.compressed import find_compressed
from nqk._files.safetensors.config import CONFIG, read_any_config
from nqk._files.safetensors.selection import is_block_layer
from nqk._files.tensors import StoredTensor


def folder_source(folder: Path, tensors: Sequence[StoredTensor]) -> Source:
    if (settings := read_any_config(folder)) is None:
        raise CheckpointError(f"{folder / CONFIG} is missing, so nqk cannot run the model")
    compressed = find_compressed(tensors, settings.pop("quantization_config", None), folder)
    weights = {
        t.name: Weight(t.name, t.shape, partial(_read_plain, t))
        for t in tensors
        if t.dtype is not None
    }
    weights |= {m.name: Weight(m.name, m.shape, m.read) for m in compressed}
    # Old checkpoints also hold masks and rotary tables, which transformers computes for itself.
    required = {name for name in weights if name.endswith(".weight") and is_block_layer(name)}
    files = [folder / CONFIG, *dict.fromkeys(tensor.path for tensor in tensors)]
    tokenizer = partial(folder_tokenizer, folder)
    return Source(folder, files, _config(settings, folder), weights, required, tokenizer)


def _read_plain(tensor: StoredTensor, out: Floats) -> None:
    for start, run in tensor.runs():
        nqk.cast(run, "float32", out=out.reshape(-1)[start : start + len(run)])


def _is_switch(key: str) -> bool:
    """These say how to run a model, not what it is. Some would fetch code, or keep every stream."""
    return key in ("return_dict", "output_hidden_states", "output_attentions") or key.endswith(
        ("_implementation", "_implementation_internal")
    )


def _config(settings: dict[str, Any], folder: Path) -> Any:
    name = settings.get("model_type")
    if not isinstance(name, str) or name not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{folder}: transformers does not know the model type {name!r}, and nqk runs no code"
            " that comes with a model"
        )
    kind = transformers.CONFIG_MAPPING[name]
    try:
        config = kind.from_dict({k: v for k, v in settings.items() if not _is_switch(k)})
    except Exception as error:  # Each config class has checks, and errors, of its own.
        raise CheckpointError(f"transformers refuses {folder / CONFIG}: {error}") from None
    is_masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_masked or not is_causal or getattr(config, "is_encoder_decoder", False):
        raise CheckpointError(
            f"{folder} is a {name} model; nqk runs only decoders that predict the next token"
        )
    return config
