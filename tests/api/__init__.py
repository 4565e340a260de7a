"""The right answers at the edges, as docs/numerics.md states them."""
