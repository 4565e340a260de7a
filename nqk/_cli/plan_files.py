"""`--save-plan` and `--plot`: each tensor's type, as rules and as a picture."""

import argparse
import math
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nqk._cli.plots import check_plot, save_plot, shortened
from nqk._containers.gguf.header import is_gguf
from nqk._containers.gguf.model import layer_of
from nqk._containers.registry import paths_of
from nqk._errors import OptionError
from nqk._model.destination import check_apart, check_destination
from nqk._model.output import atomic_output
from nqk._model.results import FileResult, TensorResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELL_INCHES = 0.36
_WIDEST_SHADED = 9


def check_plan_files(arguments: argparse.Namespace) -> list[Path]:
    """Before the run, which may take hours. Returns the paths that the files are made from."""
    destination, rule_files = Path(arguments.destination), arguments.rule_files
    paths = [path for path in (arguments.save_plan, arguments.plot) if path]
    for rule_file in rule_files:
        check_apart(destination, [rule_file])
    if not paths:
        return []
    if not (arguments.destination.lower().endswith(".gguf") or is_gguf(Path(arguments.source))):
        raise OptionError("--save-plan and --plot apply only to GGUF")
    if arguments.plot:
        check_plot(arguments.plot)
    check_apart(destination, [*paths, *map(Path, filter(None, [arguments.measurements]))])
    named = (name for name in (arguments.imatrix, arguments.calibrate) if isinstance(name, str))
    sources = [*paths_of(arguments.source), *map(Path, filter(None, named)), *rule_files]
    for path in paths:
        check_destination(path, sources, force=arguments.force)
    return sources


def save_plan_files(result: FileResult, arguments: argparse.Namespace, sources: list[Path]) -> None:
    force = arguments.force
    if arguments.save_plan:
        with atomic_output(arguments.save_plan, sources, force=force) as partial_file:
            partial_file.write_text(rules(result), encoding="ascii")
    if arguments.plot:
        save_plot(partial(draw, result), arguments.plot, sources, force=force)


def matrices_of(result: FileResult) -> list[TensorResult]:
    """Those whose type was chosen, even if it is the one that they had."""
    causes = ("already", "matches", "--leave", "rows are")
    return [t for t in result.tensors if t.quantized or (t.reason or "").startswith(causes)]


def _pattern(name: str) -> str:
    """One that means the same to Python and to C++, and has no white space."""
    return re.sub(
        r"\W", lambda mark: r"\." if mark[0] == "." else "[^a-z0-9]+", name, flags=re.ASCII
    )


def rules(result: FileResult) -> str:
    return "".join(f"^{_pattern(t.name)}$={t.format}\n" for t in matrices_of(result))


def by_role_and_layer(result: FileResult) -> dict[str, dict[int, TensorResult]]:
    """A tensor outside the layers has layer -1."""
    table: dict[str, dict[int, TensorResult]] = {}
    for tensor in matrices_of(result):
        layer = layer_of(tensor.name)
        role = tensor.name.removeprefix(f"blk.{layer}.").removesuffix(".weight")
        table.setdefault(role, {})[layer] = tensor
    return table


def draw(result: FileResult) -> "Figure":
    from matplotlib.figure import Figure

    table = by_role_and_layer(result)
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
    axes.set_title(
        f"Bits per weight in {shortened(result.destination)}", loc="left", parse_math=False
    )
    return figure
