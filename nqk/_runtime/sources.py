"""The files that kernels are compiled from, and whether this process still matches them."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

PACKAGE = Path(__file__).parent.parent


def _stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    try:
        stats = {path: path.stat() for path in sorted(paths) if not path.name.startswith(".")}
    except OSError:  # an upgrade is under way
        return {}
    return {path: (stat.st_mtime_ns, stat.st_size) for path, stat in stats.items()}


_AT_IMPORT = _stamps(chain(PACKAGE.glob("_kernels/**/*.py"), PACKAGE.glob("_runtime/**/*.py")))
FILES = list(_AT_IMPORT)


def are_as_imported() -> bool:
    """False after an edit or an upgrade, and in a frozen program, which has no files to check.

    A new file counts through the old one that imports it.
    """
    return bool(FILES) and _stamps(FILES) == _AT_IMPORT
