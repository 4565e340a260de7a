"""What a new process and a small call cost, beside their goals: `python -m benchmarks.start_up`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np

import nqk
from benchmarks.publish.pages import Rows, add_publish_flag, paragraph, settings, table
from benchmarks.saved import setting_here
from nqk._api import affine, bands, block_formats, cast, packing

GOAL_RATIO, GOAL_MICROSECONDS = 2, 20
FIRST_CALLS = (
    "nqk.cast(x, 'bfloat16')",
    "nqk.quantize(x, 'uint4', block=32)",
    "nqk.quantize(x, 'q8_0')",
)
CALLS_IN_A_ROUND = 50
GOAL_COLD_SECONDS = 2
# Their inputs are made without kernels, so that nothing is compiled before the clock starts.
COLD_INPUTS = """
import os, time, numpy as np
from nqk import *
x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
importance, scale = np.ones(256, np.float32), np.float32(0.1)
codes, hessian = np.zeros(256, np.uint8), np.eye(256, dtype=np.float32)
blocks = BlockTensor(np.zeros(144, np.uint8), "q4_k")
groups = AffineTensor(codes, importance[:8], codes[:8], "uint4", (32,))
"""
COLD_CALLS = (
    "round(x)",
    "cast(x, 'bfloat16')",
    "cast(x, 'float8_e4m3fn')",
    "quantize(x, 'int8')",
    "quantize(x, 'uint4', block=32)",
    "quantize(x, 'uint4', block=32, importance=importance)",
    "quantize(x, 'float4_e2m1fn', block=32)",
    "dequantize(groups)",
    "quantize(x, 'q8_0')",
    "quantize(x, 'q4_k')",
    "quantize(x, 'q6_k')",
    "quantize(x, 'q3_k', importance=importance)",
    "quantize(x, 'q4_k', importance=importance)",
    "quantize(x, 'iq4_xs')",
    "dequantize(blocks)",
    "quantize_linear(x, scale, codes[0])",
    "dequantize_linear(codes, scale, codes[0])",
    "pack_bits(codes, 4)",
    "unpack_bits(codes, 4, count=512)",
    "Hessian(256).add(x)",
    "gptq(x, hessian, 'int4', block=32)",
    "gptq(x, hessian, 'q4_k')",
)


@dataclass(frozen=True)
class Row:
    """A first result's time over `import numba`'s, an overhead in microseconds, or cold seconds."""

    kind: str
    setting: str
    figures: dict[str, float]
    """By the call."""


def _warm(rows: Sequence[Row]) -> str:
    spans = {
        row.kind: f"{min(row.figures.values()):.1f} to {max(row.figures.values()):.1f}"
        for row in rows
    }
    if "first" not in spans:
        return ""
    return paragraph(
        f"With a warm cache, a process has its first result in {spans['first']} times the time of"
        f" `import numba`. A call on 32 elements takes {spans['overhead']} microseconds more than"
        f" its kernel. That is on {settings(row for row in rows if row.kind == 'first')}."
    )


def _cold(rows: Sequence[Row]) -> str:
    def section(row: Row) -> str:
        cells = ((f"`{call}`", f"{seconds:.1f}") for call, seconds in row.figures.items())
        return f"{table(('Call', 'Seconds'), cells)}\n\nOn {row.setting}."

    return "".join(section(row) for row in rows if row.kind == "cold")


RESULTS = Rows("start_up", {"warm": _warm, "cold": _cold}, row=Row, key=lambda row: row.kind)


def process_seconds(program, clock):
    """From a process's launch to the end of `program`. Tearing Python down is left out."""
    start = time.perf_counter()
    ending = "; import os, time; print(time.process_time(), flush=True); os._exit(0)"
    # OpenBLAS's idle threads would spin, and add the same CPU time to both sides.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    cpu = subprocess.check_output([sys.executable, "-c", program + ending], env=environment)
    return float(cpu) if clock == "cpu" else time.perf_counter() - start


def print_first_results(rounds, clock):
    programs = {"import numba": "import numba"} | {
        call: f"import numpy, nqk; x = numpy.ones(32, 'float32'); {call}" for call in FIRST_CALLS
    }
    times = {name: [] for name in programs}
    for _ in range(rounds + 1):  # The first round fills the cache.
        for name, program in programs.items():
            times[name].append(process_seconds(program, clock))
    least = {name: min(seconds[1:]) for name, seconds in times.items()}
    base = least.pop("import numba")
    print(f"First result of a process, against {base:.3f} s for `import numba` ({clock} time)")
    for name, seconds in least.items():
        ratio = seconds / base
        print(f"  {name:36} {seconds:6.3f} s {ratio:6.2f}x   {verdict(ratio, GOAL_RATIO, 'x')}")
    return {name: seconds / base for name, seconds in least.items()}


def cold_seconds(call, clock):
    """The first `call` of a process whose kernel cache is empty. Its imports are done."""
    now = "time.process_time()" if clock == "cpu" else "time.perf_counter()"
    program = f"{COLD_INPUTS}start = {now}; {call}; print({now} - start, flush=True); os._exit(0)"
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "NQK_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def print_cold_results(rounds, clock):
    times = [[cold_seconds(call, clock) for call in COLD_CALLS] for _ in range(rounds)]
    print(f"First result with an empty kernel cache, after the imports ({clock} time)")
    least = dict(zip(COLD_CALLS, np.min(times, axis=0), strict=True))
    for call, seconds in least.items():
        print(f"  {call:54} {seconds:5.2f} s   {verdict(seconds, GOAL_COLD_SECONDS, ' s')}")
    return least


def bare_kernel(call, module, name):
    """The kernel that `call` reaches through `module.name`, bound to the same arguments."""
    function = getattr(module, name)
    with mock.patch.object(module, name, wraps=function) as spy:
        call()
    [(arguments, _)] = spy.call_args_list
    if name != "parallel_for":
        return partial(function, *arguments)
    kernel, count, *rest = arguments
    return partial(kernel, *rest, 0, count)


def small_calls():
    """Each call on 32 elements, and where to catch its kernel."""
    x, scale = np.linspace(-1, 1, 32, dtype=np.float32), np.float32(0.01)
    q, blocks = nqk.quantize(x, "uint4", block=32), nqk.quantize(x, "q8_0")
    codes, packed = q.codes, nqk.pack_bits(q.codes, 4)
    loop = "parallel_for"
    return {
        "round": (lambda: nqk.round(x), bands, loop),
        "cast to bfloat16": (lambda: nqk.cast(x, "bfloat16"), cast, "cast_nearest"),
        "quantize to uint4": (lambda: nqk.quantize(x, "uint4", block=32), affine, "quantize_slabs"),
        "dequantize from uint4": (lambda: nqk.dequantize(q), affine, loop),
        "quantize to q8_0": (lambda: nqk.quantize(x, "q8_0"), block_formats, loop),
        "dequantize from q8_0": (lambda: nqk.dequantize(blocks), block_formats, loop),
        "quantize_linear": (lambda: nqk.quantize_linear(x, scale, codes[0]), affine, loop),
        "dequantize_linear": (lambda: nqk.dequantize_linear(codes, scale, codes[0]), affine, loop),
        "pack_bits": (lambda: nqk.pack_bits(codes, 4), packing, loop),
        "unpack_bits": (lambda: nqk.unpack_bits(packed, 4, count=32), packing, loop),
    }


def microseconds(call):
    return timeit.timeit(call, number=CALLS_IN_A_ROUND) / CALLS_IN_A_ROUND * 1e6


def print_overheads(rounds):
    pairs = {name: (row[0], bare_kernel(*row)) for name, row in small_calls().items()}
    # In turns, so that a busy moment does not spoil all the rounds of one call.
    times = [[[*map(microseconds, pair)] for pair in pairs.values()] for _ in range(rounds)]
    print("A call on 32 elements, less its bare kernel")
    least = dict(zip(pairs, np.min(times, axis=0), strict=True))
    for name, (whole, kernel) in least.items():
        print(
            f"  {name:22} {whole:5.1f} - {kernel:4.1f} = {whole - kernel:5.1f} us"
            f"        {verdict(whole - kernel, GOAL_MICROSECONDS, ' us')}"
        )
    return {name: whole - kernel for name, (whole, kernel) in least.items()}


def verdict(figure, goal, unit):
    return f"goal {goal}{unit}: {'met' if figure < goal else 'MISSED'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="each figure is the least of these")
    parser.add_argument(
        "--clock", choices=("wall", "cpu"), default="wall", help="cpu suits a busy machine"
    )
    parser.add_argument(
        "--cold", action="store_true", help="instead, time each kind of call with an empty cache"
    )
    add_publish_flag(parser)
    arguments = parser.parse_args()
    rounds, clock = arguments.rounds, arguments.clock
    if arguments.publish and clock != "wall":
        parser.error("only wall times are published")
    if arguments.cold:
        kinds = {"cold": print_cold_results(rounds, clock)}
    else:
        kinds = {"first": print_first_results(rounds, clock)}
        kinds["overhead"] = print_overheads(50 * rounds)
    if arguments.publish:
        RESULTS.publish(Row(kind, setting_here(None).text, kinds[kind]) for kind in kinds)


if __name__ == "__main__":
    main()
