"""A CPU torch tensor gives the bytes that the same NumPy array gives, in every public function."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch

import nqk
from nqk.compat.tinytorch import dequantize_int8, quantize_int8

pytestmark = pytest.mark.torch

DTYPES = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda t: t.repeat_interleave(2, -1)[..., 1::2],
}
FLOAT_FORMS = LAYOUTS | {
    "parameter": torch.nn.Parameter,
    "in_a_graph": lambda t: LAYOUTS["transposed"](t.requires_grad_() * 1),
}

RNG = np.random.default_rng(0)
WEIGHT, SAMPLES = 4 * RNG.standard_normal((6, 64)), RNG.standard_normal((3, 50, 64))
HESSIAN = np.einsum("abi,abj->ij", SAMPLES, SAMPLES) + 20 * np.eye(64)
POSITIVE = RNG.uniform(0.1, 1, 64)
CODES = RNG.integers(-8, 8, (6, 64), dtype=np.int8)


def gptq_from_activations(given):
    hessian = nqk.Hessian(64)
    hessian.add(given(SAMPLES))
    return nqk.gptq(WEIGHT, hessian, "uint4")


# Each call passes its float arguments through `given`.
FLOAT_CALLS = {
    "round": lambda given: nqk.round(given(WEIGHT)),
    "cast": lambda given: nqk.cast(given(WEIGHT), "float16", rounding="stochastic", seed=1),
    "quantize": lambda given: nqk.quantize(given(WEIGHT), "uint4", block=32),
    "importance": lambda given: nqk.quantize(WEIGHT, "uint4", block=32, importance=given(POSITIVE)),
    "quantize_linear": lambda given: nqk.quantize_linear(given(WEIGHT), given(POSITIVE), CODES[0]),
    "dequantize_linear": lambda given: nqk.dequantize_linear(CODES, given(POSITIVE)),
    "Hessian": gptq_from_activations,
    "gptq": lambda given: nqk.gptq(given(WEIGHT), given(HESSIAN), "uint4", block=32),
}
INTEGER_CALLS = {
    "quantize_linear": lambda given: nqk.quantize_linear(WEIGHT, POSITIVE, given(CODES[0])),
    "dequantize_linear": lambda given: nqk.dequantize_linear(
        given(CODES), POSITIVE, given(CODES[0])
    ),
    "pack_bits": lambda given: nqk.pack_bits(given(CODES), 4),
    "unpack_bits": lambda given: nqk.unpack_bits(given(CODES[0].view(np.uint8)), 4, count=128),
}


def fingerprint(result):
    if dataclasses.is_dataclass(result):
        return [fingerprint(getattr(result, field.name)) for field in dataclasses.fields(result)]
    if isinstance(result, np.ndarray):
        return result.dtype, result.shape, result.tobytes()
    assert not isinstance(result, torch.Tensor)
    return result


@pytest.mark.parametrize("form", FLOAT_FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("call", FLOAT_CALLS)
def test_float_tensors(call, dtype, form):
    given = []

    def array(values):
        return values.astype(DTYPES[dtype])

    def tensor(values):
        exact = torch.tensor(array(values).astype(np.float64)).to(getattr(torch, dtype))
        given.append((FLOAT_FORMS[form](exact.clone()), exact))
        return given[-1][0]

    assert fingerprint(FLOAT_CALLS[call](tensor)) == fingerprint(FLOAT_CALLS[call](array))
    assert all(torch.equal(after, before) for after, before in given)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", INTEGER_CALLS)
def test_integer_tensors(call, layout):
    from_tensors = INTEGER_CALLS[call](lambda values: LAYOUTS[layout](torch.tensor(values)))
    assert fingerprint(from_tensors) == fingerprint(INTEGER_CALLS[call](np.array))


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_dtypes_name_formats(dtype):
    weight, tensor = WEIGHT.astype(np.float32), nqk.quantize(WEIGHT, torch.int8)
    theirs = torch.tensor(weight).to(getattr(torch, dtype))
    assert nqk.cast(weight, theirs.dtype).tobytes() == theirs.view(torch.uint8).numpy().tobytes()
    assert nqk.dequantize(tensor, dtype=theirs.dtype).dtype == DTYPES[dtype]


@pytest.mark.parametrize("form", [torch.clone, torch.nn.Parameter])
@pytest.mark.parametrize("values", [WEIGHT, 0.3], ids=["matrix", "scalar"])
def test_tinytorch_answers_with_plain_tensors(values, form):
    values = np.array(values, np.float32)
    ours, expected = quantize_int8(form(torch.tensor(values))), quantize_int8(values)
    assert ours[1:] == expected[1:]
    restored = dequantize_int8(form(ours[0]), *ours[1:])
    for tensor, array in ((ours[0], expected[0]), (restored, dequantize_int8(*expected))):
        assert (type(tensor), tensor.dtype) == (torch.Tensor, torch.float32)
        assert tensor.tolist() == array.tolist()


def test_a_tensor_that_is_not_on_the_cpu_is_refused():
    with pytest.raises(ValueError, match="is on meta; load its values"):
        nqk.quantize(torch.empty(4, 4, device="meta"), "int8")
