"""nqk in other libraries' terms: bitsandbytes, coremltools, gguf, keras, onnx, tinytorch, torch.

Each is a module of this package, with its library's names. Importing the package imports none.
"""
