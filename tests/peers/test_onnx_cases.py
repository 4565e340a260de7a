"""onnx's own cases for QuantizeLinear, DequantizeLinear and Cast, through nqk and the reference."""

import importlib
import re
import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as onnx_cases

import nqk
from tests import ROOT, reference
from tests.support.compare import assert_same

# docs/numerics.md has the same list. Every other case must pass.
INAPPLICABLE = {
    r"test_cast_(\w+_to_U?INT[24]|U?INT[24]_to_\w+)": "`nqk.cast` converts between floats only",
    r"test_cast_e8m0_\w+": "ONNX's cases round up, which `nqk.cast` does not offer",
}


def collect():
    """Importing a module runs its generators. onnx's own collector imports all, which is slow."""
    with warnings.catch_warnings(action="ignore"):
        for module in ("cast", "quantizelinear", "dequantizelinear"):
            importlib.import_module(f"{onnx_cases.__name__}.{module}")
    return {case.name: case for case in onnx_cases._NodeTestCases}


CASES = collect()
APPLICABLE = [name for name in CASES if not any(re.fullmatch(p, name) for p in INAPPLICABLE)]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def run(library, node, inputs):
    """An attribute that nqk lacks is an unknown keyword, so it cannot be ignored."""
    options = {field.name: helper.get_attribute_value(field) for field in node.attribute}
    if node.op_type == "Cast":
        dtype = helper.tensor_dtype_to_np_dtype(options.pop("to"))
        # ONNX saturates by default, but only float8.
        saturate = bool(options.pop("saturate", True)) and dtype.name.startswith("float8")
        return library.cast(*inputs, dtype, saturate=saturate, **options)
    if node.op_type == "DequantizeLinear":
        return library.dequantize_linear(*inputs, **options)
    assert node.op_type == "QuantizeLinear"
    if "output_dtype" in options:
        options["format"] = helper.tensor_dtype_to_np_dtype(options.pop("output_dtype")).name
    return library.quantize_linear(*inputs, **options)


@pytest.mark.parametrize("library", [nqk, reference], ids=["nqk", "reference"])
@pytest.mark.parametrize("name", APPLICABLE)
def test_case(name, library):
    [node], [(inputs, [output])] = CASES[name].model.graph.node, CASES[name].data_sets
    inputs, expected = list(map(as_array, inputs)), as_array(output)
    if re.fullmatch(r"u?int[24]", expected.dtype.name):  # nqk keeps these in whole bytes
        expected = expected.astype(expected.dtype.name[:-1] + "8")
    assert_same(run(library, node, inputs), expected, inputs[0])


def test_each_operator_has_cases():
    operators = {CASES[name].model.graph.node[0].op_type for name in APPLICABLE}
    assert operators == {"Cast", "QuantizeLinear", "DequantizeLinear"}


@pytest.mark.parametrize(("pattern", "reason"), INAPPLICABLE.items())
def test_each_exception_is_needed_and_documented(pattern, reason):
    assert any(re.fullmatch(pattern, name) for name in CASES)
    assert reason in (ROOT / "docs/numerics.md").read_text(encoding="utf-8")
