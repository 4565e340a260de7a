"""Drop-ins for other libraries' quantization: gguf, coremltools, keras, onnx and tinytorch.

Each is a module of this package, with its host's names. Importing the package imports no host.
"""
