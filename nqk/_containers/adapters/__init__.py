"""A PEFT LoRA adapter and its base, read as one safetensors checkpoint."""
