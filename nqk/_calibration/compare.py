"""How far a quantized model's predictions are from the original's, as llama-perplexity sees it."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from nqk._calibration.folder_source import folder_source
from nqk._calibration.gguf_source import gguf_source
from nqk._calibration.model import StreamedModel
from nqk._calibration.settings import StageProgress
from nqk._calibration.source import Source
from nqk._calibration.text import read_text
from nqk._calibration.tokens import leading_chunks
from nqk._calibration.torch_state import borrowed_torch
from nqk._files.checkpoint import locate, open_checkpoint
from nqk._files.errors import CheckpointError
from nqk._files.gguf.header import is_gguf
from nqk._files.gguf.model import open_model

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


def open_source(model: str) -> Source:
    if is_gguf(Path(model)):
        return gguf_source(open_model(Path(model)))
    place = locate(model, companions=True)
    return folder_source(place.folder, open_checkpoint(str(place.path)))


def compare(
    original: str,
    quantized: str,
    text: Path,
    context: int,
    chunks: int | None,
    progress: StageProgress,
) -> Comparison:
    content = read_text(text)
    with borrowed_torch():
        first, second = models = [StreamedModel(open_source(m)) for m in (original, quantized)]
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
    return _summarize(scores, (*tokenizer.notes, *notes))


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
