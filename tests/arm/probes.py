"""The smallest kernels that use one instruction."""

from nqk._runtime.jit import kernel
from nqk._runtime.lookup import permute
from nqk._runtime.memory import element, gather, load, load_lanes, store


@kernel
def permute_16(entries, index, out):
    store(out, 0, permute(load(entries, 0), load(index, 0)))


@kernel
def permute_32(entries, index, out):
    store(out, 0, permute(load_lanes(32, entries, 0), load(index, 0)))


@kernel
def gather_16(entries, index, out):
    store(out, 0, gather(entries, 0, load(index, 0)))


@kernel
def sum_16(x):
    total = element(x, 0)
    for at in range(1, 17):
        total += element(x, at)
    return total
