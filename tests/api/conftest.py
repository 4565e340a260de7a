import pytest

import nqk
from tests import reference


@pytest.fixture(params=[nqk, reference], ids=["nqk", "reference"])
def library(request):
    """Known answers hold for the C too, so that the two cannot agree on a wrong one."""
    return request.param
