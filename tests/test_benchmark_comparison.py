"""`make bench-compare` judges ratios, and not times."""

import pytest

from benchmarks.case import Case, Work
from benchmarks.ratios import Measurements, ratios, regressions


def rows(case="job", **seconds):
    work = Work(dict.fromkeys(["nqk", "copy", "ggml"]))
    return list(ratios(Measurements({case: seconds}), [Case(case, work, faster={"ggml": 4})], []))


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({"nqk": 30, "copy": 30, "ggml": 300}, []),
        ({"nqk": 1.19, "copy": 1, "ggml": 10}, []),
        ({"nqk": 0.1, "copy": 1, "ggml": 10}, []),
        ({"nqk": 1, "copy": 0.8, "ggml": 10}, ["job: nqk/copy slipped from 1 to 1.25"]),
        ({"nqk": 1, "copy": 1, "ggml": 8}, ["job: ggml/nqk slipped from 10 to 8"]),
    ],
)
def test_a_fifth_worse_is_a_slip(seconds, expected):
    assert regressions(rows(nqk=1, copy=1, ggml=10), rows(**seconds)) == expected


def test_runs_with_nothing_in_common_do_not_pass():
    (line,) = regressions(rows(nqk=1, copy=1), rows("other", nqk=1, copy=1))
    assert "no ratio" in line
