"""Metadata values, which stay as bytes: few are ever looked at, and all are copied exactly."""

import struct
from typing import Any, NamedTuple

from nqk._files.gguf.cursor import Cursor, to_bytes, to_text

_UINT32, _STRING, _ARRAY = 4, 8, 9
_INTEGER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", _UINT32: "I", 5: "i", 10: "Q", 11: "q"}
_SCALAR_CODES = _INTEGER_CODES | {6: "f", 7: "?", 12: "d"}
_ARRAY_HEAD = struct.Struct("<IQ")
_LENGTH = struct.Struct("<Q")


class Value(NamedTuple):
    kind: int
    data: bytes


Metadata = dict[str, Value]


def pack_string(text: str) -> bytes:
    data = to_bytes(text)
    return struct.pack("<Q", len(data)) + data


def string_value(text: str) -> Value:
    return Value(_STRING, pack_string(text))


def uint32_value(number: int) -> Value:
    return Value(_UINT32, struct.pack("<I", number))


def read_value(cursor: Cursor, key: str) -> Value:
    what = f"the value of {key}"
    (kind,) = cursor.fields("I", what)
    start = cursor.position
    element, count = cursor.fields("IQ", what) if kind == _ARRAY else (kind, 1)
    if element == _STRING:
        cursor.skip_strings(count, what)
    elif element in _SCALAR_CODES:
        cursor.skip(count * struct.calcsize(f"<{_SCALAR_CODES[element]}"), what)
    elif element == _ARRAY:
        cursor.refuse(f"{what} is an array of arrays, which llama.cpp does not read either")
    else:
        cursor.refuse(f"{what} has the unknown type {element}")
    return Value(kind, cursor.taken_since(start))


def decoded(metadata: Metadata, key: str) -> Any:
    """A number, a bool, a string or a list of one of these. None if the key is absent."""
    if key not in metadata:
        return None
    kind, data = metadata[key]
    if kind != _ARRAY:
        return _elements(data, 0, kind, 1)[0]
    return _elements(data, _ARRAY_HEAD.size, *_ARRAY_HEAD.unpack_from(data))


def _elements(data: bytes, position: int, kind: int, count: int) -> list[Any]:
    if kind != _STRING:
        return list(struct.unpack_from(f"<{count}{_SCALAR_CODES[kind]}", data, position))
    strings, length_at, length_bytes = [], _LENGTH.unpack_from, _LENGTH.size
    for _ in range(count):
        start = position + length_bytes
        position = start + length_at(data, position)[0]
        strings.append(to_text(data[start:position]))
    return strings


def _first_element(value: Value | None) -> tuple[int | None, int]:
    """Its type, and where it starts."""
    if value is None or value.kind != _ARRAY:
        return (value.kind if value else None), 0
    element, count = _ARRAY_HEAD.unpack_from(value.data)
    return (element if count else None), _ARRAY_HEAD.size


def first_integer(metadata: Metadata, key: str) -> int | None:
    """The value, or an array's first element. None if it is absent or of another type."""
    kind, start = _first_element(metadata.get(key))
    if kind is None or kind not in _INTEGER_CODES:
        return None
    return int(struct.unpack_from(f"<{_INTEGER_CODES[kind]}", metadata[key].data, start)[0])


def first_string(metadata: Metadata, key: str) -> str | None:
    kind, start = _first_element(metadata.get(key))
    if kind != _STRING:
        return None
    (length,) = struct.unpack_from("<Q", metadata[key].data, start)
    return metadata[key].data[start + 8 : start + 8 + length].decode("utf-8", "replace")
