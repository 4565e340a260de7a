"""Runs whole models in torch: to calibrate their quantization, and to compare the result."""
