"""Reads a text to calibrate or compare on: plain, or JSON records of text or of chats."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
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
_ARRAY_START = re.compile(r'\s*\[\s*(\{\s*"[^"]*"\s*:|"[^\n]*",\s*")')
_TEXT_FIELDS = {"text", "messages", "conversations", "completion", "instruction"}
_ROLES = {"human": "user", "gpt": "assistant"}
_RECORD_START = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their marks.


class TextError(ValueError):
    """The file holds no text that nqk can read. The message names the file and the cause."""


@dataclass(frozen=True)
class Chat:
    place: str
    messages: list[dict[str, Any]]
    """Each has a `role` and a `content`, which are strings."""

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (message["content"] for message in self.messages)))


def read_passages(path: Path) -> list[str | Chat]:
    """One for each record, or one for a plain text. Line ends become \\n. `path` may be a pipe."""
    text = _unix_lines(decoded_file(path).lstrip("\ufeff"))
    passages = (records := _records(path, text)) or [text]
    if not any(str(passage).strip() for passage in passages):
        raise TextError(f"{path} has no text in its records" if records else f"{path} is empty")
    return [passage for passage in passages if str(passage)]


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


def _records(path: Path, text: str) -> list[str | Chat]:
    """What each record holds, or nothing if this is plain text."""
    is_named_so, is_array = path.suffix.lower() in _JSON_SUFFIXES, bool(_ARRAY_START.match(text))
    certain = is_named_so or is_array or _is_mostly_objects(text)
    try:
        found = list(_json_values(path, text))
    except TextError:
        if certain:
            raise
        return []
    has_fields = any(isinstance(value, dict) and value.keys() & _TEXT_FIELDS for _, value in found)
    if certain or has_fields or text.lstrip().startswith("["):
        return [
            _passage(place, value, is_item=text.lstrip().startswith("[")) for place, value in found
        ]
    return []


def _is_mostly_objects(text: str) -> bool:
    """Whether this is JSON Lines, even if some line is broken."""
    if not re.match(r'\s*\{\s*"', text):
        return False
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    objects = [line for line in lines if re.match(r'\{\s*"[^"]*"\s*:', line)]
    return len(objects) > len(lines) / 2 and any(line.endswith("}") for line in objects)


def _integer(digits: str) -> float:
    return int(digits) if len(digits) < 100 else float(digits)  # Python refuses very long ones.


def _json_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each value, or each item of an array, and its place. A value may span lines, as jq's do."""
    decoder = json.JSONDecoder(parse_int=_integer)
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


def _passage(place: str, record: Any, *, is_item: bool) -> str | Chat:
    if is_item and isinstance(record, str):
        return _clean(place, record)
    if not isinstance(record, dict):
        raise TextError(f'{place} is not an object with a "text" field')
    if isinstance(record.get("text"), str) and (record["text"] or not _messages(record)):
        return _clean(place, record["text"])
    if not (messages := _messages(record)):
        fields = json.dumps(list(record), ensure_ascii=False)
        raise TextError(
            f'{place} has no "text" field that is a string, and no "messages", "prompt" with'
            f' "completion", or "instruction" with "output"; its fields: {fields:.200}'
        )
    return Chat(place, [_message(place, message) for message in messages])


def _messages(record: dict[str, Any]) -> list[Any]:
    def turn(role: str, said: Any) -> list[Any]:
        return said if isinstance(said, list) else [{"role": role, "content": said}]

    if isinstance(messages := record.get("messages") or record.get("conversations"), list):
        return messages
    system = turn("system", record["system"]) if record.get("system") else []
    if record.keys() >= {"prompt", "completion"}:
        return system + turn("user", record["prompt"]) + turn("assistant", record["completion"])
    if record.keys() >= {"instruction", "output"}:
        asked = "\n\n".join(str(record[key]) for key in ("instruction", "input") if record.get(key))
        return system + turn("user", asked) + turn("assistant", record["output"])
    return []


def _message(place: str, message: Any) -> dict[str, Any]:
    """A content may be a list of parts, or absent where a tool is called."""
    fields = message if isinstance(message, dict) else {}
    role, content = (
        fields.get("role", fields.get("from")),
        fields.get("content", fields.get("value")),
    )
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    if not (isinstance(role, str) and (isinstance(content, str) or fields.get("tool_calls"))):
        raise TextError(f'{place} has a message without a "role" and a "content" that are text')
    _clean(place, json.dumps(fields, ensure_ascii=False))
    return fields | {"role": _ROLES.get(role, role), "content": _unix_lines(str(content or ""))}


def _clean(place: str, text: str) -> str:
    if half := _SURROGATE.search(text):
        raise TextError(f"{place} has \\u{ord(half[0]):x}, which is half of a surrogate pair")
    return _unix_lines(text)
