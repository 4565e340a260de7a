"""What the cases call, from nqk. It loads no C of the tests, so it runs under emulation."""

import nqk
from nqk._api import activations, error, products
from nqk.compat import _tinytorch as tinytorch
from nqk.compat._bitsandbytes import blocks
from nqk.compat._coremltools import quantizers as coreml
from nqk.compat._keras import solver as keras
from tests.support.flush import flushed_subnormals
from tests.support.host_inputs import min_max_grid

round, cast, gptq = nqk.round, nqk.cast, nqk.gptq
quantize, dequantize = nqk.quantize, nqk.dequantize
quantize_linear, dequantize_linear = nqk.quantize_linear, nqk.dequantize_linear
pack_bits, unpack_bits = nqk.pack_bits, nqk.unpack_bits
round_activations, product = activations.round_activations, products.product
flushing, squared_error = flushed_subnormals, error.squared_error
bitsandbytes_quantize, bitsandbytes_dequantize = blocks.quantize, blocks.dequantize
coreml_quantize, coreml_dequantize = coreml.quantize, coreml.dequantize
tinytorch_quantize, tinytorch_dequantize = tinytorch.quantize, tinytorch.dequantize


def hessian(activations):
    """Of one sample, a few, and then the rest."""
    total = nqk.Hessian(activations.shape[-1])
    for batch in (activations[:1], activations[1:4], activations[4:]):
        total.add(batch)
    return total.matrix


def keras_gptq(weights, matrix, **options):
    return keras.gptq(weights, matrix, keras.Fit(min_max_grid, extremes_up_to=50), **options)
