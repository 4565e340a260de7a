"""The sweep's rows. Each may cost four times its usual case for a weight, and must beat NumPy."""

from collections.abc import Iterator
from functools import partial

from benchmarks.case import Case, Work
from benchmarks.ratios import Ratio
from benchmarks.sweep import work
from benchmarks.sweep.forms import ORDERS, Form
from benchmarks.work import hessian

_TIMES_USUAL, _SLOWEST = 4.0, 12
_SIDE, _SMALL_SIDE = 2048, 1024

_SQUARE, _TALL, _WIDE = Form(), Form((-1, 3)), Form((3, -1))
_CONV, _CONV_1X1, _FOUR_D = Form((-1, 256, 3, 3)), Form((-1, 256, 1, 1)), (-1, 8, 16, 256)
_IN_ORDERS = [
    *(Form(order=o) for o in ("transposed", "strided", "sliced", "reversed", "byte-swapped")),
    Form(_FOUR_D, "permuted"),
]
_OUT_ORDERS = [
    Form(out_order="transposed"),
    Form(out_order="strided"),
    Form(order="transposed", out_order="transposed"),
]
_CODE_ORDERS = [form for form in _IN_ORDERS if form.order != "byte-swapped"]
_NARROW_ORDERS = [
    Form((-1, 3), "transposed"),
    Form((3, -1), "transposed"),
    Form((-1, 3), "sliced"),
    Form(_CONV.lengths, "channels last"),
]

_BLOCKS = [
    *((Form((-1, 2400)), size) for size in (1, 2, 3, 8, 20, 24, 100)),
    *((Form((-1, 2047)), size) for size in (7, 32)),  # The last of each row is short.
    *((_SQUARE, block) for block in (None, (-1, 1), (2, 1), (32, 1), (2, 2), (128, 128))),
    (Form((-1, 33)), 32),
    (Form((-1,)), 24),
    *((form, block) for form in (_TALL, _WIDE) for block in (-1, (-1, 1))),
    (_TALL, (32, 1)),
    (Form((64, -1)), (-1, 1)),
    *((_CONV, block) for block in ((1, -1, -1, -1), (-1, 1, -1, -1), (1, 32, 1, 1), (1, 1, 3, 3))),
    (_CONV_1X1, (1, 32, 1, 1)),
    (Form(_CONV.lengths, "channels last"), (1, -1, -1, -1)),
    (Form((-1, 3), "transposed"), (-1, 1)),
]
_SEARCHED_BLOCKS = [
    *((Form((-1, 1200)), size) for size in (2, 3, 20, 100)),
    *((_SQUARE, block) for block in (None, -1, (-1, 1), (32, 1))),
    (_TALL, (-1, 1)),
    (_CONV, (1, 32, 1, 1)),
    (Form(order="transposed"), 32),
]
# The form, the axis, and the block size or 0.
_AXES = [
    *((Form((-1, 2400)), 1, size) for size in (2, 3, 20, 100)),
    (Form((-1, 2047)), 1, 32),
    *((_SQUARE, 0, size) for size in (2, 32)),
    (_SQUARE, 1, 0),
    *((form, axis, 0) for form in (_TALL, _WIDE, _CONV) for axis in (0, 1)),
    (_CONV, 3, 0),
    (_CONV, 1, 32),
    (Form(order="transposed"), None, 0),
]


def _case(name: str, contenders: work.Contenders, usual: work.Contenders, side: int) -> Case:
    faster = {"numpy": 1.0} if "numpy" in contenders else {}
    everyone = {"nqk": contenders["nqk"], "usual": usual["nqk"]} | contenders
    return Case(name, Work(everyone), {"usual": _TIMES_USUAL}, faster, side=side)


def _family(name: str, job, usual: tuple, rows, label=lambda: "", side=_SIDE) -> Iterator[Case]:
    """A row is a form, and then the job's other arguments, which `label` puts in words."""
    for form, *rest in rows:
        yield _case(f"{name} {form} {label(*rest)}".strip(), job(form, *rest), job(*usual), side)


def _block(block: work.Block) -> str:
    sizes = block if isinstance(block, tuple) else (block,)
    words = ("all" if size == -1 else str(size) for size in sizes)
    return "tensor" if block is None else "row" if block == -1 else f"block {'x'.join(words)}"


def _axis(axis: int | None, size: int) -> str:
    return "tensor" if axis is None else f"axis {axis}" + (f" block {size}" if size else "")


def _with(forms: list[Form], *arguments: object) -> list[tuple]:
    return [(form, *arguments) for form in forms]


def _cases() -> Iterator[Case]:
    groups, rows = (_SQUARE, 32), (_SQUARE, 0, 0)
    yield from _family("quantize", work.quantize, groups, _BLOCKS + _with(_IN_ORDERS, 32), _block)
    blocks = _BLOCKS + _with(_CODE_ORDERS + _OUT_ORDERS, 32)
    yield from _family("dequantize", work.dequantize, groups, blocks, _block)
    yield from _family("importance", work.search, groups, _SEARCHED_BLOCKS, _block, _SMALL_SIDE)
    for name, orders in ("quantize_linear", _IN_ORDERS), ("dequantize_linear", _CODE_ORDERS):
        axes = _AXES + _with(orders + _OUT_ORDERS, 0, 0)
        yield from _family(name, getattr(work, name), rows, axes, _axis)
    for name, job in ("cast", work.cast), ("round", work.rounding):
        yield from _family(name, job, (_SQUARE,), _with(_IN_ORDERS + _NARROW_ORDERS + _OUT_ORDERS))
    for name, format, weighted, forms in (
        ("encode q8_0", "q8_0", False, [*_IN_ORDERS, Form((-1, 32)), Form((-1, 96))]),
        ("encode q4_k", "q4_k", False, [_IN_ORDERS[0], Form((-1, 256)), Form((1, -1))]),
        ("encode q4_0 importance", "q4_0", True, [_IN_ORDERS[0], Form((-1, 32)), Form((1, -1))]),
    ):
        job = partial(work.encode, format=format, weighted=weighted)
        yield from _family(name, job, (_SQUARE,), _with(forms))
    forms = [_IN_ORDERS[0], *_OUT_ORDERS[:2], Form((-1, 32))]
    yield from _family("decode q8_0", partial(work.decode, format="q8_0"), (_SQUARE,), _with(forms))
    sums = {f"{count} a call": hessian.add(count) for count in (1, 3, 16, 100)}
    sums |= {order: hessian.add(None, ORDERS[order]) for order in ("transposed", "strided")}
    for name, job in sums.items():
        yield _case(f"Hessian.add {name}", job.contenders, hessian.add().contenders, _SMALL_SIDE)


SHAPES = list(_cases())


def slowest(rows: list[Ratio]) -> Iterator[str]:
    """The cases that cost the most beside their usual one, and all that NumPy beats."""
    costs = sorted((row for row in rows if row.of == "nqk/usual"), key=lambda row: -row.value)
    for row in costs[:_SLOWEST]:
        yield f"{row.value:6.1f} times the usual cost for each weight: {row.case}"
    for row in sorted(rows, key=lambda row: row.value):
        if row.of == "numpy/nqk" and row.value < 1:
            yield f"{1 / row.value:6.2f} times NumPy's time: {row.case}"
