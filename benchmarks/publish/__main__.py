"""Rewrites the manual's figures from the runs that `make bench` saved."""

import argparse
from pathlib import Path

from benchmarks.publish.chart import draw
from benchmarks.publish.figures import Figures
from benchmarks.publish.pages import CHART, PAGES, PUBLISHED_RUNS, filled
from benchmarks.saved import runs_in, save


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        figures = Figures(runs_in(parser.parse_args().folder))
    except ValueError as error:
        parser.error(str(error))
    for page, text in [(page, filled(page, figures)) for page in PAGES]:
        page.write_text(text, encoding="utf-8")
    draw(figures, CHART)
    save(figures.runs, PUBLISHED_RUNS)
    print(f"Published {len(figures.runs)} runs of {figures.setting.text}")


if __name__ == "__main__":
    main()
