"""`--save-plan` and `--plot`: each tensor's type, as rules and as a picture."""

import argparse
import math
import re
from functools import partial
from typing import TYPE_CHECKING

from nqk._cli.plots import save_plot, shortened
from nqk._errors import OptionError
from nqk._model.output import atomic_output
from nqk._model.results import FileResult, TensorResult
from nqk._pipeline.quantize_file import Conversion
from nqk._pipeline.release import Release

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELL_INCHES = 0.36
_WIDEST_SHADED = 9


def check_plan_files(conversion: Conversion, arguments: argparse.Namespace) -> None:
    """Checks both files' names before the run, which may take hours."""
    for path in filter(None, (arguments.save_plan, arguments.plot)):
        if not hasattr(conversion.request.options, "tensor_type_file"):
            raise OptionError("--save-plan and --plot apply only to GGUF")
        if isinstance(conversion, Release):
            raise OptionError("--save-plan and --plot apply to one file, and not to a release")
        conversion.add_output(path)


def planned(conversion: Conversion, result: FileResult) -> list[TensorResult]:
    """The tensors whose type was chosen, even if it is the one that they had."""
    pairs = zip(conversion.plan.steps, result.tensors, strict=True)
    return [tensor for step, tensor in pairs if step.storage or step.is_eligible]


def save_plan_files(
    conversion: Conversion, result: FileResult, arguments: argparse.Namespace
) -> None:
    force, tensors = conversion.request.force, planned(conversion, result)
    if arguments.save_plan:
        with atomic_output(arguments.save_plan, conversion.sources, force=force) as partial_file:
            partial_file.write_text(rules(tensors), encoding="ascii")
    if arguments.plot:
        figure = partial(draw, tensors, result.destination)
        save_plot(figure, arguments.plot, conversion.sources, force=force)


def _pattern(name: str) -> str:
    """Escapes a name as a regular expression for both Python and C++, with no white space."""
    return re.sub(
        r"\W", lambda mark: r"\." if mark[0] == "." else "[^a-z0-9]+", name, flags=re.ASCII
    )


def rules(tensors: list[TensorResult]) -> str:
    return "".join(f"^{_pattern(t.name)}$={t.format}\n" for t in tensors)


def layer_and_role(name: str) -> tuple[int, str]:
    """Splits a tensor's name into its layer, or -1 outside the layers, and the rest."""
    found = re.fullmatch(r"(?:(?:.*?\.)?(\d{1,9})\.)?(.*?)(?:\.weight)?", name, re.DOTALL)
    return (int(found[1] or -1), found[2]) if found else (-1, name)


def by_role_and_layer(tensors: list[TensorResult]) -> dict[str, dict[int, TensorResult]]:
    table: dict[str, dict[int, TensorResult]] = {}
    for tensor in tensors:
        layer, role = layer_and_role(tensor.name)
        table.setdefault(role, {})[layer] = tensor
    return table


def draw(tensors: list[TensorResult], destination: str) -> "Figure":
    from matplotlib.figure import Figure

    table = by_role_and_layer(tensors)
    layers = sorted({layer for row in table.values() for layer in row}) or [-1]
    bits = [
        [8 * t.bytes / math.prod(t.shape) if (t := row.get(n)) else math.nan for n in layers]
        for row in table.values()
    ] or [[math.nan]]
    figure = Figure(figsize=(_CELL_INCHES * len(layers), _CELL_INCHES * len(bits)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(bits, cmap="Blues", vmin=0, vmax=_WIDEST_SHADED, aspect="auto")
    for y, row in enumerate(bits):
        for x, value in ((x, value) for x, value in enumerate(row) if not math.isnan(value)):
            color = "white" if value > 0.6 * _WIDEST_SHADED else "black"
            axes.text(x, y, f"{value:.2g}", ha="center", va="center", color=color, size=8)
    axes.set_xticks(range(len(layers)), [str(n) if n >= 0 else "" for n in layers], size=8)
    axes.set_yticks(range(len(table)), list(map(shortened, table)), parse_math=False)
    axes.set_xlabel("Layer")
    axes.set_title(f"Bits per weight in {shortened(destination)}", loc="left", parse_math=False)
    return figure
