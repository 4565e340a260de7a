"""What the backward pass adds to a fit: channels' scales, first tokens' weight, row feedback."""

import numpy as np
import pytest
import torch

import nqk
from devtools.gguf_models import llama_shapes, save_llama
from nqk._calibration.calibration import Calibration
from nqk._calibration.channel_scales import Rounding, best_scales
from nqk._calibration.gptq import restored
from nqk._calibration.hessians import LayerInput, Moments
from nqk._calibration.row_feedback import RowFeedback
from nqk._calibration.settings import Settings
from nqk._containers.gguf.model import GgufModel
from nqk._model.plan import Step
from nqk._model.request import Request
from nqk._storage import Storage
from tests.calibration.support import SMALL, TEXT, judged

pytestmark = pytest.mark.torch

Q4_0 = Storage(nqk.FORMATS["q4_0"])
TOKENS = torch.arange(2048)
IS_HELD, IS_FIRST = TOKENS >= 1536, TOKENS % 128 == 0
LIMITS = torch.full((64,), 32.0)


@pytest.fixture
def random():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


def nearest(values):
    return restored(Q4_0.quantize(values))


def test_a_column_that_matters_is_enlarged(random):
    weights, costs = random(512, 64), torch.ones(64).index_fill(0, torch.tensor([5]), 300)
    scales = best_scales([Rounding.of_weights(weights, torch.ones(512), costs, Q4_0)], LIMITS)
    assert scales.argmax() == 5
    errors = [((nearest(weights * s) / s - weights).square() * costs).sum() for s in (1, scales)]
    assert errors[1] < 0.5 * errors[0]


def test_weights_that_fit_their_type_exactly_are_not_rescaled(random):
    """Moving the activations' outlier would cost the weights more than it saves."""
    weights, inputs, ones = random(256, 64).sign(), random(256, 64), torch.ones(64)
    inputs[:, 3] *= 10
    of_inputs = Rounding.of_activations(inputs, random(256, 256) @ weights, "q8_0")
    assert best_scales([of_inputs], LIMITS)[3] > 2
    ternary = Storage(nqk.FORMATS["q2_0"])
    of_weights = Rounding.of_weights(weights, torch.ones(256) / 2, ones, ternary)
    assert best_scales([of_weights, of_inputs], LIMITS) is None


def test_first_tokens_are_fitted_by_their_weight(random):
    inputs, weights, sink = random(2048, 256), random(64, 256), random(256)
    inputs[IS_FIRST] = sink

    def errors(weight):
        moments = Moments(256, 0)
        moments.add(
            inputs * moments.set_first_aside(inputs, inputs[:, :0], IS_FIRST), inputs[:, :0]
        )
        hessian = LayerInput(moments, None, first_token_weight=weight).damped
        error = restored(nqk.gptq(weights, hessian, "q4_0", damp=0).tensor) - weights
        return (error @ sink).square().mean(), error.square().mean()

    usual, weighted = errors(1), errors(1000)
    assert weighted[0] < usual[0] / 5 and weighted[1] < 1.2 * usual[1]


def test_a_first_token_weighs_more_where_later_ones_read_it(tmp_path):
    model = GgufModel(source := save_llama(tmp_path / "model.gguf"))
    candidates = [[Step(tensor, Q4_0)] for tensor in model.tensors]
    request = Request(source=str(source), destination=str(tmp_path / "out"))
    calibration = Calibration(model, candidates, request, Settings(calibrate=TEXT, **SMALL))
    with calibration.store.held():
        weights = calibration.backward_pass().first_token_weights
    assert weights["blk.1.attn_v.weight"] > 10 > 2 > weights["blk.1.ffn_down.weight"]


@pytest.mark.parametrize("is_rescaled", [False, True])
def test_rows_make_up_for_each_other(random, is_rescaled):
    weights, mix = random(600, 64), random(40, 600)
    gradient = random(2048, 40) @ mix + random(2048, 600)
    feedback = RowFeedback.of(weights, gradient, IS_HELD, IS_FIRST)
    if is_rescaled:
        scales = random(600).exp()
        weights, mix = weights * scales[:, None], mix / scales
        feedback = feedback.for_rows_times(scales)
    parts, places = feedback.solve(weights, nearest, lambda part: part)
    solved = torch.cat(parts)[places]
    errors = [(mix @ (values - weights)).square().sum() for values in (nearest(weights), solved)]
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize("size", [0, 1])
def test_independent_rows_get_no_feedback(random, size):
    assert RowFeedback.of(random(128, 64), size * random(2048, 128), IS_HELD, IS_FIRST) is None


@pytest.mark.llama_cpp
def test_llama_cpp_finds_less_error_with_row_feedback(tmp_path, monkeypatch, random):
    """The head reads only 16 directions of the stream, so `ffn_down` can hide its errors."""
    rows = llama_shapes()["output.weight"][0]
    head = {"output.weight": (random(rows, 16) @ random(16, 256) / 40).numpy()}
    source, found = save_llama(tmp_path / "model.gguf", np.float32, head, layers=1), []
    options = {"calibrate": TEXT, "tensor_types": {"ffn_down": "q2_k"}, **SMALL}
    for name in ("with", "without"):
        nqk.quantize_file(source, path := tmp_path / f"{name}.gguf", "Q8_0", **options)
        found.append(judged(source, path)["kl_divergence"])
        monkeypatch.setattr(RowFeedback, "of", lambda *_: None)
    assert found[0] < 0.6 * found[1]
