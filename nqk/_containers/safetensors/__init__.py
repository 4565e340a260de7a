"""safetensors checkpoints: their folders and shards, a reader and a writer."""
