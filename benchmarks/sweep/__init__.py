"""Unusual shapes, each beside its function's usual case and the plain NumPy expression."""
