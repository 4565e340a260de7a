"""Recognizes, by their first bytes, the files that people pass for a checkpoint by mistake."""

from pathlib import Path

from nqk._files.errors import CheckpointError

LFS_POINTER = b"version https://git-lfs"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
PICKLE_ADVICE = "nqk does not load pickles, which can run code; convert to safetensors"

_PICKLE_PROTOCOLS = tuple(bytes([0x80, version]) for version in range(2, 6))
_SIGNATURES: list[tuple[tuple[bytes, ...], str]] = [
    ((LFS_POINTER,), "is a Git LFS pointer, not the data; run `git lfs pull`"),
    ((b"PK\x03\x04",), f"is a zip archive, such as a PyTorch pickle checkpoint; {PICKLE_ADVICE}"),
    (_PICKLE_PROTOCOLS, f"is a pickle checkpoint; {PICKLE_ADVICE}"),
    ((b"GGUF",), "is a GGUF file; nqk reads safetensors"),
    ((b"<!DOCTYPE", b"<!doctype", b"<html"), "is a web page, not the data; download it again"),
]


def refuse_lookalike(path: Path, head: bytes) -> None:
    """Raises if `head`, the start of a file that did not parse, shows what the file really is."""
    if not head:
        raise CheckpointError(f"{path} is empty")
    for prefixes, cause in _SIGNATURES:
        if head.startswith(prefixes):
            raise CheckpointError(f"{path} {cause}")
