"""GPTQ onto codewords: eight columns are chosen at once, and then fed forward one by one."""

from collections.abc import Callable

import numpy as np

from nqk._kernels.blocks.codebooks import OCTET, level_table
from nqk._kernels.blocks.fields import row, set_row
from nqk._kernels.blocks.recipes import RECIPES
from nqk._kernels.blocks.word_search import Weighted, searcher, sharer
from nqk._kernels.gptq import Problem, factor_entry, is_any_infinite, settle, target_at
from nqk._kernels.panels import TILE, WIDTH, clear, line
from nqk._runtime.arithmetic import convert, splat
from nqk._runtime.jit import inline, specialized
from nqk._runtime.memory import Array, load, scratch, store
from nqk._runtime.vector import LANES

_LEAST_IMPORTANCE = 2.0**-60


@inline
def _weigh(problem: Problem, first: int, importance: Array) -> None:
    """What an error in each column costs, once the columns after the eight have made up for it."""
    for i in range(OCTET):
        total = splat(_LEAST_IMPORTANCE, importance)
        for later in range(i, OCTET if problem.is_live[first + i] else i):
            entry = splat(factor_entry(problem, first + i, first + later), importance)
            total += entry * entry
        set_row(importance, i, total)


@specialized
def word_solver(format: str) -> Callable[..., bool]:
    """As `solve_panel`, with given scales. An origin is the flag that IQ1_S's 32 weights keep."""
    book = RECIPES[format].codebook
    assert book is not None
    fill_shares, search, level_of = sharer(book), searcher(book), level_table(book)
    keeps_flag = book.flags.sharing > OCTET
    variants = 1 if keeps_flag else book.variants[1]

    def solve(problem: Problem, work: Array, scales: Array, origins: Array, losses: Array) -> bool:
        weights, sums = work[0], work[1]
        errors, targets = scratch(TILE, np.float32), scratch(512, np.float32)
        codes, restored = scratch(512, np.float32), scratch(512, np.float32)
        w = Weighted(scratch(128, np.float32), scratch(128, np.float32), scratch(128, np.float32))
        found = scratch(128, np.int32)
        clear(sums, 0, len(sums))
        loss = convert(splat(0, line(weights, 0)), np.float64)
        for first in range(0, len(problem.positions), OCTET):
            for position in range(first, first + OCTET):  # a dry run, in which nothing is rounded
                values = target_at(problem, weights, sums, errors, position)
                if is_any_infinite(values):
                    return True
                store(errors, position % WIDTH * WIDTH, line(weights, position * WIDTH) - values)
                store(targets, (position - first) * WIDTH, values)
            _weigh(problem, first, w.importance)
            fill_shares(w, 0, OCTET)
            for strip in range(0, WIDTH, LANES):
                at = problem.groups[first] * WIDTH + strip
                scale, flag = load(scales, at), convert(load(origins, at), found) * keeps_flag
                for i in range(OCTET):
                    set_row(w.x, i, load(targets, i * WIDTH + strip))
                search(w, 0, OCTET, scale, variants, flag, found)
                for i in range(OCTET):
                    store(codes, i * WIDTH + strip, convert(row(found, i), codes))
                    store(restored, i * WIDTH + strip, scale * level_of(row(found, i)))
            for i in range(OCTET):
                values = target_at(problem, weights, sums, errors, first + i)
                if is_any_infinite(values):
                    return True
                chosen = line(codes, i * WIDTH), line(restored, i * WIDTH)
                loss = settle(problem, work, errors, first + i, values, chosen, loss)
        store(losses, 0, loss)
        return False

    return solve
