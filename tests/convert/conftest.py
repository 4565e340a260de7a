import functools

import pytest

from tests.cli.conftest import plain_environment  # noqa: F401
from tests.cli.support import run_here
from tests.convert.support import save_llama


@pytest.fixture
def quantize(capsys):
    """Runs `nqk quantize` in this process."""
    return functools.partial(run_here, capsys, "quantize")


@pytest.fixture
def llama(tmp_path):
    return save_llama(tmp_path / "llama")


@pytest.fixture
def out(tmp_path):
    """A destination in a folder that holds nothing else."""
    (tmp_path / "work").mkdir()
    return tmp_path / "work" / "out"
