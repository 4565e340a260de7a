"""The tensors that the usual layers of a model have, given its settings."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TypeAlias

from nqk._model.rearrangement import UNCHANGED, Rearrangement, interleaved

Settings: TypeAlias = SimpleNamespace
"""A model's settings by transformers' names, with its `family` and what follows from them."""

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Part:
    """One tensor, with its name and shape in transformers."""

    name: str
    shape: tuple[int, ...]
    change: Rearrangement = UNCHANGED
    alias: str | None = None
    """The name to ask the gguf package about, if it does not know this one."""
    is_used: bool = True
    """False for one that files may hold and that nothing reads."""
    tied_to: str | None = None
    """The tensor that stands in for this one, if a checkpoint holds only that."""
    first_row: int = 0
    """GGUF leaves out the rows before this one."""


Layer: TypeAlias = Callable[[Settings], Iterable[Part]]


def linear(
    name: str, outputs: int, inputs: int, bias: bool = False, change: Rearrangement = UNCHANGED
) -> Iterator[Part]:
    yield Part(f"{name}.weight", (outputs, inputs), change)
    if bias:
        yield Part(f"{name}.bias", (outputs,), change)


def norm(s: Settings, name: str, size: int) -> Part:
    return Part(f"{name}.weight", (size,), Rearrangement(offset=s.family.norm_offset))


def norms(*names: str) -> Layer:
    return lambda s: (norm(s, name, s.hidden_size) for name in names)


def layer_norms(s: Settings, *names: str) -> Iterator[Part]:
    return (Part(f"{n}.{leaf}", (s.hidden_size,)) for n in names for leaf in ("weight", "bias"))


def ends(s: Settings) -> Iterator[Part]:
    """The embedding, the last norm and the head."""
    yield Part("model.embed_tokens.weight", (s.vocab_size, s.hidden_size))
    yield norm(s, "model.norm", s.hidden_size)
    yield Part(HEAD, (s.vocab_size, s.hidden_size))


def attention(s: Settings, *, qkv_bias: bool = False, is_gated: bool = False) -> Iterator[Part]:
    """A gated one has each head's gate after its queries."""
    bias, size = getattr(s, "attention_bias", False), s.head_dim
    queries, keys = s.num_attention_heads, s.num_key_value_heads
    for letter, heads in (("q", queries * (2 if is_gated else 1)), ("k", keys), ("v", keys)):
        is_paired = s.family.rotates_neighbours and letter != "v"
        change = Rearrangement(interleaved(heads, 2, size // 2, 1) if is_paired else None)
        name = f"self_attn.{letter}_proj"
        yield from linear(name, heads * size, s.hidden_size, bias or qkv_bias, change)
    yield from linear("self_attn.o_proj", s.hidden_size, queries * size, bias)


def head_norms(s: Settings) -> Iterator[Part]:
    return (norm(s, f"self_attn.{letter}_norm", s.head_dim) for letter in "qk")


def feed_forward(s: Settings, name: str = "mlp", size: int | None = None) -> Iterator[Part]:
    bias, size = getattr(s, "mlp_bias", False), size or s.intermediate_size
    yield from linear(f"{name}.gate_proj", size, s.hidden_size, bias)
    yield from linear(f"{name}.up_proj", size, s.hidden_size, bias)
    yield from linear(f"{name}.down_proj", s.hidden_size, size, bias)


def stacked(name: str, *shape: int) -> Part:
    """One matrix of every expert."""
    return Part(name, shape, alias=f"{name}.weight")


def experts(s: Settings) -> Iterator[Part]:
    size = getattr(s, "moe_intermediate_size", None) or s.intermediate_size
    yield Part("mlp.gate.weight", (s.num_experts, s.hidden_size))
    yield stacked("mlp.experts.gate_proj", s.num_experts, size, s.hidden_size)
    yield stacked("mlp.experts.up_proj", s.num_experts, size, s.hidden_size)
    yield stacked("mlp.experts.down_proj", s.num_experts, s.hidden_size, size)
