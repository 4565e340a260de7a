"""Destinations' names, and how errors spell an option."""

import ast
import re

import pytest

import nqk
from devtools import ROOT
from devtools.gguf_models import save_llama
from tests.cli.support import run_here


@pytest.fixture
def model(tmp_path):
    return save_llama(tmp_path / "model.gguf")


@pytest.mark.parametrize("name", ["out.onnx", "out.ONNX", "out.safetensors", "out.npz"])
def test_gguf_bytes_never_get_another_kind_of_name(model, name):
    with pytest.raises(nqk.OptionError, match=r"from GGUF; end the name in \.gguf"):
        nqk.quantize_file(model, f"{model.parent}/{name}", "Q8_0")
    assert list(model.parent.iterdir()) == [model]


@pytest.mark.parametrize("name", ["out", "out.bin", "Qwen2.5-0.5B"])
def test_a_gguf_source_may_take_a_name_with_no_known_suffix(model, name):
    nqk.quantize_file(model, out := model.with_name(name), "Q8_0")
    assert out.read_bytes().startswith(b"GGUF")


def test_python_reads_keywords_and_the_command_line_flags(model, capsys):
    out = model.with_name("out.gguf")
    assert "pass --imatrix or --calibrate" in run_here(
        capsys, "quantize", model, out, "--format=IQ2_M"
    ).refusal(2)
    with pytest.raises(nqk.OptionError, match="pass `imatrix` or `calibrate`"):
        nqk.quantize_file(model, out, "IQ2_M")
    with pytest.raises(TypeError, match="unexpected keyword argument 'imatrx'"):
        nqk.quantize_file(model, out, "Q8_0", imatrx="file")


def test_only_the_command_line_spells_flags():
    files = (path for path in (ROOT / "nqk").rglob("*.py") if "_cli" not in path.parts)
    flags = {
        flag
        for path in files
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for flag in re.findall(r"(?<![\w/-])--[a-z][\w-]+", node.value)
    }
    converters = {"--mmproj", "--no-mtp", "--outtype", "--sentence-transformers-dense-modules"}
    assert flags == {"--lora", "--reranking", *converters}  # All are llama.cpp's.
