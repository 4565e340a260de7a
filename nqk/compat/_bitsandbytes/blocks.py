"""bitsandbytes' 4-bit blocks, on flat arrays. `levels` are by code, and `order` sorts them."""

import numpy as np

from nqk._api.arrays import FLOAT32, Array, source, target
from nqk._api.values import refuse_non_finite
from nqk._kernels.hosts.bitsandbytes import LEAST_PEAK, decode_blocks, encode_blocks
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for
from nqk._runtime.vector import LANES


@in_standard_float_mode
def quantize(
    x: Array, length: int, levels: Array, order: Array, multiple: int = 1
) -> tuple[Array, Array]:
    """The bytes, padded to a `multiple`, and each block's largest magnitude."""
    rising, (whole, rest) = levels[order], divmod(x.size, length)
    midpoints = (rising[:-1] + rising[1:]) / np.float32(2)
    table = source(np.concatenate([midpoints, [np.inf], order]).astype(FLOAT32))
    nbytes = -(-x.size // 2)
    data, peaks = (
        np.empty(nbytes + -nbytes % multiple, np.uint8),
        np.empty(whole + bool(rest), FLOAT32),
    )
    arrays = source(x), table, peaks, data
    failed = any(parallel_for(encode_blocks, whole, *arrays, length, cost=length, multiple=LANES))
    if rest:  # bitsandbytes divides a short block, where it multiplies the others.
        last = x.reshape(-1)[-rest:].astype(FLOAT32)
        with np.errstate(all="ignore"):
            peaks[-1] = np.maximum(np.abs(last).max(), np.float32(LEAST_PEAK))
            codes = order[np.searchsorted(midpoints, np.pad(last / peaks[-1], (0, rest % 2)))]
        data[whole * length // 2 : nbytes] = codes[::2] << 4 | codes[1::2]
        failed |= not np.isfinite(peaks[-1])
    if failed:
        refuse_non_finite(x, "A")
    data[nbytes:] = 0
    return data, peaks


@in_standard_float_mode
def dequantize(data: Array, peaks: Array, length: int, levels: Array, out: Array) -> None:
    blocks = -(-out.size // length)
    if 2 * data.size < out.size or peaks.size < blocks:
        raise ValueError(
            f"{data.size:,} bytes with {peaks.size:,} scales are too few for shape {out.shape}"
        )
    arrays = source(data), source(levels), source(peaks), target(out)
    parallel_for(decode_blocks, blocks, *arrays, length, cost=length)
