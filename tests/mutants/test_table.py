"""`make test-mutants` takes minutes, so the usual run only sees that its table is up to date."""

from pathlib import Path

import pytest

from tests.mutants.table import MUTANTS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_the_fault_has_one_place(mutant):
    compile(mutant.broken_source(ROOT), mutant.file, "exec")
    assert (ROOT / "tests" / mutant.tests).is_file()
