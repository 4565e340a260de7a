"""The reference's GPTQ onto each block format. Its parity test would compile many kernels."""

import gguf
import pytest

from tests.kernels.test_block_gptq import awkward_problem
from tests.reference.solver import gptq_onto_blocks
from tests.support.block_cases import SOLVABLE
from tests.support.compare import assert_same


@pytest.mark.parametrize("format", SOLVABLE)
def test_bytes_decode_to_what_was_solved(format):
    result, solved = gptq_onto_blocks(*awkward_problem(rows=6), format, act_order=True)
    decoded = gguf.dequantize(result.tensor.data, gguf.GGMLQuantizationType[format.upper()])
    assert_same(decoded, solved)
