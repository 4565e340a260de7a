"""How much a tensor's error matters, where the model is not run to find out.

A tensor's harm is the KL divergence that it adds, over its relative squared error.
"""

import numpy as np

from nqk._calibration.sensitivity import Sensitivity
from nqk._convert.roles import Role, role_of
from nqk._files.gguf.imatrix import Importance
from nqk._files.gguf.metadata import decoded
from nqk._files.gguf.model import GgufModel, layer_of
from nqk._files.tensors import StoredTensor

# Of all the layers together. These are SmolLM2-360M's, as --calibrate measures them, rounded.
_HARMS = {
    Role.QUERY: 0.7,
    Role.KEY: 0.7,
    Role.VALUE: 1.2,
    Role.ATTENTION_OUTPUT: 0.8,
    Role.GATE: 1.8,
    Role.UP: 2.7,
    Role.DOWN: 4.0,
    Role.OTHER: 2.0,
}
_OF_EMBEDDING, _OF_USUAL_HEAD = 0.5, 3.0
_KL_FOR_LOGIT_VARIANCE = 0.3  # A half, less what the likeliest token's certainty hides.
_LOUDEST_COLUMNS = 0.99  # Those above this quantile are loud for only a few tokens.


class Priors:
    def __init__(self, model: GgufModel) -> None:
        self._model, self._layers = model, model.setting("block_count") or 1
        self._roles = {role_of(tensor.name) for tensor in model.tensors}

    def scale(self, tensor: StoredTensor, mean_square: float) -> float:
        """What turns the tensor's summed squared error into KL divergence."""
        return self._harm(tensor.name, mean_square) / (tensor.size * mean_square or 1)

    def _harm(self, name: str, mean_square: float) -> float:
        role, layer = role_of(name), layer_of(name)
        if role is Role.EMBEDDING:
            is_tied = name == "token_embd.weight" and Role.HEAD not in self._roles
            return _OF_EMBEDDING + (self._of_head(mean_square) if is_tied else 0)
        if role is Role.HEAD:
            return self._of_head(mean_square)
        harm = _HARMS[role]
        if "attn_qkv" in name:
            harm += _HARMS[Role.QUERY] + _HARMS[Role.KEY]
        if "gate_up" in name or (role is Role.UP and Role.GATE not in self._roles):
            harm = _HARMS[Role.GATE] + _HARMS[Role.UP]
        if role in (Role.GATE, Role.UP, Role.DOWN):
            harm *= {1: 2.5, 2: 1.5}.get(self._layers - layer, 1)
        if role is Role.DOWN and layer < self._layers / 8:
            harm *= 1.5
        return harm / self._layers

    def _of_head(self, mean_square: float) -> float:
        """Its error reaches the logits directly, times the size of the last norm's output."""
        norm = next((t for t in self._model.tensors if t.name == "output_norm.weight"), None)
        if norm is None or not (squares := np.square(norm.read(), dtype=np.float64)).any():
            return _OF_USUAL_HEAD
        # Where a few gains stand far out, so do the features that they multiply.
        squared_norm = squares.size * np.square(squares).sum() / squares.sum()
        architecture = self._model.architecture
        scale = decoded(self._model.metadata, f"{architecture}.logit_scale")
        if isinstance(scale, float) and scale > 0:
            squared_norm *= scale ** (2 if architecture.startswith(("command", "cohere")) else -2)
        return float(_KL_FOR_LOGIT_VARIANCE * squared_norm * mean_square)


def guessed_sensitivity(tensor: StoredTensor, entry: Importance | None) -> Sensitivity:
    """All rows count alike, and so do the columns unless an importance matrix knows better."""
    experts, width = (1, *tensor.shape)[-3], tensor.shape[-1]
    columns = np.ones((1, width), np.float32)
    if entry and entry.sums.size == experts * width:
        given = entry.read(width)
        given = np.minimum(given, np.quantile(given, _LOUDEST_COLUMNS, axis=1, keepdims=True))
        means = given.mean(axis=1, keepdims=True, dtype=np.float64)
        columns = np.divide(given, means, out=np.ones(given.shape), where=means > 0).astype("f4")
    return Sensitivity(np.ones((len(columns), tensor.size // columns.size), np.float32), columns)
