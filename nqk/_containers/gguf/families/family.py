"""The record of a family of models, which leads from a config to GGUF's keys and tensors."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from nqk._containers.gguf.families.parts import Layer, Part, Settings, ends
from nqk._containers.gguf.families.rope import Tables, local_theta, read_rope, rope_in_gguf
from nqk._containers.gguf.families.settings import Values, check_sizes, checked, unsupported

MOST_BLOCKS, _MOST_EXPERTS = 512, 1024  # llama.cpp's limits

Allowed: TypeAlias = Any
"""A list of values, the usual one first, or a function from the settings to such a list."""

_ALWAYS_FIXED: Mapping[str, Allowed] = {"is_causal": [True, None], "per_layer_config": [None, {}]}

SIZES = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
TANH_GELU = ["gelu_pytorch_tanh", "gelu_new", "gelu_fast"]


def sizes(*given: int, **more: Any) -> dict[str, Any]:
    """Names the sizes, which come in the order of `SIZES`."""
    return dict(zip(SIZES.values(), given, strict=True)) | more


def _nothing(*_: Any) -> Values:
    return {}


@dataclass(frozen=True)
class Family:
    """Settings have transformers' names, and keys have GGUF's without the architecture's prefix."""

    model_type: str
    architecture: str
    defaults: Values
    """Each setting that matters, with transformers' default."""
    keys: Mapping[str, str]
    """The setting that each key holds."""
    block: Sequence[Layer]
    outer: Sequence[Layer] = (ends,)
    classifier: Layer | None = None
    """The head that gives a text a score for each of the settings' `labels`."""
    classifier_keys: Callable[[Settings], Values] = _nothing
    fixed: Mapping[str, Allowed] = field(default_factory=dict)
    """The settings that GGUF has no key for, with the values that llama.cpp's graph stands for."""
    constants: Values = field(default_factory=dict)
    """Keys that have one value in every model."""
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """The family's own names for usual settings."""
    ropes: Sequence[str] = ("default", "linear", "yarn")
    rotates_neighbours: bool = False
    """transformers turns each number in a head with one in its other half, and llama.cpp's graph
    with its neighbour."""
    norm_offset: float = 0
    base: str = "model"
    """Starts the tensors' names, unless the model was saved without its head."""
    stack: str = "model.layers"
    needed: Sequence[str] = ()
    """The settings that may be null in other families, and not in this one."""
    extras: str = r"(?!)"
    """Matches the tensors that play no part in predicting the next token."""
    mtp: Callable[[Settings], Values] = _nothing
    """The parts of its block for multi-token prediction (MTP), by their names in GGUF."""
    sentence_pieces: str = "llama"
    """GGUF's kind of tokenizer for a SentencePiece vocabulary."""
    derive: Callable[[Settings], Values] = _nothing
    """Further settings, for keys that hold none of transformers' as it is."""
    restore: Callable[[Values, Values], Values] = _nothing
    """The inverse: derives transformers' settings from those settings and a file's tensors."""

    def settings(self, config: Values) -> Settings:
        """Raises SettingError for a value that makes no sense."""
        check_sizes(config)
        given = {self.synonyms.get(name, name): value for name, value in config.items()}
        values = {name: given[name] for name in self.all_fixed if name in given}
        for name, default in self.defaults.items():
            value = given.get(name, default)
            values[name] = checked(name, value, default, is_needed=name in self.needed)
        s = Settings(**values, family=self, per_block={}, labels=())
        for name, most in (("num_hidden_layers", MOST_BLOCKS), ("num_experts", _MOST_EXPERTS)):
            if (values.get(name) or 0) > most:
                raise unsupported(name, values[name], f"and llama.cpp's limit is {most:,}")
        if "head_dim" not in values and s.hidden_size % s.num_attention_heads:
            raise unsupported(
                "num_attention_heads", s.num_attention_heads, "which divides no width"
            )
        s.num_key_value_heads = values.get("num_key_value_heads") or s.num_attention_heads
        s.head_dim = values.get("head_dim") or s.hidden_size // s.num_attention_heads
        s.rope = read_rope(given | values) if self.ropes else None
        if "rope_local_base_freq" in values:
            s.rope_local_base_freq = local_theta(given | values)
        vars(s).update(self.derive(s))
        return s

    @property
    def is_decoder(self) -> bool:
        return bool(self.constants.get("attention.causal", True))

    @property
    def all_fixed(self) -> dict[str, Allowed]:
        return {n: v for n, v in _ALWAYS_FIXED.items() if n not in self.defaults} | {**self.fixed}

    def allowed(self, s: Settings) -> dict[str, Sequence[Any]]:
        return {name: how(s) if callable(how) else how for name, how in self.all_fixed.items()}

    def in_gguf(self, s: Settings) -> tuple[dict[str, Any], Tables]:
        """The keys and the rope's tables. Raises SettingError for what they cannot say."""
        for name, allowed in self.allowed(s).items():
            if (value := getattr(s, name, allowed[0])) not in allowed:
                raise unsupported(name, value, f"and llama.cpp runs only {allowed[0]!r:.60}")
        if s.num_attention_heads % s.num_key_value_heads:
            raise unsupported(
                "num_key_value_heads", s.num_key_value_heads, "which divides no heads"
            )
        keys = {key: getattr(s, name) for key, name in self.keys.items()} | {**self.constants}
        keys = {key: value for key, value in keys.items() if value is not None}
        if keys.get("expert_count", 0) < (used := keys.get("expert_used_count", 0)):
            raise unsupported("the experts for each token", used, "which is more than it has")
        if not s.rope:
            return keys, {}
        if (kind := s.rope["rope_type"]) not in self.ropes:
            raise unsupported(
                "rope_type", kind, f"and llama.cpp runs only {', '.join(self.ropes)} here"
            )
        share = s.rope["partial_rotary_factor"]
        if share != 1 and kind != "proportional" and "partial_rotary_factor" not in self.defaults:
            raise unsupported(
                "partial_rotary_factor", share, "so it rotates only a part of each head"
            )
        rope, tables = rope_in_gguf(s.rope, keys["attention.key_length"], keys["context_length"])
        return keys | rope, tables

    def parts(self, s: Settings) -> dict[str, Part]:
        """Every tensor, by its name in GGUF."""
        import gguf  # It is slow to import.

        arch = next(a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        names = gguf.get_tensor_name_map(arch, 1)

        def in_gguf(part: Part, prefix: str = "") -> str:
            spelled = prefix + (part.alias or part.name)
            name = names.get_name(spelled, try_suffixes=(".weight", ".bias", ".scale"))
            assert name, f"the gguf package has no name for {spelled}"
            return str(name)

        head = [self.classifier] if self.classifier and s.labels else []
        found = {in_gguf(part): part for layer in (*self.outer, *head) for part in layer(s)}
        for number, part in self._block_parts(s):
            name = in_gguf(part, f"{self.stack}.0.").replace("blk.0.", f"blk.{number}.")
            found[name] = replace(part, name=f"{self.stack}.{number}.{part.name}")
        return found

    def _block_parts(self, s: Settings) -> Iterator[tuple[int, Part]]:
        for number in range(s.num_hidden_layers):
            own = Settings(**vars(s) | s.per_block.get(number, {}), number=number)
            yield from ((number, part) for layer in self.block for part in layer(own))

    def is_extra(self, name: str) -> bool:
        return bool(re.match(self.extras, name))


def every(period: int, s: Settings, others: str = "sliding_attention") -> list[str]:
    """The `layer_types` in which each `period` ends with a block that sees the whole context."""
    numbers = range(1, s.num_hidden_layers + 1)
    return [others if number % period else "full_attention" for number in numbers]
