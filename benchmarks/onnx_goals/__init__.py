"""ONNX outputs beside ONNX Runtime's own quantizer: size, error and time."""
