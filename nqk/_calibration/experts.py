"""Fits a layer of experts one expert at a time, each to the tokens that are sent to it."""

from collections.abc import Callable

import torch

from nqk._calibration.hessians import LayerInput, Moments, outlier_token_weights
from nqk._calibration.layers import Experts, Matrix, product

Fit = Callable[[Matrix, LayerInput], torch.Tensor]
"""Gives the matrix's new values."""

_TOKENS_FOR_A_COLUMN = 2
_BORROWED_WEIGHT = 0.5  # of the weight that a routed token usually has


def fit_experts(
    experts: Experts,
    call: tuple[torch.Tensor, ...],
    is_held: torch.Tensor,
    fit: Fit,
    damp: float | None,
) -> tuple[torch.Tensor, list[int]]:
    """The layer's output, and the experts that had to borrow tokens from the layer.

    `call` is the input, each token's experts and their weights. Each has the original model's and
    then the quantized one's along its first axis, as the output does.
    """
    inputs, numbers, weights = call
    outputs, rare, tokens = torch.zeros_like(inputs), [], inputs.shape[1]
    wanted = _TOKENS_FOR_A_COLUMN * max(experts.module.down_proj.shape[1:])
    for expert in range(experts.count):
        routed = (weights * (numbers == expert)).sum(-1)
        token_weights = routed.abs().amax(0)
        if (missing := wanted - int(token_weights.count_nonzero())) > 0:
            borrowed = torch.linspace(0, tokens - 1, min(missing, tokens)).long()
            token_weights[borrowed] = token_weights[borrowed].maximum(
                _BORROWED_WEIGHT * weights.abs().mean()
            )
            rare.append(expert)
        chosen = token_weights.nonzero()[:, 0]
        pair, held = inputs[:, chosen], is_held[chosen]
        for stage, matrices in enumerate(experts.matrices(expert)):
            read = LayerInput(_moments(pair, token_weights[chosen, None], held, damp), damp)
            old = torch.cat([matrix.values for matrix in matrices])
            new = torch.cat([fit(matrix, read) for matrix in matrices])
            pair = torch.stack([product(pair[0], old), product(pair[1], new)])
            pair = pair if stage else experts.gated(pair)
        outputs.index_add_(1, chosen, pair * routed[:, chosen, None])
    return outputs, rare


def _moments(
    pair: torch.Tensor, factors: torch.Tensor, is_held: torch.Tensor, damp: float | None
) -> Moments:
    inputs, other = pair[1], pair[0] - pair[1]
    factors = factors * outlier_token_weights(inputs, other) if damp is None else factors
    moments = Moments(inputs.shape[1], other.shape[1])
    for rows, is_held_out in ((~is_held, False), (is_held, True)):
        moments.add(
            inputs[rows] * factors[rows], other[rows] * factors[rows], is_held_out=is_held_out
        )
    return moments
