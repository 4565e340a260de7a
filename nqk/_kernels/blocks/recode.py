"""Reading the scales of encoded blocks, and giving the blocks other codes under the same scales."""

from collections.abc import Callable

import numpy as np

from nqk._kernels.blocks.fields import FIELDS, TILE, row, set_row
from nqk._kernels.blocks.recipes import RECIPES
from nqk._kernels.blocks.tiles import WORDS, lane_items, load_blocks, load_tile, store_blocks
from nqk._runtime.bitfields import bit_mover
from nqk._runtime.jit import specialized
from nqk._runtime.lanes import lane
from nqk._runtime.memory import Array, scratch
from nqk._runtime.vector import LANES


@specialized
def step_reader(format: str) -> Callable[..., None]:
    recipe = RECIPES[format]
    scheme, block_bytes, steps = recipe.scheme, recipe.block_bytes, recipe.steps
    unpack, count = bit_mover(move.reversed() for move in recipe.layout), scheme.size // scheme.sub
    unfold = recipe.unfold

    def read_steps(data: Array, scales: Array, offsets: Array, start: int, stop: int) -> None:
        fields, words = scratch(FIELDS, np.int32), scratch(WORDS, np.int32)
        for first in range(start, stop, LANES):
            load_blocks(data, block_bytes, first, words)
            unpack(words, fields)
            unfold(fields)
            for sub_block in range(count):
                scale, offset = steps(fields, sub_block, scheme)
                for block in range(min(LANES, stop - first)):
                    at = (first + block) * count + sub_block
                    scales[at], offsets[at] = lane(scale, block), lane(offset, block)

    return read_steps


@specialized
def recoder(format: str) -> Callable[..., None]:
    recipe = RECIPES[format]
    block_bytes, size, fold = recipe.block_bytes, recipe.scheme.size, recipe.fold
    pack, unpack = bit_mover(recipe.layout), bit_mover(move.reversed() for move in recipe.layout)

    def recode(codes: Array, data: Array, start: int, stop: int) -> None:
        tile = scratch(TILE, np.float32)
        fields, words = scratch(FIELDS, np.int32), scratch(WORDS, np.int32)
        for first in range(start, stop, LANES):
            load_blocks(data, block_bytes, first, words)
            unpack(words, fields)
            load_tile(codes, lane_items(first, stop) * size, size, tile)
            for i in range(size):
                set_row(fields, i, row(tile, i))
            fold(fields)
            pack(fields, words)
            store_blocks(words, block_bytes, data, first, min(LANES, stop - first))

    return recode
