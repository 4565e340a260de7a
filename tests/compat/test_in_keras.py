"""The drop-in beside Keras itself, and inside it. The last test repeats the rest under 3.15."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import ops
from keras.src.quantizers import gptq as host
from keras.src.quantizers.quantizers import compute_quantization_parameters

import nqk
from nqk._api.arrays import as_array
from nqk.compat.keras import _width_known_by_extremes, gptq_quantize_matrix
from tests.support.cases import weights
from tests.support.host_cases import (
    assert_all_same,
)
from tests.support.host_inputs import (
    damped_hessian,
    inverse_hessian,
    restored_by_groups,
)
from tests.support.overlays import run_under

# Keras gives these warnings with or without nqk.
pytestmark = [
    pytest.mark.torch,
    pytest.mark.patched_libraries,
    pytest.mark.overlays,
    pytest.mark.filterwarnings(
        "ignore:__array__ implementation:DeprecationWarning",
        "ignore:Layer .* does not have a `quantize` method:UserWarning",
        "ignore:Invalid quantization mode:UserWarning",
    ),
]

TAKES_INVERSE = keras.__version__.startswith("3.15")
four_bits = partial(compute_quantization_parameters, bits=4, per_channel=True)


def run(solve, x, *matrix, **options):
    tensors = map(ops.convert_to_tensor, (x, *matrix))
    result = solve(*tensors, **{"compute_scale_zero": four_bits, **options})
    assert all(map(ops.is_tensor, result))
    return [as_array(tensor) for tensor in result]


def a_grid_of_our_own(group):
    """Float zero points, a scale of 0 in the first row, and another maxq in each."""
    rows = ops.arange(group.shape[0], dtype="float32")[:, None]
    scale = ops.std(group, axis=1, keepdims=True) / 3 * ops.minimum(rows, 1)
    return scale, ops.full_like(scale, 6.5), 11 + rows % 3


@pytest.mark.parametrize("activation_order", [False, True])
@pytest.mark.parametrize(
    ("group_size", "fit"),
    [
        (-1, four_bits),
        (32, partial(four_bits, bits=3, symmetric=True)),
        (40, partial(four_bits, bits=8, per_channel=False)),
        (25, a_grid_of_our_own),
    ],
)
def test_one_block_of_a_given_inverse_has_the_hosts_bits(
    monkeypatch, activation_order, group_size, fit
):
    x, inverse = weights((70, 100), seed=group_size + 1), inverse_hessian(100)
    options = {"group_size": group_size, "activation_order": activation_order}
    options["compute_scale_zero"] = fit
    if not TAKES_INVERSE:  # without its factoring, the host's loop is driven by the matrix as it is
        monkeypatch.setattr(host.linalg, "cholesky", lambda matrix, upper=False: matrix)
        monkeypatch.setattr(host.linalg, "cholesky_inverse", lambda matrix: matrix)
    if group_size != -1 or not TAKES_INVERSE:  # ties, and values that are not finite
        options["order_metric"] = np.float32([np.nan, 0, 1e-13, np.inf, *np.arange(96) % 7])
    *expected, groups = run(host.gptq_quantize_matrix, x, inverse, **options)
    mine = run(gptq_quantize_matrix, x, inv_hessian=inverse, **options)
    assert_all_same(mine, [*expected, groups.astype(np.int32)])


@pytest.mark.parametrize("activation_order", [False, True])
@pytest.mark.parametrize(("blocksize", "group_size"), [(128, 32), (50, 50)])
def test_several_blocks_have_the_hosts_error(activation_order, blocksize, group_size):
    x, hessian = weights((96, 300)), damped_hessian(300)
    matrix = np.linalg.inv(hessian) if TAKES_INVERSE else hessian
    options = {"blocksize": blocksize, "group_size": group_size}
    solvers = gptq_quantize_matrix, host.gptq_quantize_matrix
    results = [run(f, x, matrix, activation_order=activation_order, **options) for f in solvers]
    errors = (x - restored_by_groups(*result) for result in results)
    mine, theirs = (np.sum(error @ hessian * error) for error in errors)
    assert mine == pytest.approx(theirs, rel=0.005)
    assert (results[0][0] == results[1][0]).mean() > 0.98
    assert (results[0][3] == results[1][3].astype(int)).all()


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
def test_the_shortcut_for_keras_own_callables_changes_no_bit(symmetric, per_channel):
    x, matrix = weights((70, 150)), damped_hessian(150)
    x[0], x[1], x[2] = 0, abs(x[1]) + 1, 3
    options = {"symmetric": symmetric, "per_channel": per_channel, "group_size": 37}
    fits = [partial(four_bits, **options)]
    if TAKES_INVERSE:
        config = keras.quantizers.GPTQConfig(None, None, **options)
        fits.append(host.GPTQQuantizer(config).find_params)
    else:
        fits.append(partial(host._stored_scale_zero, scale_dtype="float16", bits=4, **options))
    solve = partial(run, gptq_quantize_matrix, x, hessian=matrix, group_size=37)
    for fit in fits:
        assert _width_known_by_extremes(fit, host) == 37
        hidden = solve(compute_scale_zero=lambda group, fit=fit: fit(group))
        assert_all_same(solve(compute_scale_zero=fit), hidden)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_weights_reach_the_callable_in_their_own_type(dtype):
    x, matrix = ops.cast(weights((8, 32)), dtype), np.eye(32, dtype=np.float32)
    fit = partial(four_bits, compute_dtype=dtype)
    solvers = gptq_quantize_matrix, host.gptq_quantize_matrix
    mine, theirs = (run(solve, x, matrix, compute_scale_zero=fit) for solve in solvers)
    assert_all_same(mine[1:3], theirs[1:3])
    assert abs(mine[0] - theirs[0]).max() <= 1


@pytest.mark.parametrize("keyword", [None, "hessian", "inv_hessian"])
def test_a_zero_pivot_gives_the_same_valid_code_in_every_column(keyword):
    x, matrix = np.ones((4, 4), np.float32), np.diag(np.float32([1, 1, 0, 1]))
    if TAKES_INVERSE:
        assert run(host.gptq_quantize_matrix, x, matrix)[0][0, 3] not in range(16)
    matrices, options = ([], {keyword: matrix}) if keyword else ([matrix], {})
    with nqk.patch("keras"):
        codes, *_ = run(host.gptq_quantize_matrix, x, *matrices, **options)
    assert codes[0, 0] in range(16)
    assert (codes == codes[0, 0]).all()


@pytest.mark.parametrize("fit", [None, four_bits, lambda x: four_bits(x, per_channel=False)])
@pytest.mark.parametrize("row", [[1, 1.5, 2], [-1, -0.97, -0.95], [5, 5, 5]])
def test_a_one_signed_group_comes_back(row, fit):
    x = np.float32([row, row])
    result = run(gptq_quantize_matrix, x, np.eye(3, dtype=np.float32), compute_scale_zero=fit)
    assert abs(restored_by_groups(*result) - x).max() <= abs(x).max() / 29


def quantized_layer(kernel, **options):
    """A Dense layer after `model.quantize("gptq")`, and its relative error on the inputs."""
    keras.utils.set_random_seed(0)
    embedding = keras.layers.Embedding(500, len(kernel))
    dense = keras.layers.Dense(kernel.shape[1], use_bias=False)
    block = keras.Sequential([dense])
    model = keras.Sequential([keras.Input((64,), dtype="int32"), embedding, block])
    dense.set_weights([kernel])
    tokens = np.random.default_rng(0).integers(0, 500, (20, 64))
    before = as_array(model(tokens))
    config = keras.quantizers.GPTQConfig(
        dataset=list(tokens),
        tokenizer=lambda text: text,
        num_samples=20,
        sequence_length=64,
        quantization_layer_structure={
            "pre_block_layers": [embedding],
            "sequential_blocks": [block],
        },
        **options,
    )
    model.quantize("gptq", config=config)
    return dense, np.linalg.norm(as_array(model(tokens)) - before) / np.linalg.norm(before)


@pytest.mark.parametrize("activation_order", [False, True])
def test_model_quantize_is_as_good_as_the_hosts(activation_order):
    options = {"group_size": 32, "activation_order": activation_order}
    _, theirs = quantized_layer(weights((160, 24)), **options)
    with nqk.patch("keras"):
        layer, mine = quantized_layer(weights((160, 24)), **options)
    assert mine == pytest.approx(theirs, rel=0.01)
    assert sorted(as_array(layer.g_idx.value).tolist()) == [column // 32 for column in range(160)]


@pytest.mark.parametrize("group_size", [-1, 256, 48])
def test_model_quantize_takes_groups_that_cross_blocks(group_size):
    with nqk.patch("keras"):
        _, error = quantized_layer(weights((260, 8)), group_size=group_size)
    assert error < 0.25


def test_model_quantize_takes_an_all_positive_kernel():
    kernel = np.random.default_rng(0).uniform(1, 2, (32, 8)).astype(np.float32)
    if TAKES_INVERSE:
        assert quantized_layer(kernel, group_size=16)[1] > 1
    with nqk.patch("keras"):
        assert quantized_layer(kernel, group_size=16)[1] < 0.05


def test_all_of_this_under_keras_3_15():
    assert not TAKES_INVERSE
    version = run_under(
        "keras-3.15", "-c", "import importlib.metadata as m; print(m.version('keras'))"
    )
    assert version.startswith("3.15")
    assert " passed" in run_under("keras-3.15", "-m", "pytest", __file__, "-k", "not under_keras")
