"""The sets of cases that `--suite` names."""

from benchmarks.cases import CASES
from benchmarks.functions import QUICK
from benchmarks.sweep.cases import SHAPES

SUITES = {"whole": CASES, "quick": QUICK, "shapes": SHAPES}
BY_NAME = {case.name: case for case in CASES + SHAPES}
