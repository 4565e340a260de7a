"""Results are frozen, pickle, and have a short repr."""

import dataclasses
import pickle

import numpy as np
import pytest

import nqk
from tests.support.cases import activations, hessian_of, weights
from tests.support.compare import assert_same


@pytest.fixture(params=["AffineTensor", "GptqResult"])
def result(request):
    solved = nqk.gptq(weights((30, 64)), hessian_of(64), "uint4", block=16, act_order=True)
    result = solved if request.param == "GptqResult" else solved.tensor
    assert type(result) is getattr(nqk, request.param)
    return result


def test_frozen(result):
    for field in dataclasses.fields(result):
        with pytest.raises(AttributeError):
            setattr(result, field.name, None)


def test_pickles(result):
    assert_same(pickle.loads(pickle.dumps(result)), result)


def test_short_repr(result):
    text = repr(result)
    assert text.startswith(type(result).__name__) and "uint4" in text
    assert len(text) < 200 and "\n" not in text


@pytest.mark.parametrize(
    ("block", "sizes", "grid"),
    [
        (None, (3, 4, 10), (1, 1, 1)),
        (-1, (1, 1, 10), (3, 4, 1)),
        (4, (1, 1, 4), (3, 4, 3)),
        (np.int64(99), (1, 1, 10), (3, 4, 1)),
        ((-1, 3, 1), (3, 3, 1), (1, 2, 10)),
    ],
    ids=str,
)
def test_fields_of_a_tensor(block, sizes, grid):
    q = nqk.quantize(weights((3, 4, 10)), "INT4", block=block, symmetric=True)
    assert (q.format, q.shape, q.block, q.group_index) == ("int4", (3, 4, 10), sizes, None)
    assert (q.codes.dtype, q.scale.dtype, q.scale.shape) == (np.int8, np.float32, grid)
    assert_same(q.zero_point, np.zeros(grid, np.int8))


def test_a_pickled_hessian_goes_on_adding():
    x, hessian = activations(20, 9), nqk.Hessian(9)
    hessian.add(x[:10])
    restored = pickle.loads(pickle.dumps(hessian))
    for each in (hessian, restored):
        each.add(x[10:])
    assert_same(restored.matrix, hessian.matrix)
    assert restored.samples == 20 and len(repr(restored)) < 100


def test_errors_pickle_and_are_value_errors():
    error = pickle.loads(pickle.dumps(nqk.QuantizationError("why")))
    assert isinstance(error, nqk.QuantizationError) and isinstance(error, ValueError)


def test_the_format_table_is_read_only():
    with pytest.raises(TypeError):
        nqk.FORMATS["int4"] = None
    with pytest.raises(AttributeError):
        nqk.FORMATS["int4"].bits = 5
