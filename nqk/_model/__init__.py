"""Reads and writes the containers, GGUF and safetensors, on disk and on the model hub."""
