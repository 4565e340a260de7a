"""A broken tie rule, clamp or shift for each family of kernels, and the tests that must notice."""

from pathlib import Path
from typing import NamedTuple


class Mutant(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    tests: str
    cases: str
    """For pytest's -k, so that few kernels are compiled."""

    def path(self, root: Path) -> Path:
        return root / "nqk/_kernels" / f"{self.file}.py"

    def broken_source(self, root: Path) -> str:
        source = self.path(root).read_text(encoding="utf-8")
        places = source.count(self.right)
        assert places == 1, f"{self.file} has {self.right!r} {places} times"
        return source.replace(self.right, self.wrong)


def _family(name, tests, cases, *faults):
    return [
        Mutant(f"{name} {kind}", file, right, wrong, tests, cases)
        for kind, file, right, wrong in faults
    ]


def _parity(name, module, cases, *faults):
    return _family(name, f"kernels/test_{module}.py", cases, *faults)


def _block(format, *faults):
    return _parity(format, "blocks", format, *faults)


def _host(host, cases, *faults):
    return _family(host, f"compat/test_{host}.py", f"parity and {cases}", *faults)


MUTANTS = [
    *_parity(
        "activations", "activations", "edges",
        ("clamp", "activations", "select(inverse < np.inf, inverse, 0)", "inverse"),
        ("scale", "activations", "1 / inverse", "largest / 127"),
    ),
    *_parity(
        "products", "products", "ties or edges",
        ("clamp", "products", "_LARGEST_CODE = 4095", "_LARGEST_CODE = 4096"),
        ("shift", "products", "(high << 16)", "(high << 17)"),
    ),
    *_parity(
        "nf4", "normal_floats", "ties",
        ("tie", "normal_floats", "steps > _MIDDLE", "steps >= _MIDDLE"),
    ),
    *_parity(
        "microscaling", "microscaling", "boundaries and float32",
        ("clamp", "microscaling", "minimum(bits & _MAGNITUDE, largest)", "bits & _MAGNITUDE"),
        ("shift", "microscaling", "(254 - exponents) << 23", "(253 - exponents) << 23"),
    ),
    *_host(
        "bitsandbytes", "ties",
        ("tie", "hosts/bitsandbytes", "steps > middle", "steps >= middle"),
    ),
    *_parity(
        "round", "rounding", "float32",
        ("tie", "rounding", "select(values > 0, splat", "select(values < 0, splat"),
        ("tie of a chance", "rounding", "values) < convert", "values) <= convert"),
        ("shift", "random", "words >> 13", "words >> 12"),
    ),
    *_parity(
        "cast", "cast", "",
        ("tie", "floats", "0x7FFF + ((bits >> 16) & 1)", "0x8000"),
        ("tie of a chance", "cast", "values) < chance", "values) <= chance"),
        ("clamp", "cast", "minimum(magnitude, encoding.overflow)", "magnitude"),
        ("shift", "cast", "minimum(shift - 32, last_bit)", "minimum(shift - 31, last_bit)"),
    ),
    *_parity(
        "minifloat", "minifloat_cast", "float32",
        ("tie", "floats", "((significand >> shift) & 1))", "1)"),
        ("clamp", "minifloats", "encoding.largest if saturate", "encoding.overflow if saturate"),
        ("shift", "floats", "mantissa_bits + 2)", "mantissa_bits + 1)"),
    ),
    *_parity(
        "linear", "linear", "",
        ("tie", "grids", "round_half_even(values / scale) + zero_point",
         "round_half_even(values / scale + zero_point)"),
        ("clamp", "grids", "grid.lowest, grid.highest", "grid.lowest, grid.highest + 1"),
    ),
    *_parity(
        "affine", "quantize", "not search",
        ("tie", "affine_scale", "round_half_even(-low / scale)", "ceil(-low / scale - 0.5)"),
        ("clamp", "affine_scale", "(-least)), 1)", "(-least)), 0)"),
        ("shift", "affine_scale", "(52 - encoding", "(53 - encoding"),
        ("clamp in restoring", "grids", "9 / 16", "1"),
    ),
    *_parity(
        "division", "division", "",
        ("remainder", "division", "fma(fma(-rough, divisor, values), inverse, rough)", "rough"),
    ),
    *_parity(
        "affine search", "quantize", "search",
        ("tie", "affine_search", "_first(errors == least_lane(errors))",
         "int(greatest_lane(select(errors == least_lane(errors), lane_numbers(np.int32), 0)))"),
        ("shift", "affine_search", "(k >> 1)", "(k >> 2)"),
    ),
    *_parity(
        "estimates", "search", "close_calls or ties",
        ("doubt", "affine_search", "any_lane(is_close & differs)", "False"),
    ),
    *_parity(
        "large search", "search", "large",
        ("doubt", "affine_search", "len(scales) if slack else 0", "0"),
    ),
    *_parity(
        "never worse", "search", "never_worse",
        ("clamp", "affine_search", "held_within(restored, largest_of(scale))", "restored"),
    ),
    *_parity(
        "tiles", "layouts", "short_runs",
        ("window", "affine", "if high > low:", "if high > low + 1:"),
    ),
    *_parity(
        "packing", "packing", "",
        ("shift", "packing", "fours) << 4 * bits", "fours) << 4 * bits - (bits == 7)"),
    ),
    *_block(
        "q4_0",
        ("tie of a peak", "blocks/streamed", "(below == above) & (above > 0)", "above < 0"),
        ("clamp", "blocks/streamed", "high * gain + shift, np.int32), 2 * zero - 1)",
         "high * gain + shift, np.int32), 2 * zero)"),
    ),
    *_block("q5_0", ("shift", "blocks/streamed", "> 15) << 16", "> 15) << 15")),
    *_block("q8_0", ("tie", "blocks/direct", "0.5 - 2**-25", "0.5")),
    *_block(
        "q4_1",
        ("tie", "blocks/direct", "inverse + 0.5,", "inverse + _JUST_UNDER_HALF,"),
        ("tie of zeros", "blocks/statistics", "minimum(row(x, first + i), least)",
         "minimum(least, row(x, first + i))"),
    ),
    *_block("q2_0", ("shift", "blocks/streamed", "0x01041040", "0x01041020")),
    *_block("tq1_0", ("shift", "blocks/direct", "256 + 242)", "256 + 121)")),
    *_block(
        "q4_k",
        ("tie", "blocks/offset_search", "error < best", "error <= best"),
        ("shift", "blocks/k_offset", "(level >> 6) << 4", "(level >> 7) << 4"),
    ),
    *_block(
        "iq2_xxs",
        ("tie of variants", "blocks/word_search", "(error < least)", "(error <= least)"),
        ("clamp", "blocks/codebook_fit", "gain), 0, top)", "gain), 1, top)"),
        ("shift", "blocks/codebooks", "& 1 << 28", "& 1 << 24"),
    ),
    *_block("q2_k", ("skip", "blocks/offset_search", "(1 - 2**-16)", "(1 + 2**-8)")),
    *_block("q5_k", ("clamp", "blocks/k_offset", "minimum(scale, 63)", "scale")),
    *_block(
        "q3_k",
        ("tie", "blocks/descent", "of_square > of_product *", "of_square >= of_product *"),
        ("clamp", "blocks/descent", "_PASSES = 5", "_PASSES = 4"),
        ("margin", "blocks/descent", "(1 - 2**-13)", "(1 + 2**-5)"),
    ),
    *_block(
        "q6_k",
        ("tie", "blocks/symmetric_search", "of_product > best", "of_product >= best"),
        ("clamp", "blocks/symmetric_search", "LOWEST_CODE = 14", "LOWEST_CODE = 15"),
    ),
    *_block(
        "iq4_nl",
        ("tie", "blocks/nonlinear", "steps < _midpoint(cell)", "steps <= _midpoint(cell)"),
        ("tie in the search", "blocks/nonlinear", "steps - midpoint)", "-(midpoint - steps))"),
        ("clamp", "blocks/nonlinear", "minimum(steps, _REACH)", "steps"),
    ),
    *_block(
        "mxfp4",
        ("tie", "blocks/microscaled", "(1 << 21) - 1 -", "(1 << 21) -"),
        ("tie at zero", "blocks/microscaled", "values < -half_step", "values <= -half_step"),
        ("clamp", "blocks/microscaled", "exponent == 253", "exponent == 254"),
    ),
    *_block(
        "nvfp4",
        ("tie", "blocks/microscaled", "+ (1 << 19) >>", "+ (1 << 19) - 1 >>"),
        ("clamp", "blocks/microscaled", "0.5, 7)", "0.5, 8)"),
    ),
    *_parity(
        "gptq", "gptq", "not hessian_of and not each_type",
        ("clamp", "snap", "held_within((code - zero_point) * scale, largest_of(values))",
         "(code - zero_point) * scale"),
        ("shift", "cholesky", "2.0**-17", "2.0**-18"),
    ),
    *_parity(
        "block gptq", "block_gptq", "q8_0",
        ("tie", "snap", "round_half_even((values + offset) / scale))",
         "round_half_even((values + offset) / scale + 1) - 1)"),
        ("clamp", "snap", "grid.lowest, grid.highest", "grid.lowest, grid.highest + 1"),
    ),
    *_host(
        "coremltools", "float16",
        ("tie", "hosts/coreml", "_rounded(values / scale, grid))", "values / scale)"),
        ("clamp", "hosts/coreml", "zero_point, grid.lowest, grid.highest)\n\n\n@inline\ndef _steps",
         "zero_point, grid.lowest, grid.highest + 1)\n\n\n@inline\ndef _steps"),
    ),
    *_host(
        "keras", "test",
        ("tie", "hosts/keras", "values / divisor + zero)", "values / divisor) + zero"),
        ("clamp", "hosts/keras", "zero), 0, highest)", "zero), -1, highest)"),
    ),
    *_host(
        "tinytorch", "test",
        ("tie", "hosts/tinytorch", "values / scale + zero_point)", "values / scale) + zero_point"),
        ("clamp", "hosts/tinytorch", "held_within(values, largest_of(out))", "values"),
    ),
]  # fmt: skip
