"""How far a quantized model's predictions are from the original's, as llama-perplexity sees it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from nqk._files.errors import CheckpointError
from nqk._files.opening import open_model
from nqk._inference.model import StreamedModel, borrowed_torch, check_runnable
from nqk._inference.text import read_text
from nqk._inference.tokens import leading_chunks

_TOKENS_IN_A_BATCH = 1024


@dataclass(frozen=True)
class Comparison:
    chunks: int
    tokens: int
    """Those that were scored: the second half of each chunk."""
    original_perplexity: float
    quantized_perplexity: float
    kl_divergence: float
    kl_standard_error: float
    top_token_agreement: float
    notes: tuple[str, ...]


def compare(
    original: str,
    quantized: str,
    text: Path,
    context: int,
    chunks: int | None,
    progress: Callable[[str, int, int], None],
    revision: str | None = None,
) -> Comparison:
    """`revision` is the original's, if that is on the hub."""
    content, opened = read_text(text), [open_model(original, revision), open_model(quantized)]
    for remote in (model for model in opened if model.is_remote):
        check_runnable(remote, context)
    with borrowed_torch():
        first, second = models = [StreamedModel(m.downloaded(companions=True)) for m in opened]
        if (sizes := [m.embedding.num_embeddings for m in models])[0] != sizes[1]:
            raise CheckpointError(
                f"{original} has {sizes[0]:,} tokens and {quantized} has {sizes[1]:,}, so they"
                " are not the same model"
            )
        for model in models:
            model.check_context(context)
        tokenizer = first.source.tokenizer()
        tokens = leading_chunks(content, text, tokenizer, chunks, context)
        first.check_tokens(tokens)
        scores: list[torch.Tensor] = []
        with first.streaming(), second.streaming():
            for batch in torch.from_numpy(tokens).split(max(_TOKENS_IN_A_BATCH // context, 1)):
                progress("Comparing", len(scores), len(tokens))
                predictions = (_predictions(model, batch) for model in models)
                scores += map(_scores, *predictions, batch[:, context // 2 + 1 :])
    shapes = [sorted(weight.shape for weight in model.weights.values()) for model in models]
    notes = () if shapes[0] == shapes[1] else ("The two models differ in their layers' shapes.",)
    return _summarize(scores, (*tokenizer.notes, *first.source.notes, *second.source.notes, *notes))


def _predictions(model: StreamedModel, batch: torch.Tensor) -> torch.Tensor:
    """Logits for the second half of each chunk, whose tokens have enough context."""
    kept = batch.shape[1] - batch.shape[1] // 2
    output = model.network(input_ids=batch, use_cache=False, logits_to_keep=kept)
    if not (logits := output.logits[:, -kept:-1]).isfinite().all():
        raise CheckpointError(f"{model.source.path} predicts NaN or infinity on this text")
    return logits


def _scores(original: torch.Tensor, quantized: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
    """For each token: both surprises, the divergence, and whether the top choices agree."""
    p, q = original.log_softmax(-1), quantized.log_softmax(-1)
    surprises = (-logs.gather(1, true[:, None])[:, 0] for logs in (p, q))
    divergence = (p.exp() * (p - q)).sum(-1)
    return torch.stack([*surprises, divergence, p.argmax(-1) == q.argmax(-1)]).double()


def _summarize(chunks: list[torch.Tensor], notes: tuple[str, ...]) -> Comparison:
    scores = torch.cat(chunks, dim=1)
    count, means = scores.shape[1], scores.mean(1)
    spread = float(scores[2].std(correction=0)) / math.sqrt(max(count - 1, 1))
    original, quantized = means[:2].clamp(max=700).exp().tolist()
    divergence, agreement = means[2:].tolist()
    return Comparison(
        len(chunks), count, original, quantized, max(divergence, 0.0), spread, agreement, notes
    )
