"""Fits each layer of a model to its activations, and solves for its codes."""
