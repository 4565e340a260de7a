"""The closing summary of `nqk quantize`, as plain lines."""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from nqk._cli.plan_files import by_role_and_layer, layer_and_role
from nqk._cli.text import aligned, counted, with_prefix
from nqk._model.publisher import Commands
from nqk._model.results import FileResult, TensorResult

_WORST = 3
_MOST_NAMES, _LARGE_BYTES = 16, 50_000


def lines(result: FileResult, plan: list[TensorResult] | None) -> Iterator[str]:
    """Yields the summary. Under a budget, `plan` holds the tensors whose types were chosen."""
    quantized = [tensor for tensor in result.tensors if tensor.quantized]
    yield f"Converted {_amount(quantized)}"
    for format, group in _grouped(quantized, lambda tensor: tensor.format).items():
        yield f"  {format}: {_amount(group)}"
        if result.dry_run and not plan:
            yield from _names(group)
    if result.relative_error is not None:
        yield (
            f"Error: {_percent(result.relative_error)} (RMS error over RMS weight);"
            f" largest {result.largest_error:.3g}"
        )
    if result.dry_run and plan:
        yield from _plan_lines(plan)
    if measured := [(t.relative_error, t.name) for t in quantized if t.relative_error]:
        yield from ("", "Worst tensors")
        for error, name in sorted(measured, reverse=True)[:_WORST]:
            yield f"  {_percent(error)}  {name}"
    yield from _layer_error_lines(result.tensors)
    for title, is_quantized in (("Given another format", True), ("Left unquantized", False)):
        if chosen := [t for t in result.tensors if t.reason and t.quantized == is_quantized]:
            yield from ("", title)
            for reason, group in _grouped(chosen, lambda tensor: str(tensor.reason)).items():
                yield f"  {_amount(group)}: {reason}"
                yield from _names(group, of_many=not is_quantized)
    for note in result.notes:
        yield from ("", f"Note: {note}")
    yield ""
    how = "with a type for each tensor" if plan else f"as {result.format}"
    yield f"{'Would write' if result.dry_run else 'Wrote'} {result.destination} {how}"
    before, after = result.source_file_bytes or 0, result.file_bytes or 0
    share = f" ({after / before:.1%})" if before else ""
    yield f"Size: {with_prefix(before, 'B')} -> {with_prefix(after, 'B')}{share}"
    if result.kl_divergence is not None:
        yield f"KL divergence from the source: {result.kl_divergence:.3g}"


def release_lines(result: FileResult) -> Iterator[str]:
    """Yields the notes, each once, and then a row for each file."""
    names = [Path(file.destination).name for file in result.files]
    for note in dict.fromkeys(note for file in result.files for note in file.notes):
        own = [name for name, file in zip(names, result.files, strict=True) if note in file.notes]
        yield from (f"Note{'' if own == names else ' on ' + ', '.join(own)}: {note}", "")
    for note in result.notes:
        yield from (f"Note: {note}", "")
    before = result.source_file_bytes or 0
    verb = "Would write" if result.dry_run else "Wrote"
    yield f"{verb} {result.destination} from a source of {with_prefix(before, 'B')}"
    rows = [["File", "Size", "Of the source", "KL divergence"]]
    for name, file in zip(names, result.files, strict=True):
        size, kl = file.file_bytes or 0, file.kl_divergence
        share = f"{size / before:.1%}" if before else ""
        rows.append([name, with_prefix(size, "B"), share, "" if kl is None else f"{kl:.3g}"])
    columns = 3 + any(row[3] for row in rows[1:])
    yield from (f"  {line}" for line in aligned([row[:columns] for row in rows]))


def command_lines(commands: Commands) -> Iterator[str]:
    for program, own in commands.items():
        yield from ("", f"To run it in {program}:", *(f"  {line}" for line in own))


def _plan_lines(tensors: list[TensorResult]) -> Iterator[str]:
    table = by_role_and_layer(tensors)
    yield from ("", "The plan")
    yield from (f"  {role}: {row[-1].format}" for role, row in table.items() if -1 in row)
    table = {role: row for role, row in table.items() if -1 not in row}
    rows = [["block", *table]]
    for layer in sorted({layer for row in table.values() for layer in row}):
        rows.append([str(layer), *(r[layer].format if layer in r else "-" for r in table.values())])
    yield from (f"  {line}" for line in aligned(rows) if table)


def _layer_error_lines(tensors: Sequence[TensorResult]) -> Iterator[str]:
    """How each calibrated layer fared: a row for each block, and a column for each layer."""
    cells: dict[int, dict[str, str]] = {}
    ratios = []
    for tensor in tensors:
        error, baseline = tensor.output_error, tensor.plain_output_error
        layer, role = layer_and_role(tensor.name)
        if error is None or baseline is None or ".experts." in tensor.name or layer < 0:
            continue
        cells.setdefault(layer, {})[role] = f"{100 * error:.2f}/{100 * baseline:.2f}"
        ratios += [error / baseline] if baseline else []
    if not cells:
        return
    roles = list(dict.fromkeys(role for row in cells.values() for role in row))
    short = [role.rpartition(".")[2] for role in roles]
    rows = [["block", *(short if len(set(short)) == len(short) else roles)]]
    rows += [[str(block), *(cells[block].get(r, "-") for r in roles)] for block in sorted(cells)]
    yield from ("", "Error of each layer's output, in percent: calibrated/round-to-nearest")
    yield from (f"  {line}" for line in aligned(rows))
    if ratios:
        yield f"  The median layer has {statistics.median(ratios):.2f} of round-to-nearest's error."
    for tensor in (tensor for tensor in tensors if tensor.raised_damp is not None):
        yield f"  Damping was raised to {tensor.raised_damp:g} for {tensor.name}."


def _grouped(
    tensors: Iterable[TensorResult], key: Callable[[TensorResult], str]
) -> dict[str, list[TensorResult]]:
    groups: dict[str, list[TensorResult]] = {}
    for tensor in tensors:
        groups.setdefault(key(tensor), []).append(tensor)
    return groups


def _names(tensors: list[TensorResult], *, of_many: bool = False) -> Iterator[str]:
    """Every name, with those that differ only in their numbers on one line.

    With `of_many`, a long list names only its large tensors.
    """
    groups = _grouped(tensors, lambda t: re.sub(r"\b\d+\b", "*", t.name))
    if of_many and len(groups) > _MOST_NAMES:
        groups = {p: own for p, own in groups.items() if max(t.bytes for t in own) >= _LARGE_BYTES}
    for pattern, group in groups.items():
        yield f"    {pattern} ({len(group):,})" if len(group) > 1 else f"    {group[0].name}"
    if unnamed := len(tensors) - sum(map(len, groups.values())):
        yield f"    {unnamed:,} of under {with_prefix(_LARGE_BYTES, 'B')} each"


def _amount(tensors: list[TensorResult]) -> str:
    size = with_prefix(sum(tensor.bytes for tensor in tensors), "B")
    return f"{counted(len(tensors), 'tensor', 'tensors')}, {size}"


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"
