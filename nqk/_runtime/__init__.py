"""The vector type, the compile and cache policy, and the parallel loop."""
