"""The manual's figures are those of the runs that are committed beside it."""

import dataclasses
import re

import pytest

from benchmarks.cases import CASES, MEMORY_CASES
from benchmarks.publish import kernels, pages
from benchmarks.publish.chart import draw
from benchmarks.publish.everything import RESULTS
from benchmarks.publish.figures import Figures
from benchmarks.publish.pages import PAGES, SECTION
from benchmarks.publish.sections import SECTIONS
from benchmarks.quality import results as quality
from benchmarks.ratios import Measurements
from benchmarks.saved import SavedRun, Setting, add_run, runs_in
from devtools import ROOT

pytestmark = pytest.mark.torch

SETTING = Setting("A CPU", "AVX2", 2, None)


def made_up(peer_seconds=1.0, **changes):
    """A whole run in which nqk takes a tenth of a second."""
    measured = Measurements(extra_memory={case.name: 0.01 for case in MEMORY_CASES})
    for case in CASES:
        names = case.work.contenders
        measured.seconds[case.name] = {n: [0.1 if n == "nqk" else peer_seconds] for n in names}
        measured.errors[case.name] = dict.fromkeys(names, 1.0)
    run = SavedRun("code", SETTING, {"llama.cpp": "b1", "torch": "2"}, measured)
    return dataclasses.replace(run, **changes)


def chart_labels(path):  # The drawing itself varies with matplotlib.
    return sorted(re.findall(r">([^<>]+)</text>", path.read_text(encoding="utf-8")))


def text_of(page):
    return page.read_text(encoding="utf-8")


def filled(figures):
    return kernels.RESULTS.filled(text_of(ROOT / "docs/performance.md"), figures)


def check(results, page):
    assert results.path.exists(), f"{results.name} is not measured yet: see CONTRIBUTING.md"
    text = text_of(page)
    assert text == results.filled(text, results.stored()), "run benchmarks.publish.everything"
    own = (found for found in SECTION.finditer(text) if found["results"] == results.name)
    assert not [found["name"] for found in own if not found["text"].strip()], "not measured yet"


MARKS = [(page, found) for page in PAGES for found in SECTION.finditer(text_of(page))]
SHOWN = {f"{page.name}-{found['results']}": (page, found["results"]) for page, found in MARKS}


@pytest.mark.parametrize(("page", "name"), SHOWN.values(), ids=SHOWN)
def test_a_page_is_up_to_date(page, name):
    check(RESULTS[name], page)


def test_every_section_has_one_mark_and_every_stored_file_is_shown():
    marked = sorted((found["results"], found["name"]) for _, found in MARKS)
    assert marked == sorted((name, part) for name in RESULTS for part in RESULTS[name].sections)
    assert len(marked) == sum(text_of(page).count("<!-- generated") for page in PAGES)
    assert {path.stem for path in pages.FOLDER.iterdir()} <= set(RESULTS)


@pytest.mark.parametrize("name", [name for name in RESULTS if RESULTS[name].draw])
def test_a_chart_is_up_to_date(name, tmp_path):
    results = RESULTS[name]
    results.draw(results.stored(), tmp_path / "chart.svg")
    assert chart_labels(results.chart) == chart_labels(tmp_path / "chart.svg") != []


@dataclasses.dataclass
class Measured:
    model: str
    value: int


def test_publishing_replaces_rows_and_any_other_change_fails_the_check(tmp_path, monkeypatch):
    def values(rows):
        return " ".join(f"{row.model}={row.value}" for row in rows)

    results = pages.Rows("made_up", {"values": values}, row=Measured, key=lambda row: row.model)
    other = "<!-- generated: other.values -->kept<!-- end -->"
    (page := tmp_path / "page.md").write_text(other.replace("other", "made_up") + other)
    monkeypatch.setattr(pages, "PAGES", [page])
    monkeypatch.setattr(pages, "FOLDER", tmp_path)
    with pytest.raises(AssertionError, match="not measured yet"):
        check(results, page)
    results.publish([])
    with pytest.raises(AssertionError, match="not measured yet"):
        check(results, page)
    results.publish([Measured("a", 1), Measured("b", 2)])
    results.publish([Measured("a", 3)])
    assert text_of(page).endswith(f"\n\na=3 b=2\n\n<!-- end -->{other}")
    for file in page, results.path:
        check(results, page)
        file.write_text(text_of(file).replace("3", "4"))
        with pytest.raises(AssertionError, match=r"run benchmarks\.publish"):
            check(results, page)
        results.refresh()


def test_the_readme_shows_calibrated_sizes_with_their_worst_text():
    sizes, divergences = (50e6, 49e6), ({"a": 0.4, "b": 0.1}, {"a": 0.1, "b": 0.08})
    row = quality.Row("M", "Q4_K_M", "size", "", 1, 1.0, 1.0, 1, *sizes, *divergences)
    table = quality.headline([dataclasses.replace(row, way="calibrate"), row])
    assert table.splitlines()[2:] == ["| M | Q4_K_M | 50 MB | 0.250 | 0.090 | 0.80 |"]


def test_every_case_shows_in_the_pages():
    runs = [made_up()] * 3
    before = filled(Figures(runs))
    for case in CASES:
        runs[0].measurements.seconds[case.name]["nqk"][0] *= 3
        after = filled(Figures(runs))
        assert after != before, case.name
        before = after


def test_a_figure_is_the_median_of_the_saved_runs_with_their_range(tmp_path):
    for seconds in 1.7, 1.05, 1.2:
        add_run(made_up(seconds), tmp_path)
    figures = Figures(runs_in(tmp_path))
    assert "| q4_k | 100 | 12.0 (10.5 to 17.0) |" in SECTIONS["blocks"](figures)
    assert "GPTQ is 12.0 times" in " ".join(SECTIONS["headline"](figures).split())
    assert "3 runs on A CPU with AVX2 vectors" in SECTIONS["machine"](figures)
    draw(figures, tmp_path / "chart.svg")
    assert "12.0x" in chart_labels(tmp_path / "chart.svg")


def test_the_manual_has_no_goals_or_scores():
    text = filled(Figures([made_up()] * 3))
    assert not re.findall(r"\bgoals?\b|\bmiss(?:es|ed)\b|\*\*\d", text)


def test_only_three_whole_runs_of_the_same_code_and_setting_are_published():
    part, small = made_up(), made_up(setting=dataclasses.replace(SETTING, side=256))
    del part.measurements.seconds["gptq 4096"]["paper"]
    others = [made_up(code="older"), made_up(setting=dataclasses.replace(SETTING, vectors="NEON"))]
    for runs, reason in [
        ([], "none is saved"),
        ([small] * 3, "--side=256"),
        ([part] * 3, "lacks 'gptq 4096'"),
        ([*others, made_up(), made_up(), part], "found 2"),
    ]:
        with pytest.raises(ValueError, match=reason):
            Figures(runs)
    assert Figures([*others, *[made_up()] * 4, part, small]).runs == [made_up()] * 4
