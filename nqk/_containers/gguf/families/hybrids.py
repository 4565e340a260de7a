"""What the families whose blocks are not all alike need beyond their records."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from nqk._containers.gguf.families import parts
from nqk._containers.gguf.families.family import every
from nqk._containers.gguf.families.parts import Part, Settings, linear, norm
from nqk._containers.gguf.families.settings import Values, positive, unsupported
from nqk._model.rearrangement import Order, Rearrangement, interleaved


def qwen35_derive(s: Settings) -> Values:
    if s.linear_num_value_heads % s.linear_num_key_heads:
        raise unsupported("linear_num_key_heads", s.linear_num_key_heads, "which divides no heads")
    kinds = s.layer_types or every(s.full_attention_interval, s, "linear_attention")
    pairs = int(s.head_dim * s.rope["partial_rotary_factor"]) // 2
    return {
        "full_attention_interval": [*kinds, "full_attention"].index("full_attention") + 1,
        "inner_size": s.linear_num_value_heads * s.linear_value_head_dim,
        # Text has one position for an image's three axes, so they need only cover every pair.
        "sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
    }


@lru_cache(maxsize=1)
def _after_keys(keys: int, *lengths: int) -> Order:
    return np.concatenate([np.arange(keys), keys + interleaved(*lengths)])


def qwen35_mixer(s: Settings) -> Iterator[Part]:
    """Attention in the last block of each interval, and a gated delta network in the others."""
    if (s.number + 1) % s.full_attention_interval == 0:
        yield from (*parts.attention(s, is_gated=True), *parts.head_norms(s))
        return
    groups, heads, size = s.linear_num_key_heads, s.linear_num_value_heads, s.linear_value_head_dim
    # transformers keeps a key's value heads together. llama.cpp deals them out in turns.
    by_head, values = (interleaved(1, groups, heads // groups, length) for length in (1, size))
    mixed = _after_keys(2 * groups * s.linear_key_head_dim, 1, groups, heads // groups, size)
    for name, rows in (("qkv", mixed), ("z", values), ("a", by_head), ("b", by_head)):
        change = Rearrangement(rows)
        yield from linear(f"linear_attn.in_proj_{name}", len(rows), s.hidden_size, change=change)
    shape = len(mixed), 1, s.linear_conv_kernel_dim
    yield Part("linear_attn.conv1d.weight", shape, Rearrangement(mixed, squeezed=True))
    yield Part("linear_attn.dt_bias", (heads,), Rearrangement(by_head), "linear_attn.dt_proj.bias")
    yield Part("linear_attn.A_log", (heads,), Rearrangement(by_head, is_decay=True))
    yield Part("linear_attn.norm.weight", (size,))
    change = Rearrangement(columns=values)
    yield from linear("linear_attn.out_proj", s.hidden_size, len(values), change=change)


def qwen35_shared_expert(s: Settings) -> Iterator[Part]:
    yield from parts.feed_forward(s, "mlp.shared_expert", s.shared_expert_intermediate_size)
    yield from linear("mlp.shared_expert_gate", 1, s.hidden_size)


def qwen35_mtp(s: Settings) -> Values:
    """One more block with attention, which llama.cpp numbers after the others."""
    stem, width = f"blk.{s.num_hidden_layers}.", s.hidden_size
    alone = Settings(**vars(s) | {"num_hidden_layers": 1, "full_attention_interval": 1})
    return {
        name.replace("blk.0.", stem): replace(part, name=part.name.replace("model.", "mtp.", 1))
        for name, part in s.family.parts(alone).items()
        if name.startswith("blk.")
    } | {
        f"{stem}nextn.eh_proj.weight": Part("mtp.fc.weight", (width, 2 * width)),
        f"{stem}nextn.enorm.weight": norm(s, "mtp.pre_fc_norm_embedding", width),
        f"{stem}nextn.hnorm.weight": norm(s, "mtp.pre_fc_norm_hidden", width),
        f"{stem}nextn.shared_head_norm.weight": norm(s, "mtp.norm", width),
    }


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def _gemma4_heads(s: Settings, is_sliding: list[bool]) -> list[dict[str, int]]:
    """Each block's size of head and number of key heads."""
    own: Any = s.per_layer_config
    if own is None:
        full = {"head_dim": s.global_head_dim}
        if s.attention_k_eq_v and s.num_global_key_value_heads:
            full["num_key_value_heads"] = s.num_global_key_value_heads
        own = {number: full for number, slides in enumerate(is_sliding) if not slides}
    usual = {"head_dim": s.head_dim, "num_key_value_heads": s.num_key_value_heads}
    heads = [dict(usual) for _ in is_sliding]
    try:
        for number, values in own.items():
            heads[int(number)] |= {name: positive(name, value) for name, value in values.items()}
    except (AttributeError, IndexError, ValueError):
        raise unsupported("per_layer_config", own) from None
    sizes = {(slides, block["head_dim"]) for slides, block in zip(is_sliding, heads, strict=True)}
    if len(sizes) > len(set(is_sliding)) or any(len(block) > len(usual) for block in heads):
        raise unsupported("per_layer_config", own)
    return heads


def gemma4_derive(s: Settings) -> Values:
    kinds, count = s.layer_types or every(6, s), s.num_hidden_layers
    if len(kinds) != count or any(k not in ("sliding_attention", "full_attention") for k in kinds):
        raise unsupported("layer_types", kinds)
    is_sliding = [*(kind == "sliding_attention" for kind in kinds[:-1]), False]
    # The last blocks may read the keys and values of the two before them.
    own = count - (s.num_kv_shared_layers or 0)
    if own < 2 or (own < count and is_sliding[own - 2 : own] != [True, False]):
        raise unsupported("num_kv_shared_layers", s.num_kv_shared_layers)
    blocks: list[dict[str, Any]] = [*_gemma4_heads(s, is_sliding)]
    for number, block in enumerate(blocks):
        block["has_keys"] = number < own
        block["has_values"] = number < own and (is_sliding[number] or not s.attention_k_eq_v)
        is_wide = s.use_double_wide_mlp and number >= own
        block["intermediate_size"] = s.intermediate_size * (2 if is_wide else 1)
    experts = ("num_experts", "top_k_experts", "moe_intermediate_size")
    for name in experts if s.enable_moe_block else ():
        positive(name, getattr(s, name))
    return dict.fromkeys(() if s.enable_moe_block else experts) | {
        "per_block": dict(enumerate(blocks)),
        "is_sliding": is_sliding,
        "head_dim": blocks[is_sliding.index(any(is_sliding))]["head_dim"],
        "global_head_dim": blocks[-1]["head_dim"],
        "key_heads": _one_or_each([block["num_key_value_heads"] for block in blocks]),
        "widths": _one_or_each([block["intermediate_size"] for block in blocks]),
        # llama.cpp needs each of these keys, or has another default.
        "num_kv_shared_layers": count - own,
        "hidden_size_per_layer_input": s.hidden_size_per_layer_input or 0,
        "final_logit_softcapping": s.final_logit_softcapping or 0.0,
    }


def gemma4_restore(found: Values, tensors: Values) -> Values:
    is_sliding = np.ravel(found["is_sliding"]).tolist()
    key_heads, widths = (np.resize(found[n], len(is_sliding)) for n in ("key_heads", "widths"))
    full = [number for number, slides in enumerate(is_sliding) if not slides]
    return {
        "layer_types": [f"{'sliding' if slides else 'full'}_attention" for slides in is_sliding],
        "num_key_value_heads": key_heads[0].item(),
        "per_layer_config": {
            n: {"head_dim": found["global_head_dim"], "num_key_value_heads": key_heads[n].item()}
            for n in full
        },
        "intermediate_size": widths[0].item(),
        "use_double_wide_mlp": bool(widths[0] != widths[-1]),
        "attention_k_eq_v": f"blk.{min(full, default=0)}.attn_v.weight" not in tensors,
        "enable_moe_block": bool(found["num_experts"]),
        "vocab_size_per_layer_input": found["vocab_size"],
        "num_kv_shared_layers": found["num_kv_shared_layers"] or 0,
        "final_logit_softcapping": found["final_logit_softcapping"] or None,
    }


def gemma4_attention(s: Settings) -> Iterator[Part]:
    for part in (*parts.attention(s), *parts.head_norms(s)):
        is_idle = not s.has_keys if ".k_" in part.name else ".v_" in part.name and not s.has_values
        yield replace(part, is_used=not is_idle)


def gemma4_additions(s: Settings) -> Iterator[Part]:
    """A block's scale, its own input, and the experts beside its feed-forward network."""
    width = s.hidden_size
    yield Part("layer_scalar", (1,), alias="layer_scalar.weight")
    if size := s.hidden_size_per_layer_input:
        yield from linear("per_layer_input_gate", size, width)
        yield from linear("per_layer_projection", width, size)
        yield norm(s, "post_per_layer_input_norm", width)
    if count := s.num_experts:
        yield from linear("router.proj", count, width)
        yield Part("router.scale", (width,), alias="router.proj.scale")
        yield Part("router.per_expert_scale", (count,), alias="experts.down_proj.scale")
        yield parts.stacked("experts.gate_up_proj", count, 2 * s.moe_intermediate_size, width)
        yield parts.stacked("experts.down_proj", count, width, s.moe_intermediate_size)
        for name in ("post_{}_1", "pre_{}_2", "post_{}_2"):
            yield norm(s, name.format("feedforward_layernorm"), width)


def gemma4_block_inputs(s: Settings) -> Iterator[Part]:
    """A second embedding, which gives each block an input of its own."""
    if size := s.hidden_size_per_layer_input:
        total = size * s.num_hidden_layers
        yield Part("model.embed_tokens_per_layer.weight", (s.vocab_size, total))
        yield from linear("model.per_layer_model_projection", total, s.hidden_size)
        yield norm(s, "model.per_layer_projection_norm", size)
