"""Numbers as the terminal shows them."""

from collections.abc import Iterator, Sequence


def with_prefix(value: float, unit: str) -> str:
    """`value` under its decimal prefix, such as 269.0 MB."""
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{value / size:.1f} {prefix}{unit}"
    return f"{value:.0f} {unit}"


def counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """A table's lines, with its first column to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
