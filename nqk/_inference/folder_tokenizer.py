"""The tokenizer of a transformers checkpoint."""

import json
from pathlib import Path
from typing import Any

from nqk._files.errors import CheckpointError
from nqk._files.safetensors.names import is_vocabulary
from nqk._inference.tokens import Tokenizer


def folder_tokenizer(folder: Path, embedding_rows: int = 0) -> Tokenizer:
    """Many models pad their embedding past the last token."""
    loaded = _load(folder)

    def encode(text: str, marked: bool = False) -> list[int]:
        return list(loaded.encode(text, add_special_tokens=marked, verbose=False))

    known, added = set(loaded.get_vocab().values()), loaded.added_tokens_decoder
    special = {*loaded.all_special_ids, *(id for id in added if added[id].special)}
    # Without its files, transformers may build a tokenizer of little but the added tokens.
    if len(known - special - added.keys()) <= 1:
        raise _absent(folder)
    plain, marked = encode("a"), encode("a", marked=True)
    first = marked[0] if marked[: len(plain)] != plain else None
    unused = set(range(embedding_rows)) - known
    return Tokenizer(encode, first, frozenset(special | unused))


def _absent(folder: Path) -> CheckpointError:
    return CheckpointError(f"{folder} has no tokenizer; copy the model's tokenizer.json into it")


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not any(is_vocabulary(path.name) for path in folder.iterdir()):
        raise _absent(folder)
    try:
        return AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, split_special_tokens=True
        )
    except Exception as error:  # The tokenizers library raises Exception itself.
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            cause = "it needs the checkpoint's own code, which nqk never runs"
        elif isinstance(error, json.JSONDecodeError):
            cause = f"one of its files is not valid JSON ({cause})"
        raise CheckpointError(f"{folder} has a tokenizer that does not load: {cause}") from error
