"""`make bench-compare` judges ratios, and not times."""

import pytest

from benchmarks.case import Case, Work
from benchmarks.comparison import compare
from benchmarks.ratios import Measurements

WORK = Work(dict.fromkeys(["nqk", "copy", "ggml"]))
CASES = [Case(name, WORK, faster={"ggml": 4}) for name in ("job", "other")]
SAVED = {"nqk": 1, "copy": 1, "ggml": 10}


def compared(seconds, again, case="job"):
    before, after = Measurements({"job": SAVED}), Measurements({case: seconds})
    return compare(before, after, CASES, lambda _, contender: again[contender])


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
    summary = f"Compared 2 of 2 saved ratios; {len(expected)} slipped."
    assert compared(seconds, again=seconds) == ([*expected, summary], not expected)


def test_a_slip_that_does_not_repeat_is_noise():
    assert compared(SAVED | {"nqk": 2}, again=SAVED).has_passed


def test_runs_with_nothing_in_common_do_not_pass():
    assert compared(SAVED, SAVED, "other") == (["Compared 0 of 2 saved ratios; 0 slipped."], False)
