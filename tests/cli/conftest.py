import pytest

from tests.cli.support import matrix, save
from tests.support.fixtures import plain_environment, report  # noqa: F401


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model.safetensors", weight=matrix(), bias=matrix()[0])
