"""The sequences to calibrate on: the user's text, and some that the model writes itself."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from nqk._calibration.settings import Settings
from nqk._calibration.store import Store
from nqk._inference.layers import packed_streaming
from nqk._inference.model import StreamedModel
from nqk._inference.sampling import cache_bytes, sample_batches
from nqk._inference.tokens import Tokenizer, Tokens
from nqk._model.request import StageProgress

_TOKENS_IN_A_BATCH = 512
BACKWARD_TOKENS = 4096
_SHORTEST_PIECE = 128
HELD_OUT_SHARE = 8
_TESTED_TOKENS = 2048
_LEAST_KEPT_BYTES = 1 << 30


@dataclass(frozen=True)
class Corpus:
    seen: torch.Tensor
    held_out: torch.Tensor
    """The sequences by which each layer's damping is chosen."""
    test: torch.Tensor
    """Those on which the result is measured. Nothing is fitted to them."""

    def batches(self) -> tuple[list[torch.Tensor], list[bool]]:
        """With whether each is held out."""
        size = max(_TOKENS_IN_A_BATCH // self.seen.shape[1], 1)
        seen, held = (
            list(part.split(size)) if len(part) else [] for part in (self.seen, self.held_out)
        )
        return seen + held, [False] * len(seen) + [True] * len(held)

    def for_backward_pass(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A few sequences from all over, and whether each token is held out."""
        count = max(BACKWARD_TOKENS // self.seen.shape[1], 2)
        held = _spread(self.held_out, max(count // 4, 1))
        seen = _spread(self.seen, count - len(held))
        tokens = torch.cat([seen, held])
        return tokens, torch.arange(tokens.numel()) >= seen.numel()


def _spread(sequences: torch.Tensor, most: int) -> torch.Tensor:
    return sequences[torch.linspace(0, len(sequences) - 1, min(most, len(sequences))).long()]


def gather(
    model: StreamedModel,
    tokenizer: Tokenizer,
    given: Tokens | None,
    settings: Settings,
    store: Store,
    progress: StageProgress,
    room: int,
) -> Corpus:
    """The model's own text is of all kinds, so what serves it serves text unlike the user's.

    Sampling keeps blocks in what it leaves of `room` bytes. Each batch of it is saved.
    """
    samples, context = settings.shape
    test = max(min(_TESTED_TOKENS // context, samples // 2), 1)
    if given is None:
        count, held, pieces = samples + test, samples // HELD_OUT_SHARE, 1
    else:
        held = -(-samples // HELD_OUT_SHARE) if settings.damp is None else 0
        # Each token drawn reads the whole model, so short pieces are drawn side by side.
        count, pieces = held + test, max(context // _SHORTEST_PIECE, 1)
    length = -(-context // pieces)
    own: Tokens = (store.load("text") or {}).get("tokens", np.empty((0, length), np.int64))
    seeds = [[settings.seed or 0, number] for number in range(count * pieces)]
    tables = 6 * model.embedding.weight.numel()
    unused = room - tables - cache_bytes(model, len(seeds), length)
    kept_bytes = max(unused, min(room, _LEAST_KEPT_BYTES))
    streaming = partial(packed_streaming, model, kept_bytes)
    for batch in sample_batches(model, tokenizer, seeds, length, progress, streaming, len(own)):
        store.save("text", {"tokens": (own := np.concatenate([own, batch]))})
    own = own.reshape(count, -1)[:, :context]
    tokens = torch.from_numpy(own if given is None else np.concatenate([given, own]))
    *fitted, tested = tokens.split([len(tokens) - held - test, held, test])
    return Corpus(fitted[0], fitted[1], tested[:, :_TESTED_TOKENS])
