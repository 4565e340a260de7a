"""The closing summary of `nqk quantize`, as plain lines."""

import re
from collections.abc import Callable, Iterable, Iterator

from nqk._cli.layer_errors import layer_error_lines
from nqk._cli.text import counted, with_prefix
from nqk._errors import printable
from nqk._files.results import FileResult, TensorResult

_WORST = 3


def lines(result: FileResult) -> Iterator[str]:
    return map(printable, _lines(result))


def _lines(result: FileResult) -> Iterator[str]:
    yield f"{'Would write' if result.dry_run else 'Wrote'} {result.destination} as {result.format}"
    share = f" ({result.bytes / result.source_bytes:.1%})" if result.source_bytes else ""
    before, after = with_prefix(result.source_bytes, "B"), with_prefix(result.bytes, "B")
    yield f"Size: {before} -> {after}{share}"
    if result.relative_error is not None:
        yield (
            f"Error: {_percent(result.relative_error)} (RMS error over RMS weight);"
            f" largest {result.largest_error:.3g}"
        )
    quantized = [tensor for tensor in result.tensors if tensor.quantized]
    yield ""
    yield f"Converted {_amount(quantized)}"
    for format, group in _grouped(quantized, lambda tensor: tensor.format).items():
        yield f"  {format}: {_amount(group)}"
        if result.dry_run:
            yield from _names(group)
    if measured := [(t.relative_error, t.name) for t in quantized if t.relative_error]:
        yield from ("", "Worst tensors")
        for error, name in sorted(measured, reverse=True)[:_WORST]:
            yield f"  {_percent(error)}  {name}"
    yield from layer_error_lines(result.tensors)
    for title, is_quantized in (("Given another format", True), ("Left unquantized", False)):
        if chosen := [t for t in result.tensors if t.reason and t.quantized == is_quantized]:
            yield from ("", title)
            for reason, group in _grouped(chosen, lambda tensor: str(tensor.reason)).items():
                yield f"  {_amount(group)}: {reason}"
                yield from _names(group)
    for note in result.notes:
        yield from ("", f"Note: {note}")


def _grouped(
    tensors: Iterable[TensorResult], key: Callable[[TensorResult], str]
) -> dict[str, list[TensorResult]]:
    groups: dict[str, list[TensorResult]] = {}
    for tensor in tensors:
        groups.setdefault(key(tensor), []).append(tensor)
    return groups


def _names(tensors: list[TensorResult]) -> Iterator[str]:
    """Every name, with those that differ only in their numbers on one line."""
    for pattern, group in _grouped(tensors, lambda t: re.sub(r"\b\d+\b", "*", t.name)).items():
        yield f"    {pattern} ({len(group):,})" if len(group) > 1 else f"    {group[0].name}"


def _amount(tensors: list[TensorResult]) -> str:
    size = with_prefix(sum(tensor.bytes for tensor in tensors), "B")
    return f"{counted(len(tensors), 'tensor', 'tensors')}, {size}"


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"
