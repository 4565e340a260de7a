"""GPTQ onto ggml's block formats: scales are searched first, then the solver picks the codes."""

import numpy as np

from nqk._api.arrays import FLOAT32, Array, source, target
from nqk._api.block_formats import quantize_blocks
from nqk._api.factor import Factored
from nqk._api.results import BlockTensor
from nqk._api.solver import Groups, WordSolver, solve
from nqk._formats import BlockFormat, Format
from nqk._kernels.blocks.codebooks import OCTET
from nqk._kernels.blocks.nonlinear import nonlinear_levels
from nqk._kernels.blocks.recipes import RECIPES
from nqk._kernels.blocks.recode import recoder, step_reader
from nqk._kernels.snap import EvenBlockGrid, SolverGrid, UnevenBlockGrid
from nqk._kernels.word_gptq import word_solver
from nqk._runtime.parallel import parallel_for
from nqk._runtime.vector import LANES


def columns_chosen_together(row: Format) -> int:
    return OCTET if isinstance(row, BlockFormat) and RECIPES[row.name].codebook else 1


def _grid(row: BlockFormat) -> SolverGrid | WordSolver:
    recipe = RECIPES[row.name]
    if recipe.codebook:
        return word_solver(row.name)
    if recipe.levels is nonlinear_levels:
        return UnevenBlockGrid()
    # ggml never writes -128 in Q8_0, and some of its dot products would overflow on it.
    return EvenBlockGrid(int(row.name == "q8_0"), recipe.scheme.top, recipe.scheme.zero)


def solve_blocks(weight: Array, factored: Factored, row: BlockFormat) -> tuple[BlockTensor, float]:
    importance = factored.importance() if row.uses_importance else None
    tensor = quantize_blocks(weight, row, importance, name="weight")
    sub, count = RECIPES[row.name].scheme.sub, weight.size // row.block_size
    scale, offset = np.empty((2, len(weight), weight.shape[1] // sub), FLOAT32)
    arrays = source(tensor.data), target(scale), target(offset)
    parallel_for(step_reader(row.name), count, *arrays, cost=row.block_size, multiple=LANES)
    codes = np.empty(weight.shape, np.uint8)
    loss = solve(weight, factored, Groups(scale, offset, (1, sub)), _grid(row), codes)
    arrays_to_recode = source(codes), target(tensor.data)
    parallel_for(recoder(row.name), count, *arrays_to_recode, cost=row.block_size, multiple=LANES)
    return tensor, loss
