"""The results of `benchmarks.quantize_gguf`, and the manual's tables that are made from them."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.publish.pages import Rows, paragraph, settings, table


@dataclass(frozen=True)
class Row:
    """`seconds` and `private_bytes` are by the program: nqk, and llama-quantize if it ran."""

    model: str
    format: str
    setting: str
    seconds: dict[str, float]
    private_bytes: dict[str, int]
    kernel_ratio: float | None = None
    """ggml's time over nqk's, for the encoders alone, in the file's mix of types."""

    @property
    def ratio(self) -> float:
        return self.seconds["llama-quantize"] / self.seconds["nqk"]


def _cells(row: Row) -> list[str]:
    costs = (f"{s:.1f} s, {row.private_bytes[who] / 1e6:.0f} MB" for who, s in row.seconds.items())
    return [row.model, row.format, *costs, f"{row.ratio:.1f}", f"{row.kernel_ratio:.1f}"]


def _costs(rows: Sequence[Row]) -> str:
    heads = "Model", "Preset", "nqk", "llama-quantize", "Times faster", "The kernels alone"
    compared = [row for row in rows if row.kernel_ratio]
    sentences = [f"On {settings(compared)}."]
    sentences += [
        f"On {row.model} to `{row.format}`, nqk peaks at {row.private_bytes['nqk'] / 1e6:.0f} MB."
        for row in rows
        if not row.kernel_ratio
    ]
    text = paragraph(" ".join(sentences))
    return f"{table(heads, map(_cells, compared))}\n\n{text}"


def _headline(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        times = (f"{row.seconds[who]:.1f} s" for who in ("llama-quantize", "nqk"))
        return [row.model, row.format, *times, f"{row.ratio:.1f}x", f"{row.kernel_ratio:.1f}x"]

    compared = [row for row in rows if row.kernel_ratio]
    heads = "Model", "Preset", "llama-quantize", "nqk", "Speed-up", "Of the kernels alone"
    return f"{table(heads, map(cells, compared))}\n\nMeasured on {settings(compared)}."


RESULTS = Rows(
    "gguf", {"costs": _costs, "headline": _headline}, row=Row, key=lambda r: (r.model, r.format)
)
