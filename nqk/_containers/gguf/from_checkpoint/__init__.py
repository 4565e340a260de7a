"""Shows a safetensors checkpoint as the GGUF file that it would be, without writing that."""
