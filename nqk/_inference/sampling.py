"""Draws text from the model itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer

import nqk
from nqk._errors import CHECK_IT_RUNS, CheckpointError
from nqk._inference.model import StreamedModel
from nqk._inference.tokens import Tokenizer, Tokens

_USUAL_TOKENS = 64 * 512


class _ReservedLayer(DynamicLayer):  # type: ignore[misc]
    """transformers' own cache copies all the keys and values for each new token."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, begun: Any, context: int) -> None:
        self.__dict__.update(vars(begun))
        pair = self.keys, self.values
        self._reserved = [t.new_empty(*t.shape[:2], context, t.shape[3]) for t in pair]
        self.keys = self.values = self.keys[:, :, :0]
        self.update(*pair)

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        for reserved, new in zip(self._reserved, (keys, values), strict=True):
            reserved[:, :, start:end] = new
        self.keys, self.values = (reserved[:, :, :end] for reserved in self._reserved)
        return self.keys, self.values


def sample_batches(
    model: StreamedModel,
    tokenizer: Tokenizer,
    seeds: Sequence[Sequence[int]],
    length: int,
    progress: Callable[[str, int, int], None],
    streaming: Callable[[], AbstractContextManager[None]],
    skipped: int = 0,
) -> Iterator[Tokens]:
    """A sequence for each seed after the first `skipped`, in batches that fit in memory."""
    done, size = skipped * length, _batch_size(model, len(seeds), length)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress("Sampling text", done, len(seeds) * length)

    for first in range(skipped, len(seeds), size):
        with streaming():
            tokens = sample(model, tokenizer, seeds[first : first + size], length, advance)
        yield tokens


def cache_bytes(model: StreamedModel, samples: int, length: int) -> int:
    """Of the keys and values of one batch."""
    return 8 * _batch_size(model, samples, length) * length * _keys_of_a_token(model)


def _keys_of_a_token(model: StreamedModel) -> int:
    config = model.network.config
    blocks = getattr(config, "per_layer_config", None) or [config] * len(model.blocks)
    return sum(map(_key_width, blocks))


def _batch_size(model: StreamedModel, samples: int, length: int) -> int:
    """As many sequences as keep the KV cache within what calibrating takes anyway."""
    config, cached = model.network.config, _keys_of_a_token(model)
    widest = max(max((1, *model.weights[name].shape)) for name in model.weights_of(model.blocks[0]))
    room = max(samples * length, _USUAL_TOKENS) * (widest + 3 * config.hidden_size)
    batches = -(-samples * length * cached // room)
    return int(-(-samples // batches))


def _key_width(config: Any) -> int:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int((getattr(config, "num_key_value_heads", None) or heads) * head_size)


def sample(
    model: StreamedModel,
    tokenizer: Tokenizer,
    seeds: Sequence[Sequence[int]],
    length: int,
    advance: Callable[[int], None],
) -> Tokens:
    """For each seed, a random token that is continued at temperature 1. The model must stream."""
    allowed = np.ones(model.embedding.num_embeddings, bool)
    allowed[[token for token in tokenizer.special if token < len(allowed)]] = False
    if not allowed.any():
        raise CheckpointError(f"{model.source.path} has only special tokens; pass a text file")
    # Each sequence has its own generator, so that the batch size changes no draw.
    draws = np.stack([np.random.default_rng(seed).random(length) for seed in seeds])
    tokens: Tokens = np.empty((len(seeds), length), np.int64)
    given = 1 + (tokenizer.first is not None)
    tokens[:, 0] = tokenizer.first or 0
    tokens[:, given - 1] = np.flatnonzero(allowed)[(draws[:, 0] * allowed.sum()).astype(np.intp)]
    model.check_tokens(tokens[:, :given])
    barred = torch.from_numpy(np.flatnonzero(~allowed))
    cache: dict[str, Any] = {}
    advance(tokens[:, :given].size)
    for position in range(given, length):
        unseen = torch.from_numpy(tokens[:, position - 1 if cache else 0 : position])
        output = model.network(input_ids=unseen, use_cache=True, **cache)
        cache = cache or _reserved_cache(output, length)
        tokens[:, position] = _draw(output.logits[:, -1], barred, draws[:, position])
        advance(len(tokens))
    return tokens


def _reserved_cache(output: Any, context: int) -> dict[str, Any]:
    """As a keyword argument, whose name depends on the release of transformers."""
    for name in (name for name in ("cache", "past_key_values") if name in output):
        layers = output[name].layers
        layers[:] = [_ReservedLayer(x, context) if type(x) is DynamicLayer else x for x in layers]
        return {name: output[name]}
    return {}


def _draw(logits: torch.Tensor, barred: torch.Tensor, draws: Any) -> Any:
    logits[:, barred] = -torch.inf
    totals = logits.softmax(-1).cumsum_(-1)
    if not totals[:, -1].isfinite().all():
        raise nqk.QuantizationError(
            f"the model's activations overflow float32, so it gives no text; {CHECK_IT_RUNS}"
        )
    # The first total that reaches a goal above 0 belongs to a token that can be drawn.
    goals = torch.from_numpy(1 - draws).float()[:, None] * totals[:, -1:]
    return torch.searchsorted(totals, goals)[:, 0].numpy()
