"""Reads a file to calibrate or compare on: plain text, JSON, CSV or Parquet, perhaps compressed."""

import codecs
import io
import json
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, TypeVar

from nqk._errors import NO_SUCH_FILE, CheckpointError
from nqk._inference.records import (
    FIELDS,
    MEND_RECORD,
    TOO_DEEP,
    Passage,
    field_name,
    passage_of,
    without_layout,
)
from nqk._inference.tokens import MOST_CHARACTERS_IN_A_TOKEN

LARGEST_RECORD = 4_000_000
"""In characters, or in bytes for CSV and Parquet."""
MOST_READ = 128_000_000
"""In bytes. A larger file is read in parts, if its kind allows."""
_MOST_GROWTH = 100  # Past MOST_READ, a file may unpack to this many times its size.
_RECORD_COST = 200  # Any record takes as long to read as that many more characters.
_LEAST_KEPT = 2_000_000
_PIECE, _BLOCK, _PARTS = 4096, 1 << 16, 256
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_JSON_LINES = (".jsonl", ".ndjson")
_NOT_JSON = "is not valid JSON: {}; mend it"
_TOO_LARGE = f"is over the limit of {LARGEST_RECORD:,} characters for a record; split it"
_NOT_SPACE = re.compile(r"[^\s\ufeff]|\Z")  # Files that were joined keep their marks.

Record = tuple[str, Any, int]
"""A record's place in the file, its value and its size."""
T = TypeVar("T")


@dataclass(frozen=True)
class Text:
    path: Path
    passages: list[Passage]
    enough: int
    """The characters that are sure to give the tokens that are needed."""
    is_spread: bool


class _NotJson(CheckpointError):
    def __init__(self, message: str, is_in_record: bool = True) -> None:
        super().__init__(message)
        self.is_in_record = is_in_record
        """Whether the fault is inside an object or an array."""


def read_text(path: Path, tokens: int | None = None, *, spread: bool = False) -> Text:
    """Passages for that many tokens, from the start or from all over. `path` may be a pipe."""
    if path.is_dir() or not path.exists():
        raise CheckpointError(
            f"{path} is a folder; name a text file" if path.exists() else f"{path}: {NO_SUCH_FILE}"
        )
    enough = max((tokens or MOST_READ) * MOST_CHARACTERS_IN_A_TOKEN, _LEAST_KEPT)
    kept: list[tuple[float, Passage]] = []
    draw, share, size = random.Random(0).random, 1.0, 0
    for passage in _passages(path, spread):
        if (lot := draw()) < share and passage.size:
            kept.append((lot, passage))
            size += passage.size
        if size > 2 * enough and not spread:
            break
        if size > 2 * enough + 2 * LARGEST_RECORD * bool(passage.messages):
            share *= 0.75
            kept = [pair for pair in kept if pair[0] < share]
            size = sum(passage.size for _, passage in kept)
    if not any(passage.messages or passage.text.strip() for _, passage in kept):
        raise CheckpointError(f"{path} has no text; name a file of prose, code or chats")
    return Text(path, [passage for _, passage in kept], enough, spread)


def _decoded(path: Path, blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Line ends become \\n."""
    decoder, end = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True), 0
    try:
        for block in blocks:
            end += len(block)
            yield decoder.decode(block)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{path} is not {error.encoding.upper()} at byte"
            f" {end - len(error.object) + error.start:,} ({error.reason}); save text as UTF-8,"
            f" or name the file for its format: .parquet, {', '.join(_COMPRESSIONS)}"
        ) from None


def _passages(path: Path, spread: bool) -> Iterator[Passage]:
    import pyarrow

    compression = _COMPRESSIONS.get(path.suffix.lower())
    suffix = (path.with_suffix("") if compression else path).suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _of_records(path, _parquet_rows(path, spread))
            return
        with path.open("rb") as raw:
            file = pyarrow.input_stream(path, compression) if compression else raw
            encoding = json.detect_encoding(head := file.read(_BLOCK))
            if "\0" in (start := next(_decoded(path, [head], encoding)))[:_PIECE]:
                raise CheckpointError(
                    f"{path} is binary data, or UTF-16 with no mark; save text as UTF-8"
                )
            if suffix in (".csv", ".tsv"):
                file = pyarrow.input_stream(path, compression)
                yield from _of_records(path, _csv_rows(path, file, start, encoding))
                return
            blocks = _limited(path, chain([head], iter(partial(file.read, _BLOCK), b"")), len)
            texts, trial = tee(_decoded(path, blocks, encoding))
            is_json = suffix in (".json", *_JSON_LINES) or _are_records(_json_values(path, trial))
            del trial
            is_large, unit = spread and not compression and path.stat().st_size > MOST_READ, "line"
            has_lines = suffix in _JSON_LINES or not is_json
            if is_large and encoding.startswith("utf-8") and has_lines:
                texts, unit = _parts(path, whole_lines=is_json), "sampled line"
            if is_json:
                yield from _of_records(path, _json_values(path, texts, unit))
            else:
                yield from (piece for text in texts for piece in _pieces(text, ends_record=False))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        if "straddling" in (cause := " ".join(str(error).split())):
            raise CheckpointError(f"{path} has an open quote, or a row that {_TOO_LARGE}") from None
        raise CheckpointError(
            f"{path} cannot be read as its name says: {cause:.300}; mend it, or name it for its"
            " format"
        ) from None


def _limited(path: Path, items: Iterable[T], cost: Callable[[T], int]) -> Iterator[T]:
    """Refuses a small file that unpacks to a huge one."""
    left, is_file = max(MOST_READ, _MOST_GROWTH * path.stat().st_size), path.is_file()
    for item in items:
        if (left := left - cost(item)) < 0 and is_file:
            raise CheckpointError(
                f"{path} unpacks to over {MOST_READ:,} bytes and {_MOST_GROWTH} times its size,"
                " the limit; pass a part of it, as a plain file"
            )
        yield item


def _parts(path: Path, *, whole_lines: bool) -> Iterator[str]:
    """Evenly spaced parts of a large UTF-8 file."""
    with path.open("rb") as file:
        for number in range(_PARTS):
            start = (path.stat().st_size - _BLOCK) * number // (_PARTS - 1)
            if start > file.tell():
                file.seek(start)
                file.readline(4 * LARGEST_RECORD * whole_lines)
            part = file.read(_BLOCK) + file.readline(4 * LARGEST_RECORD * whole_lines)
            # A part may start or end inside a character.
            yield part.decode("utf-8-sig", "ignore").replace("\r\n", "\n")


def _pieces(text: str, *, ends_record: bool) -> Iterator[Passage]:
    """Cuts a text into passages, so that a sample comes from all over it."""
    for start in range(0, len(text), _PIECE):
        end = start + _PIECE
        yield Passage(text=text[start:end], ends_record=ends_record and end >= len(text))


def _of_records(path: Path, records: Iterable[Record]) -> Iterator[Passage]:
    for place, record, size in _limited(path, records, lambda _: _RECORD_COST):
        if size > LARGEST_RECORD:
            raise CheckpointError(f"{place} {_TOO_LARGE}")
        passage = passage_of(place, record)
        yield from [passage] if passage.messages else _pieces(passage.text, ends_record=True)


def _are_records(values: Iterator[Record]) -> bool:
    """The first two values decide, so that a broken record further on is an error."""
    found: list[Any] = []
    try:
        found.extend(value for _, value, _ in islice(values, 2))
    except _NotJson as error:
        # Prose may start by quoting a record.
        found = found if error.is_in_record else []
    if not found or not all(isinstance(value, dict) for value in found):
        return False
    return len(found) == 2 or bool(FIELDS & set(map(field_name, found[0])))


def _integer(digits: str) -> float:
    return int(digits) if len(digits) < 100 else float(digits)  # Python refuses very long ones.


def _json_values(path: Path, texts: Iterator[str], unit: str = "line") -> Iterator[Record]:
    """Each value, or each item of an array. A value may span lines, as jq's do."""
    decode = json.JSONDecoder(parse_int=_integer).raw_decode
    text, at, counted, line, has_more = "", 0, 0, 1, True

    def following() -> str:
        """Moves to the next character that is no space, with a whole record read beyond it."""
        nonlocal text, at, counted, line, has_more
        while True:
            at = _NOT_SPACE.search(text, at).start()  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, at), at
            if not has_more or len(text) - at > LARGEST_RECORD:
                return text[at : at + 1]
            more = list(islice(texts, 2 * LARGEST_RECORD // _BLOCK))
            text, at, counted, has_more = "".join([text[at:], *more]), 0, 0, bool(more)

    def value(item: int = 0) -> Record:
        nonlocal at
        start, place = at, f"{path}, {unit} {line}" + f", item {item}" * bool(item)
        try:
            found, at = decode(text, start)
        except json.JSONDecodeError as error:
            is_cut = has_more and (error.pos > len(text) - 10 or "Unterminated" in error.msg)
            cause = _TOO_LARGE if is_cut else _NOT_JSON.format(error.msg.removesuffix(" at"))
            raise _NotJson(f"{place} {cause}", bool(item) or text[start] == "{") from None
        except RecursionError:
            raise _NotJson(f"{place} {TOO_DEEP}; {MEND_RECORD}") from None
        return place, {"text": found} if item and isinstance(found, str) else found, at - start

    while mark := following():
        if mark != "[":
            yield value()
            continue
        item = 0
        while mark != "]":
            at, item = at + 1, item + 1
            if following() == "]":
                yield str(path), {}, 2  # Empty arrays count towards the limit too.
                break
            yield value(item)
            if (mark := following()) not in (",", "]"):
                raise _NotJson(f"{path}, {unit} {line} " + _NOT_JSON.format("Expecting ','"))
        at += 1


def _csv_rows(path: Path, file: Any, start: str, encoding: str) -> Iterator[Record]:
    """`start` holds the header, which shows the delimiter."""
    from pyarrow import csv, py_buffer

    if not (header := next((line for line in start.split("\n") if line.strip(",;\t")), "")):
        return
    delimiter, skipped = max(",;\t", key=header.count), start.split("\n").index(header)
    parsing = csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
    )
    names = csv.read_csv(py_buffer(f"{header}\n".encode()), parse_options=parsing).column_names
    reading = csv.ReadOptions(
        block_size=LARGEST_RECORD, skip_rows=skipped, encoding=encoding.removesuffix("-sig")
    )
    types = dict.fromkeys(_columns(path, names), "string")
    as_text = csv.ConvertOptions(column_types=types, include_columns=list(types))
    yield from _rows(path, csv.open_csv(file, reading, parsing, as_text), skipped + 2)


def _parquet_rows(path: Path, spread: bool) -> Iterator[Record]:
    """Yields a Parquet file's rows, or for a large file a sample from all over it."""
    from pyarrow import parquet

    file = parquet.ParquetFile(path, buffer_size=_BLOCK, pre_buffer=False)
    groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
    if any(g.total_byte_size > max(g.num_rows, 1) * 4 * LARGEST_RECORD for g in groups):
        raise CheckpointError(f"{path} has a row that {_TOO_LARGE}")
    cost = sum(group.total_byte_size + group.num_rows * _RECORD_COST for group in groups)
    batches = file.iter_batches(16, None, _columns(path, file.schema_arrow.names), False)
    for place, row, size in _rows(path, batches, 1, 1 + 2 * cost // MOST_READ * spread):
        yield place, {name: _without_nulls(cell) for name, cell in row.items()}, size


def _columns(path: Path, names: list[str]) -> list[str]:
    """The columns that may hold text or chats."""
    known = [name for name in names if field_name(name) in FIELDS]
    if not known or len(set(map(field_name, known))) < len(known):
        raise without_layout(str(path), names)
    return known


def _rows(path: Path, batches: Iterable[Any], first: int, stride: int = 1) -> Iterator[Record]:
    """Yields the rows of every `stride`th batch."""
    for index, batch in enumerate(_limited(path, batches, lambda b: b.nbytes + _RECORD_COST * 20)):
        if batch.nbytes > len(batch) * 4 * LARGEST_RECORD + _BLOCK:
            raise CheckpointError(f"{path}, row {first} or one after it {_TOO_LARGE}")
        starts = range(0, len(batch), 1024) if index % stride == 0 else ()
        rows = (row for start in starts for row in batch.slice(start, 1024).to_pylist())
        for number, row in enumerate(rows, first):
            size = sum(len(cell if isinstance(cell, str) else str(cell)) for cell in row.values())
            yield f"{path}, row {number}", row, size
        first += len(batch)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the fields of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
