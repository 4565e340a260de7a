"""Lays a report out for people."""

from collections.abc import Callable, Iterator
from itertools import zip_longest

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

from nqk._cli.text import counted, with_prefix
from nqk._errors import printable
from nqk._model.damage import Damage
from nqk._model.results import PresetSize
from nqk._pipeline.report import FormatResult, Report, SkippedTensor, StoredTotal

_EXAMPLES = 2
_MOST_DAMAGE_LISTED = 20
# GGUF's float types. In every other type, and in safetensors, only scales are searched.
_PLAIN_FLOATS = "f16", "bf16", "f32", "f64"


def render(report: Report, worst: int) -> str:
    # Names come from files, so nothing in them may be read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        for part in _parts(report, worst):
            console.print(part)
    return capture.get()


def _parts(report: Report, worst: int) -> Iterator[RenderableType]:
    yield printable(report.model)
    if report.formats:
        yield from _measurements(report, worst)
    if report.presets:
        yield from (
            "",
            _presets(report.presets),
            "* needs an importance matrix. " * any(size.needs_importance for size in report.presets)
            + "--size gives any size between these.",
        )
    if report.damaged is not None:
        yield ""
        yield _stored(report.stored)
    # With nothing measured, the table of stored types has said it all.
    yield from _skipped(report.skipped) if report.formats else ["\nNo matrix of floats to measure."]
    if report.damaged is not None:
        yield from _damage(report.damaged)
    yield from (printable(f"Note: {note}") for note in report.notes)


def _measurements(report: Report, worst: int) -> Iterator[RenderableType]:
    yield (
        f"{counted(report.weights, 'weight', 'weights')} in"
        f" {counted(report.matrices, 'matrix', 'matrices')},"
        f" on {counted(report.threads, 'thread', 'threads')}\n"
    )
    yield _formats(report)
    yield "\nError is RMS error over RMS weight. Size includes scales and skipped tensors."
    yield from _left_out(report)
    if (table := _worst_tensors(report, worst)).rows:
        yield ""
        yield table


def _presets(sizes: list[PresetSize]) -> Table:
    """The table of GGUF presets, in two columns since there are many."""
    cells = [
        (
            s.preset + "*" * s.needs_importance,
            f"{s.bits_per_weight:.2f}",
            with_prefix(s.file_bytes, "B"),
        )
        for s in sizes
    ]
    table, half = _table([], ["GGUF preset", "Bits/weight", "File"] * 2), -(-len(cells) // 2)
    for left, right in zip_longest(cells[:half], cells[half:], fillvalue=()):
        table.add_row(*left, *right)
    return table


def _stored(rows: list[StoredTotal]) -> Table:
    table = _table(["Stored as"], ["Tensors", "Weights", "Bits/weight", "Size"])
    for row in rows:
        bits = f"{8 * row.bytes / row.weights:.2f}" if row.weights else "-"
        counts = f"{row.tensors:,}", f"{row.weights:,}"
        table.add_row(row.stored_as, *counts, bits, with_prefix(row.bytes, "B"))
    return table


def _damage(damaged: list[Damage]) -> Iterator[RenderableType]:
    if not damaged:
        yield "\nNothing that was searched is NaN, infinite or broken."
        return
    table = _table(["Damaged tensor", "Type", "Problem"], ["Count", "First at"])
    for damage in damaged[:_MOST_DAMAGE_LISTED]:
        problem = f"{damage.problem} {'value' if damage.stored_as in _PLAIN_FLOATS else 'scale'}"
        figures = f"{damage.count:,}", str(damage.first_index)
        table.add_row(printable(damage.name), damage.stored_as, problem, *figures)
    yield ""
    yield table
    if len(damaged) > _MOST_DAMAGE_LISTED:
        yield f"and {len(damaged) - _MOST_DAMAGE_LISTED:,} more, which --json lists"


def _table(words: list[str], figures: list[str]) -> Table:
    return Table(
        *(Column(header, overflow="fold") for header in words),
        *(Column(header, justify="right", overflow="fold") for header in figures),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )


def _formats(report: Report) -> Table:
    table = _table(["Format"], ["Bits/weight", "Size", "Error", "Max error", "Weights/s"])
    table.add_row(
        "as stored", f"{report.bits_per_weight:.2f}", with_prefix(report.model_bytes, "B")
    )
    # Figures for a part of the model stand apart, since they do not compare with the others.
    for is_partial in (False, True):
        for result in report.formats:
            if bool(result.left_out) == is_partial:
                table.add_row(
                    _label(result),
                    _figure(result.bits_per_weight, "{:.2f}".format),
                    with_prefix(result.model_bytes, "B") if result.weights else "-",
                    _figure(result.relative_error, _percent),
                    _figure(result.largest_error, "{:.3g}".format),
                    _figure(result.weights_per_second, lambda speed: with_prefix(speed, "")),
                )
        table.add_section()
    return table


def _label(result: FormatResult) -> str:
    return f"{result.format} *" if result.left_out else result.format


def _figure(value: float | None, spell: Callable[[float], str]) -> str:
    return "-" if value is None else spell(value)


def _left_out(report: Report) -> Iterator[str]:
    partial = [result for result in report.formats if result.left_out]
    for reason in dict.fromkeys(result.left_out[0].reason for result in partial):
        group = [result for result in partial if result.left_out[0].reason == reason]
        first = group[0]
        note = (
            f"\n* Left out of {', '.join(result.format for result in group)}:"
            f" {counted(len(first.left_out), 'matrix', 'matrices')} whose {reason}."
        )
        if first.weights:
            note += (
                " Size counts those as stored. The other figures cover only"
                f" {first.weights:,} of the {report.weights:,} weights."
            )
        yield note


def _worst_tensors(report: Report, worst: int) -> Table:
    table = _table(["Format", "Worst tensors"], ["Error"])
    for result in report.formats:
        for rank, tensor in enumerate(result.tensors[:worst]):
            if tensor.relative_error:
                label = "" if rank else _label(result)
                table.add_row(label, printable(tensor.name), _percent(tensor.relative_error))
    return table


def _skipped(skipped: list[SkippedTensor]) -> Iterator[str]:
    for reason in dict.fromkeys(tensor.reason for tensor in skipped):
        group = [tensor for tensor in skipped if tensor.reason == reason]
        size = with_prefix(sum(tensor.bytes for tensor in group), "B")
        yield f"\nSkipped {counted(len(group), 'tensor', 'tensors')} ({size}): {reason}"
        for tensor in group[:_EXAMPLES]:
            yield f"  {printable(tensor.name)}"
        if len(group) > _EXAMPLES:
            yield f"  and {len(group) - _EXAMPLES:,} more, which --json lists"


def _percent(fraction: float) -> str:
    if fraction == 0:
        return "exact"
    return f"{fraction:.2%}" if fraction >= 1e-4 else f"{100 * fraction:.0e}%"
