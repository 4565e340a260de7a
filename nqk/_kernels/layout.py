"""Which block an element belongs to, in a tensor of any rank.

A layout is a table with a row for each axis: its length, the blocks' length along it, and how far
the block number moves from one block to the next. Along the last axis, the elements of one block
form a *run*, and the next run belongs to the next block.
"""

from nqk._runtime.jit import inline, subroutine
from nqk._runtime.memory import Array

LENGTH, BLOCK, STRIDE = range(3)
COMMON_RUN = 32  # so short that the loop around it shows, and so usual that it gets its own


@inline
def run_length(layout: Array) -> int:
    return int(layout[-1, BLOCK])


@subroutine
def locate(layout: Array, at: int, stop: int) -> tuple[int, int, int]:
    """The block of element `at`, and where its run and its row end, up to `stop`."""
    row, column = divmod(at, layout[-1, LENGTH])
    block, offset = divmod(column, layout[-1, BLOCK])
    for axis in range(len(layout) - 2, -1, -1):
        row, index = divmod(row, layout[axis, LENGTH])
        block += index // layout[axis, BLOCK] * layout[axis, STRIDE]
    row_stop = min(stop, at - column + layout[-1, LENGTH])
    return block, min(row_stop, at - offset + layout[-1, BLOCK]), row_stop


@subroutine
def block_run(layout: Array, block: int, run: int) -> tuple[int, int]:
    """Where a block's run number `run` starts and stops. Past its last run, both are -1."""
    start, width, stride = 0, 0, 1
    for axis in range(len(layout) - 1, -1, -1):
        length, size = layout[axis, LENGTH], layout[axis, BLOCK]
        block, place = divmod(block, (length + size - 1) // size)
        extent = min(size, length - place * size)
        index = 0
        if width == 0:
            width = extent
        else:
            run, index = divmod(run, extent)
        start += (place * size + index) * stride
        stride *= length
    return (start, start + width) if run == 0 else (-1, -1)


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
