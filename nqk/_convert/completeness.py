"""Refuses a model that no loader would take whole: one with a missing or a misnamed tensor."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nqk._architectures import checkpoints, gguf
from nqk._architectures.checkpoints import EMBEDDING, HEAD, IN_A_BLOCK
from nqk._files.errors import CheckpointError, some_of
from nqk._files.gguf.cursor import to_bytes
from nqk._files.gguf.metadata import first_string
from nqk._files.gguf.model import GgufModel

# By general.type or general.architecture. No preset would convert any of their tensors.
_NOT_MODELS = {
    "imatrix": "an importance matrix, not a model; name the model, and pass this with --imatrix",
    "adapter": "an adapter, not a model; merge it into its model with llama-export-lora first",
    "controlvector": "a control vector, not a model",
}
_IN_A_GGUF_BLOCK = re.compile(r"(?:^|\.)blk\.(\d{1,9})\.")
_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
_DECODER_COUNT_KEYS = ("num_decoder_layers", "decoder_layers")
_OTHER_NAMING = re.compile(r"\.(attention\.wq|base_layer)\.weight$")
_MOST_BLOCKS = 100_000

_Stack = dict[int, set[str]]
"""What follows the number in the names of each block's weights."""


def check_gguf(model: GgufModel) -> None:
    for key in ("general.type", "general.architecture"):
        if kind := _NOT_MODELS.get(first_string(model.metadata, key) or ""):
            raise CheckpointError(f"{model.path} is {kind}")
    if not (names := [tensor.name for tensor in model.tensors]):
        raise CheckpointError(f"{model.path} holds no tensors")
    limit = gguf.longest_name(model.architecture)
    for name in (name for name in names if len(to_bytes(name)) > limit):
        raise CheckpointError(
            f"{model.path}: the tensor name {name} has {len(to_bytes(name))} bytes, and its loaders"
            f" take {limit} at most"
        )
    if not (count := model.setting("block_count")):
        return
    is_known, stacks = model.architecture in gguf.RUN_BY_LLAMA_CPP, _stacks(names, _IN_A_GGUF_BLOCK)
    missing = ["token_embd.weight"] if is_known and "token_embd.weight" not in names else []
    if is_known and model.architecture != "deci":
        # Blocks that predict further tokens are counted, and may be left out.
        needed = count - (model.setting("nextn_predict_layers") or 0)
        if model.architecture != "wavtokenizer-dec":
            stem = "enc.blk." if model.architecture.startswith("t5") else "blk."
            missing += _absent_blocks(stem, stacks.get(stem, {}), needed)
    if is_known and model.architecture not in gguf.UNEVEN:
        missing += filter(gguf.CORE_LAYER.search, _absent_layers(stacks))
    if model.architecture in gguf.PLAIN_DECODERS and "output_norm.weight" not in names:
        missing.append("output_norm.weight")
    _refuse_missing(model.path, missing)


def check_checkpoint(place: str, names: Sequence[str], config: Mapping[str, Any]) -> None:
    """`names` are those of a transformers model's tensors. Little is known of an unlisted type."""
    model_type, stacks = config.get("model_type"), _stacks(names, IN_A_BLOCK)
    if not (isinstance(model_type, str) and model_type in checkpoints.MODEL_TYPES):
        inner = config.get("text_config")
        count = _count(inner if isinstance(inner, dict) else config, ["num_hidden_layers"])
        every: _Stack = {number: set() for stack in stacks.values() for number in stack}
        if 2 * len(every) >= count:  # With fewer, its blocks are shared or have other names.
            _refuse_missing(place, _absent_blocks("block ", every, count))
        return
    if not stacks or not _count(config, _COUNT_KEYS):
        return
    main = max(stacks, key=lambda stem: sum(map(len, stacks[stem].values())))
    bases = "|".join((*checkpoints.BASE_PREFIXES, re.escape(model_type), "deberta"))
    usual = re.compile(rf"(({bases})\.)?((encoder|decoder|transformer)\.)?(\w+\.0\.)?\w+\.")
    odd = [name for name in names if _OTHER_NAMING.search(name)]
    if odd or not usual.fullmatch(main):
        example = odd[0] if odd else next(name for name in names if name.startswith(main))
        raise CheckpointError(
            f"{place} has tensor names such as {example}, which transformers does not load into a"
            f" {model_type} model; save the model with its `save_pretrained`"
        )
    stacks = {stem: stack for stem, stack in stacks.items() if stem == main or "coder." in stem}
    missing = list(_absent_layers(stacks))
    for stem, stack in stacks.items() if model_type != "albert" else ():  # Its blocks are shared.
        keys = (*_DECODER_COUNT_KEYS, *_COUNT_KEYS) if "decoder." in stem else _COUNT_KEYS
        missing += _absent_blocks(stem, stack, _count(config, keys))
    outer = [name for name in names if not IN_A_BLOCK.search(name)]
    has_head, is_untied = any(map(HEAD.search, outer)), config.get("tie_word_embeddings") is False
    if is_untied and not has_head and "CausalLM" in str(config.get("architectures")):
        missing.append("lm_head.weight")
    if not any(map(EMBEDDING.search, outer)) and (is_untied or not has_head):
        missing += [] if any("embed" in name for name in outer) else ["the token embedding"]
    _refuse_missing(place, missing)


def _count(config: Mapping[str, Any], keys: Iterable[str]) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int), 0)


def _stacks(names: Iterable[str], pattern: re.Pattern[str]) -> dict[str, _Stack]:
    """By what comes before the number, such as `model.layers.`."""
    stacks: dict[str, _Stack] = {}
    for name in names:
        if (match := pattern.search(name)) and len(match[1]) < 10:
            block = stacks.setdefault(name[: match.start(1)], {}).setdefault(int(match[1]), set())
            if name.endswith(".weight") and not EMBEDDING.search(name):
                block.add(name[match.end() :])
    return stacks


def _absent_blocks(stem: str, stack: _Stack, count: int) -> list[str]:
    return [f"{stem}{number}" for number in range(min(count, _MOST_BLOCKS)) if number not in stack]


def _absent_layers(stacks: Mapping[str, _Stack]) -> Iterator[str]:
    """What a block lacks of the commonest kind, where it has nothing of its own in their place."""
    for stem, stack in stacks.items():
        kinds = Counter(map(frozenset, stack.values()))
        commonest = max(kinds, key=lambda kind: (kinds[kind], len(kind)))
        for number, block in sorted(stack.items()):
            lacking = sorted(commonest - block) if block < commonest else []
            # In some encoders, the embedding's norm serves the first block.
            is_excused = number == 0 and lacking == ["attn_norm.weight"]
            yield from () if is_excused else (f"{stem}{number}.{name}" for name in lacking)


def _refuse_missing(place: object, missing: Sequence[str]) -> None:
    if missing:
        raise CheckpointError(
            f"{place} is not a whole model: its settings or its other blocks call for"
            f" {some_of(missing)}, which it lacks"
        )
