"""Turns a text, or a query and a document, into an encoder's input."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from nqk._containers.gguf.from_checkpoint.side_files import SideFiles
from nqk._containers.gguf.from_checkpoint.token_lists import SPACE
from nqk._containers.gguf.metadata import Metadata, decoded
from nqk._errors import FETCH_AGAIN, CheckpointError, MissingExtraError, damage_error
from nqk._inference.gguf_tokenizer import gguf_tokenizer

TOKENIZER = "tokenizer.json"
_NORMAL = 1
# llama.cpp's, where a file has no such key.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "bert": {"bos_token_id": 101, "seperator_token_id": 102, "unknown_token_id": 100}
    | {"add_bos_token": True, "add_eos_token": True, "normalizer.lowercase": True},
    "t5": {"eos_token_id": 1, "unknown_token_id": 2, "add_eos_token": True},
}


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int]


Encode = Callable[..., Encoded]
"""Takes one text or two. The spelling of a special token is read as plain text."""


def read_tokenizer(files: SideFiles, inner: str = "") -> Any:
    if not hasattr(tokenizers.Tokenizer, "encode"):
        raise MissingExtraError('nqk needs an older tokenizers; run `pip install "tokenizers<1"`')
    content = files.text(inner + TOKENIZER)
    try:
        return tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # The tokenizers library raises Exception itself.
        raise files.error(
            inner + TOKENIZER, f"does not load: {error!s:.300}; {FETCH_AGAIN}"
        ) from None


def encode_with(tokenizer: Any, config: dict[str, Any], longest: int) -> Encode:
    """`tokenizer` is the tokenizers library's, and `config` is tokenizer_config.json."""
    has_types = "token_type_ids" in (config.get("model_input_names") or ["token_type_ids"])
    tokenizer.no_padding()
    tokenizer.enable_truncation(longest)
    tokenizer.encode_special_tokens = True

    def encode(*texts: str) -> Encoded:
        found = tokenizer.encode(*texts)
        return Encoded(found.ids, [kind * has_types for kind in found.type_ids])

    return encode


def encode_as_gguf(metadata: Metadata, path: Path, longest: int) -> Encode:
    """Joins two texts as llama.cpp does, which gives every token the first type."""
    kind = str(decoded(metadata, "tokenizer.ggml.model"))

    def key(name: str) -> Any:
        value = decoded(metadata, f"tokenizer.ggml.{name}")
        return _DEFAULTS.get(kind, {}).get(name) if value is None else value

    try:
        plain = _plain(kind, key) if kind in _DEFAULTS else gguf_tokenizer(metadata, path).encode
        end = key("seperator_token_id" if kind == "bert" else "eos_token_id")
        before = [int(key("bos_token_id"))] if key("add_bos_token") else []
        after = [int(end)] if key("add_eos_token") or kind == "bert" else []
    except CheckpointError:
        raise
    except Exception as error:  # The tokenizers library raises Exception itself.
        raise damage_error(f"{path} has a damaged tokenizer: {error!s:.300}") from None
    between = after * (2 if key("add_sep_token") else 1)

    def encode(*texts: str) -> Encoded:
        *query, document = map(plain, texts)
        start = before + (query[0][: longest // 2] + between if query else [])
        ids = (start + document)[: longest - len(after)] + after
        return Encoded(ids, [0] * len(ids))

    return encode


def _plain(kind: str, key: Callable[[str], Any]) -> Callable[[str], list[int]]:
    """A WordPiece or a unigram tokenizer, which adds no special token."""
    tokens, unknown = key("tokens"), key("unknown_token_id")
    kinds = key("token_type") or [_NORMAL] * len(tokens)
    if kind == "bert":  # llama.cpp marks the starts of words, and WordPiece the other parts.
        pieces = (t[1:] if t.startswith(SPACE) else f"##{t}" for t in tokens)
        ids = {piece: id for id, piece in enumerate(pieces) if kinds[id] == _NORMAL}
        built = tokenizers.Tokenizer(models.WordPiece(ids | {"[UNK]": unknown}))
        built.normalizer = normalizers.BertNormalizer(
            lowercase=key("normalizer.lowercase"), strip_accents=key("normalizer.strip_accents")
        )
        built.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        # No word holds a space, so no text spells a special token.
        texts = (t if own == _NORMAL else f" {t}" for t, own in zip(tokens, kinds, strict=True))
        scored = list(zip(texts, key("scores"), strict=True))
        built = tokenizers.Tokenizer(models.Unigram(scored, unknown))
        if table := key("precompiled_charsmap"):
            built.normalizer = normalizers.Precompiled(bytes(byte & 255 for byte in table))
        marks = pre_tokenizers.Metaspace(SPACE, "always" if key("add_space_prefix") else "never")
        steps = [pre_tokenizers.WhitespaceSplit()] if key("add_space_prefix") else []
        built.pre_tokenizer = pre_tokenizers.Sequence([*steps, marks])
    return lambda text: built.encode(text).ids
