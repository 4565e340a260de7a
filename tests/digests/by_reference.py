"""What the cases call, from the C reference."""

from contextlib import nullcontext

import numpy as np

from tests.reference import *  # noqa: F403
from tests.reference import hosts
from tests.support.host_inputs import min_max_grid

flushing = nullcontext
bitsandbytes_quantize = hosts.bitsandbytes_quantize
bitsandbytes_dequantize = hosts.bitsandbytes_dequantize
coreml_quantize, coreml_dequantize = hosts.coreml_quantize, hosts.coreml_dequantize
tinytorch_quantize, tinytorch_dequantize = hosts.tinytorch_quantize, hosts.tinytorch_dequantize


def keras_gptq(weights, matrix, **options):
    return hosts.keras_gptq(weights, matrix, min_max_grid, np.arange(len(matrix)), **options)


def squared_error(original, restored):
    """It has no twin in C, so this serves only for sums that are exact."""
    errors = original.astype(float) - restored
    return np.sum(errors**2), np.sum(original.astype(float) ** 2), abs(errors).max()
