"""Metadata values, which stay as bytes: few are ever looked at, and all are copied exactly."""

import struct
from typing import Any, NamedTuple

from nqk._containers.gguf.cursor import Cursor, to_bytes, to_text

_UINT8, _UINT16, _UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = 0, 2, 4, 5, 6, 7, 8, 9
_SCALAR_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_ARRAY_HEAD = struct.Struct("<IQ")
_LONGEST_ARRAY = 5_000_000
_LENGTH = struct.Struct("<Q")


class Value(NamedTuple):
    kind: int
    data: bytes


Metadata = dict[str, Value]


def pack_string(text: str) -> bytes:
    data = to_bytes(text)
    return _LENGTH.pack(len(data)) + data


def value_of(value: Any) -> Value:
    """The inverse of `decoded`. Numbers take 32 bits, and those of a list are signed."""
    if isinstance(value, bytes):
        return Value(_ARRAY, _ARRAY_HEAD.pack(_UINT8, len(value)) + value)
    is_array = isinstance(value, list)
    elements = value if is_array else [value]
    kinds = {str: _STRING, bool: _BOOL, float: _FLOAT32, int: _INT32 if is_array else _UINT32}
    kind = kinds[type(elements[0]) if elements else str]
    head = _ARRAY_HEAD.pack(kind, len(elements)) if is_array else b""
    return Value(_ARRAY if is_array else kind, head + _packed(elements, kind))


def split_keys(number: int, count: int, tensors: int) -> Metadata:
    """What each shard says of itself and of the whole model."""
    return {
        "split.no": Value(_UINT16, struct.pack("<H", number)),
        "split.count": Value(_UINT16, struct.pack("<H", count)),
        "split.tensors.count": Value(_INT32, struct.pack("<i", tensors)),
    }


def only_elements(array: Value, kept: list[int]) -> Value:
    kind, count = _ARRAY_HEAD.unpack_from(array.data)
    elements = _elements(array.data, _ARRAY_HEAD.size, kind, count)
    data = _packed([elements[index] for index in kept], kind)
    return Value(_ARRAY, _ARRAY_HEAD.pack(kind, len(kept)) + data)


def _packed(elements: list[Any], kind: int) -> bytes:
    if kind == _STRING:
        return b"".join(map(pack_string, elements))
    return struct.pack(f"<{len(elements)}{_SCALAR_CODES[kind]}", *elements)


def read_value(cursor: Cursor, key: str) -> Value:
    what = f"the value of {key}"
    (kind,) = cursor.fields("I", what)
    start = cursor.position
    element, count = cursor.fields("IQ", what) if kind == _ARRAY else (kind, 1)
    if count > _LONGEST_ARRAY:
        cursor.require(count, what)
        cursor.refuse(f"{what} has {count:,} elements, and the limit is {_LONGEST_ARRAY:,}")
    if element == _STRING:
        cursor.skip_strings(count, what)
    elif element in _SCALAR_CODES:
        cursor.skip(count * struct.calcsize(f"<{_SCALAR_CODES[element]}"), what)
    elif element == _ARRAY:
        cursor.refuse(f"{what} is an array of arrays, which llama.cpp does not read either")
    else:
        cursor.refuse(f"{what} has the unknown type {element}")
    return Value(kind, cursor.taken_since(start))


def decoded(metadata: Metadata, key: str, *, first: bool = False) -> Any:
    """A number, a bool, a string, or a list of one of these or its `first`. None if absent."""
    if key not in metadata:
        return None
    (kind, data), position, count = metadata[key], 0, 1
    if is_array := kind == _ARRAY:
        (kind, count), position = _ARRAY_HEAD.unpack_from(data), _ARRAY_HEAD.size
    elements = _elements(data, position, kind, min(count, 1) if first else count)
    return elements if is_array and not first else next(iter(elements), None)


def _elements(data: bytes, position: int, kind: int, count: int) -> list[Any]:
    if kind != _STRING:
        return list(struct.unpack_from(f"<{count}{_SCALAR_CODES[kind]}", data, position))
    strings, length_at, length_bytes = [], _LENGTH.unpack_from, _LENGTH.size
    for _ in range(count):
        start = position + length_bytes
        position = start + length_at(data, position)[0]
        strings.append(to_text(data[start:position]))
    return strings


def first_integer(metadata: Metadata, key: str) -> int | None:
    """The value, or an array's first element. None if it is absent or of another type."""
    return value if type(value := decoded(metadata, key, first=True)) is int else None


def first_string(metadata: Metadata, key: str) -> str | None:
    value = decoded(metadata, key, first=True)
    return to_bytes(value).decode("utf-8", "replace") if isinstance(value, str) else None
