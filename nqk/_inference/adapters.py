"""A LoRA adapter that lies beside a model, which transformers applies when it loads the folder."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from nqk._containers.gguf.families.naming import is_of_language_model, usual_name
from nqk._containers.safetensors.header import shard_in
from nqk._containers.safetensors.names import ADAPTER_CONFIG, ADAPTER_STEM
from nqk._errors import CheckpointError
from nqk._inference.source import Floats, Weight
from nqk._model.folders import Folder
from nqk._model.reading import SourceFile, read_json
from nqk._model.tensors import StoredTensor

_ADVICE = "merge it into its model with PEFT's `merge_and_unload`, and save that"
_PART = re.compile(
    r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight)?", re.DOTALL
)
_WRAPPER = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save(\.default)?)(?=\.)")
# With any of these set, the model is not its base with `B @ A` added to some matrices.
_OTHER_KINDS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
    "ensure_weight_tying",
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # Others change the base.


def _floats(weight: Weight | StoredTensor) -> Floats:
    values = np.empty(weight.shape, np.float32)
    (weight.read if isinstance(weight, Weight) else weight.read_floats)(values)
    return values


@dataclass(frozen=True)
class Lora:
    """One matrix's part of the adapter. Its methods take and give a row for each output."""

    base: Weight
    parts: Mapping[str, StoredTensor]
    scale: float
    is_transposed: bool
    """Whether the base has a row for each input."""

    def read_base(self) -> Floats:
        return _floats(self.base).T if self.is_transposed else _floats(self.base)

    def merged(self, base: Floats) -> tuple[Floats, Floats]:
        """The matrix that the model runs, and the gain that DoRA gave each of its rows."""
        values = base + self.scale * _floats(self.parts["B"]) @ _floats(self.parts["A"])
        gains = np.ones((len(values), 1), np.float32)
        if magnitudes := self.parts.get("magnitude_vector"):
            gains = (_floats(magnitudes) / np.linalg.norm(values, axis=1))[:, None]
        return values * gains, gains

    def read(self, values: Floats) -> None:
        (values.T if self.is_transposed else values)[...] = self.merged(self.read_base())[0]


class Adapter:
    def __init__(self, folder: Folder, is_multimodal: bool) -> None:
        if not folder.has(name := f"{ADAPTER_STEM}.safetensors"):
            raise CheckpointError(f"{folder.describe()} has an adapter but no {name}; {_ADVICE}")
        file, shard = folder.fetch(ADAPTER_CONFIG), shard_in(folder, name)
        self.files: list[SourceFile] = [file, shard.file]
        self._config = config = read_json(file)
        if not isinstance(config, dict) or config.get("peft_type") != "LORA":
            raise CheckpointError(f"{file.path} is not of a LoRA adapter; {_ADVICE}")
        is_plain = config.get("init_lora_weights") in _PLAIN_STARTS
        for key in [*filter(config.get, _OTHER_KINDS), *["init_lora_weights"] * (not is_plain)]:
            raise CheckpointError(f"{file.path}: nqk cannot run an adapter with {key}; {_ADVICE}")
        tensors = {_WRAPPER.sub("", tensor.name): tensor for tensor in shard.tensors}
        self._tensors = {
            name: tensor
            for name, tensor in tensors.items()
            if not is_multimodal or is_of_language_model(name)
        }

    def applied(
        self, weights: Mapping[str, Weight], transposed: set[str], tables: set[str]
    ) -> tuple[dict[str, Weight], dict[str, Lora]]:
        """The weights as the model runs them, and each LoRA in a block by its base's name.

        A weight that the adapter replaces gets a new name, so that no fit is written in its
        base's place. So does a table that it changes, which may be tied to one that it leaves.
        """
        names = {usual_name(name): name for name in weights}
        changed, loras = dict(weights), {}
        parts: dict[str, dict[str, StoredTensor]] = {}
        for key, tensor in self._tensors.items():
            if match := _PART.fullmatch(key):
                parts.setdefault(match[1], {})[match[2]] = tensor
                continue
            name = names.get(usual_name(key), "")
            if not (name and tensor.type.is_float and tensor.shape == weights[name].shape):
                raise self._misfit(tensor)
            changed[name] = Weight(f"the adapter's {key}", tensor.shape, tensor.read_floats)
        for module, own in parts.items():
            name = names.get(usual_name(f"{module}.weight"), "")
            shape = weights[name].shape[:: -1 if name in transposed else 1] if name else ()
            rank = own["A"].shape[0] if "A" in own and own["A"].shape else 0
            needed = {"A": (rank, *shape[1:]), "B": (*shape[:1], rank)}
            needed |= {"magnitude_vector": shape[:1]} if self._config.get("use_dora") else {}
            found = {part: tensor.shape for part, tensor in own.items() if tensor.type.is_float}
            if len(shape) != 2 or not rank or found != needed:
                raise self._misfit(next(iter(own.values())))
            lora = Lora(changed[name], own, self._scale(module, rank), name in transposed)
            label = f"{name} with its adapter" if name in tables else lora.base.name
            changed[name], loras[label] = replace(lora.base, name=label, read=lora.read), lora
        return changed, loras

    def _scale(self, module: str, rank: int) -> float:
        setting = partial(self._setting, module)
        alpha = setting("alpha_pattern", "lora_alpha")
        if type(alpha) not in (int, float) or setting("rank_pattern", "r") != rank:
            raise CheckpointError(
                f"{self.files[0].path}: r or lora_alpha does not fit {module}, of rank {rank}"
            )
        return float(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))

    def _setting(self, module: str, exceptions: str, name: str) -> Any:
        try:
            for pattern, value in (self._config.get(exceptions) or {}).items():
                if re.search(r"\)[*+{]|([*+?{].*){4}", pattern[:1000]):  # It could run for ever.
                    raise re.error(f"{pattern:.100} repeats too much")
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return value
        except (re.error, AttributeError) as error:
            raise CheckpointError(f"{self.files[0].path} has a bad {exceptions}: {error}") from None
        return self._config.get(name, 8)

    def _misfit(self, tensor: StoredTensor) -> CheckpointError:
        return CheckpointError(
            f"{self.files[1].path}: {tensor.name} fits no weight of the model; {_ADVICE}"
        )


def find_adapter(folder: Folder, *, is_multimodal: bool) -> Adapter | None:
    """A config without weights is left over from a merge, and no output gets it."""
    has_weights = any(name.startswith(ADAPTER_STEM) for name in folder.entries())
    return Adapter(folder, is_multimodal) if has_weights and folder.has(ADAPTER_CONFIG) else None
