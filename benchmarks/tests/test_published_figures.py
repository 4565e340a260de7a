"""The manual's figures are those of the runs that are committed beside it."""

import dataclasses
import re

import pytest

from benchmarks.cases import CASES, MEMORY_CASES
from benchmarks.onnx_goals import results as onnx_results
from benchmarks.publish import readme, whole_files
from benchmarks.publish.chart import draw
from benchmarks.publish.figures import Figures
from benchmarks.publish.pages import CHART, PAGE, PUBLISHED_RUNS, filled
from benchmarks.publish.sections import SECTIONS
from benchmarks.quality import results as quality
from benchmarks.ratios import Measurements
from benchmarks.saved import SavedRun, Setting, add_run, load, runs_in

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


def test_the_kernels_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == filled(Figures(load(PUBLISHED_RUNS)))


def test_the_readme_is_up_to_date():
    page = readme.PAGE.read_text(encoding="utf-8")
    assert page == readme.filled_page(), "run `python -m benchmarks.publish.readme`"
    assert re.findall(r"<!-- generated: (\w+)", page) == ["files", "arrays", "quality"]


def test_the_readme_shows_calibrated_sizes_with_their_worst_text():
    sizes, divergences = (50e6, 49e6), ({"a": 0.4, "b": 0.1}, {"a": 0.1, "b": 0.08})
    row = quality.Row("M", "Q4_K_M", "size", "", 1, 1.0, 1.0, 1, *sizes, *divergences)
    table = readme.quality([dataclasses.replace(row, way="calibrate"), row])
    assert table.splitlines()[2:] == ["| M | Q4_K_M | 50 MB | 0.250 | 0.090 | 0.80 |"]


def test_the_chart_is_up_to_date(tmp_path):
    draw(Figures(load(PUBLISHED_RUNS)), tmp_path / "chart.svg")
    assert chart_labels(CHART) == chart_labels(tmp_path / "chart.svg") != []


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
    assert "GPTQ is 12.0 times" in " ".join(readme.arrays(figures).split())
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


def test_the_onnx_tables_are_up_to_date():
    page = onnx_results.PAGE.read_text(encoding="utf-8")
    assert page == onnx_results.filled_page(onnx_results.published())


def test_the_table_of_whole_files_is_up_to_date():
    page = whole_files.PAGE.read_text(encoding="utf-8")
    assert page == whole_files.filled_page(whole_files.published())


def test_calibrations_tables_and_chart_are_up_to_date(tmp_path):
    tables = quality.published()
    assert quality.PAGE.read_text(encoding="utf-8") == quality.filled_page(tables)
    quality.draw(tables["quality"], tmp_path / "chart.svg")
    assert chart_labels(quality.CHART) == chart_labels(tmp_path / "chart.svg") != []
