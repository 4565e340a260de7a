"""Rewrites the manual's figures from the runs that `make bench` saved."""

import argparse
from pathlib import Path

from benchmarks.publish import readme
from benchmarks.publish.chart import draw
from benchmarks.publish.figures import Figures
from benchmarks.publish.pages import CHART, PAGE, PUBLISHED_RUNS, filled
from benchmarks.saved import runs_in, save


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        figures = Figures(runs_in(parser.parse_args().folder))
    except ValueError as error:
        parser.error(str(error))
    PAGE.write_text(filled(figures), encoding="utf-8")
    draw(figures, CHART)
    save(figures.runs, PUBLISHED_RUNS)
    readme.refresh()
    print(f"Published {len(figures.runs)} runs of {figures.setting.text}")


if __name__ == "__main__":
    main()
