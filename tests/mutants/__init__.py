"""Small faults put into the kernels on purpose, to show that the parity tests catch them."""
