"""Describes a safetensors checkpoint, plain or quantized, to transformers."""

from functools import partial
from pathlib import Path
from typing import Any

import transformers

from nqk._architectures.checkpoints import is_block_layer
from nqk._files.errors import CheckpointError
from nqk._files.safetensors.compressed import find_compressed
from nqk._files.safetensors.model import Checkpoint
from nqk._files.safetensors.names import ADAPTER_CONFIG, CONFIG
from nqk._inference.folder_tokenizer import folder_tokenizer
from nqk._inference.source import Source, Weight


def folder_source(model: Checkpoint) -> Source:
    folder = model.folder.describe()
    if (settings := model.config()) is None:
        raise CheckpointError(f"{model.folder.describe(CONFIG)} is missing, so nqk cannot run it")
    quantization = settings.pop("quantization_config", None)
    config, tensors = _config(settings, folder), model.tensors
    found = [t for t in tensors if t.type.is_float], find_compressed(tensors, quantization, folder)
    weights = {m.name: Weight(m.name, m.shape, m.read_floats) for some in found for m in some}
    # Old checkpoints also hold masks and rotary tables, which transformers computes for itself.
    required = {name for name in weights if name.endswith(".weight") and is_block_layer(name)}
    notes = []
    if settings.get("auto_map"):
        notes.append(f"{folder} was run as transformers' {config.model_type}, not by its own code.")
    if model.folder.has(ADAPTER_CONFIG):
        notes.append(f"{folder} was run without its adapter.")
    tokenizer = partial(folder_tokenizer, model.folder.path, getattr(config, "vocab_size", 0))
    return Source(Path(folder), config, weights, required, tokenizer, notes=tuple(notes))


def _is_switch(key: str) -> bool:
    """These say how to run a model, not what it is. Some would fetch code, or keep every stream."""
    return key in ("return_dict", "output_hidden_states", "output_attentions") or key.endswith(
        ("_implementation", "_implementation_internal")
    )


def _config(settings: dict[str, Any], folder: str) -> Any:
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
        raise CheckpointError(f"transformers refuses {folder}/{CONFIG}: {error}") from None
    is_masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_masked or not is_causal or getattr(config, "is_encoder_decoder", False):
        raise CheckpointError(
            f"{folder} is a {name} model; nqk runs only decoders that predict the next token"
        )
    return config
