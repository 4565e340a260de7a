"""The manual's figures are those of the run that is committed beside it."""

import dataclasses
import re

import pytest

from benchmarks.cases import CASES
from benchmarks.publish.chart import draw
from benchmarks.publish.figures import Figures
from benchmarks.publish.pages import CHART, PAGES, PUBLISHED_RUN, filled
from benchmarks.publish.sections import SECTIONS
from benchmarks.saved import SavedRun


@pytest.fixture
def run():
    return SavedRun.load(PUBLISHED_RUN)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_are_up_to_date(run, page):
    assert page.read_text(encoding="utf-8") == filled(page, Figures(run))


def test_the_chart_is_up_to_date(run, tmp_path):
    def labels(path):  # The drawing itself varies with matplotlib.
        return sorted(re.findall(r">([^<>]+)</text>", path.read_text(encoding="utf-8")))

    draw(Figures(run), tmp_path / "chart.svg")
    assert labels(CHART) == labels(tmp_path / "chart.svg") != []


def test_every_case_shows_in_the_pages(run):
    def pages():
        return [filled(page, Figures(run)) for page in PAGES]

    for case in CASES:
        before = pages()
        run.measurements.seconds[case.name]["nqk"] *= 3
        assert pages() != before, case.name


def test_a_miss_is_bold_beside_its_goal(run):
    run.measurements.seconds["encode q4_k"] = {"nqk": 0.1, "ggml": 1.4}
    run.measurements.seconds["encode q6_k"] = {"nqk": 0.1, "ggml": 1.4}
    table = SECTIONS["blocks"](Figures(run))
    assert "| q4_k | 100 | **14.0** (15) |" in table
    assert "| q6_k | 100 | 14.0 (12) |" in table


def test_only_a_whole_run_is_published(run):
    with pytest.raises(ValueError, match="--side=256"):
        Figures(dataclasses.replace(run, side=256))
    del run.measurements.seconds["gptq 4096"]["paper"]
    with pytest.raises(ValueError, match="lacks 'gptq 4096'"):
        Figures(run)
