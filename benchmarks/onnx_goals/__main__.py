"""Size, error and time of nqk's ONNX files beside `quantize_dynamic`'s. Needs Linux.

The models are downloaded and exported once. The status is 1 if a goal is missed.
"""

import argparse
from pathlib import Path

from benchmarks.onnx_goals import results
from benchmarks.onnx_goals.measure import measure
from benchmarks.onnx_goals.models import CASES
from benchmarks.publish.pages import add_publish_flag


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.onnx_goals", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=CASES, default=list(CASES))
    add("--folder", type=Path, default=Path("build/onnx"), help="(default: %(default)s)")
    add("--rounds", type=int, default=3, help="of each timing, at least (default: %(default)s)")
    add_publish_flag(parser)
    arguments, rows, is_missed = parser.parse_args(), [], False
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        rows.append(row := measure(name, arguments.folder, arguments.rounds))
        for what, ratio, most in results.goals(row):
            print(
                f"{name}, {what}: {ratio:.3f}; goal {most}: {'MISSED' if ratio > most else 'met'}"
            )
            is_missed |= ratio > most
    results.RESULTS.report(rows, arguments.publish)
    return int(is_missed)


if __name__ == "__main__":
    raise SystemExit(main())
