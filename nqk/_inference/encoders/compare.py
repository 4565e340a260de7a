"""How far an encoder's embeddings, or a reranker's scores, are from the original's on a text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nqk._containers.registry import export_of
from nqk._errors import CHECK_IT_RUNS, NAME_THE_ORIGINAL, CheckpointError
from nqk._inference.differences import rank_correlation, relative_error
from nqk._inference.encoders.encoder import POOLINGS, Encoder
from nqk._inference.encoders.tokens import TOKENIZER, Encode
from nqk._inference.templates import as_plain_text
from nqk._inference.text import read_text
from nqk._model.tensors import Model

PASSAGES, _FEWEST_PASSAGES = 128, 3
_QUERY_WORDS, _QUERY_CHARACTERS, _QUERY_EVERY, _CANDIDATES = 12, 100, 4, 8

Vectors = NDArray[np.float64]


@dataclass(frozen=True)
class EncoderComparison:
    model: str
    bytes: int
    passages: int
    queries: int
    pooling: str | None
    """None for a reranker, which has no cosines either."""
    mean_cosine: float | None
    least_cosine: float | None
    relative_error: float
    """Of the scores, or of the embeddings at unit length."""
    rank_correlation: float
    top_result_agreement: float
    original_seconds: float | None
    seconds: float | None
    """For one passage or pair. Only ONNX is timed."""
    notes: tuple[str, ...]


def compare_encoders(
    models: Sequence[tuple[str, Model]],
    text: Path,
    context: int,
    count: int | None,
    progress: Callable[[str, int, int], None],
) -> list[EncoderComparison]:
    """The first model is the original. All get the same tokens, and pool in the same way."""
    passages = _passages(text, count or PASSAGES, context)
    first, *others = encoders = [_open(name, model) for name, model in models]
    for other in (other for other in others if other.is_reranker != first.is_reranker):
        scoring, embedding = (first, other) if first.is_reranker else (other, first)
        raise CheckpointError(
            f"{scoring.name} gives scores and {embedding.name} embeddings, so they are not the same"
            f" model; {NAME_THE_ORIGINAL}"
        )
    encode = _tokenizer(encoders, min(filter(None, [context, *(e.longest for e in encoders)])))
    pooling = (
        None if first.is_reranker else next(filter(None, (e.pooling for e in encoders)), "mean")
    )
    texts = [encode(*own) for own in (_pairs(passages) if first.is_reranker else zip(passages))]

    def outputs(encoder: Encoder) -> Vectors:
        found, before = [], encoders.index(encoder) * len(texts)
        for output in encoder.run(texts):
            found.append(np.array(POOLINGS[pooling or "mean"](np.atleast_2d(output)), np.float64))
            progress("Comparing", before + len(found), len(encoders) * len(texts))
        if not np.isfinite(vectors := np.stack(found)).all():
            raise CheckpointError(
                f"{encoder.name} gives NaN or infinity on this text; {CHECK_IT_RUNS}"
            )
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors / np.where(lengths, lengths, 1) if pooling else vectors

    expected, results = outputs(first), []
    for other in others:
        if (found := outputs(other)).shape != expected.shape:
            raise CheckpointError(
                f"{first.name} gives {expected.shape[1]:,} numbers for a text and {other.name}"
                f" {found.shape[1]:,}, so they are not the same model; {NAME_THE_ORIGINAL}"
            )
        rankings = (_rankings(own, len(passages), pooling) for own in (expected, found))
        agreements = [
            (rank_correlation(ours, theirs), ours.argmax() == theirs.argmax())
            for ours, theirs in zip(*rankings, strict=True)
        ]
        cosines = (expected * found).sum(1).clip(-1, 1)
        correlation, top = np.mean(agreements, axis=0).tolist()
        results.append(
            EncoderComparison(
                model=other.name,
                bytes=other.nbytes,
                passages=len(passages),
                queries=len(agreements),
                pooling=pooling,
                mean_cosine=float(cosines.mean()) if pooling else None,
                least_cosine=float(cosines.min()) if pooling else None,
                relative_error=relative_error(expected, found),
                rank_correlation=correlation,
                top_result_agreement=top,
                original_seconds=first.seconds(),
                seconds=other.seconds(),
                notes=(*first.notes, *other.notes),
            )
        )
    return results


def _open(name: str, model: Model) -> Encoder:
    """Each runtime is imported only for its own models."""
    if export := export_of(model):
        from nqk._inference.encoders.in_onnx import OnnxEncoder

        return OnnxEncoder(name, export)
    from nqk._inference.encoders.in_torch import TorchEncoder

    return TorchEncoder(name, model)


def _tokenizer(encoders: Sequence[Encoder], longest: int) -> Encode:
    for encoder in encoders:
        if encode := encoder.tokenizer(longest):
            return encode
    raise CheckpointError(
        f"none of the models has a tokenizer; put {TOKENIZER} beside {encoders[0].name}, or name"
        " the original's folder or hub name"
    )


def _passages(path: Path, count: int, context: int) -> list[str]:
    """The file's first distinct records, or lines if it is plain text."""
    records, rest = [], ""
    for piece in read_text(path, count * context).passages:
        rest += as_plain_text(piece) if piece.messages else piece.text
        if piece.ends_record:
            records.append(rest)
            rest = ""
    passages = [*dict.fromkeys(filter(None, map(str.strip, records or rest.split("\n"))))][:count]
    if len(passages) < _FEWEST_PASSAGES:
        raise CheckpointError(
            f"{path}: a ranking needs {_FEWEST_PASSAGES} different passages or more, and it gave"
            f" {len(passages)}; each line or record is one, so add some"
        )
    return passages


def _pairs(passages: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A query is a passage's first words. Its documents are that passage and the next ones."""
    for start in range(0, len(passages), _QUERY_EVERY):
        query = " ".join(passages[start].split()[:_QUERY_WORDS])[:_QUERY_CHARACTERS]
        for number in range(start, start + min(_CANDIDATES, len(passages))):
            yield query, passages[number % len(passages)]


def _rankings(outputs: Vectors, passages: int, pooling: str | None) -> Iterator[Vectors]:
    """Each query's scores: a reranker's first label, or a passage's cosines with the others."""
    if pooling:
        yield from (np.delete(outputs @ query, number) for number, query in enumerate(outputs))
    else:
        yield from outputs[:, 0].reshape(-1, min(_CANDIDATES, passages))
