"""How far a quantized model's predictions are from the original's, as llama-perplexity sees it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from nqk._containers.safetensors.model import Checkpoint
from nqk._errors import CHECK_IT_RUNS, NAME_THE_ORIGINAL, CheckpointError
from nqk._inference.chats import prepared
from nqk._inference.model import StreamedModel, borrowed_torch, check_runnable
from nqk._inference.sampling import sample_batches
from nqk._inference.text import read_text
from nqk._inference.tokens import leading_chunks
from nqk._model.tensors import Model

_TOKENS_IN_A_BATCH = 1024
_SAMPLED_CHUNKS = 8


@dataclass(frozen=True)
class Comparison:
    model: str
    bytes: int
    """Of the files that hold its weights and settings."""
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
    models: Sequence[tuple[str, Model]],
    text: Path | None,
    context: int,
    chunks: int | None,
    progress: Callable[[str, int, int], None],
) -> list[Comparison]:
    """The first of the named models is the original. With no `text`, it writes one."""
    given = None if text is None else read_text(text, chunks and (chunks + 1) * context)
    (original, *quantized), opened = [name for name, _ in models], [model for _, model in models]
    for remote in (model for model in opened if model.is_remote):
        check_runnable(remote, context)
    fetched = [
        note for model in opened if isinstance(model, Checkpoint) for note in model.folder.notes
    ]
    with borrowed_torch():
        opened = [model.downloaded(None) for model in opened]
        first, *others = [StreamedModel(model) for model in opened]
        for name, model in zip(quantized, others, strict=True):
            if (sizes := [m.embedding.num_embeddings for m in (first, model)])[0] != sizes[1]:
                raise CheckpointError(
                    f"{original} has {sizes[0]:,} tokens and {name} has {sizes[1]:,}, so they"
                    f" are not the same model; {NAME_THE_ORIGINAL}"
                )
        for model in (first, *others):
            model.check_context(context)
        tokenizer = first.source.tokenizer()
        if given:
            content, tokenizer = prepared(given, tokenizer)
            tokens = leading_chunks(content, given.path, tokenizer, chunks, context)
        else:
            # A calibration's seeds have two numbers, so none gives this text.
            seeds = [[0, number, 1] for number in range(chunks or _SAMPLED_CHUNKS)]
            tokens = np.concatenate(
                list(sample_batches(first, tokenizer, seeds, context, progress, first.streaming))
            )
        first.check_tokens(tokens)
        scores = _score(first, others, torch.from_numpy(tokens), progress)
    return [
        _summarize(
            name,
            sum(file.size for file in files.files),
            own,
            (*fetched, *tokenizer.notes, *_notes(first, model)),
        )
        for name, files, model, own in zip(quantized, opened[1:], others, scores, strict=True)
    ]


def _notes(original: StreamedModel, model: StreamedModel) -> Iterator[str]:
    yield from (*original.source.notes, *model.source.notes)
    shapes = [sorted(weight.shape for weight in m.weights.values()) for m in (original, model)]
    if shapes[0] != shapes[1]:
        yield "The two models differ in their layers' shapes."


def _score(
    original: StreamedModel,
    others: Sequence[StreamedModel],
    tokens: torch.Tensor,
    progress: Callable[[str, int, int], None],
) -> list[list[torch.Tensor]]:
    """For each of the others, each chunk's scores. Only one model is in memory at a time."""
    scores: list[list[torch.Tensor]] = [[] for _ in others]
    context = tokens.shape[1]
    for batch in tokens.split(max(_TOKENS_IN_A_BATCH // context, 1)):
        progress("Comparing", len(scores[0]), len(tokens))
        expected = _predictions(original, batch)
        for model, own in zip(others, scores, strict=True):
            own += map(_scores, expected, _predictions(model, batch), batch[:, context // 2 + 1 :])
    return scores


def _predictions(model: StreamedModel, batch: torch.Tensor) -> torch.Tensor:
    """Logits for the second half of each chunk, whose tokens have enough context."""
    kept = batch.shape[1] - batch.shape[1] // 2
    with model.streaming(), model.rounding_activations():
        output = model.network(input_ids=batch, use_cache=False, logits_to_keep=kept)
    if not (logits := output.logits[:, -kept:-1]).isfinite().all():
        raise CheckpointError(
            f"{model.source.path} predicts NaN or infinity on this text; {CHECK_IT_RUNS}"
        )
    return logits


def _scores(original: torch.Tensor, quantized: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
    """For each token: both surprises, the divergence, and whether the top choices agree."""
    p, q = original.log_softmax(-1), quantized.log_softmax(-1)
    surprises = (-logs.gather(1, true[:, None])[:, 0] for logs in (p, q))
    divergence = (p.exp() * (p - q)).sum(-1)
    return torch.stack([*surprises, divergence, p.argmax(-1) == q.argmax(-1)]).double()


def _summarize(
    name: str, nbytes: int, chunks: list[torch.Tensor], notes: tuple[str, ...]
) -> Comparison:
    scores = torch.cat(chunks, dim=1)
    count, means = scores.shape[1], scores.mean(1)
    spread = float(scores[2].std(correction=0)) / math.sqrt(max(count - 1, 1))
    original, quantized = means[:2].clamp(max=700).exp().tolist()
    divergence, agreement = means[2:].tolist()
    return Comparison(
        name,
        nbytes,
        len(chunks),
        count,
        original,
        quantized,
        max(divergence, 0.0),
        spread,
        agreement,
        notes,
    )
