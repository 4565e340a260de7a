"""GGUF files: reading, checking and quantizing them as llama.cpp does."""
