"""Activations as llama.cpp's CPU back end sees them."""

import numpy as np

from nqk._api.arrays import Array, clean, source, target
from nqk._api.cast import cast
from nqk._formats import ACTIVATION_BLOCKS
from nqk._kernels.activations import round_activation_blocks
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for
from nqk._runtime.vector import LANES


@in_standard_float_mode
def round_activations(x: Array, activations: str) -> Array:
    """Rounds rows of float32 to the type that a format's `activations` names, and restores them."""
    if activations not in ACTIVATION_BLOCKS:
        return cast(cast(x, activations), "float32")
    size, has_float16_scale = ACTIVATION_BLOCKS[activations]
    if x.dtype != np.float32 or x.shape[-1] % size:
        raise ValueError(f"{activations} takes float32 rows that are a multiple of {size} long")
    out = np.empty(x.shape, np.float32)
    arguments = source(clean(x)), target(out), size, has_float16_scale
    parallel_for(round_activation_blocks, x.size // size, *arguments, cost=size, multiple=LANES)
    return out
