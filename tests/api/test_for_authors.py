"""What an author of a converter meets: examples, help, names, types and suggestions."""

import pydoc
import typing

import numpy as np
import pytest

import nqk
from nqk._api import names
from tests.support.cases import weights
from tests.support.compare import assert_same
from tests.support.docstrings import assert_example_runs, public_objects

X = weights((4, 256), "float32")
DROP_INS = "nqk.compat.gguf", "nqk.compat.onnx", "nqk.compat.tinytorch"


@pytest.mark.parametrize(("value", "module"), list(public_objects("nqk", "nqk.scalar", *DROP_INS)))
def test_every_docstring_has_an_example_that_runs(value, module, tmp_path, monkeypatch):
    assert_example_runs(value, module, tmp_path, monkeypatch)


def test_help_comes_to_its_words_at_once():
    assert pydoc.render_doc(nqk.quantize, renderer=pydoc.plaintext).index("Quantize `x`") < 220


@pytest.mark.parametrize(
    ("short", "format", "options"),
    [
        ("UINT4:32", "uint4", {"block": 32}),
        ("int8:row:symmetric", "int8", {"block": -1, "symmetric": True}),
        (
            "int8:symmetric:fp16:row",
            "int8",
            {"block": "row", "symmetric": True, "scale_dtype": "f16"},
        ),
        ("fp8", "float8_e4m3fn", {}),
        ("mxfp6:64", "fp6", {"block": 64, "scale_dtype": "e8m0"}),
        ("mxfp8", "float8_e4m3fn", {"block": 32, "scale_dtype": "float8_e8m0fnu"}),
        ("fp4:16:fp8", "float4_e2m1fn", {"scale_dtype": "float8_e4m3fn"}),
    ],
)
def test_spellings(short, format, options):
    assert_same(nqk.quantize(X, short), nqk.quantize(X, format, **options))


def test_short_names_serve_every_function():
    for short, name in {"bf16": "bfloat16", "FP16": "float16", "fp8": "float8_e4m3fn"}.items():
        assert nqk.cast(X, short).dtype == name
    assert nqk.dequantize(nqk.quantize(X, "q8_0"), dtype="bf16").dtype == "bfloat16"
    assert nqk.quantize_linear(X, 1.0, format="fp8").dtype == "float8_e4m3fn"
    assert nqk.gptq(X, np.eye(256), "uint4:64").tensor.block == (1, 64)


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("uint4:32", {"block": 64}, "has its block already"),
        ("uint4:32:64", {}, r"write uint4\[:BLOCK\]"),
        ("uint4:0", {}, "positive number"),
        ("q4_k:32", {}, "fixes its own blocks"),
        ("mxfp8", {"scale_dtype": "fp16"}, "has its type of scales"),
    ],
)
def test_a_spelling_that_conflicts(format, options, cause):
    with pytest.raises(ValueError, match=cause):
        nqk.quantize(X, format, **options)


@pytest.mark.parametrize(
    ("call", "wrong"),
    [
        (lambda name: nqk.gptq(X[:, :0], np.eye(0), name), "nvfp"),
        (lambda name: nqk.gptq(X[:, :0], np.eye(0), name), "nvfp4"),
        (lambda name: nqk.quantize(X[:0], "int4", scale_dtype=name), "float8"),
        (lambda name: nqk.quantize(X[:0], "fp4", scale_dtype=name), "float64"),
        (lambda name: nqk.dequantize(nqk.quantize(X[:0], "int4"), dtype=name), "float8_e5"),
        (lambda name: nqk.quantize_linear(X[:0], 1.0, format=name), "q4_0"),
    ],
)
def test_an_error_suggests_only_what_works(call, wrong):
    lead = "the nearest are " if wrong == "nvfp" else "choose from "
    with pytest.raises(ValueError, match=lead) as refusal:
        call(wrong)
    for name in str(refusal.value).partition(lead)[2].split(", "):
        call(name)


def test_literal_names_give_the_kind_that_they_promise():
    promised = {
        nqk.AffineTensor: typing.get_args(names.AffineName),
        nqk.BlockTensor: typing.get_args(names.BlockName),
    }
    for kind, spellings in promised.items():
        assert {type(nqk.quantize(X[:0], name)) for name in spellings} == {kind}
    floats = {"float64", "float32", "float16", "bfloat16", "float8_e8m0fnu"}
    assert set(nqk.FORMATS).difference(*promised.values()) == floats
