"""float32 to BF16 once overflowed in gguf under NumPy 2, so both NumPy 1.26 and 2 are tried."""

import numpy as np
import pytest

from tests.support.overlays import run_under

pytestmark = pytest.mark.overlays


def test_drop_in_and_patch_under_numpy_1_26():
    """`make test` runs the same tests under the installed NumPy."""
    assert int(np.__version__.partition(".")[0]) >= 2
    assert run_under("numpy-1.26", "-c", "import numpy; print(numpy.__version__)")[:5] == "1.26."
    chosen = ["tests/compat/test_gguf.py", "-k", "test_bf16"]
    assert "4 passed" in run_under("numpy-1.26", "-m", "pytest", "-p", "no:cacheprovider", *chosen)
