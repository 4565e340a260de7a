"""Describes a safetensors checkpoint, plain or quantized, and its tokenizer to transformers."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from nqk._containers.adapters.base import has_adapter
from nqk._containers.gguf.families import naming
from nqk._containers.gguf.families.records import FAMILIES
from nqk._containers.gguf.families.settings import SettingError, check_sizes
from nqk._containers.safetensors.compressed import find_compressed
from nqk._containers.safetensors.float8 import with_float8_restored
from nqk._containers.safetensors.model import Checkpoint
from nqk._containers.safetensors.model_types import is_block_layer
from nqk._containers.safetensors.names import CONFIG, is_vocabulary
from nqk._errors import CheckpointError, cannot_run_error, config_error, damage_error
from nqk._inference.adapters import KeptAdapter
from nqk._inference.source import Source, Weight
from nqk._inference.tokens import Tokenizer

_SWITCHES = ("return_dict", "output_hidden_states", "output_attentions", "quantization_config")


def folder_source(model: Checkpoint, *, is_encoder: bool = False) -> Source:
    folder = model.folder.describe()
    if (settings := model.config()) is None:
        raise CheckpointError(
            f"{model.folder.describe(CONFIG)} is missing, so nqk cannot run it; name the folder"
            " that `save_pretrained` wrote"
        )
    inner, tensors, notes = naming.text_config(settings), model.tensors, []
    if inner and str(inner["model_type"]) in FAMILIES:
        tensors = [tensor for tensor in tensors if naming.is_of_language_model(tensor.name)]
    else:
        inner = None
    quantization = settings.get("quantization_config")
    if isinstance(quantization, dict) and quantization.get("quant_method") in ("fp8", "fbgemm_fp8"):
        tensors, quantization = with_float8_restored(tensors, settings), None
        notes.append(f"{folder} was run with its float8 weights restored, and exact activations.")
    config = transformers_config(inner or settings, f"{folder}/{CONFIG}", is_encoder=is_encoder)
    found = [t for t in tensors if t.type.is_float], find_compressed(tensors, quantization, folder)
    weights = {m.name: Weight(m.name, m.shape, m.read_floats) for some in found for m in some}
    # Old checkpoints also hold masks and rotary tables, which transformers computes for itself.
    required = {name for name in weights if name.endswith(".weight") and is_block_layer(name)}
    required -= _unused_tensors(required, inner or settings)
    if code := naming.own_code(settings):
        raise CheckpointError(
            f"{folder}/{CONFIG} names the model's own code in auto_map ({code!r:.80}), which nqk"
            f" never runs; if it computes what a stock {config.model_type} does, delete auto_map"
        )
    adapter = None
    if has_adapter(model.folder):
        adapter = KeptAdapter(model, config.model_type, is_multimodal=bool(inner))
        notes.append(f"{folder} was run with its adapter, as transformers loads it.")
    tokenizer = partial(checkpoint_tokenizer, model, getattr(config, "vocab_size", 0))
    return Source(Path(folder), config, weights, required, tokenizer, {}, tuple(notes), adapter)


def _unused_tensors(names: set[str], settings: dict[str, Any]) -> set[str]:
    """The tensors that the model's family is known to store and never read."""
    if (family := FAMILIES.get(settings["model_type"])) is None:
        return set()
    unused = set()
    with suppress(SettingError):
        unused = {p.name for p in family.parts(family.settings(settings)).values() if not p.is_used}
    return {name for name in names if family.is_extra(name) or naming.usual_name(name) in unused}


def _is_switch(key: str) -> bool:
    """Whether a config key says how to run the model. Some fetch code or keep hidden states."""
    return key in _SWITCHES or key.endswith(("_implementation", "_implementation_internal"))


def is_encoder_type(name: object) -> bool:
    """Whether that `model_type` embeds or scores a text. Of T5, the encoder does."""
    if not isinstance(name, str) or name not in transformers.CONFIG_MAPPING:
        return False
    if name in FAMILIES:
        return not FAMILIES[name].is_decoder
    kind = transformers.CONFIG_MAPPING[name]
    is_half = kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_half


def transformers_config(settings: dict[str, Any], place: str, *, is_encoder: bool = False) -> Any:
    """`place` is the file that has the settings, which are a decoder's unless `is_encoder`."""
    name = settings.get("model_type")
    if not isinstance(name, str) or name not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{place}: transformers does not know the model type {name!r}, and nqk runs no code"
            " that comes with a model; a newer transformers may know it"
        )
    kind = transformers.CONFIG_MAPPING[name]
    try:
        check_sizes(settings)
        config = kind.from_dict({k: v for k, v in settings.items() if not _is_switch(k)})
    except SettingError as error:
        raise config_error(f"{place} {error}") from None
    except Exception as error:  # Each config class has checks, and errors, of its own.
        raise config_error(f"transformers refuses {place}: {error}") from None
    if is_encoder:
        return config
    is_masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_masked or not is_causal or getattr(config, "is_encoder_decoder", False):
        raise cannot_run_error(
            f"{place} is of a {name} model; nqk runs only decoders that predict the next token,"
            " and compares text encoders too"
        )
    return config


def checkpoint_tokenizer(model: Checkpoint, embedding_rows: int = 0) -> Tokenizer:
    with model.tokenizer_folder() as folder:
        try:
            return folder_tokenizer(folder, embedding_rows)
        except CheckpointError as error:  # The folder may be a temporary one.
            message = str(error).replace(str(folder), str(model.folder.path))
            raise CheckpointError(message) from error.__cause__


def folder_tokenizer(folder: Path, embedding_rows: int = 0) -> Tokenizer:
    """Many models pad their embedding past the last token."""
    loaded = load_tokenizer(folder)

    def encode(text: str, marked: bool = False, split: bool = True) -> list[int]:
        options = {"add_special_tokens": marked, "split_special_tokens": split}
        return list(loaded.encode(text, verbose=False, **options))

    known, added = set(loaded.get_vocab().values()), loaded.added_tokens_decoder
    special = {*loaded.all_special_ids, *(id for id in added if added[id].special)}
    # Without its files, transformers may build a tokenizer of little but the added tokens.
    if len(known - special - added.keys()) <= 1:
        raise _no_tokenizer(folder)
    plain, marked = encode("a"), encode("a", marked=True)
    first = marked[0] if marked[: len(plain)] != plain else None
    unused = set(range(embedding_rows)) - known
    named = loaded.chat_template
    named = named if isinstance(named, dict) else {"default": named}
    spellings = {added[id].content: id for id in special & added.keys()}
    return Tokenizer(
        encode,
        first,
        frozenset(special | unused),
        template=named.get("default"),
        spellings=spellings,
        marks=loaded.special_tokens_map,
        tool_template=named.get("tool_use"),
        encode_special=partial(encode, split=False),
    )


def _no_tokenizer(folder: Path) -> CheckpointError:
    return CheckpointError(f"{folder} has no tokenizer; copy the model's tokenizer.json into it")


def load_tokenizer(folder: Path) -> Any:
    if not any(is_vocabulary(path.name) for path in folder.iterdir()):
        raise _no_tokenizer(folder)
    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, split_special_tokens=True
        )
    except Exception as error:  # The tokenizers library raises Exception itself.
        cause = " ".join(str(error).split())
        refusal: Callable[[str], CheckpointError] = damage_error
        if "trust_remote_code" in cause:
            cause = "it needs the checkpoint's own code, which nqk never runs"
            refusal = cannot_run_error
        elif isinstance(error, ImportError) or "install" in cause:
            refusal, cause = CheckpointError, f"{cause}; install the package that it needs"
        elif isinstance(error, json.JSONDecodeError):
            cause = f"one of its files is not valid JSON ({cause})"
        raise refusal(f"{folder} has a tokenizer that does not load: {cause}") from error
