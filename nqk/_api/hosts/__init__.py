"""The drivers of `nqk._kernels.hosts`. They work on NumPy arrays, and import no host."""
