import pytest


@pytest.fixture(autouse=True)
def _guard_every_call(guard_bytes):
    """Not every test here goes through the comparator, which has its own guards."""
