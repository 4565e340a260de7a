"""Runs a model and its tokenizer in torch, for calibration and for `nqk compare`."""
