"""Tests of the benchmarks. They measure nothing that is published."""
