"""Which block an element belongs to, in a tensor of any rank.

A layout is a table with a row for each axis: its length, the blocks' length along it, and how far
the block number moves from one block to the next. Along the last axis, the elements of one block
form a *run*, and the next run belongs to the next block.

Runs or rows that are too short for whole vectors are described by a `Pattern` instead.
"""

from typing import NamedTuple

from nqk._runtime.jit import inline, subroutine
from nqk._runtime.memory import Array

LENGTH, BLOCK, STRIDE = range(3)
COMMON_RUN = 32  # so short that the loop around it shows, and so usual that it gets its own
LARGEST_TILE = 4096


class Pattern(NamedTuple):
    """The blocks of a *tile*: a stretch of elements whose arrangement repeats through the tensor.

    Its blocks are numbered from that of its first element.
    """

    table: Array
    """The layout, with the axes that a tile spans merged into the last."""
    size: int
    period: int
    """A tile may start at any multiple of this within a row of `table`."""
    blocks: Array
    """Each element's block."""
    least: Array
    greatest: Array
    """Among the blocks of the 16 elements from each. Every one lies within 15 of one of these."""
    reached: Array
    """How many blocks have begun by each element."""
    members: Array
    """For every 16 blocks, `depth` rows of elements with a block in each lane, some repeated.

    Fewer than 16 blocks stand side by side as often as they fit, and share out their elements.
    """
    depth: int


@inline
def run_length(layout: Array) -> int:
    return int(layout[-1, BLOCK])


@subroutine
def locate(layout: Array, at: int, stop: int) -> tuple[int, int, int]:
    """The block of element `at`, and where its run and its row end, up to `stop`."""
    row, column = divmod(at, layout[-1, LENGTH])
    block, offset = divmod(column, layout[-1, BLOCK])
    block *= layout[-1, STRIDE]
    for axis in range(len(layout) - 2, -1, -1):
        row, index = divmod(row, layout[axis, LENGTH])
        block += index // layout[axis, BLOCK] * layout[axis, STRIDE]
    row_stop = min(stop, at - column + layout[-1, LENGTH])
    return block, min(row_stop, at - offset + layout[-1, BLOCK]), row_stop


@inline
def locate_tile(pattern: Pattern, at: int, stop: int) -> tuple[int, int, int]:
    """The first block of a tile that holds element `at`, its start, and its end up to `stop`."""
    block, run_stop, row_stop = locate(pattern.table, at, stop)
    start = at - at % pattern.table[-1, LENGTH] % pattern.period
    is_within_a_run = pattern.size < run_length(pattern.table)
    return block, start, min(start + pattern.size, run_stop if is_within_a_run else row_stop)


@subroutine
def block_sheet(layout: Array, block: int, sheet: int) -> tuple[int, int, int, int]:
    """A block is a stack of *sheets*: rectangles in the last two axes.

    Returns where one of them starts, its width and height, and how many the block has.
    """
    start, stride, width, height, sheets = 0, 1, 1, 1, 1
    for axis in range(len(layout) - 1, -1, -1):
        length, size, place, index = layout[axis, LENGTH], layout[axis, BLOCK], block, 0
        if axis:
            block, place = divmod(block, layout[axis - 1, STRIDE] // layout[axis, STRIDE])
        extent = min(size, length - place * size)
        if axis == len(layout) - 1:
            width = extent
        elif axis == len(layout) - 2:
            height = extent
        else:
            sheet, index = divmod(sheet, extent)
            sheets *= extent
        start += (place * size + index) * stride
        stride *= length
    return start, width, height, sheets


@subroutine
def slab_start(layout: Array, slab: int) -> int:
    """The first element of a slab: the shortest stretch of memory that holds only whole blocks."""
    cut = 0
    while cut < len(layout) - 1 and layout[cut, BLOCK] == 1:
        cut += 1
    length, size = layout[cut, LENGTH], layout[cut, BLOCK]
    outer, place = divmod(slab, (length + size - 1) // size)
    start: int = outer * length + place * size
    for axis in range(cut + 1, len(layout)):
        start *= layout[axis, LENGTH]
    return start
