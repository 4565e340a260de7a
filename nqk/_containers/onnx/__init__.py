"""Reads and writes ONNX models, whose tensors may lie in other files."""
