"""Refuses a checkpoint with a missing, misnamed or misshapen tensor, or a damaged tokenizer."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nqk._containers.safetensors import model_types
from nqk._containers.safetensors.model import Checkpoint
from nqk._containers.safetensors.model_types import HEAD, IN_A_BLOCK
from nqk._errors import CheckpointError, config_error
from nqk._model.completeness import Stack, absent_blocks, absent_layers, refuse_missing, stacks_of
from nqk._model.reading import read_json

_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
_DECODER_COUNT_KEYS = ("num_decoder_layers", "decoder_layers")
_OTHER_NAMING = re.compile(r"\.(attention\.wq|base_layer)\.weight$")
_USUAL_CLASS = re.compile(r"(Model|LM|Classification|Answering|Generation|Training)'")
_LANGUAGE_STACK = re.compile(r"((model|language_model|backbone)\.)+layers\.|transformer\.h\.")
_SHAPES = {
    "embed_tokens.weight": ("vocab_size", "hidden_size"),
    "lm_head.weight": ("vocab_size", "hidden_size"),
    "layers.0.mlp.down_proj.weight": ("hidden_size", "intermediate_size"),
}
_HEAD_KEYS = "num_attention_heads", "num_key_value_heads", "head_dim"
_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"


def check_contents(model: Checkpoint, model_type: str) -> None:
    """Refuses a config that the tensors contradict, and a tokenizer file that is not JSON."""
    folder, config = model.folder, model.config() or {}
    sizes = config.get("text_config") or config
    is_usual = model_type in model_types.ENDS_IN_A_NORM | model_types.MULTIMODAL
    heads = {} if config.get("auto_map") else _attention_lengths(sizes, model_type)
    for tensor in model.tensors if is_usual else ():
        name = re.sub(r"^((language_)?model\.)*", "", tensor.name)
        if own := heads.get(re.sub(r"^layers\.\d+\.self_attn\.", "", name)):
            axis, length = own
            if len(tensor.shape) == 2 and tensor.shape[axis] != length:
                given = ", ".join(f"{key} to {sizes[key]}" for key in _HEAD_KEYS if sizes.get(key))
                raise config_error(
                    f"{folder.describe('config.json')} sets {given}, and {tensor.name} has shape"
                    f" {tensor.shape}, where they call for {length} {('rows', 'columns')[axis]}"
                )
        for key, length in zip(_SHAPES.get(name, ()), tensor.shape, strict=False):
            if sizes.get(key) not in (None, length):
                raise config_error(
                    f"{folder.describe('config.json')} sets {key} to {sizes[key]}, and"
                    f" {tensor.name} has shape {tensor.shape}"
                )
    for name in filter(folder.has, _TOKENIZER_FILES):
        if folder.file(name).location:  # A dry run fetches none from the hub.
            read_json(folder.fetch(name))


def _attention_lengths(sizes: Mapping[str, Any], model_type: str) -> dict[str, tuple[int, int]]:
    """An axis and its length for each attention matrix, where the config leaves no doubt."""
    queries, keys, size = map(sizes.get, _HEAD_KEYS)
    if not queries or model_type in model_types.OTHER_HEADS or sizes.get("per_layer_config"):
        return {}
    if not size and model_type not in model_types.OWN_HEAD_SIZE:
        size = sizes.get("hidden_size", 0) // queries
    lengths = {"o_proj.weight": (1, queries * size)} if size else {}
    if size and keys:
        lengths["k_proj.weight"] = 0, keys * size
        lengths["qkv_proj.weight"] = 0, (queries + 2 * keys) * size
    return lengths


def check_checkpoint(place: str, names: Sequence[str], config: Mapping[str, Any]) -> None:
    """`names` are those of a transformers model's tensors."""
    model_type, classes = str(config.get("model_type")), str(config.get("architectures") or "")
    stacks = stacks_of(names, IN_A_BLOCK)
    has_own_code = config.get("auto_map") or (classes and not _USUAL_CLASS.search(classes))
    if model_type not in model_types.MODEL_TYPES - model_types.MULTIMODAL or has_own_code:
        _refuse_names(place, [name for name in names if name.startswith("base_model.model.")])
        refuse_missing(place, list(_absent_from_any_model(stacks, config)))
        return
    if not (count := _count(config, _COUNT_KEYS)):
        return
    main = max(stacks, key=lambda stem: sum(map(len, stacks[stem].values())), default="layers.")
    bases = "|".join((*model_types.BASE_PREFIXES, re.escape(model_type), "deberta"))
    usual = re.compile(rf"(?P<base>({bases})\.)?((encoder|decoder|transformer)\.)?(\w+\.0\.)?\w+\.")
    if not (naming := usual.fullmatch(main)):
        _refuse_names(place, [name for name in names if name.startswith(main)])
    _refuse_names(place, list(filter(_OTHER_NAMING.search, names)))
    pair = [main.replace(a, b) for a, b in (("encoder.", "decoder."), ("decoder.", "encoder."))]
    stems = {main, *(stem for stem in pair if stem in stacks or "Generation" in classes)}
    stacks = {stem: stacks.get(stem, {}) for stem in sorted(stems)}
    missing = list(absent_layers(stacks, of_any=True))
    for stem, stack in stacks.items() if model_type != "albert" else ():  # Its blocks are shared.
        own = _count(config, _DECODER_COUNT_KEYS) if "decoder." in stem else 0
        missing += absent_blocks(stem, stack, own or count)
    outer = [name for name in names if not IN_A_BLOCK.search(name)]
    is_tied = config.get("tie_word_embeddings", model_type not in model_types.UNTIED_BY_DEFAULT)
    has_head = any(map(HEAD.search, outer))
    # Sentence models and draft models are saved as a bare base model, under a class with a head.
    if naming and naming["base"] and "CausalLM" in classes and not (is_tied or has_head):
        missing.append("lm_head.weight")
    if not any(re.search("embed|wte|shared", name) for name in outer) and not (
        is_tied and has_head
    ):
        missing.append("the token embedding")
    has_norms = any("norm" in name for name in names)
    if model_type in model_types.ENDS_IN_A_NORM and has_norms:
        missing += [] if any(re.search("norm|ln_f", name) for name in outer) else ["the last norm"]
    refuse_missing(place, missing)


def _absent_from_any_model(stacks: Mapping[str, Stack], config: Mapping[str, Any]) -> Iterator[str]:
    """The count is surely that of a language model's stack, or of one that ends at it."""
    inner = config.get("text_config")
    count = _count(inner if isinstance(inner, dict) else config, ["num_hidden_layers"])
    if str(config.get("model_type")) not in model_types.COUNTS_BLOCKS_TWICE:
        for stem, stack in stacks.items():
            if _LANGUAGE_STACK.fullmatch(stem) or max(stack) == count - 1:
                yield from absent_blocks(stem, stack, count)


def _count(config: Mapping[str, Any], keys: Iterable[str]) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int), 0)


def _refuse_names(place: str, odd: Sequence[str]) -> None:
    if odd:
        raise CheckpointError(
            f"{place} has tensor names such as {odd[0]}, which transformers does not load into the"
            " model of its config; merge any adapter, and save the model with `save_pretrained`"
        )
