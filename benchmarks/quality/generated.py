"""Two blocks of a large Llama, with random weights, which are only good for timing."""

from pathlib import Path

import ml_dtypes
import numpy as np

from devtools import gguf_models as models

_HEADS, _KEY_HEADS = 32, 8


def save_blocks(path: Path, width: int, hidden: int, context: int) -> None:
    """The weights are scaled as a trained model's are, so that its activations stay in range."""
    sizes = {"width": width, "hidden": hidden, "heads": _HEADS, "kv_heads": _KEY_HEADS}
    tensors = {}
    for seed, (name, shape) in enumerate(models.llama_shapes(**sizes).items()):
        values = models.weights(shape, np.float32, seed)
        scaled = values * np.float32(16 / shape[-1] ** 0.5)
        tensors[name] = scaled.astype(ml_dtypes.bfloat16) if shape[1:] else values
    models.save(path, tensors, lambda out: models.describe_llama(out, **sizes, context=context))
