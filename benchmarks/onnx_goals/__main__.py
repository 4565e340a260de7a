"""Size, error and time of nqk's ONNX files beside `quantize_dynamic`'s. Needs Linux.

The models are downloaded and exported once. The status is 1 if a goal is missed.
"""

import argparse
from pathlib import Path

from benchmarks.onnx_goals import results
from benchmarks.onnx_goals.measure import measure
from benchmarks.onnx_goals.models import CASES


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.onnx_goals", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=CASES, default=list(CASES))
    add("--folder", type=Path, default=Path("build/onnx"), help="(default: %(default)s)")
    add("--rounds", type=int, default=3, help="of each timing, at least (default: %(default)s)")
    add("--publish", action="store_true", help=f"write the results into {results.PAGE.name}")
    arguments, rows, is_missed = parser.parse_args(), [], False
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        rows.append(row := measure(name, arguments.folder, arguments.rounds))
        for what, ratio, most in results.goals(row):
            print(
                f"{name}, {what}: {ratio:.3f}; goal {most}: {'MISSED' if ratio > most else 'met'}"
            )
            is_missed |= ratio > most
    print(*(results.section(name, rows) for name in (*results.TABLES, "setting")), sep="\n\n")
    if arguments.publish:
        results.publish(rows)
    return int(is_missed)


if __name__ == "__main__":
    raise SystemExit(main())
