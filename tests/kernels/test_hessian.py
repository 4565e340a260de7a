"""A Hessian that is given a few samples at a time, and one that several layers share."""

import pickle
import signal

import numpy as np
import pytest

import nqk
from nqk._api import factor
from tests.support.cases import activations, weights
from tests.support.compare import assert_same


def summed(*batches):
    hessian = nqk.Hessian(batches[0].shape[-1])
    for batch in batches:
        hessian.add(batch)
    return hessian


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_single_samples_between_batches_give_the_same_sum(dtype):
    x = (activations(700, 70).astype(np.float64) * 1.1).astype(dtype)
    hessian = summed(*x[:200], x[200:400], x[400:500], x[500:600], *x[600:])
    assert hessian.samples == 700
    assert_same(pickle.loads(pickle.dumps(hessian)).matrix, summed(x).matrix)


def test_a_sample_is_copied_before_add_returns():
    sample = np.ones(3, np.float32)
    hessian = summed(sample)
    sample[...] = 5
    assert hessian.matrix.tolist() == [[1] * 3] * 3


def test_waiting_samples_count_toward_an_overflow():
    hessian = summed(*np.float32([[7e18, 0], [0, 7e18], [7e18, 0]]))
    for copy in (hessian, pickle.loads(pickle.dumps(hessian))):
        with pytest.raises(nqk.QuantizationError, match="would overflow"):
            copy.add(np.float32([7e18, 0]))
        assert copy.samples == 3


def test_layers_that_share_a_hessian_factor_it_once(monkeypatch):
    runs, factor_in_place = [], factor._factor_in_place
    monkeypatch.setattr(
        factor, "_factor_in_place", lambda *a: not runs.append(1) and factor_in_place(*a)
    )
    hessian = summed(activations(200, 70))

    def factorizations(seed, **options):
        weight = weights((9, 70), seed=seed)
        expected = nqk.gptq(weight, hessian.matrix, "int4", block=32, **options)
        runs.clear()
        assert_same(nqk.gptq(weight, hessian, "int4", block=32, **options), expected)
        return len(runs)

    assert [factorizations(seed) for seed in range(3)] == [1, 0, 0]
    assert [factorizations(0, damp=0.1), factorizations(0, damp=0.1, act_order=True)] == [1, 1]
    hessian.add(activations(1, 70, seed=1))
    assert factorizations(0, damp=0.1, act_order=True) == 1


def test_a_shared_factor_warns_each_time():
    hessian = summed(np.ones(4, np.float32))
    for _ in range(2):
        with pytest.warns(nqk.QuantizationWarning, match="damping was raised") as caught:
            nqk.gptq(weights((2, 4)), hessian, "int4", block=2, damp=0)
        assert caught[0].filename == __file__


@pytest.mark.parametrize("step", ["_to_panels", "_add_panels"])
def test_ctrl_c_while_the_sum_is_read_loses_no_sample(monkeypatch, step):
    def interrupted(*arguments, real=getattr(nqk.Hessian, step)):  # noqa: B008
        signal.raise_signal(signal.SIGINT)
        real(*arguments)

    (hessian := nqk.Hessian(64)).add(np.ones((100, 64), np.float32))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
            patches.setattr(nqk.Hessian, step, interrupted)
            assert hessian.matrix is None
    finally:
        signal.signal(signal.SIGINT, before)
    assert (hessian.matrix == 100).all()
