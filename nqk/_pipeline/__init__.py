"""The pipeline for whole models: open, plan, calibrate, encode, write."""
