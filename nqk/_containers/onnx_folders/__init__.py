"""Folders and hub repositories of ONNX files, as Optimum and transformers.js lay them out."""
