"""The published runs of `make bench`."""

from benchmarks.publish.chart import draw
from benchmarks.publish.figures import Figures
from benchmarks.publish.pages import Results
from benchmarks.publish.sections import SECTIONS
from benchmarks.saved import load, save


class _Runs(Results[Figures]):
    def stored(self) -> Figures:
        return Figures(load(self.path))

    def publish(self, figures: Figures) -> None:
        save(figures.runs, self.path)
        self.refresh()


RESULTS = _Runs("performance", SECTIONS, draw)
