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
from nqk._files.gguf.model import GgufModel, layer_of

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
_USUAL_CLASS = re.compile(r"(Model|LM|Classification|Answering|Generation|Training)'")
_LANGUAGE_STACK = re.compile(r"((model|language_model|backbone)\.)+layers\.|transformer\.h\.")
_MOST_BLOCKS = 100_000

_Stack = dict[int, set[str]]
"""What follows the number in the names of each block's weights and biases."""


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
    # Blocks that predict further tokens are counted, have other layers, and may be left out.
    needed = count - (model.setting("nextn_predict_layers") or 0)
    names = [name for name in names if not needed <= layer_of(name) < count]
    architecture, stacks = model.architecture, _stacks(names, _IN_A_GGUF_BLOCK)
    stem = "enc.blk." if architecture.startswith("t5") else "blk."
    is_known, missing = architecture in gguf.RUN_BY_LLAMA_CPP, []
    if architecture not in ("deci", "wavtokenizer-dec") and (is_known or stem in stacks):
        missing += _absent_blocks(stem, stacks.get(stem, {}), needed)
    if is_known and architecture not in gguf.UNEVEN:
        missing += filter(gguf.CORE_LAYER.search, _absent_layers(stacks, of_any=False))
    outer = ["token_embd.weight"] if is_known else []
    if architecture in gguf.PLAIN_DECODERS:
        outer.append("output_norm.weight")
        for number, block in stacks.get(stem, {}).items():
            absent = (way for way in ("up", "down") if not any(f"_{way}" in n for n in block))
            missing += (f"{stem}{number}.ffn_{way}.weight" for way in absent)
    _refuse_missing(model.path, [*missing, *(name for name in outer if name not in names)])


def check_checkpoint(place: str, names: Sequence[str], config: Mapping[str, Any]) -> None:
    """`names` are those of a transformers model's tensors."""
    model_type, classes = str(config.get("model_type")), str(config.get("architectures") or "")
    stacks = _stacks(names, IN_A_BLOCK)
    has_own_code = config.get("auto_map") or (classes and not _USUAL_CLASS.search(classes))
    if model_type not in checkpoints.MODEL_TYPES - checkpoints.MULTIMODAL or has_own_code:
        _refuse_names(place, [name for name in names if name.startswith("base_model.model.")])
        _refuse_missing(place, list(_absent_from_any_model(stacks, config)))
        return
    if not (count := _count(config, _COUNT_KEYS)):
        return
    main = max(stacks, key=lambda stem: sum(map(len, stacks[stem].values())), default="layers.")
    bases = "|".join((*checkpoints.BASE_PREFIXES, re.escape(model_type), "deberta"))
    usual = re.compile(rf"(?P<base>({bases})\.)?((encoder|decoder|transformer)\.)?(\w+\.0\.)?\w+\.")
    if not (naming := usual.fullmatch(main)):
        _refuse_names(place, [name for name in names if name.startswith(main)])
    _refuse_names(place, list(filter(_OTHER_NAMING.search, names)))
    pair = [main.replace(a, b) for a, b in (("encoder.", "decoder."), ("decoder.", "encoder."))]
    stems = {main, *(stem for stem in pair if stem in stacks or "Generation" in classes)}
    stacks = {stem: stacks.get(stem, {}) for stem in sorted(stems)}
    missing = list(_absent_layers(stacks, of_any=True))
    for stem, stack in stacks.items() if model_type != "albert" else ():  # Its blocks are shared.
        own = _count(config, _DECODER_COUNT_KEYS) if "decoder." in stem else 0
        missing += _absent_blocks(stem, stack, own or count)
    outer = [name for name in names if not IN_A_BLOCK.search(name)]
    is_tied = config.get("tie_word_embeddings", model_type not in checkpoints.UNTIED_BY_DEFAULT)
    has_head = any(map(HEAD.search, outer))
    # Sentence models and draft models are saved as a bare base model, under a class with a head.
    if naming and naming["base"] and "CausalLM" in classes and not (is_tied or has_head):
        missing.append("lm_head.weight")
    if not any(re.search("embed|wte|shared", name) for name in outer) and not (
        is_tied and has_head
    ):
        missing.append("the token embedding")
    has_norms = any("norm" in name for name in names)
    if model_type in checkpoints.ENDS_IN_A_NORM and has_norms:
        missing += [] if any(re.search("norm|ln_f", name) for name in outer) else ["the last norm"]
    _refuse_missing(place, missing)


def _absent_from_any_model(
    stacks: Mapping[str, _Stack], config: Mapping[str, Any]
) -> Iterator[str]:
    """The count is surely that of a language model's stack, or of one that ends at it."""
    inner = config.get("text_config")
    count = _count(inner if isinstance(inner, dict) else config, ["num_hidden_layers"])
    if str(config.get("model_type")) not in checkpoints.COUNTS_BLOCKS_TWICE:
        for stem, stack in stacks.items():
            if _LANGUAGE_STACK.fullmatch(stem) or max(stack) == count - 1:
                yield from _absent_blocks(stem, stack, count)


def _count(config: Mapping[str, Any], keys: Iterable[str]) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int), 0)


def _stacks(names: Iterable[str], pattern: re.Pattern[str]) -> dict[str, _Stack]:
    """By what comes before the number, such as `model.layers.`."""
    stacks: dict[str, _Stack] = {}
    for name in names:
        if (match := pattern.search(name)) and len(match[1]) < 10:
            block = stacks.setdefault(name[: match.start(1)], {}).setdefault(int(match[1]), set())
            if name.endswith((".weight", ".bias")) and not EMBEDDING.search(name):
                block.add(name[match.end() :])
    return stacks


def _absent_blocks(stem: str, stack: _Stack, count: int) -> list[str]:
    return [f"{stem}{number}" for number in range(min(count, _MOST_BLOCKS)) if number not in stack]


def _absent_layers(stacks: Mapping[str, _Stack], *, of_any: bool) -> Iterator[str]:
    """What a block lacks `of_any` other, or of the commonest kind, and has nothing in place of."""
    for stem, stack in stacks.items():
        counts = Counter(map(frozenset, stack.values()))
        kinds = sorted(counts, key=lambda kind: (counts[kind], len(kind)), reverse=True)
        for number, block in sorted(stack.items()):
            fuller = next((kind for kind in kinds[: None if of_any else 1] if block < kind), block)
            # In some encoders, the embedding's norm serves the first block.
            excused = {"attn_norm.weight", "attn_norm.bias"} if number == 0 else set()
            yield from (f"{stem}{number}.{name}" for name in sorted(fuller - block - excused))


def _refuse_names(place: str, odd: Sequence[str]) -> None:
    if odd:
        raise CheckpointError(
            f"{place} has tensor names such as {odd[0]}, which transformers does not load into the"
            " model of its config; merge any adapter, and save the model with `save_pretrained`"
        )


def _refuse_missing(place: object, missing: Sequence[str]) -> None:
    if missing:
        raise CheckpointError(
            f"{place} is not a whole model: its settings or its other blocks call for"
            f" {some_of(list(dict.fromkeys(missing)))}, which it lacks"
        )
