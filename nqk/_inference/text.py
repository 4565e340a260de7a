"""Reads a text to calibrate or compare on: plain, or JSON records with a `text` field."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SIGNATURES = {
    rb"\x1f\x8b": "is compressed with gzip; unpack it first",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it first",
    rb"\xfd7zXZ": "is compressed with xz; unpack it first",
    rb"BZh\d1AY&SY": "is compressed with bzip2; unpack it first",
    rb"PK\x03\x04": "is a zip archive or an office document; unpack it, or save it as text",
    rb"PAR1[\x00-\x08\x15]": "is a Parquet file; export its text as JSON Lines",
    rb"ARROW1\0|\xff{4}": "is an Arrow file; export its text as JSON Lines",
    rb"(?s).{4}\0{4}\{\"": "is a safetensors file, not text",
    rb"GGUF[\0-\3]": "is a GGUF file, not text",
    rb"%PDF-\d": "is a PDF file; save it as text",
    rb"version https://git-lfs": "is a Git LFS pointer, not the data; run `git lfs pull`",
}
_HEAD_BYTES = 1 << 16
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")  # Not those that terminals and DOS left.
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_RECORD_START = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their marks.


class TextError(ValueError):
    """The file holds no text that nqk can read. The message names the file and the cause."""


def read_text(path: Path) -> str:
    """Line ends become \\n, and records are joined by a blank line. `path` may be a pipe."""
    text = _unix_lines(decoded_file(path).lstrip("\ufeff"))
    if records := _records(path, text):
        text = "\n\n".join(filter(None, records))
    if not text or text.isspace():
        raise TextError(f"{path} has no text in its records" if records else f"{path} is empty")
    return text


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decoded_file(path: Path) -> str:
    if path.is_dir() or not path.exists():
        raise TextError(f"{path} is a folder" if path.exists() else f"{path}: no such file")
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)  # Enough to refuse a model without reading it all.
        for signature, cause in _SIGNATURES.items():
            if re.match(signature, head):
                raise TextError(f"{path} {cause}")
        try:
            text = (head + file.read()).decode(json.detect_encoding(head))
        except UnicodeDecodeError as error:
            raise TextError(
                f"{path} is not {error.encoding.upper()} at byte {error.start:,} ({error.reason});"
                " if it is text, save it as UTF-8"
            ) from None
    if len(_CONTROL.findall(start := text[:_HEAD_BYTES])) > len(start) / 100:
        raise TextError(f"{path} is binary data, or UTF-16 with no mark; save text as UTF-8")
    return text


def _records(path: Path, text: str) -> list[str]:
    """The `text` of each record, or none if this is plain text."""
    certain = path.suffix.lower() in _JSON_SUFFIXES or _is_mostly_objects(text)
    try:
        found = list(_json_values(path, text))
    except TextError:
        if certain:
            raise
        return []
    if certain or any(isinstance(value, dict) and "text" in value for _, value in found):
        return [_text_field(place, value) for place, value in found]
    return []


def _is_mostly_objects(text: str) -> bool:
    """Whether this is JSON Lines, even if some line is broken."""
    if not re.match(r'\s*\{\s*"', text):
        return False
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    objects = [line for line in lines if re.match(r'\{\s*"[^"]*"\s*:', line)]
    return len(objects) > len(lines) / 2 and any(line.endswith("}") for line in objects)


def _json_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each value, or each item of an array, and its place. A value may span lines, as jq's do."""
    decoder = json.JSONDecoder(parse_int=float)  # Python refuses very long integers.
    line, start, end = 1, 0, 0
    while following := _RECORD_START.search(text, end):
        line += text.count("\n", start, following.start())
        start, place = following.start(), f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise TextError(f"{place} is not valid JSON: {error}") from None
        except RecursionError:
            raise TextError(f"{place} is nested too deeply") from None
        if isinstance(value, list) and value:
            yield from ((f"{place}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield place, value


def _text_field(place: str, record: Any) -> str:
    if not isinstance(record, dict):
        raise TextError(f'{place} is not an object with a "text" field')
    if not isinstance(text := record.get("text"), str):
        fields = json.dumps(list(record), ensure_ascii=False)
        raise TextError(f'{place} has no "text" field that is a string; its fields: {fields:.200}')
    if half := _SURROGATE.search(text):
        raise TextError(f"{place} has \\u{ord(half[0]):x}, which is half of a surrogate pair")
    return _unix_lines(text)
