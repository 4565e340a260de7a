"""What every `--plot` shares. matplotlib is imported only to draw."""

import warnings
from collections.abc import Callable, Collection
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from nqk._errors import OptionError, printable
from nqk._model.output import atomic_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INK = "#1f5fa8"
_SUFFIXES = (".png", ".svg", ".pdf")
_LONGEST_TITLE = 70


def check_plot(path: Path) -> None:
    """Checks the plot's suffix and that matplotlib is installed, before any long work."""
    if path.suffix.lower() not in _SUFFIXES:
        raise OptionError(f"--plot {path}: the name must end in one of {', '.join(_SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise OptionError("--plot needs matplotlib, nqk's `plot` extra: pip install matplotlib")


def save_plot(
    draw: Callable[[], "Figure"], path: Path, sources: Collection[Path], *, force: bool
) -> None:
    with atomic_output(path, sources, force=force) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The font may lack a letter of a name.
        draw().savefig(partial, format=path.suffix[1:].lower(), dpi=150, bbox_inches="tight")


def shortened(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _LONGEST_TITLE else f"...{name[-_LONGEST_TITLE:]}"
