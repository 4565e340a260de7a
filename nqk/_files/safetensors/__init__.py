"""Writes safetensors checkpoints: float casts, and the compressed-tensors layout."""
