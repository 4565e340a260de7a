"""A LoRA adapter that lies beside a model, which transformers applies when it loads the folder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nqk._containers.adapters import merging
from nqk._containers.adapters.adapter import Adapter
from nqk._containers.gguf.families.naming import is_of_language_model
from nqk._containers.safetensors.model import Checkpoint
from nqk._errors import CheckpointError
from nqk._inference.source import Floats, Weight

# With any of these set, the model is not its base with `B @ A` added to some plain matrices.
_ONLY_MERGED = ("lora_bias", "target_parameters", "trainable_token_indices", "ensure_weight_tying")
_ADVICE = "move the adapter to a folder of its own, which nqk merges"


@dataclass(frozen=True)
class Lora:
    """One matrix's part of the adapter. Its methods take and give a row for each output."""

    base: Weight
    update: merging.Lora

    def read_base(self) -> Floats:
        self.base.read(values := np.empty(self.base.shape, np.float32))
        return values.T if self.update.is_transposed else values

    def merged(self, base: Floats) -> tuple[Floats, Floats]:
        """The matrix that the model runs, and the gain that DoRA gave each of its rows."""
        update, values = replace(self.update, is_transposed=False), np.array(base, order="C")
        update.product().add(0, values, values)
        if update.magnitudes:
            return values, update.normalize(values)
        return values, np.ones((len(values), 1), np.float32)

    def read(self, values: Floats) -> None:
        (values.T if self.update.is_transposed else values)[...] = self.merged(self.read_base())[0]


class KeptAdapter:
    """An adapter that an output keeps as it is, so that the base alone is quantized."""

    def __init__(self, model: Checkpoint, model_type: str, *, is_multimodal: bool) -> None:
        self._adapter = Adapter(model.folder, is_of_language_model if is_multimodal else bool)
        self.files, self._base = self._adapter.files, (model_type, model.folder.describe())
        for key in filter(self._adapter.settings.get, _ONLY_MERGED):
            raise CheckpointError(
                f"{self.files[0].path}: nqk cannot run a model beside an adapter with {key};"
                f" {_ADVICE}"
            )

    def applied(
        self, weights: Mapping[str, Weight], tables: set[str]
    ) -> tuple[dict[str, Weight], dict[str, Lora]]:
        """The weights as the model runs them, and each LoRA in a block by its base's name.

        A weight that the adapter replaces gets a new name, so that no fit is written in its
        base's place. So does a table that it changes, which may be tied to one that it leaves.
        """
        changed, loras = dict(weights), {}
        shapes = {name: weight.shape for name, weight in weights.items()}
        for name, change in self._adapter.changes(shapes, *self._base).items():
            shape = shapes[name]
            if change.shape(shape) != shape or (change.lora and len(shape) != 2):
                raise CheckpointError(
                    f"{self.files[1].path} resizes {name}, or changes it as no matrix; {_ADVICE}"
                )
            if change.saved:
                changed[name] = Weight(f"the adapter's {name}", shape, change.saved.read_floats)
            if change.lora:
                lora = Lora(changed[name], change.lora)
                label = f"{name} with its adapter" if name in tables else lora.base.name
                changed[name], loras[label] = replace(lora.base, name=label, read=lora.read), lora
        return changed, loras
