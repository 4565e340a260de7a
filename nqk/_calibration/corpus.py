"""The sequences to calibrate on: the user's text, and some that the model writes itself."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from nqk._calibration.settings import Settings
from nqk._calibration.store import Store
from nqk._inference.model import StreamedModel
from nqk._inference.sampling import sample_batches
from nqk._inference.tokens import Tokenizer, Tokens
from nqk._model.request import StageProgress

_TOKENS_IN_A_BATCH = 512
_TRACED_TOKENS = 4096
_SHORTEST_PIECE = 128
_HELD_OUT_SHARE = 8


@dataclass(frozen=True)
class Corpus:
    seen: torch.Tensor
    held_out: torch.Tensor
    """The sequences by which each layer's damping is chosen."""

    def batches(self) -> tuple[list[torch.Tensor], list[bool]]:
        """With whether each is held out."""
        size = max(_TOKENS_IN_A_BATCH // self.seen.shape[1], 1)
        seen, held = (
            list(part.split(size)) if len(part) else [] for part in (self.seen, self.held_out)
        )
        return seen + held, [False] * len(seen) + [True] * len(held)

    def for_backward_pass(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A few sequences from all over, and whether each token is held out."""
        count = max(_TRACED_TOKENS // self.seen.shape[1], 2)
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
) -> Corpus:
    """The model's own text is of all kinds, so what serves it serves text unlike the user's."""
    draw = partial(_own_text, model, tokenizer, settings.seed or 0, store, progress)
    samples, context = settings.shape
    if given is None:
        tokens, held = draw(samples, context), samples // _HELD_OUT_SHARE
    elif settings.damp is not None:
        tokens, held = given, 0
    else:
        # Each token drawn reads the whole model, so short pieces are drawn side by side.
        held = -(-len(given) // _HELD_OUT_SHARE)
        pieces = max(context // _SHORTEST_PIECE, 1)
        own = draw(held * pieces, -(-context // pieces)).reshape(held, -1)
        tokens = np.concatenate([given, own[:, :context]])
    return Corpus(*torch.from_numpy(tokens).tensor_split([len(tokens) - held]))


def _own_text(
    model: StreamedModel,
    tokenizer: Tokenizer,
    seed: int,
    store: Store,
    progress: StageProgress,
    count: int,
    length: int,
) -> Tokens:
    """Each batch is saved, and those of an earlier run are kept."""
    tokens: Tokens = (store.load("text") or {}).get("tokens", np.empty((0, length), np.int64))
    seeds = [[seed, number] for number in range(count)]
    for batch in sample_batches(model, tokenizer, seeds, length, progress, len(tokens)):
        store.save("text", {"tokens": (tokens := np.concatenate([tokens, batch]))})
    return tokens
