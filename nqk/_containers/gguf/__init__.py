"""GGUF files: their headers and types, importance matrices, a reader and a writer."""
