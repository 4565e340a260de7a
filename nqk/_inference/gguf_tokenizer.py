"""The tokenizer in a GGUF file's metadata, giving the ids that llama.cpp gives."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nqk._containers.gguf.families.vocabularies import END_MARKS, RULES
from nqk._containers.gguf.metadata import Metadata, decoded, first_string
from nqk._errors import CheckpointError, cannot_run_error, damage_error
from nqk._inference.byte_pairs import byte_pair_encoder, character_pair_encoder
from nqk._inference.sentence_pieces import sentence_piece_encoder
from nqk._inference.tokens import Tokenizer

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_ESCAPED_BYTE = re.compile(r"[\udc80-\udcff]")
_DEFAULT_BOS = {"llama": 1, "gpt2": 11, "gemma4": 2}
# Most newer vocabularies split much as this one does, and it assumes no BOS.
_FALLBACK_RULE = "dbrx"


def gguf_tokenizer(metadata: Metadata, path: Path) -> Tokenizer:
    model = decoded(metadata, f"{_PREFIX}model")
    if model in (None, "none", "no_vocab"):
        raise cannot_run_error(f"{path} has no tokenizer")
    if model not in list(_DEFAULT_BOS):
        raise cannot_run_error(
            f"{path} has a tokenizer of the kind {model!r}; nqk reads {', '.join(_DEFAULT_BOS)}"
        )
    try:
        return _tokenizer(metadata, model, path)
    except ValueError as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, cause: ValueError) -> CheckpointError:
    return damage_error(f"{path} has a damaged tokenizer: {cause}")


def _tokenizer(metadata: Metadata, model: str, path: Path) -> Tokenizer:
    tokens = _array(metadata, "tokens", str)
    kinds = _array(metadata, "token_type", int, [_NORMAL] * len(tokens))
    ids = _ids(tokens)
    for mark in ids.keys() & END_MARKS:
        kinds[ids[mark]] = _CONTROL
    if ids.keys() >= {"</s>", "<|tool_response>"}:  # In Gemma 4 it is a tag of HTML.
        kinds[ids["</s>"]] = _NORMAL
    notes: tuple[str, ...] = ()
    if model == "llama":
        scores = _array(metadata, "scores", float | int, [0.0] * len(tokens))
        space_prefix = _scalar(metadata, "add_space_prefix", True)
        encode_plain, adds_bos = sentence_piece_encoder(ids, scores, space_prefix), True
    elif model == "gemma4":
        encode_plain, adds_bos = character_pair_encoder(ids, _array(metadata, "merges", str)), True
    else:
        name = _scalar(metadata, "pre", "") or "default"
        if name not in RULES:
            notes = (
                f"nqk does not know the splitting rule {name!r} of {path}, so it splits text as "
                "Llama 3 does, and some tokens may differ from llama.cpp's",
            )
        rule = RULES.get(name, RULES[_FALLBACK_RULE])
        encode_plain = byte_pair_encoder(ids, _array(metadata, "merges", str), rule)
        adds_bos = rule.adds_bos
    first = None
    if _scalar(metadata, "add_bos_token", adds_bos) or model == "gemma4":
        first = _scalar(metadata, "bos_token_id", _DEFAULT_BOS[model])
        if not 0 <= first < len(tokens):
            raise ValueError(f"its BOS id is {first}, and it has {len(tokens):,} tokens")
    added = [(token, id) for token, id in ids.items() if kinds[id] == _USER_DEFINED]
    added.sort(key=lambda entry: -len(entry[0].encode()))

    def encode(text: str) -> list[int]:
        try:
            return _encode_around(text, added, encode_plain)
        except ValueError as error:
            raise _damaged(path, error) from None

    special = (id for id in range(len(tokens)) if kinds[id] in (_UNKNOWN, _CONTROL, _UNUSED))
    spellings = {token: id for token, id in ids.items() if kinds[id] == _CONTROL}
    named = {f"{name}_token": _scalar(metadata, f"{name}_token_id", -1) for name in ("bos", "eos")}
    marks = {name: tokens[id] if 0 <= id < len(tokens) else "" for name, id in named.items()}
    template = first_string(metadata, "tokenizer.chat_template")
    for_tools = first_string(metadata, "tokenizer.chat_template.tool_use")
    if 0 <= (unknown := _scalar(metadata, "unknown_token_id", -1)) < len(tokens):
        marks["unk_token"] = tokens[unknown]
    barred = frozenset(special)
    return Tokenizer(encode, first, barred, notes, template, spellings, marks, for_tools)


def _ids(tokens: list[str]) -> dict[str, int]:
    """Without the tokens that no text can spell: empty ones, and those that are not UTF-8."""
    ids = {token: id for id, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        for id, token in enumerate(tokens):
            if token and ids[token] != id:
                raise ValueError(f"the token {token!r} is both {id} and {ids[token]}")
    for token in filter(_ESCAPED_BYTE.search, tokens):
        del ids[token]
    ids.pop("", None)
    return ids


def _encode_around(
    text: str, added: list[tuple[str, int]], encode_plain: Callable[[str], list[int]]
) -> list[int]:
    """Cuts out the user-defined tokens, one after another, and encodes the text between them."""
    parts: list[str | int] = [text]
    for token, id in added:
        if token in text:
            parts = [piece for part in parts for piece in _cut(part, token, id)]
    encoded: list[int] = []
    for part in parts:
        if part != "":
            encoded += encode_plain(part) if isinstance(part, str) else [part]
    return encoded


def _cut(part: str | int, token: str, id: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    return [piece for between in part.split(token) for piece in (id, between)][1:]


def _scalar(metadata: Metadata, name: str, default: Any) -> Any:
    value = decoded(metadata, _PREFIX + name)
    if value is not None and type(value) is not type(default):
        raise ValueError(f"{_PREFIX}{name} has the wrong type")
    return default if value is None else value


def _array(metadata: Metadata, name: str, kind: Any, default: list[Any] | None = None) -> list[Any]:
    """Reads a tokenizer array. If it has a default, it must have an element for each token."""
    key = _PREFIX + name
    values = decoded(metadata, key) if key in metadata else default
    if values is None:
        raise ValueError(f"{key} is missing")
    if not isinstance(values, list) or not all(isinstance(value, kind) for value in values[:1]):
        raise ValueError(f"{key} has the wrong type")
    if default and len(values) < len(default):
        raise ValueError(f"{key} has {len(values):,} values for {len(default):,} tokens")
    return values
