"""Reads an adapter's folder, and finds the base's tensor that each of its tensors changes."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from nqk._containers.adapters.merging import Change, Lora
from nqk._containers.adapters.settings import MERGE_IT_ELSEWHERE, Settings
from nqk._containers.gguf.families.naming import experts_apart, usual_name
from nqk._containers.safetensors.model_types import BASE_PREFIXES, HEAD
from nqk._containers.safetensors.names import ADAPTER_CONFIG, ADAPTER_FILES
from nqk._containers.safetensors.shards import any_shard_in
from nqk._errors import CheckpointError, keyword
from nqk._model.folders import Folder
from nqk._model.tensors import StoredTensor

Shape = tuple[int, ...]
Parts = dict[str, StoredTensor]

_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.|\.default(?![^.])"
)
_FACTOR = re.compile(
    r"(?s)(?P<module>.+?)(?P<depth>(\.base_layer)*)\.lora_"
    r"(?P<part>(embedding_)?[AB]|B\.bias|magnitude_vector)(\.weight)?"
)
_TOKENS = ".token_adapter.trainable_tokens_delta"
_COPY = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.)")
_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
# PEFT sets fan_in_fan_out by each layer's class, whatever the config says.
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer")
_TASKS_WITH_A_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


class Adapter:
    """Its weights are downloaded at once. `is_wanted` chooses among its tensors, by name."""

    def __init__(self, folder: Folder, is_wanted: Callable[[str], bool] = bool) -> None:
        self.folder, self.settings = folder, Settings(folder.fetch(ADAPTER_CONFIG))
        if not (name := next(filter(folder.has, ADAPTER_FILES), None)):
            raise CheckpointError(
                f"{folder.describe()} has an adapter but no {ADAPTER_FILES[0]};"
                " copy that in, or save the adapter again with `save_pretrained`"
            )
        folder.download([name])
        shard = any_shard_in(folder, name)
        if not shard.tensors:
            raise CheckpointError(
                f"{shard.file.path} holds no tensors; save the adapter again with `save_pretrained`"
            )
        self.files = [self.settings.file, shard.file]
        self.tensors: Parts = {}
        for tensor in (t for t in shard.tensors if not _FOR_TRAINING.search(t.name)):
            key = _WRAPPERS.sub("", tensor.name).removeprefix("base_model.model.")
            if is_wanted(key) and self.tensors.setdefault(key, tensor) is not tensor:
                raise CheckpointError(
                    f"{shard.file.path} holds {key} under two names; save the adapter again with"
                    " `save_pretrained`"
                )

    def changes(self, shapes: Mapping[str, Shape], model_type: str, base: str) -> dict[str, Change]:
        """By the names in `shapes`, which lists the floats of the model that is called `base`."""
        return _Matcher(self, shapes, model_type, base).changes


class _Matcher:
    def __init__(
        self, adapter: Adapter, shapes: Mapping[str, Shape], model_type: str, base: str
    ) -> None:
        self._settings, self._shapes = adapter.settings, shapes
        self._model_type, self._base = model_type, base
        self._names: dict[str, str | None] = {}
        for name in shapes:
            key = self._key(name)
            self._names[key] = None if key in self._names else name
        self.changes: dict[str, Change] = {}
        loras: dict[tuple[str, int], Parts] = defaultdict(dict)
        # A module's trained copy comes after the frozen one, and wins.
        for key in sorted(adapter.tensors, key=lambda key: ".original_module." not in key):
            if not ((tensor := adapter.tensors[key]).type.is_float and tensor.size):
                raise self._misfit(tensor)
            if match := _FACTOR.fullmatch(key):
                loras[match["module"], match["depth"].count(".")][match["part"]] = tensor
            elif not key.endswith(_TOKENS):
                self._add_saved(_COPY.sub("", key), tensor)
        for key in (key for key in adapter.tensors if key.endswith(_TOKENS)):
            self._add_tokens(key.removesuffix(_TOKENS), adapter.tensors[key])
        stacks = {}
        for (module, depth), parts in loras.items():
            targets = [f"{module}.{leaf}" for leaf in self._settings.parameters_of(module)]
            targets = [target for target in targets if self._find(target) or self._stack(target)[1]]
            if depth >= max(len(targets), 1):
                raise self._misfit(*parts.values())
            target = targets[-1 - depth] if targets else module
            if experts_apart(target, 1):
                stacks[target] = parts
            else:
                self._add_lora(target, target if targets else f"{module}.weight", parts)
        self._add_stacks(stacks)

    def _key(self, name: str) -> str:
        """The same for a tensor's name in a file, in a bare model and in one with a head."""
        name = usual_name(name).replace(".vision_model.", ".").replace("embed_out.", "lm_head.")
        first, _, rest = name.partition(".")
        return rest if first in (*BASE_PREFIXES, self._model_type) else name

    def _find(self, name: str) -> str | None:
        return name if name in self._shapes else self._names.get(self._key(name))

    def _shape(self, name: str | None) -> Shape:
        return self.changes.get(name, Change()).shape(self._shapes[name]) if name else ()

    def _change(self, name: str, **fields: object) -> None:
        self.changes[name] = replace(self.changes.get(name, Change()), **fields)  # type: ignore[arg-type]

    def _misfit(self, tensor: StoredTensor, *_: StoredTensor) -> CheckpointError:
        if (task := self._settings.get("task_type")) in _TASKS_WITH_A_HEAD and HEAD.search(
            tensor.name
        ):
            return self._settings.error(f"has the task_type {task}, whose head {self._base} lacks")
        return CheckpointError(
            f"{tensor.file.path}: {tensor.name}, of shape {tensor.shape}, fits no weight of"
            f" {self._base}; name the model that it was trained on with {keyword('base')}, or if"
            f" this is the one, {MERGE_IT_ELSEWHERE}"
        )

    def _add_saved(self, key: str, tensor: StoredTensor) -> None:
        """Its rows may differ in number, as when tokens were added."""
        name = self._find(key)
        if not name or tensor.shape[1:] != self._shapes[name][1:]:
            raise self._misfit(tensor)
        if len(tensor.shape) != len(self._shapes[name]):
            raise self._misfit(tensor)
        self._change(name, saved=tensor, is_trained=self._settings.is_trained_whole(key))

    def _add_tokens(self, module: str, tensor: StoredTensor) -> None:
        name, ids = self._find(f"{module}.weight"), self._settings.tokens_of(module)
        if not ids and HEAD.search(f"{module}."):
            return  # A tied head's copy of the embedding's rows
        if not name or tensor.shape != (len(ids), *self._shape(name)[1:]) or not tensor.shape[1:]:
            raise self._misfit(tensor)
        self._change(name, token_ids=ids, tokens=tensor)
        if max(ids) >= self._shape(name)[0]:
            raise CheckpointError(
                f"{self._settings.file.path}: trainable_token_indices has the id {max(ids)}, and"
                f" neither the adapter nor {self._base} has all the rows before it; save the"
                " adapter with `save_embedding_layers=True`"
            )

    def _add_lora(self, target: str, weight: str, parts: Parts) -> None:
        settings, misfit = self._settings, self._misfit(*parts.values())
        shape = self._shape(name := self._find(weight))
        is_table = "embedding_A" in parts
        is_conv1d = target.rpartition(".")[2] in _CONV1D_LAYERS and (
            self._model_type in _CONV1D_MODELS or bool(settings.get("fan_in_fan_out"))
        )
        parts = {part.removeprefix("embedding_"): tensor for part, tensor in parts.items()}
        needed = {"A", "B", *["magnitude_vector"] * bool(settings.get("use_dora"))}
        needed |= {"B.bias"} if settings.get("lora_bias") else set()
        if (
            not name
            or len(shape) < 2
            or parts.keys() != needed
            or self.changes.get(name, Change()).tokens
        ):
            raise misfit
        a, b = parts["A"], parts["B"]
        outputs, *inputs = shape[::-1] if is_table or is_conv1d else shape
        rank = a.size // (math.prod(inputs) or 1)
        fits = a.shape == (rank, *inputs) and b.shape == (outputs, rank, *[1] * len(inputs[1:]))
        if not fits or any(parts[part].size != outputs for part in needed - {"A", "B"}):
            raise misfit
        scale, magnitudes = settings.scale(target, rank), parts.get("magnitude_vector")
        self._change(name, lora=Lora(a, b, scale, is_table or is_conv1d, magnitudes))
        if bias := parts.get("B.bias"):
            if not (name := self._find(f"{target}.bias")) or self._shape(name) != bias.shape:
                raise CheckpointError(
                    f"{settings.file.path} sets lora_bias, and {self._base} has no bias in {target}"
                    f" to add it to; name the model that it was trained on with {keyword('base')}"
                )
            self._change(name, bias=(bias, scale))

    def _add_stacks(self, stacks: Mapping[str, Parts]) -> None:
        """Releases of PEFT differ in which axis of a stack is the input, so the shapes decide."""
        places, ways = {}, {False, True}
        for target, parts in stacks.items():
            if parts.keys() != {"A", "B"} or any(len(t.shape) != 2 for t in parts.values()):
                raise self._misfit(*parts.values())
            (stacked_rank, inputs), (outputs, stacked) = parts["A"].shape, parts["B"].shape
            places[target] = (count, *shape), _ = self._stack(target)
            ways &= {way for way in ways if shape == [outputs, inputs][:: -1 if way else 1]}
            if not ways or stacked != stacked_rank or stacked % count:
                raise self._misfit(*parts.values())
        if stacks and len(ways) > 1:
            raise self._settings.error(
                "has only square matrices in target_parameters, which PEFT's releases merge"
                " differently"
            )
        for target, parts in stacks.items():
            (count, _, _), starts = places[target]
            scale = self._settings.scale(target, parts["A"].shape[0] // count)
            for name, start in starts.items():
                lora = Lora(parts["A"], parts["B"], scale, True in ways, None, count, start)
                self._change(name, lora=lora)

    def _stack(self, target: str) -> tuple[Shape, dict[str, tuple[int, int]]]:
        """The shape of a stack of experts, and the expert and row at which each tensor starts."""
        if (name := self._find(target)) and len(self._shapes[name]) == 3:
            return self._shapes[name], {name: (0, 0)}
        experts = list(self._experts_apart(target))
        shapes = {self._shapes[name] for names in experts for name in names}
        if len(shapes) != 1 or len(shape := shapes.pop()) != 2:
            return (1, 0, 0), {}
        starts = {
            name: (expert, number * shape[0])
            for expert, names in enumerate(experts)
            for number, name in enumerate(names)
        }
        return (len(experts), len(experts[0]) * shape[0], shape[1]), starts

    def _experts_apart(self, target: str) -> Iterator[list[str]]:
        first = experts_apart(target, 1)
        for expert in range(len(self._shapes) if first else 0):
            names = [self._find(n.replace(".experts.0.", f".experts.{expert}.")) for n in first]
            if not all(names):
                return
            yield [*filter(None, names)]
