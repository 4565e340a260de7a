"""The results, their goals, and the manual's tables that are made from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.publish.pages import Rows, table


@dataclass(frozen=True)
class Row:
    """Each figure is by the file: float, int8, int4, dynamic or per_channel."""

    model: str
    kind: str
    setting: str
    has_vnni: bool
    bytes: dict[str, int]
    errors: dict[str, float]
    run_seconds: dict[str, float]
    quantize_seconds: dict[str, float]


def goals(row: Row) -> Iterator[tuple[str, float, float]]:
    """Yields what is compared, the ratio, and the most that it may be."""

    def ratio(figure: str, ours: str, other: str, most: float) -> tuple[str, float, float]:
        values = getattr(row, figure)
        return f"{figure} of {ours} over {other}", values[ours] / values[other], most

    is_encoder, is_transformer = row.kind == "encoder", row.kind in ("encoder", "transformer")
    yield ratio("bytes", "int8", "dynamic", 1.15)
    if is_transformer:
        yield ratio("bytes", "int4", "dynamic", 0.75)
    yield ratio("errors", "int8", "dynamic", 0.33 if is_encoder else 1)
    if is_encoder:
        yield ratio("errors", "int8", "per_channel", 0.6)
    most = (0.7 if row.has_vnni else 1) if is_transformer else 1.1
    yield ratio("run_seconds", "int8", "float", most)
    yield ratio("run_seconds", "int4", "float", 1.1)
    yield ratio("quantize_seconds", "int8", "dynamic", 0.5)


def _sizes(row: Row) -> list[str]:
    sizes = (f"{row.bytes[way] / 1e6:.1f}" for way in ("float", "int8", "int4", "dynamic"))
    return [*sizes, *(f"{row.quantize_seconds[way]:.1f}" for way in ("int8", "dynamic"))]


def _errors(row: Row) -> list[str]:
    return [f"{row.errors[way]:.3g}" for way in ("int8", "int4", "dynamic", "per_channel")]


def _times(row: Row) -> list[str]:
    times = row.run_seconds
    pairs = ("int8", "float"), ("int4", "float"), ("dynamic", "float"), ("int8", "dynamic")
    return [f"{1000 * times['float']:,.0f}", *(f"{times[a] / times[b]:.2f}" for a, b in pairs)]


def _table(heads: Sequence[str], cells: Callable[[Row], list[str]], rows: Sequence[Row]) -> str:
    return table(["Model", *heads], ([row.model, *cells(row)] for row in rows))


def _setting(rows: Sequence[Row]) -> str:
    settings = (f"{row.setting}, with{'out' * (not row.has_vnni)} VNNI" for row in rows)
    return f"On {'; '.join(dict.fromkeys(settings))}."


_THEIRS = "`quantize_dynamic`"
_FILES = "int8", "int4", _THEIRS
_SECTIONS = {
    "sizes": partial(_table, ("Float, MB", *_FILES, "Seconds for int8", f"For {_THEIRS}"), _sizes),
    "errors": partial(_table, (*_FILES, "With `per_channel=True`"), _errors),
    "times": partial(_table, ("Float, ms", *_FILES, f"int8 over {_THEIRS}"), _times),
    "setting": _setting,
}
RESULTS = Rows("onnx", _SECTIONS, row=Row, key=lambda row: row.model)
