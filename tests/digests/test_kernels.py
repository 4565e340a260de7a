"""`make test-arm` runs this on Arm."""

import pytest

from tests.digests import by_kernels
from tests.digests.cases import CASES
from tests.digests.record import digest, recorded
from tests.support.block_cases import ignoring_clipping


@ignoring_clipping
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_give_the_recorded_bytes(name, guard_bytes):
    assert digest(CASES[name](by_kernels)) == recorded()[name]
