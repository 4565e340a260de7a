"""What calibration needs of a tokenizer, and the one of a transformers checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nqk._files.errors import CheckpointError


@dataclass(frozen=True)
class Tokenizer:
    # Adds no BOS or EOS, and reads the spelling of a special token as plain text.
    encode: Callable[[str], list[int]]
    # The BOS id, if every sequence starts with it.
    first: int | None
    # The control, unknown and unused ids, which sampling must never draw.
    special: frozenset[int]
    notes: tuple[str, ...] = ()


def folder_tokenizer(folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, split_special_tokens=True
        )
    except Exception as error:  # The tokenizers library raises Exception itself.
        cause = " ".join(str(error).split())
        raise CheckpointError(f"{folder} has no tokenizer that loads: {cause}") from error

    def encode(text: str, marked: bool = False) -> list[int]:
        return list(loaded.encode(text, add_special_tokens=marked, verbose=False))

    added = loaded.added_tokens_decoder
    special = frozenset(loaded.all_special_ids) | {id for id in added if added[id].special}
    if special.issuperset(encode("a")):
        raise CheckpointError(f"{folder} has no tokenizer: copy tokenizer.json into it")
    start = encode("a", marked=True)[0]
    return Tokenizer(encode, start if start in special else None, special)
