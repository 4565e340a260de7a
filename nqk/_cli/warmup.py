"""`nqk warmup`: fills the kernel cache, by making the calls of real work on small arrays."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import nqk
from nqk._cli.progress import staged_progress
from nqk._cli.text import counted, with_prefix
from nqk._errors import printable
from nqk._formats import (
    MICROSCALED,
    BlockFormat,
    ExponentFormat,
    FloatFormat,
    Format,
    IntegerFormat,
    MinifloatFormat,
    NormalFormat,
    find_format,
    full_name,
    spelled_out,
)

_DTYPES = ("bfloat16", "float16", "float32")
_RARE_FORMATS = ("int16", "uint16", "float64")
_COLUMNS, _BLOCK = 256, 32
_ROWS_OF_A_LARGE_TENSOR = 4096  # One scale for so many weights takes other kernels.


def add_parser(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "warmup",
        allow_abbrev=False,
        help="compile kernels into the cache ahead of their first use",
        description="Compile what `nqk quantize` and the common array calls need, as for a"
        " container image. The kernels serve only this kind of CPU.",
        epilog=f"Format names: {', '.join(nqk.FORMATS)}.",
    )
    parser.add_argument(
        "--format",
        action="extend",
        type=_formats,
        metavar="FORMAT",
        help="only this format; repeat the option or use commas"
        f" (default: all but {', '.join(_RARE_FORMATS)})",
    )
    parser.add_argument(
        "--dtype",
        action="append",
        type=full_name,
        choices=_DTYPES,
        help="only for weights of this type; may be repeated (default: all three)",
    )
    parser.add_argument(
        "--plain", action="store_true", help="leave out what only --imatrix and --calibrate need"
    )
    parser.set_defaults(run=_run, is_warmup=True)


def _formats(text: str) -> list[Format]:
    try:
        return [find_format(spelled_out(name).name, Format) for name in text.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _run(arguments: argparse.Namespace) -> None:
    from nqk._runtime import ahead, cache

    folder = cache.writable_folder()
    rows = arguments.format or [r for r in nqk.FORMATS.values() if r.name not in _RARE_FORMATS]
    # The slowest first, so that the processes finish together.
    rows = sorted(dict.fromkeys(rows), key=lambda row: not isinstance(row, BlockFormat))
    steps = [partial(_warm, row, arguments.dtype or _DTYPES, arguments.plain) for row in rows]
    before = set(folder.glob("*.bin"))
    with staged_progress() as report:
        ahead.compile_together(steps, partial(report, "Compiling in parallel"))
        # This compiles whatever no child did, and so finds any reason why it cannot be kept.
        for done, step in enumerate(steps, 1):
            step()
            cache.check_all_saved()
            report("Compiling", done, len(steps))
    files = set(folder.glob("*.bin"))
    size = with_prefix(sum(file.stat().st_size for file in files), "B")
    print(
        f"{counted(len(files), 'kernel', 'kernels')} ({len(files - before)} new, {size})"
        f" in {printable(str(folder))}"
    )


def _warm(row: Format, dtypes: Sequence[str], plain: bool) -> None:
    for dtype in dtypes:
        if isinstance(row, BlockFormat):
            _round_trip(_weights(dtype), row)
            if row.uses_importance and not plain:
                _round_trip(_weights(dtype), row, importance=np.ones(_COLUMNS))
        if isinstance(row, IntegerFormat | MinifloatFormat | NormalFormat):
            _scaled(dtype, row)
        if isinstance(row, FloatFormat | ExponentFormat):
            _cast(dtype, row)
    if isinstance(row, BlockFormat | IntegerFormat | NormalFormat) and not plain:
        _calibrated(dtypes, row)


def _weights(dtype: str, rows: int = 2) -> Any:
    return np.ones((rows, _COLUMNS), dtype)


def _round_trip(x: Any, row: Format, **options: Any) -> None:
    from nqk._api.error import squared_error, squared_error_of_blocks

    squared_error(x, nqk.dequantize(q := nqk.quantize(x, row.name, **options)))
    if isinstance(q, nqk.BlockTensor):
        squared_error_of_blocks(x, q)


def _scaled(dtype: str, row: IntegerFormat | MinifloatFormat | NormalFormat) -> None:
    for scale_dtype in dict.fromkeys(("float32", "float16", dtype)):
        _round_trip(_weights(dtype), row, block=_BLOCK, scale_dtype=scale_dtype)
    for scale_dtype in (name for name, how in MICROSCALED.items() if row.name in how.formats):
        _round_trip(_weights(dtype), row, scale_dtype=scale_dtype)
    _round_trip(_weights(dtype, _ROWS_OF_A_LARGE_TENSOR), row)
    nqk.unpack_bits(nqk.pack_bits(np.zeros(1, np.uint8), row.bits), row.bits, count=1)


def _cast(dtype: str, row: Format) -> None:
    from nqk._api.error import squared_error

    x = _weights(dtype)
    cast = nqk.cast(x, row.name)
    nqk.cast(cast, "float32")
    if row.bits > 8:
        squared_error(x, cast)
    if row.name == dtype:
        nqk.round(x)


def _calibrated(dtypes: Sequence[str], row: Format) -> None:
    """Calibration holds every model in float32, but its scales have the model's own type."""
    from nqk._api import activations, factor, products

    x, hessian = _weights("float32"), nqk.Hessian(_COLUMNS)
    hessian.add(np.eye(_COLUMNS, dtype=np.float32))
    products.mirror(products.product(x.T, activations.round_activations(x, "q8_0").T.copy()))
    factored = factor.factor_hessian(hessian.matrix, 0, run=1)
    factored.divide(x * factored.pivots(), is_transposed=True)
    for dtype in dtypes:
        nqk.cast(_weights(dtype), "float32")
    if isinstance(row, BlockFormat):
        _round_trip(x, row)
        if row.takes_gptq:
            nqk.gptq(x, hessian, row.name)
    else:
        for dtype in dtypes:
            _round_trip(x, row, block=_BLOCK, scale_dtype=dtype)
            nqk.cast(x, dtype)
            nqk.gptq(x, hessian, row.name, block=_BLOCK, scale_dtype=dtype, search_scales=True)
        nqk.gptq(x, hessian, row.name, block=_BLOCK)
