"""How much a tensor's error matters, where the model is not run to find out.

A tensor's cost is the KL divergence that it adds, over its relative squared error.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nqk._containers.gguf.imatrix import Entry
from nqk._containers.gguf.metadata import decoded
from nqk._containers.gguf.model import GgufModel, layer_of
from nqk._containers.gguf.roles import Role, role_of
from nqk._formats import ACTIVATION_BLOCKS
from nqk._model.plan import Sensitivity
from nqk._model.tensors import StoredTensor

# Of all the layers together: about the geometric mean of what calibration measures in GPT-2,
# SmolLM2-135M and SmolLM2-360M.
_COSTS = {
    Role.QUERY: 1.3,
    Role.KEY: 1.4,
    Role.VALUE: 2.2,
    Role.ATTENTION_OUTPUT: 1.0,
    Role.GATE: 1.7,
    Role.UP: 2.5,
    Role.DOWN: 2.9,
    Role.OTHER: 2.0,
}
_OF_EMBEDDING, _OF_USUAL_HEAD = 0.5, 3.0
_KL_FOR_LOGIT_VARIANCE = 0.3  # A half, less what the likeliest token's certainty hides.
_OUTLIER_QUANTILE = 0.99  # Columns above it are outliers in only a few tokens.
# A token's largest square in a block of this size, over the mean square. A gate's product has
# longer tails.
_PEAK_SQUARES, _TAILS_AFTER_A_GATE = {32: 10, 256: 25}, 2
_LARGEST_GAIN = 16  # times the median
_LEAST_UNEVENNESS = 4  # The mean importance, where the median is 1, that is worth heeding.


@dataclass(frozen=True, eq=False)
class GuessedImportance:
    """Stands in for an entry that no importance matrix has."""

    columns: NDArray[np.float32]

    def read(self, columns: int) -> NDArray[np.float32]:
        return self.columns.reshape(1, columns)


class Priors:
    def __init__(self, model: GgufModel) -> None:
        self._model, self._layers = model, model.setting("block_count") or 1
        self._roles = {role_of(tensor.name) for tensor in model.tensors}
        self._head = "output.weight" if Role.HEAD in self._roles else "token_embd.weight"
        norm = next((t for t in model.tensors if t.name == "output_norm.weight"), None)
        gains = norm.read() if norm and not model.is_remote else np.zeros(0)
        self._gains = np.abs(gains.ravel(), dtype=np.float64)

    def importance(self, tensor: StoredTensor) -> GuessedImportance | None:
        """For a head whose error is mostly in the few columns that the last norm enlarges."""
        gains = self._gains
        if tensor.name != self._head or gains.shape != tensor.shape[-1:]:
            return None
        if not (np.isfinite(gains).all() and (usual := np.median(gains)) > 0):
            return None
        # A small gain may only shrink an outlier channel, so no column counts for less than usual.
        columns = np.square(np.square(np.clip(gains / usual, 1, _LARGEST_GAIN)))
        is_uneven = columns.mean() > _LEAST_UNEVENNESS
        return GuessedImportance(columns.astype(np.float32)) if is_uneven else None

    def relative_cost(self, name: str, mean_square: float) -> float:
        role, layer = role_of(name), layer_of(name)
        if role in (Role.EMBEDDING, Role.HEAD):
            cost = _OF_EMBEDDING if role is Role.EMBEDDING else 0
            return cost + (self._of_head(mean_square) if name == self._head else 0)
        cost = _COSTS[role]
        if "attn_qkv" in name:
            cost += _COSTS[Role.QUERY] + _COSTS[Role.KEY]
        if "gate_up" in name or (role is Role.UP and Role.GATE not in self._roles):
            cost = _COSTS[Role.GATE] + _COSTS[Role.UP]
        if role in (Role.GATE, Role.UP, Role.DOWN):
            cost *= {1: 2.5, 2: 1.5}.get(self._layers - layer, 1)
        if role is Role.DOWN and layer < self._layers / 8:
            cost *= 1.5
        return cost / self._layers

    def activation_costs(
        self, tensor: StoredTensor, entry: Entry | None, mean_square: float
    ) -> dict[str, float]:
        """For each type, the noise of rounding the inputs to it costs as much as weights' noise.

        A block's step follows its largest value, which is an outlier channel's if it has one.
        """
        name, width = tensor.name, tensor.shape[-1]
        if role_of(name) is Role.EMBEDDING and name != self._head:
            return {}  # It is looked up, not multiplied.
        guide = entry if entry and entry.sums.size % width == 0 else self.importance(tensor)
        squares = guide.read(width).mean(0, np.float64) if guide else np.ones(width)
        signal = _without_outliers(squares) if entry else squares
        tails = 1
        if role_of(name) is Role.DOWN:  # Its outliers are in a few tokens, and spare the others.
            squares, tails = signal, _TAILS_AFTER_A_GATE
        costs = {}
        for kind, (size, _) in ACTIVATION_BLOCKS.items():
            if width % size == 0 and signal.any():
                blocks = squares.reshape(-1, size)
                usual = tails * _PEAK_SQUARES[size] * signal.reshape(-1, size).mean(1)
                noise = np.maximum(2 * blocks.max(1), usual) / (12 * 127**2)
                share = np.minimum(noise[:, None], blocks).sum() / signal.sum()
                costs[kind] = float(share) * self.relative_cost(name, mean_square)
        return costs

    def _of_head(self, mean_square: float) -> float:
        """Its error reaches the logits directly, times the size of the last norm's output."""
        if not (squares := np.square(self._gains)).any():
            return _OF_USUAL_HEAD
        # Where a few gains stand far out, so do the features that they multiply.
        squared_norm = squares.size * np.square(squares).sum() / squares.sum()
        architecture = self._model.architecture
        scale = decoded(self._model.metadata, f"{architecture}.logit_scale")
        if isinstance(scale, float) and scale > 0:
            squared_norm *= scale ** (2 if architecture.startswith(("command", "cohere")) else -2)
        return float(_KL_FOR_LOGIT_VARIANCE * squared_norm * mean_square)


def guessed_sensitivity(
    tensor: StoredTensor, entry: Entry | GuessedImportance | None
) -> Sensitivity:
    """All rows count alike, and so do the columns unless an importance knows better."""
    experts, width = (1, *tensor.shape)[-3], tensor.shape[-1]
    columns = np.ones((1, width), np.float32)
    if isinstance(entry, GuessedImportance):
        columns = _over_their_mean(entry.read(width))
    elif entry and entry.sums.size == experts * width:
        columns = _over_their_mean(_without_outliers(entry.read(width)))
    return Sensitivity(np.ones((len(columns), tensor.size // columns.size), np.float32), columns)


def _without_outliers(squares: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(squares.clip(max=np.quantile(squares, _OUTLIER_QUANTILE, -1, keepdims=True)))


def _over_their_mean(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    means = rows.mean(axis=1, keepdims=True, dtype=np.float64)
    shares = np.divide(rows, means, out=np.ones(rows.shape), where=means > 0)
    return np.asarray(shares, np.float32)
