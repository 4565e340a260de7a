"""How a sentence model turns its tokens' vectors into one, and how a reranker scores them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from nqk._containers.gguf.families.encoders import POOLINGS
from nqk._containers.gguf.families.naming import has_other_head
from nqk._containers.gguf.families.parts import Settings
from nqk._containers.gguf.families.settings import Values, positive, unsupported
from nqk._containers.gguf.from_checkpoint.computed import Joined
from nqk._containers.gguf.from_checkpoint.side_files import SideFiles
from nqk._containers.safetensors.names import CONFIG, SENTENCE_MODULES
from nqk._errors import WRITE_SAFETENSORS, CheckpointError
from nqk._model.folders import is_within_folder
from nqk._model.tensors import StoredTensor

_HELD = ("Transformer", "Pooling", "Normalize")  # llama.cpp's programs normalize by default.
_OLD_PREFIX = "pooling_mode_"

RANK, LABELS = 4, "classifier.output_labels"
_ANSWERS = ["yes", "no"]
_RERANKER = re.compile(r"(?i)qwen3[-_ ]?reranker")
_TITLE_OR_BASE = re.compile(r"(?m)^# .*|^base_model:\s*(?:- )?.*")
# The prompt that Qwen3-Reranker was trained on. llama-server fills in the two fields.
_RERANKER_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and"
    ' the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer"
    " the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def output_keys(files: SideFiles, config: Values, s: Settings) -> dict[str, Any]:
    """The keys that say what the model gives, if not tokens. Refuses a head that GGUF lacks."""
    is_reranker = _is_qwen3_reranker(files, config)
    if pooling := _pooling_type(files, is_reranker=is_reranker):
        return {"pooling_type": pooling}
    if s.family.classifier and "ForSequenceClassification" in str(config.get("architectures")):
        return {"pooling_type": RANK, LABELS: _labels(config), **s.family.classifier_keys(s)}
    if has_other_head(config):
        raise CheckpointError(
            f"{files.folder.describe(CONFIG)} sets architectures to"
            f" {config['architectures']!r:.80}, and nqk writes no such head to GGUF;"
            f" {WRITE_SAFETENSORS}"
        )
    if is_reranker:
        return {"pooling_type": RANK, LABELS: _ANSWERS}
    # The mean is sentence-transformers' default.
    return {} if s.family.is_decoder else {"pooling_type": POOLINGS["mean"]}


def _labels(config: Values) -> list[str]:
    """A classifier's labels, with transformers' defaults. Raises SettingError."""
    named = config.get("id2label") or {}
    is_whole = isinstance(named, dict) and named.keys() == {*map(str, range(len(named)))}
    if not (is_whole and all(isinstance(n, str) and n.isprintable() for n in named.values())):
        raise unsupported("id2label", named, "which is not a line of text for each label from 0 on")
    count = positive("num_labels", config.get("num_labels", len(named) or 2))
    if count == len(named):
        return [named[str(number)] for number in range(count)]
    return [f"LABEL_{number}" for number in range(count)]


def _is_qwen3_reranker(files: SideFiles, config: Values) -> bool:
    """Recognises Qwen3's reranker by name, since its config and tensors are any Qwen3's."""
    if config.get("model_type") != "qwen3":
        return False
    card = files.data("README.md") if files.has("README.md") else b""
    lines = _TITLE_OR_BASE.findall(card.replace(b"\0", b"").decode(errors="ignore"))[:2]
    names = files.folder.model_name, str(config.get("_name_or_path")), *lines
    return any(map(_RERANKER.search, names))


def reranker_template(keys: Values) -> dict[str, Any]:
    names = sorted({*keys.get("tokenizer.chat_templates", ()), "rerank"})
    return {"tokenizer.chat_template.rerank": _RERANKER_PROMPT, "tokenizer.chat_templates": names}


def reranker_head(tensors: Sequence[StoredTensor], tokens: list[str], place: str) -> StoredTensor:
    """The output head's rows for the two answers. llama.cpp takes their softmax as the score."""
    for answer in (answer for answer in _ANSWERS if answer not in tokens):
        raise CheckpointError(
            f"{place} is a Qwen3-Reranker, and has no token for {answer!r}; use the model's own"
            " tokenizer"
        )
    named = {tensor.name: tensor for tensor in tensors}
    head = named.get("output.weight") or named["token_embd.weight"]
    width = head.shape[-1]
    rows = [(head, tokens.index(answer) * width) for answer in _ANSWERS]
    return Joined("cls.output.weight", (2, width), head.type, head.file, head.offset, rows)


def sentence_modules(files: SideFiles) -> Iterator[tuple[str, Any]]:
    """The name of each module's class, and its entry in modules.json."""
    for module in files.json(SENTENCE_MODULES, list):
        kind = module.get("type") if isinstance(module, dict) else module
        yield str(kind).rpartition(".")[2], module if isinstance(module, dict) else {}


def pooling_modes(files: SideFiles, module: Values) -> tuple[str, list[str]]:
    """The name of a Pooling module's config, and the modes that it sets."""
    name = f"{module.get('path')}/{CONFIG}"
    config = files.json(name) if is_within_folder(name) else {}
    old = [key.removeprefix(_OLD_PREFIX) for key, on in config.items() if _OLD_PREFIX in key and on]
    modes = config.get("pooling_mode") or old
    return name, [*map(str, modes if isinstance(modes, list) else [modes])]


def _pooling_type(files: SideFiles, *, is_reranker: bool) -> int | None:
    """llama.cpp's number for it, or None if the model is not a sentence model."""
    found = None
    for kind, module in sentence_modules(files):
        if kind not in _HELD and not (is_reranker and kind == "LogitScore"):
            place = files.folder.describe(SENTENCE_MODULES)
            raise CheckpointError(
                f"{place} has a {kind} module, which GGUF cannot hold; {WRITE_SAFETENSORS}"
            )
        if kind == "Pooling":
            name, modes = pooling_modes(files, module)
            if len(modes) != 1 or not (found := POOLINGS.get(modes[0])):
                what = f"pools by {' and '.join(modes)}" if modes else "names no pooling"
                raise CheckpointError(
                    f"{files.folder.describe(name)} {what}, and GGUF holds one of mean, cls and"
                    f" lasttoken; {WRITE_SAFETENSORS}"
                )
    return found
