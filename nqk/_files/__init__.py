"""Checkpoints on disk and on the model hub: finding, reading and measuring them."""
