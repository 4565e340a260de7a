"""The commands that run a GGUF file in llama.cpp and in Ollama."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from nqk._containers.gguf.metadata import Metadata, decoded
from nqk._containers.gguf.model import GgufModel
from nqk._model.plan import Plan
from nqk._model.publisher import Commands

MODELFILE = "Modelfile"
NOT_IN_OLLAMA = "nvfp4", "q1_0", "q2_0", "f8_e4m3"
"""Ollama 0.24 creates a model with these types, and then cannot load it."""

_RANK = 4
_LONGEST_OLLAMA_NAME = 80


def metadata_of(plan: Plan) -> Metadata:
    return cast(GgufModel, plan.model).metadata


def _setting(plan: Plan, key: str) -> object:
    metadata = metadata_of(plan)
    return decoded(metadata, f"{decoded(metadata, 'general.architecture')}.{key}")


def first_file(path: str, plan: Plan) -> str:
    """The file that a program is given: the first shard, if there are shards."""
    return str(Path(path).with_name(shards[0])) if (shards := plan.blueprint.shards) else path


def for_ollama(plans: Mapping[str, Plan]) -> str | None:
    """The first file that Ollama takes. It reads no shards, and runs no reranker or whole T5."""
    for path, plan in plans.items():
        formats = {slot.format for slot in plan.blueprint.slots.values()}
        loads = len(plan.blueprint.shards) < 2 and formats.isdisjoint(NOT_IN_OLLAMA)
        is_t5 = decoded(metadata_of(plan), "general.architecture") == "t5"
        if loads and _has_tokenizer(plan) and _setting(plan, "pooling_type") != _RANK and not is_t5:
            return first_file(path, plan)
    return None


def _has_tokenizer(plan: Plan) -> bool:
    """An image model's file has none, and is for other programs."""
    return "tokenizer.ggml.model" in metadata_of(plan)


def commands(plans: Mapping[str, Plan], *, is_release: bool) -> Commands:
    (path, plan), *_ = plans.items()
    if not _has_tokenizer(plan):
        return {}
    file, pooling = _word(first_file(path, plan)), _setting(plan, "pooling_type")
    embeds = bool(pooling) or _setting(plan, "attention.causal") is False
    if pooling == _RANK:
        line = f"llama-server -m {file} --reranking"
    elif embeds:
        line = f"llama-embedding -m {file} -p 'Some text'"
    elif mmproj := next(iter(plan.beside), None):
        line = f"llama-server -m {file} --mmproj {_word(Path(path).with_name(mmproj))}"
    elif "tokenizer.chat_template" in metadata_of(plan):
        line = f"llama-cli -m {file}"
    else:
        line = f"llama-completion -m {file} -p 'Once upon a time' -n 64"
    found = {"llama.cpp": [line]}
    if whole := for_ollama(plans):
        stem = Path(whole).name.removesuffix(".gguf")
        name = re.sub(r"[^a-z0-9_.]+", "-", stem.lower())[-_LONGEST_OLLAMA_NAME:].strip("-._")
        beside = _word(Path(whole).with_name(MODELFILE if is_release else f"{stem}.{MODELFILE}"))
        found["Ollama, with text only" if plan.beside else "Ollama"] = [
            *[f"nqk modelfile {_word(whole)} > {beside}"] * (not is_release),
            f"ollama create {name or 'model'} -f {beside}",
            f"ollama run {name or 'model'}" + " 'Some text'" * embeds,
        ]
    return found


def _word(path: str | Path) -> str:
    """A path as a shell reads it, and as no program takes it for a flag."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
