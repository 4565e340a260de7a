"""The part of `nqk quantize`'s summary that tells how each calibrated layer fared."""

import re
import statistics
from collections.abc import Iterator, Sequence

from nqk._files.results import TensorResult

_BLOCK_AND_ROLE = re.compile(r"(?:.*?\.)?(\d+)\.(.*?)(?:\.weight)?")


def layer_error_lines(tensors: Sequence[TensorResult]) -> Iterator[str]:
    """A row for each block, and a column for each of its layers."""
    cells: dict[int, dict[str, str]] = {}
    ratios = []
    for tensor in tensors:
        error, plain = tensor.output_error, tensor.plain_output_error
        if error is None or plain is None or not (match := _BLOCK_AND_ROLE.fullmatch(tensor.name)):
            continue
        cells.setdefault(int(match[1]), {})[match[2]] = f"{100 * error:.2f}/{100 * plain:.2f}"
        ratios += [error / plain] if plain else []
    if not cells:
        return
    roles = list(dict.fromkeys(role for row in cells.values() for role in row))
    short = [role.rpartition(".")[2] for role in roles]
    rows = [["block", *(short if len(set(short)) == len(short) else roles)]]
    rows += [[str(block), *(cells[block].get(r, "-") for r in roles)] for block in sorted(cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("", "Error of each layer's output, in percent: calibrated/plain rounding")
    yield from ("  " + "  ".join(map(str.rjust, row, widths)) for row in rows)
    if ratios:
        yield f"  The median layer has {statistics.median(ratios):.2f} of plain rounding's error."
    for tensor in (tensor for tensor in tensors if tensor.raised_damp is not None):
        yield f"  Damping was raised to {tensor.raised_damp:g} for {tensor.name}."
