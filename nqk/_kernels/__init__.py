"""Compiled loops over a range of elements or blocks. They neither validate nor raise."""
