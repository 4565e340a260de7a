"""Runs and compares the models that embed or score a text. Only `in_torch.py` needs torch."""
