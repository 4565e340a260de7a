"""What `nqk compare` prints, for decoders, encoders and ONNX outputs."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from nqk._cli.text import aligned, counted, with_prefix
from nqk._errors import printable

if TYPE_CHECKING:
    from nqk._inference.compare import Comparison
    from nqk._inference.compare_outputs import OutputComparison
    from nqk._inference.encoders.compare import EncoderComparison


def decoder_lines(results: Sequence["Comparison"], *, is_sampled: bool) -> Iterator[str]:
    first = results[0]
    tokens = counted(first.tokens, "token", "tokens")
    chunks = counted(first.chunks, "chunk", "chunks")
    yield f"Scored {tokens} in {chunks}" + " of the original's own text" * is_sampled
    yield from _table(results) if results[1:] else _figures(first)


def _figures(result: "Comparison") -> Iterator[str]:
    before, after = result.original_perplexity, result.quantized_perplexity
    yield f"Perplexity:          {before:.3f} -> {after:.3f} ({after / before - 1:+.2%})"
    yield f"KL divergence:       {result.kl_divergence:.5f} +/- {result.kl_standard_error:.5f}"
    yield f"Top-token agreement: {result.top_token_agreement:.2%}"


def _table(results: Sequence["Comparison"]) -> Iterator[str]:
    rows = [["Model", "Size", "KL divergence", "Perplexity", "Top-token agreement"]]
    rows += [["the original", "", "", f"{results[0].original_perplexity:.3f}", ""]]
    for result in results:
        divergence = f"{result.kl_divergence:.5f} +/- {result.kl_standard_error:.5f}"
        figures = f"{result.quantized_perplexity:.3f}", f"{result.top_token_agreement:.2%}"
        rows.append([printable(result.model), with_prefix(result.bytes, "B"), divergence, *figures])
    return aligned(rows)


def encoder_lines(results: Sequence["EncoderComparison"]) -> Iterator[str]:
    first = results[0]
    if first.pooling:
        yield f"Embedded {first.passages:,} passages with {first.pooling} pooling"
    else:
        yield f"Ranked {first.passages:,} passages for {counted(first.queries, 'query', 'queries')}"
    errors = ["Mean cosine", "Least cosine"] if first.pooling else ["Score error"]
    rows = [["Model", "Size", *errors, "Rank correlation", "Top-result agreement", "Time"]]
    if first.original_seconds:
        rows.append(["the original", *[""] * (len(errors) + 3), _time(first.original_seconds)])
    for result in results:
        cosines = result.mean_cosine, result.least_cosine
        errors = [f"{c:.5f}" for c in cosines if c is not None] or [f"{result.relative_error:.2%}"]
        ranks = f"{result.rank_correlation:.4f}", f"{result.top_result_agreement:.2%}"
        time = _time(result.seconds, result.original_seconds)
        rows.append(
            [printable(result.model), with_prefix(result.bytes, "B"), *errors, *ranks, time]
        )
    yield from aligned(_without_empty_columns(rows))


def output_lines(results: Sequence["OutputComparison"]) -> Iterator[str]:
    rows = [["Model", "Size", "Output", "Error", "Largest error", "Equal", "Time"]]
    rows.append(["the original", *[""] * 5, _time(results[0].original_seconds)])
    for result in results:
        cells = [
            [printable(output.name), "", "", f"{output.agreement:.2%}"]
            if output.agreement is not None
            else [
                printable(output.name),
                f"{output.relative_error:.2%}",
                f"{output.largest_error:.3g}",
                "",
            ]
            for output in result.outputs
        ]
        first, *others = cells or [[""] * 4]
        time = _time(result.seconds, result.original_seconds)
        rows.append([printable(result.model), with_prefix(result.bytes, "B"), *first, time])
        rows += (["", "", *other, ""] for other in others)
    return aligned(_without_empty_columns(rows))


def _time(seconds: float | None, original: float | None = None) -> str:
    if seconds is None:
        return ""
    return f"{1000 * seconds:,.2f} ms" + (f" ({seconds / original:.2f}x)" if original else "")


def _without_empty_columns(rows: list[list[str]]) -> list[tuple[str, ...]]:
    return list(
        zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True)
    )
