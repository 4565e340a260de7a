"""How `nqk quantize` ends, what it advises, and its bar while kernels compile."""

import re
import sys
from dataclasses import replace

import pytest

from devtools import gguf_models as models
from nqk._cli import progress
from nqk._containers.gguf.release.commands import commands
from nqk._pipeline.quantize_file import Conversion
from nqk._runtime import cache, permission
from tests.cli.support import run_here


@pytest.fixture
def quantize(tmp_path, monkeypatch, capsys):
    def run(*arguments, architecture="llama", describe=lambda writer: None):
        def described(writer):
            writer.add_tokenizer_model("llama")
            describe(writer)

        tensors = {f"blk.{n}.ffn_up.weight": models.weights((64, 256), seed=n) for n in range(2)}
        models.save("in.gguf", tensors, described, architecture)
        return run_here(capsys, "quantize", "in.gguf", *arguments)

    monkeypatch.chdir(tmp_path)
    return run


def test_a_file(quantize):
    text = quantize("My model.gguf", "--format=Q8_0", describe=lambda w: w.add_chat_template("x"))
    assert text.out.splitlines()[-10:] == [
        "Wrote My model.gguf as Q8_0",
        "Size: 65.8 kB -> 35.2 kB (53.5%)",
        "",
        "To run it in llama.cpp:",
        "  llama-cli -m 'My model.gguf'",
        "",
        "To run it in Ollama:",
        "  nqk modelfile 'My model.gguf' > 'My model.Modelfile'",
        "  ollama create my-model -f 'My model.Modelfile'",
        "  ollama run my-model",
    ]


def test_a_release(quantize):
    assert quantize("out/", "--format=Q8_0,Q4_0").out.splitlines()[-11:] == [
        "Wrote out/ from a source of 65.8 kB",
        "  File             Size  Of the source",
        "  in-Q8_0.gguf  35.1 kB          53.4%",
        "  in-Q4_0.gguf  18.8 kB          28.5%",
        "",
        "To run it in llama.cpp:",
        "  llama-completion -m out/in-Q8_0.gguf -p 'Once upon a time' -n 64",
        "",
        "To run it in Ollama:",
        "  ollama create in-q8_0 -f out/Modelfile",
        "  ollama run in-q8_0",
    ]


def test_a_dry_run_has_nothing_to_run(quantize):
    assert quantize("o.gguf", "--format=Q8_0", "--dry-run").out.splitlines()[-1].startswith("Size:")


def test_an_mmproj_is_only_for_llama_cpp(tmp_path):
    plan = Conversion(models.save_llama(tmp_path / "in.gguf"), tmp_path / "o.gguf", "Q8_0").plan
    found = commands({"o.gguf": replace(plan, beside={"mmproj-o.gguf": plan})}, is_release=False)
    assert found["llama.cpp"] == ["llama-server -m o.gguf --mmproj mmproj-o.gguf"]
    assert list(found) == ["llama.cpp", "Ollama, with text only"]


def encoder(pooling):
    def describe(writer):
        writer.add_causal_attention(False)
        writer.add_uint32("bert.pooling_type", pooling)

    return {"architecture": "bert", "describe": describe}


def test_encoders_get_their_own_commands(quantize):
    embeds = quantize("a.gguf", "--format=Q8_0", **encoder(1)).out
    assert "llama-embedding -m a.gguf -p 'Some text'" in embeds
    assert embeds.endswith("ollama run a 'Some text'\n")
    ranks = quantize("b.gguf", "--format=Q8_0", **encoder(4)).out
    assert ranks.endswith("llama-server -m b.gguf --reranking\n")


@pytest.mark.parametrize(
    "flags", ["--bits=5", "--bits=1", "--format=IQ2_XS", "--bits=3 --types=iq2_xs"]
)
@pytest.mark.parametrize(
    ("model", "open"),
    [({}, {"calibrate", "imatrix"}), ({"architecture": "mamba"}, {"imatrix"}), (encoder(1), set())],
)
def test_advice_names_only_what_serves_the_model(quantize, flags, model, open):
    outcome = quantize("out.gguf", *flags.split(), **model)
    named = set(re.findall("calibrat|imatrix", outcome.out + outcome.err))
    assert named == {name[:8] for name in (open - {"imatrix"} if flags == "--bits=5" else open)}


def test_the_bar_says_when_kernels_compile_and_forgets_that_time(monkeypatch):
    from rich.progress import Progress

    bars, real = [], Progress.start
    monkeypatch.setattr(Progress, "start", lambda bar: bars.append(bar) or real(bar))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)

    def shown():
        (task,) = bars[-1].tasks
        return task.description, task.total, task.time_remaining is not None

    with permission.allowed(progress.say_compiling), progress.staged_progress() as report:
        cache.before_compiling()
        assert not bars
        cache.before_compiling()
        assert shown() == ("Compiling kernels", None, False)
        for done in (1, 2, 3):
            report("Quantizing", done, 10)
        assert shown() == ("Quantizing", 10, True)
        cache.before_compiling()
        assert shown() == ("Compiling kernels", None, False)
        report("Quantizing", 4, 10)
        assert shown() == ("Quantizing", 10, False)
        assert bars[-1].tasks[0].completed == 4


def test_a_logs_estimate_leaves_out_compiling(monkeypatch, capsys):
    clock = iter([0, 100, 110])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with permission.allowed(progress.say_compiling), progress.staged_progress() as report:
        report("Quantizing", 0, 100)
        cache.before_compiling()
        report("Quantizing", 10, 100)
        report("Quantizing", 20, 100)
    assert capsys.readouterr().err.splitlines()[1:] == ["Quantizing: 20%, 0:01:20 left"]
