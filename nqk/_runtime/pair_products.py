"""Exact sums of products of 16-bit integers, two to a lane, which CPUs have as one instruction."""

from typing import Any

from llvmlite import ir

from nqk._runtime import target
from nqk._runtime.instruction import I32, Emitted, call, instruction, repeated, shuffled


def _portable(builder: Any, left: Any, right: Any) -> Any:
    count = left.type.count
    wide = ir.VectorType(I32, count)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    halves = (shuffled(builder, products, products, range(first, count, 2)) for first in (0, 1))
    return builder.add(*halves)


def _by_registers(builder: Any, left: Any, right: Any, name: str, size: int) -> Any:
    """Halves the vectors until they fit a register of `size` 16-bit integers."""
    if (count := left.type.count) == size:
        return call(builder, name, ir.VectorType(I32, size // 2), left, right)
    spans = range(count // 2), range(count // 2, count)
    halves = ([shuffled(builder, v, v, span) for v in (left, right)] for span in spans)
    low, high = (_by_registers(builder, a, b, name, size) for a, b in halves)
    return shuffled(builder, low, high, range(count // 2))


@instruction
def pair_products(words: Any, _: Any) -> Emitted:
    """For each 32-bit lane and one 32-bit word: the low halves' product plus the high halves'.

    With VNNI, LLVM fuses this and the addition that follows.
    """

    def generate(_: Any, builder: Any, lanes: Any, word: Any) -> Any:
        halves = ir.VectorType(ir.IntType(16), 2 * words.lanes)
        pair = [builder.bitcast(v, halves) for v in (lanes, repeated(builder, word, words.lanes))]
        if "+avx512bw" in target.FEATURES.split(","):
            return _by_registers(builder, pair[0], pair[1], "llvm.x86.avx512.pmaddw.d.512", 32)
        if target.HAS_AVX2:
            return _by_registers(builder, pair[0], pair[1], "llvm.x86.avx2.pmadd.wd", 16)
        return _portable(builder, *pair)

    return words, generate
