"""Functions that move values between the lanes of vectors."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types

from nqk._runtime.arithmetic import element_of, greater, lesser
from nqk._runtime.instruction import I32, I64, Emitted, instruction, shuffled
from nqk._runtime.memory import lanes_below, vector_pointer
from nqk._runtime.vector import LANES, VectorType

# Four rounds of pairing rows reduce 16 x 16 lanes, in shuffles that CPUs have as one step.
# Each has the lanes of the first new row, and how far on those of the second lie.
_LANE_PAIRS = [4 * quad + lane for quad in range(4) for lane in (0, 16, 1, 17)], 2
_PAIR_PAIRS = [4 * quad + lane for quad in range(4) for lane in (0, 1, 16, 17)], 2
_QUAD_PAIRS = [4 * quad + lane for quad in (0, 4, 2, 6) for lane in range(4)], 4
_HALF_PAIRS = [4 * quad + lane for quad in (0, 1, 4, 5) for lane in range(4)], 8
_ROUNDS = _LANE_PAIRS, _PAIR_PAIRS, _QUAD_PAIRS, _HALF_PAIRS


@instruction
def lane_numbers(like: Any) -> Emitted:
    """0, 1, 2 and so on, in a vector like `like`, or of elements like its own."""
    vector = like if isinstance(like, VectorType) else VectorType(element_of(like))
    numbers = 0 if vector.lanes == 1 else list(range(vector.lanes))
    return vector, lambda context, *_: context.get_value_type(vector)(numbers)


@instruction
def one_lane(number: Any) -> Emitted:
    """A number as a vector, which the functions that work on each lane by itself can take."""
    return VectorType(number, 1), lambda _, __, value: value


@instruction
def only_lane(vector: Any) -> Emitted | None:
    """The number in a vector of one lane."""
    return (vector.element, lambda _, __, value: value) if vector.lanes == 1 else None


@instruction
def first_lanes(_: Any) -> Emitted:
    """A mask that holds in the first `count` lanes."""

    def generate(_: Any, builder: Any, count: Any) -> Any:
        every = count.type(LANES)
        capped = builder.select(builder.icmp_signed("<", count, every), count, every)
        return lanes_below(builder, capped, LANES)

    return VectorType(types.boolean), generate


@instruction
def lane_count(vector: Any) -> Emitted:
    return types.int64, lambda *_: I64(vector.lanes)


@instruction
def lane(vector: Any, _: Any) -> Emitted:
    """The value in one lane."""
    return vector.element, lambda _, builder, value, index: builder.extract_element(value, index)


@instruction
def mask_bits(mask: Any) -> Emitted:
    """An integer with a bit for each lane, the first lane's lowest."""
    return types.int64, lambda _, builder, value: builder.zext(
        builder.bitcast(value, ir.IntType(mask.lanes)), I64
    )


@instruction
def any_lane(mask: Any) -> Emitted:
    def generate(_: Any, builder: Any, value: Any) -> Any:
        bits = builder.bitcast(value, ir.IntType(mask.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean, generate


def shuffler(indices: Iterable[int]) -> Callable[..., Any]:
    """A function that picks lanes from one vector, or from two laid end to end."""
    picks = list(indices)

    def shuffle(first: Any, *_: Any) -> Emitted:
        return VectorType(first.element, len(picks)), lambda _, builder, *values: shuffled(
            builder, values[0], values[-1], picks
        )

    return instruction(shuffle)


def _reduction(operation: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(vector: Any) -> Emitted:
        def generate(_: Any, builder: Any, value: Any) -> Any:
            while (half := value.type.count // 2) >= 1:
                low = shuffled(builder, value, value, range(half))
                high = shuffled(builder, value, value, range(half, 2 * half))
                value = operation(builder, vector, low, high)
            return builder.extract_element(value, I32(0))

        return vector.element, generate

    return instruction(reduce)


least_lane = _reduction(lesser)
greatest_lane = _reduction(greater)


def _row_pointer(
    context: Any,
    builder: Any,
    array: Any,
    place: tuple[Any, ...],
    row: int,
    column: int = 0,
    lanes: int = LANES,
) -> Any:
    value, at, stride = place
    width = 4 if array.dtype == types.uint8 else 1
    start = builder.add(builder.add(at, builder.mul(stride, I64(row))), I64(width * column))
    pointer = vector_pointer(context, builder, array, value, start, width * lanes)
    return (
        pointer if width == 1 else builder.bitcast(pointer, ir.VectorType(I32, lanes).as_pointer())
    )


def _pair_up(builder: Any, first: Any, second: Any, step: int) -> tuple[Any, Any]:
    picks, offset = _ROUNDS[step]
    others = [index + offset for index in picks]
    return shuffled(builder, first, second, picks), shuffled(builder, first, second, others)


def _joined(builder: Any, pieces: list[Any]) -> Any:
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [shuffled(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return pieces[0]


def _transposed_squares(builder: Any, rows: list[Any]) -> list[Any]:
    """The rows hold squares side by side. Interleaving their two halves transposes each one."""
    side, half = len(rows), len(rows) // 2
    lows = [i - i % side + i % side // 2 + i % 2 * LANES for i in range(LANES)]
    picks = lows, [lane + half for lane in lows]
    for _ in range(half.bit_length()):
        rows = [shuffled(builder, rows[i], rows[i + half], p) for i in range(half) for p in picks]
    return rows


@instruction
def transpose(source: Any, _: Any, __: Any, result: Any, *___: Any) -> Emitted:
    """`transpose(source, at, stride, result, at, stride)` copies a 16 x 16 tile, transposed.

    The two must not overlap. An array of bytes is taken as 32-bit words, with its places still
    counted in bytes.
    """
    # Loads put 128-bit pieces in their places, and shuffles stay within a piece. Few rows are
    # held at once, so they fit AVX2's registers.
    side = 4 if source.dtype == types.uint8 else 128 // source.dtype.bitwidth

    def generate(context: Any, builder: Any, *values: Any) -> None:
        for left in range(0, LANES, side):
            pieces = [
                builder.load(
                    _row_pointer(context, builder, source, values[:3], i, left, side), align=1
                )
                for i in range(LANES)
            ]
            rows = [_joined(builder, pieces[i::side]) for i in range(side)]
            # In order, as the result's rows may overlap one another.
            for column, row in enumerate(_transposed_squares(builder, rows), left):
                builder.store(
                    row, _row_pointer(context, builder, result, values[3:], column), align=1
                )

    return types.none, generate


def _row_reduction(operation: Callable[..., Any]) -> Callable[..., Any]:
    def reduce_rows(tile: Any) -> Emitted:
        vector = VectorType(tile.dtype)

        def generate(context: Any, builder: Any, value: Any) -> Any:
            place = value, I64(0), I64(LANES)
            pointers = (_row_pointer(context, builder, tile, place, i) for i in range(LANES))
            rows = [builder.load(pointer, align=1) for pointer in pointers]
            pairs = zip(rows[:8], rows[8:], strict=True)
            for step in (3, 0, 1, 2):  # halves first: in 256-bit registers that moves nothing
                rows = [operation(builder, vector, *_pair_up(builder, *p, step)) for p in pairs]
                pairs = zip(rows[::2], rows[1::2], strict=False)
            return rows[0]

        return vector, generate

    return instruction(reduce_rows)


# Lane i of the result reduces row i of a 16 x 16 tile: a third of the work of 16 reductions.
least_of_rows = _row_reduction(lesser)
greatest_of_rows = _row_reduction(greater)
