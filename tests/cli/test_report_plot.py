"""`nqk report --plot`."""

from itertools import combinations

import pytest

from nqk._cli import report_plot
from nqk._containers.registry import open_model
from nqk._pipeline.report import make_report
from nqk._storage import Storage


@pytest.mark.parametrize(
    ("suffix", "signature"), [("PNG", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_the_suffix_picks_the_kind_of_file(report, model, suffix, signature):
    model = model.rename(model.with_name("$\\oops$ \u6a21\u578b.safetensors"))
    plot = model.with_name(f"plot.{suffix}")
    assert report(model, "--format", "uint4", "--plot", plot, "--json").json()["formats"]
    assert plot.read_bytes().startswith(signature)


def test_each_format_is_at_its_figures_and_no_labels_overlap(model):
    names = ["float32", *(f"uint4:{block}" for block in range(32, 50)), "uint8"]
    storages = [Storage.parse(name, "float16") for name in names]
    result = make_report(str(model), open_model(str(model)), storages, lambda *_: None)
    figure = report_plot.draw(result)
    figure.draw_without_rendering()
    labels = figure.axes[0].texts
    assert {label.get_text(): label.xy for label in labels} == {
        row.format: (row.bits_per_weight, 100 * row.relative_error) for row in result.formats[1:]
    }
    inches = [label.get_position()[1] * figure.get_figheight() for label in labels]
    assert min(abs(a - b) for a, b in combinations(inches, 2)) > labels[0].get_fontsize() / 72
    assert "Exact, and so not drawn: float32" in figure.texts[0].get_text()


def test_a_file_is_replaced_only_by_force(report, model):
    (plot := model.with_name("plot.svg")).write_text("old")
    assert "--force" in report(model, "--plot", plot).refusal()
    assert plot.read_text() == "old"
    assert report(model, "--format", "uint4", "--plot", plot, "--force").status == 0
    assert plot.read_text(encoding="utf-8") != "old"


def test_refusals(report, model, monkeypatch):
    plot = model.with_name("plot.png")
    assert ".png, .svg, .pdf" in report(model, "--plot", plot.with_suffix(".doc")).refusal(2)
    assert "only to --plot" in report(model, "--force").refusal(2)
    assert "nothing to plot" in report(model, "--format", "float32", "--plot", plot).refusal()
    monkeypatch.setattr("nqk._cli.plots.find_spec", lambda name: None)
    assert "pip install matplotlib" in report(model, "--plot", plot).refusal(2)
    assert list(model.parent.iterdir()) == [model]
