"""Each format as a choice among a few weightings, searches and layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nqk._kernels.blocks import codebooks, direct, k_symmetric, layouts, microscaled, nonlinear
from nqk._kernels.blocks import statistics as weigh
from nqk._kernels.blocks.codebook_fit import Trials, codebook_fit
from nqk._kernels.blocks.codebooks import Codebook, Flags
from nqk._kernels.blocks.fields import Scheme, linear_levels, linear_steps
from nqk._kernels.blocks.k_offset import offset_fit
from nqk._kernels.blocks.offset_search import WITH_IMPORTANCE, Sweep, fit_searched_range
from nqk._kernels.blocks.symmetric_search import fit_searched_peak
from nqk._runtime.bitfields import Move
from nqk._runtime.jit import inline
from nqk._runtime.memory import Array

Helper = Callable[..., Any]


@inline
def _leave(fields: Array) -> None:
    pass


@dataclass(frozen=True)
class Recipe:
    scheme: Scheme
    layout: Sequence[Move]
    plain: tuple[Helper, Helper] | None
    """How errors are weighted, and how fields are fitted. None where `streamed.py` does it."""
    with_importance: tuple[Helper, Helper] | None = None
    steps: Helper = linear_steps
    levels: Helper = linear_levels
    fold: Helper = _leave
    """What packing needs beyond moving bits."""
    unfold: Helper = _leave
    largest: float = 2.0**30
    """No block with a greater magnitude fits, and the searches' sums could overflow."""
    codebook: Codebook | None = None

    @property
    def always_searches(self) -> bool:
        weighs = self.plain is not None and self.plain[0] is not weigh.as_given
        return weighs or self.scheme.scale_top > 0

    @property
    def block_bytes(self) -> int:
        return sum(move.width for move in self.layout) // 8


def _of_words(
    book: Codebook, sub: int, scale_top: int, layout: Sequence[Move], trials: Trials
) -> Recipe:
    fit = codebook_fit(book, trials)
    return Recipe(
        Scheme(256, sub, top=15, scale_top=scale_top),
        layout,
        (weigh.evenly, fit),
        (weigh.as_given, fit),
        codebooks.codebook_steps(book),
        codebooks.codebook_levels(book),
        codebooks.folder(book),
        codebooks.unfolder(book),
        codebook=book,
    )


_IQ1, _IQ2 = (8, (-8, 0, 8), 1 / 8), (8, (8, 25, 43), 1 / 8)
_IQ3_XXS, _IQ3_S = (4, (4, 12, 20, 28, 36, 44, 52, 62), 1 / 4), (4, tuple(range(1, 16, 2)), 1.0)
_BY_PEAK = None, (weigh.with_row_variance, fit_searched_peak)
_BY_RANGE = (weigh.as_given, direct.fit_range), (weigh.with_row_variance, fit_searched_range)

RECIPES = {
    "q4_0": Recipe(Scheme(32, 32, top=15, zero=8), layouts.Q4_0, *_BY_PEAK),
    "q4_1": Recipe(Scheme(32, 32, top=15, has_minimum=True), layouts.Q4_1, *_BY_RANGE),
    "q5_0": Recipe(Scheme(32, 32, top=31, zero=16), layouts.Q5_0, *_BY_PEAK),
    "q5_1": Recipe(Scheme(32, 32, top=31, has_minimum=True), layouts.Q5_1, *_BY_RANGE),
    "q8_0": Recipe(Scheme(32, 32, top=255, zero=128), layouts.Q8_0, None),
    "q2_k": Recipe(
        Scheme(256, 16, top=3, scale_top=15, has_minimum=True),
        layouts.Q2_K,
        (weigh.by_magnitude, offset_fit(Sweep(-0.5, 0.1, 16, squared=False), is_searched=False)),
        (weigh.with_variance, offset_fit(WITH_IMPORTANCE._replace(skips=True), is_searched=True)),
    ),
    "q3_k": Recipe(
        Scheme(256, 16, top=7, zero=4, scale_top=63, scale_zero=32),
        layouts.Q3_K,
        (weigh.as_given, k_symmetric.fit_q3),
        (weigh.with_twice_the_variance, k_symmetric.fit_searched_q3),
    ),
    "q4_k": Recipe(
        Scheme(256, 32, top=15, scale_top=63, has_minimum=True),
        layouts.Q4_K,
        (weigh.by_magnitude_and_rms, offset_fit(Sweep(-1.0, 0.1, 21), is_searched=False)),
        (
            weigh.with_twice_the_variance,
            offset_fit(WITH_IMPORTANCE, is_searched=True, is_clamped=False),
        ),
    ),
    "q5_k": Recipe(
        Scheme(256, 32, top=31, scale_top=63, has_minimum=True),
        layouts.Q5_K,
        (weigh.by_magnitude_and_rms, offset_fit(Sweep(-0.5, 0.1, 16), is_searched=False)),
        (weigh.with_twice_the_variance, offset_fit(WITH_IMPORTANCE, is_searched=True)),
    ),
    "q6_k": Recipe(
        Scheme(256, 16, top=63, zero=32, scale_top=255, scale_zero=128),
        layouts.Q6_K,
        (weigh.by_square, k_symmetric.fit_q6),
        (weigh.as_given, k_symmetric.fit_q6),
    ),
    "iq4_nl": Recipe(
        Scheme(32, 32, top=15),
        layouts.Q4_0,
        (weigh.by_square, nonlinear.fit_nonlinear),
        (weigh.with_twice_the_variance, nonlinear.fit_nonlinear),
        levels=nonlinear.nonlinear_levels,
    ),
    "iq4_xs": Recipe(
        Scheme(256, 32, top=15, scale_top=63, scale_zero=32),
        layouts.IQ4_XS,
        (weigh.by_square, nonlinear.fit_nested_nonlinear),
        (weigh.with_twice_the_variance, nonlinear.fit_nested_nonlinear),
        levels=nonlinear.nonlinear_levels,
    ),
    "iq1_s": _of_words(
        Codebook("IQ1_S", *_IQ1, Flags.SHIFT_OF_32), 32, 7, layouts.IQ1_S, Trials(0.08, 1.25, 3)
    ),
    "iq1_m": _of_words(
        Codebook("IQ1_S", *_IQ1, Flags.SHIFT_OF_8), 16, 7, layouts.IQ1_M, Trials(0.088, 1.25, 3)
    ),
    "iq2_xxs": _of_words(
        Codebook("IQ2_XXS", *_IQ2, Flags.EVEN_SIGNS),
        32,
        15,
        layouts.IQ2_XXS,
        Trials(0.024, 1.17, 4),
    ),
    "iq2_xs": _of_words(
        Codebook("IQ2_XS", *_IQ2, Flags.EVEN_SIGNS), 16, 15, layouts.IQ2_XS, Trials(0.023, 1.15, 5)
    ),
    "iq2_s": _of_words(
        Codebook("IQ2_S", *_IQ2, Flags.SIGNS), 16, 15, layouts.IQ2_S, Trials(0.0235, 1.15, 5)
    ),
    "iq3_xxs": _of_words(
        Codebook("IQ3_XXS", *_IQ3_XXS, Flags.EVEN_SIGNS),
        32,
        15,
        layouts.IQ3_XXS,
        Trials(0.019, 1.12, 7),
    ),
    "iq3_s": _of_words(
        Codebook("IQ3_S", *_IQ3_S, Flags.SIGNS), 32, 15, layouts.IQ3_S, Trials(0.081, 1.13, 6)
    ),
    "q1_0": Recipe(
        Scheme(128, 128, top=1),
        layouts.Q1_0,
        (weigh.as_given, direct.fit_signs),
        levels=direct.sign_levels,
    ),
    "q2_0": Recipe(Scheme(64, 64, top=3, zero=1), layouts.Q2_0, None),
    "tq1_0": Recipe(
        Scheme(256, 256, top=2, zero=1),
        layouts.TQ1_0,
        (weigh.as_given, direct.fit_magnitude),
        fold=direct.fold_trits,
        unfold=direct.unfold_trits,
    ),
    "tq2_0": Recipe(Scheme(256, 256, top=2, zero=1), layouts.TQ2_0, None),
    "mxfp4": Recipe(
        Scheme(32, 32, top=15),
        layouts.MXFP4,
        None,
        steps=microscaled.power_steps,
        levels=microscaled.fp4_levels,
        largest=(2 - 2.0**-23) * 2.0**127,
    ),
    "nvfp4": Recipe(
        Scheme(64, 16, top=15),
        layouts.NVFP4,
        (weigh.as_given, microscaled.fit_nvfp4),
        steps=microscaled.float8_steps,
        levels=microscaled.fp4_levels,
    ),
}
