import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("devtools", "tests.support")

# Keras reads this once, as it is imported.
os.environ["KERAS_BACKEND"] = "torch"

# The same cases on every run. No deadline, because a first call compiles its kernel.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def guard_bytes():
    """Poison around the arrays that nqk allocates, for a test that calls it by itself."""
    from tests.support.guards import guarded_arrays  # imports Numba

    with guarded_arrays():
        yield
