"""Every form of the same content reads as the same string, and what is not text is named."""

import bz2
import csv
import gzip
import io
import json
import random
import subprocess
import sys

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from nqk import CheckpointError
from nqk._inference import text as reader
from nqk._inference.text import read_text
from tests import ROOT

PARTS = ['  Café "one"\n\tsecond\u2028line\x85\x0c 🙂', "Привет, мир 你好 \n"]
TEXT = "\n\n".join(PARTS)
RECORD = '{"text": "a"}\n'


def read(folder, content, name="text.txt"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return joined(read_text(path))


def joined(text):
    return "".join(p.text + "\n\n" * p.ends_record for p in text.passages).removesuffix(
        "\n\n" * text.passages[-1].ends_record
    )


def forms(end):
    records = [{"id": 1, "text": part.replace("\n", end)} for part in PARTS]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    yield ".txt", TEXT
    for suffix in (".JSONL", ".json", ".txt", ""):
        yield suffix, "\n".join(lines)
        yield suffix, "\n" + "\n \n".join(map(json.dumps, records)) + "\n\n"
        yield suffix, "\n\ufeff".join(lines)
        yield suffix, '\n{"text": ""}\n'.join(lines)
        yield suffix, json.dumps(records)
        yield suffix, json.dumps(records, indent=2)
        yield suffix, "\n".join(json.dumps(record, indent=2) for record in records)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_every_form_gives_the_same_text(tmp_path, encoding, mark, end):
    for suffix, content in forms(end):
        data = (mark + content.replace("\n", end)).encode(encoding)
        assert read(tmp_path, data, f"text{suffix}") == TEXT, content


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text", ["word", "Привет мир", "一二三\u3000四五六。\n", "नमस्ते दुनिया", "ab " + "🙂" * 9]
)
def test_wide_text_in_any_script(tmp_path, text, encoding):
    mark = "\ufeff" * (encoding != "utf-32")
    assert read(tmp_path, (mark + text).encode(encoding)) == text


@pytest.mark.parametrize(
    "text",
    [
        "{ braces } start this prose\n",
        '{"a", 1},\n{"b", 2},\n',
        '{\n  "name": "package",\n  "version": 1\n}\n',
        RECORD + "is a record, and this\nis prose about it.\n",
        "{}\n",
        "[1] A footnote\n",
        "[" * 100_000,
        '["Quoted"] in brackets',
        "1\n2\n3\n",
        '"Quoted."\n',
        "<!DOCTYPE html>\n<p>A page</p>",
        "GGUF is a format",
        "PAR1 is a receptor",
        "\x1b[1mbold\x1b[0m\x1a",
        "A long text " * 400 + "with a stray \0",
        "\n\n  padded \n\n\n",
        "é" * 70_000 + "a" + "é" * 70_000,
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_plain_text_is_unchanged(tmp_path, text):
    assert read(tmp_path, text) == text


@pytest.mark.parametrize("name", ["text.jsonl", "text.txt"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut\n' + RECORD, "is not valid JSON: Invalid control character"),
        ('{"text": "cut', "is not valid JSON: Unterminated string"),
        ('{"text": "a"\n' + RECORD, "is not valid JSON: Expecting ','"),
        ("{'text': 'a'}", "is not valid JSON: Expecting property name"),
        ('{"prompt": "a", "é": 1}', 'has no "text" field .*"prompt", "é"'),
        ('{"role": "user", "content": "a"}', 'has no "text" field'),
        ('{"text": ["a"]}', 'has no "text" field that is a string'),
        ('"a"', "is not an object"),
        ('{"text": "\\ud83d!"}', r"has \\ud83d, which is half of a surrogate pair"),
    ],
)
def test_a_bad_record_is_named(tmp_path, name, line, cause):
    with pytest.raises(CheckpointError, match=f"{name}, line 4 {cause}"):
        read(tmp_path, f"{RECORD}\r\n{RECORD}{line}", name)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "Prose.\n", "line 1 is not valid JSON"),
        ("a.jsonl", "[" * 100_000, "line 1, item 1 is nested too deeply"),
        ("a.jsonl", '{"text": " "}\n{"text": ""}', "has no text"),
        ("a.json", '[{"text": "a"}, {"body": "b"}]', 'item 2 has no "text" field .*"body"'),
        ("chat", '{"messages": []}\n' * 2, "has no text"),
        ("a.txt", '[{"id": 1}, {"id": 2}]', 'item 1 has no "text" field .*"id"'),
        ("a.json", "[1, 2]", "item 1 is not an object"),
        ("a.txt", '[\n {"text": "a"},\n {"te', "is not valid JSON"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user"}]}',
            'a message without a "role" and a "content"',
        ),
        ("a.txt", "", "has no text"),
        ("a.jsonl", "\ufeff \r\n", "has no text"),
        ("a.txt", "a\r\ncafé x".encode("cp1252"), "is not UTF-8 at byte 6 .*save text as UTF-8"),
        ("a.txt", "café".encode()[:-1], "is not UTF-8 at byte 3 .unexpected end"),
        ("a.txt", "\ufeffa\nb".encode("utf-16-le")[:-1], "is not UTF-16-LE at byte 6"),
        (
            "a.bin",
            random.Random(0).randbytes(100_000),
            "is not UTF-8 .* name the file for its format",
        ),
        ("a.bin", bytes(1000), "is binary data"),
        ("a.bin", np.arange(5000, dtype=np.int32).tobytes(), "is not UTF-32"),
        ("a.txt", "Привет мир".encode("utf-16-le"), "UTF-16 with no mark; save text as UTF-8"),
        ("a.jsonl", gzip.compress(b"a", mtime=0), r"is not UTF-8 .*\.gz"),
        ("a.gz", b"plain text", "cannot be read as its name says"),
        ("a.gz", gzip.compress(b"a" * 999, mtime=0)[:-9], "cannot be read .*Truncated"),
        ("a.parquet", b"PAR1\x15\x04PAR1", "cannot be read as its name says"),
        ("a.csv", "id,body\n1,a\n", 'has no "text" field .*"id", "body"'),
        ("a.csv", 'text\n"' + "a" * 9_000_000, "a row that is over the limit of 4,000,000"),
        ("a.csv", "id,text\n1,a,b\n", "Expected 2 columns, got 3"),
        ("a.csv", "messages\nHello\n", 'row 2 has a "messages" field that is not a JSON list'),
        ("a.jsonl", '{"text": "' + "a" * 4_000_000 + '"}', "line 1 is over the limit of 4,000,000"),
        ("a.jsonl", '{"text": "' + "a" * 9_000_000, "line 1 is over the limit of 4,000,000"),
        ("a.json", '{"prompt": "a", "output": ' + '{"a":' * 70 + "1" + "}" * 71, "limit is 64"),
        ("a.safetensors", b'\x08\0\0\0\0\0\0\0{"a":1} ', "is not UTF-32"),
        ("a.txt", b"a" * 200_000 + b"\xe9 a", "is not UTF-8 at byte 200,000"),
        ("a.gguf", b"GGUF\3\0\0\0", "is binary data"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "line 1 is not valid JSON"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_is_not_text_is_named(tmp_path, name, content, cause):
    with pytest.raises(CheckpointError, match=f"{name}.*{cause}"):
        read(tmp_path, content, name)


def test_an_array_of_strings_is_not_prose(tmp_path):
    assert read(tmp_path, '["a\\nb", "c"]') == "a\nb\n\nc"


def test_a_prompt_beside_a_text_is_kept_once(tmp_path):
    records = '{"prompt": "a", "text": "b"}\n{"prompt": "c", "text": "c d"}'
    assert read(tmp_path, records) == "a\n\nb\n\nc d"


def test_a_folder_and_a_missing_file(tmp_path):
    with pytest.raises(CheckpointError, match="is a folder"):
        read_text(tmp_path)
    with pytest.raises(CheckpointError, match="absent: no such file"):
        read_text(tmp_path / "absent")


def test_a_pipe_is_read_to_its_end_without_torch():
    code = (
        "import pathlib, sys; from nqk._inference.text import read_text;"
        "found = read_text(pathlib.Path('/dev/stdin')).passages;"
        "print(*(passage.text for passage in found), sep='\\n\\n', end='');"
        "sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    data = (RECORD * 20_000).encode("utf-16")
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, input=data, capture_output=True, cwd=ROOT, check=True)
    assert result.stdout.decode() == "\n\n".join("a" * 20_000)


def table(rows, delimiter=","):
    csv.writer(written := io.StringIO(), delimiter=delimiter).writerows(rows)
    return written.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t")])
def test_a_table_gives_its_text_column(tmp_path, name, delimiter, encoding):
    rows = [[], ["id", "Text"], *enumerate(PARTS), [], ["  "], [2, "007"], [3, "NA"]]
    assert read(tmp_path, table(rows, delimiter).encode(encoding), name) == TEXT + "\n\n007\n\nNA"


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [(".gz", gzip.compress), (".bz2", bz2.compress), (".zst", pyarrow.Codec("zstd").compress)],
)
def test_compressed_files(tmp_path, suffix, compress):
    for inner, content in (*forms("\n"), (".csv", table(zip(["text", *PARTS])))):
        assert (
            read(tmp_path, bytes(compress(content.encode("utf-16"))), f"a{inner}{suffix}") == TEXT
        )


def save_lines(path, lines):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.table({"text": lines}), path, row_group_size=int(path.stem))
        return
    records = [json.dumps({"text": line}) for line in lines]
    forms = {".txt": lines, ".csv": ["text", *lines], ".json": ["[", ",".join(records), "]"]}
    content = "\n".join(forms.get(path.suffix, records)).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.mark.parametrize(
    "name", ["a.txt", "a.jsonl", "a.json", "a.csv", "a.jsonl.gz", "500.parquet", "9999.parquet"]
)
def test_a_large_file_is_sampled_from_all_over(tmp_path, monkeypatch, name):
    for limit, size in {"MOST_READ": 10**6, "_LEAST_KEPT": 10**5, "_BLOCK": 4096}.items():
        monkeypatch.setattr(reader, limit, size)
    lines = [letter * 480 + f"{n**9:020}"[-20:] for letter in "abcd" for n in range(1500)]
    save_lines(path := tmp_path / name, lines)
    found = joined(read_text(path, 100, spread=True))
    assert 10**5 < len(found) < 2.1 * 10**5
    assert [found.count(c) / len(found) for c in "abcd"] == pytest.approx([0.25] * 4, abs=0.15)
    assert set(joined(read_text(path, 100))) == set("a\n0123456789")


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("a.gz", "", "a "),
        ("a.json.gz", RECORD, "[]"),
        ("a.jsonl.gz", "", RECORD),
        ("a.csv.gz", "text\na\n", "\n"),
    ],
)
def test_a_gzip_bomb_is_refused(tmp_path, monkeypatch, name, head, line):
    monkeypatch.setattr(reader, "MOST_READ", 10**6)
    block = gzip.compress(line.encode() * 10**6)
    (path := tmp_path / name).write_bytes(gzip.compress(head.encode()) + block * 3)
    with pytest.raises(
        CheckpointError, match=f"{name} unpacks to over 1,000,000 bytes and 100 times"
    ):
        read_text(path, 100, spread=True)


def test_a_parquet_bomb_is_refused(tmp_path):
    column = pyarrow.DictionaryArray.from_arrays(np.zeros(10**4, np.int32), ["a" * 10**6])
    parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(CheckpointError, match=r"a\.parquet unpacks to over 128,000,000 bytes"):
        read_text(tmp_path / "a.parquet", 100, spread=True)
