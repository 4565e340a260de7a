"""Parses an ONNX file without the data of its large tensors, which stays in the file."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from nqk._containers.onnx.graph import DEEPEST_GRAPH
from nqk._errors import EXPORT_AGAIN, CheckpointError
from nqk._model.reading import SourceFile, refuse_lookalike

_OWN_FILE = "nqk_own_file"
"""A key of `external_data`, for data that lies in the model's own file."""
_LARGEST_PROTO = (1 << 31) - 1
_LARGE = 1 << 14
_MOST_FIELDS = 1 << 18  # The rest of a message with more is left to protobuf, which is faster.
_DEEPEST_MESSAGE = 100
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def field_head(number: int, length: int) -> bytes:
    """What protobuf writes before a field of `length` bytes: a key, then 7 bits at a time."""
    digits = [length >> shift & 127 for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([number << 3 | _DELIMITED, *(digit | 128 for digit in digits[:-1]), digits[-1]])


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise DecodeError


def _large_fields(file: BinaryIO, span: range) -> Iterator[tuple[int, int, range]]:
    """Yields the number, the start and the content's place of each large field of a message."""
    end = span.start
    for _ in range(_MOST_FIELDS):
        if (start := file.seek(end)) == span.stop:
            return
        number, wire = divmod(_varint(file), 8)
        value = _varint(file) if wire in (_VARINT, _DELIMITED) else _FIXED_SIZES[wire]
        content = range(first := file.tell(), end := first + value * (wire != _VARINT))
        if end > span.stop:
            raise DecodeError
        if len(content) >= _LARGE and number < 16:  # `field_head` writes a key of one byte.
            yield number, start, content


def _without_data(file: BinaryIO, span: range, kind: Any, depth: int = 0) -> bytes:
    """A message, in which each large `raw_data` has become a reference to its place."""
    pieces, ending, done = [], b"", span.start
    for number, start, content in list(_large_fields(file, span)):
        inner = getattr(kind.fields_by_number.get(number), "message_type", None)
        if kind is TensorProto.DESCRIPTOR and number == TensorProto.RAW_DATA_FIELD_NUMBER:
            reference = TensorProto(data_location=TensorProto.EXTERNAL)
            for key, value in ((_OWN_FILE, ""), ("offset", content[0]), ("length", len(content))):
                reference.external_data.add(key=key, value=str(value))
            field, ending = b"", reference.SerializeToString()
        elif inner and depth < _DEEPEST_MESSAGE:
            field = _without_data(file, content, inner, depth + 1)
            field = field_head(number, len(field)) + field
        else:
            continue
        pieces += [file.read(start - file.seek(done)), field]
        done = content.stop
    return b"".join([*pieces, file.read(span.stop - file.seek(done)), ending])


def is_in_own_file(tensor: TensorProto) -> bool:
    return any(entry.key == _OWN_FILE for entry in tensor.external_data)


def parse(source: SourceFile) -> ModelProto:
    if source.size > _LARGEST_PROTO:
        raise CheckpointError(
            f"{source.path} is over 2 GB, which ONNX allows only as external data; {EXPORT_AGAIN}"
        )
    with source.open() as file:
        head = file.read(64)
        try:
            content = _without_data(file, range(source.size), ModelProto.DESCRIPTOR)
            model: ModelProto = ModelProto.FromString(content)
        except (DecodeError, KeyError, ValueError):
            model = ModelProto()
    if model.graph.output and model.opset_import:
        return model
    refuse_lookalike(source.path, head)
    raise CheckpointError(
        f"{source.path} is not an ONNX model, or is truncated or damaged, or has subgraphs nested"
        f" more than {DEEPEST_GRAPH} deep; {EXPORT_AGAIN}"
    )
