"""Every form of the same content reads as the same string, and what is not text is named."""

import bz2
import gzip
import json
import lzma
import random
import subprocess
import sys

import numpy as np
import pytest

from nqk._inference.text import TextError, read_passages
from tests import ROOT

PARTS = ['  Café "one"\n\tsecond\u2028line\x85\x0c 🙂', "Привет, мир 你好 \n"]
TEXT = "\n\n".join(PARTS)
RECORD = '{"text": "a"}\n'


def read(folder, content, name="text.txt"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return "\n\n".join(map(str, read_passages(path)))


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
        "1\n2\n3\n",
        '"Quoted."\n',
        "<!DOCTYPE html>\n<p>A page</p>",
        "GGUF is a format",
        "PAR1 is a receptor",
        "\x1b[1mbold\x1b[0m\x1a",
        "A stray \0 in " + "a long text " * 20,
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
        ('{"text": "cut\n' + RECORD, "is not valid JSON: .* line 4 column 14"),
        ('{"text": "cut', "is not valid JSON: Unterminated string .* line 4 column 10"),
        ('{"text": "a"\n' + RECORD, "is not valid JSON: Expecting ',' .* line 5 column 1"),
        ("{'text': 'a'}", "is not valid JSON: Expecting property name"),
        ('{"prompt": "a", "é": 1}', 'has no "text" field .*"prompt", "é"'),
        ('{"text": null}', 'has no "text" field that is a string'),
        ('{"text": ["a"]}', 'has no "text" field that is a string'),
        ('"a"', "is not an object"),
        ('{"text": "\\ud83d!"}', r"has \\ud83d, which is half of a surrogate pair"),
    ],
)
def test_a_bad_record_is_named(tmp_path, name, line, cause):
    with pytest.raises(TextError, match=f"{name}, line 4 {cause}"):
        read(tmp_path, f"{RECORD}\r\n{RECORD}{line}", name)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "Prose.\n", "line 1 is not valid JSON"),
        ("a.jsonl", "[" * 100_000, "line 1 is nested too deeply"),
        ("a.jsonl", '{"text": " "}\n{"text": ""}', "has no text in its records"),
        ("a.json", '[{"text": "a"}, {"body": "b"}]', 'item 2 has no "text" field .*"body"'),
        ("chat", '{"messages": []}\n' * 2, 'line 1 has no "text" field .*"messages"'),
        ("a.txt", '[{"id": 1}]', 'item 1 has no "text" field .*"id"'),
        ("a.txt", "[1, 2]", "item 1 is not an object"),
        ("a.txt", '[\n {"text": "a"},\n {"te', "is not valid JSON"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user"}]}',
            'a message without a "role" and a "content"',
        ),
        ("a.txt", "", "is empty"),
        ("a.jsonl", "\ufeff \r\n", "is empty"),
        ("a.txt", "a\r\ncafé x".encode("cp1252"), "is not UTF-8 at byte 6 .*save it as UTF-8"),
        ("a.txt", "café".encode()[:-1], "is not UTF-8 at byte 3 .unexpected end"),
        ("a.txt", "\ufeffa\nb".encode("utf-16-le")[:-1], "is not UTF-16-LE at byte 6"),
        ("a.bin", random.Random(0).randbytes(100_000), "is not UTF-8 .* if it is text"),
        ("a.bin", bytes(1000), "is binary data"),
        ("a.bin", np.arange(5000, dtype=np.int32).tobytes(), "is not UTF-32"),
        ("a.txt", "Привет мир".encode("utf-16-le"), "UTF-16 with no mark; save text as UTF-8"),
        ("a.jsonl.gz", gzip.compress(b"a", mtime=0), "gzip; unpack it"),
        ("a.bz2", bz2.compress(b"a"), "bzip2; unpack it"),
        ("a.xz", lzma.compress(b"a"), "xz; unpack it"),
        ("a.parquet", b"PAR1\x15\x04PAR1", "is a Parquet file"),
        ("a.safetensors", b'\x08\0\0\0\0\0\0\0{"a":1} ', "is a safetensors file"),
        ("a.gguf", b"GGUF\3\0\0\0", "is a GGUF file"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_is_not_text_is_named(tmp_path, name, content, cause):
    with pytest.raises(TextError, match=f"{name}.*{cause}"):
        read(tmp_path, content, name)


def test_an_array_of_strings_is_not_prose(tmp_path):
    assert read(tmp_path, '["a\\nb", "c"]') == "a\nb\n\nc"


def test_a_folder_and_a_missing_file(tmp_path):
    with pytest.raises(TextError, match="is a folder"):
        read_passages(tmp_path)
    with pytest.raises(TextError, match="absent: no such file"):
        read_passages(tmp_path / "absent")


def test_a_pipe_is_read_to_its_end_without_torch():
    code = (
        "import pathlib, sys; from nqk._inference.text import read_passages;"
        "print(*read_passages(pathlib.Path('/dev/stdin')), sep='\\n\\n', end='');"
        "sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    data = (RECORD * 20_000).encode("utf-16")
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, input=data, capture_output=True, cwd=ROOT, check=True)
    assert result.stdout.decode() == "\n\n".join("a" * 20_000)


def test_numbers_and_an_empty_text_beside_a_chat(tmp_path):
    record = {"text": "", "instruction": "Double", "input": 12, "output": "24"}
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(record))
    assert list(map(str, read_passages(path))) == ["Double\n\n12\n\n24"]
