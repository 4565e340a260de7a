"""Rewrites the manual's figures from a run that `make bench` saved."""

import argparse
from pathlib import Path

from benchmarks.publish.chart import draw
from benchmarks.publish.figures import Figures
from benchmarks.publish.pages import CHART, PAGES, PUBLISHED_RUN, filled
from benchmarks.saved import SavedRun


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("run", type=Path)
    try:
        figures = Figures(SavedRun.load(parser.parse_args().run))
    except ValueError as error:
        parser.error(str(error))
    for page, text in [(page, filled(page, figures)) for page in PAGES]:
        page.write_text(text, encoding="utf-8")
    draw(figures, CHART)
    figures.run.save(PUBLISHED_RUN)


if __name__ == "__main__":
    main()
