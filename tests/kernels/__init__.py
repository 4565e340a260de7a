"""The public functions against the C reference, byte for byte."""
