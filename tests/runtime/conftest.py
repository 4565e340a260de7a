import pytest

from tests.runtime.support import run_python


@pytest.fixture
def python():
    return run_python
