"""The benchmarks themselves, which pytest runs for `make bench`."""
