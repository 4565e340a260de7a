"""`make test-mutants` takes minutes, so the usual run only sees that its table is up to date."""

import pytest

from tests import ROOT
from tests.mutants.table import MUTANTS


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_the_fault_has_one_place(mutant):
    compile(mutant.broken_source(ROOT), mutant.file, "exec")
    assert (ROOT / "tests" / mutant.tests).is_file()
