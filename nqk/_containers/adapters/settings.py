"""An adapter's adapter_config.json. A setting is understood, or else refused by its name."""

import math
import re
from typing import Any

from nqk._errors import CheckpointError
from nqk._model.reading import SourceFile, read_json

MERGE_IT_ELSEWHERE = "merge it with PEFT's `merge_and_unload`, and save that"
_MEND = "use the adapter_config.json that was saved with these weights, or mend it"
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("base_model_name_or_path", "revision", "task_type"), (str,)),
    **dict.fromkeys(("use_dora", "use_rslora", "fan_in_fan_out", "lora_bias"), (bool,)),
    **dict.fromkeys(("modules_to_save", "target_parameters"), (list,)),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), (dict,)),
    "r": (int,),
    "lora_alpha": (int, float),
    "init_lora_weights": (bool, str),
    "ensure_weight_tying": (bool,),
    "trainable_token_indices": (list, dict),
}
# These steer the training, or choose the tensors that were saved.
_WITHOUT_EFFECT = {
    *("peft_type", "peft_version", "auto_mapping", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "merge_weights"),
    *("modules_to_tie", "target_modules_to_tie", "velora_config", "monteclora_config"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
}
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")
_DEFAULT = 8  # for both r and lora_alpha
_MAY_RUN_FOR_EVER = re.compile(r"\)[*+{]|([*+?{].*){4}")
_LONGEST_PATTERN = 1000


class Settings:
    def __init__(self, file: SourceFile) -> None:
        self.file, self._values = file, read_json(file)
        kind = self.get("peft_type") if isinstance(self._values, dict) else None
        if kind != "LORA":
            raise self.error(f"is not of a LoRA adapter, as its peft_type is {kind!r:.40}")
        for key, value in self._values.items():
            if key in _TYPES and value is not None and type(value) not in _TYPES[key]:
                raise self._bad(key, value)
            if value and key not in _TYPES and key not in _WITHOUT_EFFECT:
                raise self.error(f"is of an adapter with {key:.80}, which nqk cannot merge")
        if (start := self.get("init_lora_weights")) not in _KEEP_THE_BASE:
            raise self.error(
                f"is of an adapter with init_lora_weights {start!r:.40}, which was trained on"
                " weights that differ from its base's"
            )
        self._patterns = {key: self._compiled(key) for key in ("rank_pattern", "alpha_pattern")}

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.file.path} {cause}; {MERGE_IT_ELSEWHERE}")

    def _bad(self, key: str, value: object) -> CheckpointError:
        return CheckpointError(f"{self.file.path} has a bad {key}: {value!r:.100}; {_MEND}")

    def _compiled(self, key: str) -> list[tuple[re.Pattern[str], Any]]:
        compiled = []
        for pattern, value in (self.get(key) or {}).items():
            if len(pattern) > _LONGEST_PATTERN or _MAY_RUN_FOR_EVER.search(pattern):
                raise self._bad(f"{key}, which is too long or repeats too much", pattern)
            try:
                compiled.append((re.compile(rf"(.*\.)?({pattern})$"), value))
            except (re.error, OverflowError, RecursionError):
                raise self._bad(key, pattern) from None
        return compiled

    def scale(self, target: str, rank: int) -> float:
        """What `B @ A` is multiplied by, for a module or a parameter."""
        expected, alpha = (
            next(
                (value for pattern, value in self._patterns[patterns] if pattern.match(target)),
                self._values.get(usual, _DEFAULT),
            )
            for patterns, usual in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha"))
        )
        if expected != rank or type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise CheckpointError(
                f"{self.file.path}: r or lora_alpha does not fit {target}, of rank {rank}; {_MEND}"
            )
        return float(alpha / (math.sqrt(rank) if self.get("use_rslora") else rank))

    def is_trained_whole(self, tensor: str) -> bool:
        """Whether modules_to_save gave the tensor's module a copy of its own to train."""
        return any(f"{module}." in tensor for module in self.get("modules_to_save") or ())

    def parameters_of(self, module: str) -> list[str]:
        """The names in target_parameters that it may have, in the order that PEFT wraps them."""
        targets = [str(target) for target in self.get("target_parameters") or ()]
        leaves = {target: target.rpartition(".")[2] for target in targets}
        own = {leaf for t, leaf in leaves.items() if f".{module}.{leaf}".endswith(f".{t}")}
        return sorted(own, key=lambda leaf: (leaf == "down_proj", leaf))

    def tokens_of(self, module: str) -> tuple[int, ...]:
        """The rows of the module that trainable_token_indices names."""
        ids = self.get(key := "trainable_token_indices") or []
        if isinstance(ids, dict):
            ids = next((own for name, own in ids.items() if module.endswith(name)), [])
        if not (isinstance(ids, list) and all(type(id) is int and id >= 0 for id in ids)):
            raise self._bad(key, ids)
        return tuple(ids)
