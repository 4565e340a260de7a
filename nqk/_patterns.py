"""The patterns by which users pick tensors, the same for every container and host."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether some pattern is the name, or matches a run of its parts as the shell would.

    Parts lie between dots or slashes.
    """
    dotted = f".{name}.".replace("/", ".")
    runs = {pattern: pattern.replace("/", ".").strip(".") for pattern in patterns}
    return name in runs or any(run and fnmatchcase(dotted, f"*.{run}.*") for run in runs.values())


def unmatched(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """The patterns that pick nothing, which are most likely misspelt."""
    return [pattern for pattern in patterns if not any(matches(name, [pattern]) for name in names)]
