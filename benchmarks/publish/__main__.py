"""Rewrites the manual's figures from the runs that `make bench` saved."""

import argparse
from pathlib import Path

from benchmarks.publish.figures import Figures
from benchmarks.publish.kernels import RESULTS
from benchmarks.saved import runs_in


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        figures = Figures(runs_in(parser.parse_args().folder))
    except ValueError as error:
        parser.error(str(error))
    RESULTS.publish(figures)
    print(f"Published {len(figures.runs)} runs of {figures.setting.text}")


if __name__ == "__main__":
    main()
