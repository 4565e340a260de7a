"""What calibration does before it needs torch."""

import sys
from pathlib import Path

import pytest

from devtools.gguf_models import save_llama
from nqk._calibration import settings
from nqk._cli import progress
from nqk._errors import how_to_install
from nqk._inference.tokens import Tokenizer, leading_chunks, spread_samples
from tests.cli.support import run_here

LETTERS = Tokenizer(lambda text: list(map(ord, text)), None, frozenset())


def spelled(tokens):
    return ["".join(map(chr, row)) for row in tokens]


def test_samples_come_from_all_over_the_text():
    tokens = spread_samples("abcdefghijklmnop", Path("t"), LETTERS, 3, 4)
    assert spelled(tokens) == ["abcd", "ghij", "mnop"]


def test_a_huge_text_is_not_tokenized_whole():
    lengths = []
    counting = Tokenizer(lambda text: lengths.append(len(text)) or LETTERS.encode(text), 1, set())
    tokens = spread_samples("a" * 10**5 + "z" * 10**5, Path("t"), counting, 2, 4)
    assert spelled(tokens) == ["\1aaa", "\1zzz"]
    assert spelled(leading_chunks("ab" * 10**5, Path("t"), counting, 1, 4)) == ["\1aba"]
    assert sum(lengths) < 1000


def test_chunks_start_with_the_first_token():
    tokenizer = Tokenizer(LETTERS.encode, ord("^"), frozenset())
    assert spelled(leading_chunks("abcdefghi", Path("t"), tokenizer, None, 4)) == ["^abc", "^efg"]
    with pytest.raises(ValueError, match="has 3 tokens, and one chunk needs 4"):
        leading_chunks("ab", Path("t"), tokenizer, None, 4)


@pytest.mark.parametrize(
    "option", ["--samples=8", "--context=8", "--seed=8", "--damp=8", "--no-smoothing"]
)
def test_options_need_calibrate(tmp_path, capsys, option):
    arguments = save_llama(tmp_path / "model.gguf"), tmp_path / "out.gguf", "--format=q4_0"
    message = run_here(capsys, "quantize", *arguments, option).refusal(2)
    assert f"{option.removesuffix('=8')} applies only with --calibrate" in message


@pytest.mark.parametrize(
    "command", ["quantize a b.gguf --format=q4_0 --calibrate", "compare a a --text=c"]
)
def test_missing_extra_says_what_to_install(monkeypatch, capsys, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    save_llama(tmp_path / "a")
    monkeypatch.setattr(settings, "_EXTRA", ("absent_package",))
    message = run_here(capsys, *command.split()).refusal()
    assert "needs absent_package; " in message and "`pip install " in message


def test_an_extra_can_be_installed_without_a_checkout(monkeypatch):
    listed = [
        "numpy>=1",
        'a<2; extra == "onnx"',
        'b ; extra == "onnx"',
        'c; extra == "onnxruntime"',
    ]
    monkeypatch.setattr("importlib.metadata.requires", lambda name: listed)
    assert how_to_install("onnx").endswith('run `pip install "a<2" "b"`')
    assert how_to_install("dask").endswith('folder, run `pip install ".[dask]"`')


def test_a_log_is_told_the_time_left(monkeypatch, capsys):
    clock = iter([0, 10, 40, 50])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    assert not sys.stderr.isatty()
    with progress.staged_progress() as report:
        for done in (20, 25, 40, 45):
            report("Calibrating", done, 100)
    assert capsys.readouterr().err == "Calibrating: 40%, 0:02:00 left\n"
