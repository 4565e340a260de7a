"""The vector type, the compile and cache policy, and the parallel loop."""

from nqk._runtime import sources as sources  # First, to see the files before Python reads them.
