"""The families that embed or score a text, and predict no tokens, as of llama.cpp f5e6915c2."""

from collections.abc import Iterator
from dataclasses import replace

from nqk._containers.gguf.families.family import SIZES, TANH_GELU, Family, sizes
from nqk._containers.gguf.families.parts import Part, Settings, layer_norms, linear, norm, norms
from nqk._containers.gguf.families.settings import Values, positive, unsupported

POOLINGS = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
"""llama.cpp's number for each name in transformers and sentence-transformers."""

_SEES_BOTH_WAYS = {"attention.causal": False}
_NO_DECODER = {"is_decoder": [False], "is_causal": [False, None]}
_HEAD_SIZES = {"attention.key_length": "head_dim", "attention.value_length": "head_dim"}
_SCORES = "classifier.out_proj"


def _dense(s: Settings, name: str, alias: str, outputs: int) -> Iterator[Part]:
    """A layer of a classifier. The gguf package knows these by RoBERTa's names."""
    for part in linear(name, outputs, s.hidden_size, bias=True):
        yield replace(part, alias=part.name.replace(name, alias))


def _bert_block(s: Settings) -> Iterator[Part]:
    width, inner = s.hidden_size, s.intermediate_size
    for name in ("self.query", "self.key", "self.value", "output.dense"):
        yield from linear(f"attention.{name}", width, width, bias=True)
    yield from linear("intermediate.dense", inner, width, bias=True)
    yield from linear("output.dense", width, inner, bias=True)
    yield from layer_norms(s, "attention.output.LayerNorm", "output.LayerNorm")


def _bert_embeddings(s: Settings) -> Iterator[Part]:
    name, width = "embeddings.{}_embeddings.weight".format, s.hidden_size
    yield Part(name("word"), (s.vocab_size, width))
    yield Part(name("position"), (s.max_position_embeddings, width), first_row=s.first_position)
    yield Part(name("token_type"), (s.type_vocab_size, width))
    yield from layer_norms(s, "embeddings.LayerNorm")


def _bert_classifier(s: Settings) -> Iterator[Part]:
    yield from _dense(s, "pooler.dense", "classifier.dense", s.hidden_size)
    yield from _dense(s, "classifier", _SCORES, len(s.labels))


def _roberta_classifier(s: Settings) -> Iterator[Part]:
    yield from linear("classifier.dense", s.hidden_size, s.hidden_size, bias=True)
    yield from linear(_SCORES, len(s.labels), s.hidden_size, bias=True)


def _positions(s: Settings, first: int) -> Values:
    """RoBERTa counts positions from after the padding token's id, and llama.cpp from 0."""
    if first >= s.max_position_embeddings:
        reason = f"and the text starts at position {first:,}"
        raise unsupported("max_position_embeddings", s.max_position_embeddings, reason)
    return {"first_position": first, "context": s.max_position_embeddings - first}


_BERT = Family(
    "bert",
    "bert",
    sizes(30522, 512, 768, 3072, 12, 12, type_vocab_size=2, layer_norm_eps=1e-12),
    SIZES | {"context_length": "context", "attention.layer_norm_epsilon": "layer_norm_eps"},
    block=(_bert_block,),
    outer=(_bert_embeddings,),
    classifier=_bert_classifier,
    fixed={"hidden_act": ["gelu", *TANH_GELU], "position_embedding_type": ["absolute", None]}
    | {"add_cross_attention": [False], **_NO_DECODER},
    constants=_SEES_BOTH_WAYS,
    ropes=(),
    base="bert",
    stack="encoder.layer",
    extras=r"(pooler|cls)\.",
    derive=lambda s: _positions(s, 0),
)
_ROBERTA = replace(
    _BERT,
    model_type="roberta",
    defaults={**_BERT.defaults, "vocab_size": 50265, "pad_token_id": 1},
    classifier=_roberta_classifier,
    base="roberta",
    extras=r"(pooler|lm_head)\.",
    derive=lambda s: _positions(s, s.pad_token_id + 1),
)
_XLM_ROBERTA = replace(
    _ROBERTA,
    model_type="xlm-roberta",
    defaults={**_ROBERTA.defaults, "vocab_size": 30522},
)
_CAMEMBERT = replace(_XLM_ROBERTA, model_type="camembert")


def _modernbert_block(s: Settings) -> Iterator[Part]:
    width, inner = s.hidden_size, s.intermediate_size
    yield from linear("attn.Wqkv", 3 * width, width)
    yield from linear("attn.Wo", width, width)
    yield from linear("mlp.Wi", 2 * inner, width)
    yield from linear("mlp.Wo", width, inner)
    yield norm(s, "mlp_norm", width)
    if s.number:  # The embedding's norm serves the first block.
        yield norm(s, "attn_norm", width)


def _modernbert_embedding(s: Settings) -> Iterator[Part]:
    head = "decoder.weight" if s.tie_word_embeddings else None
    yield Part("embeddings.tok_embeddings.weight", (s.vocab_size, s.hidden_size), tied_to=head)


def _modernbert_classifier(s: Settings) -> Iterator[Part]:
    yield from linear("head.dense", s.hidden_size, s.hidden_size)
    yield norm(s, "head.norm", s.hidden_size)
    yield from _dense(s, "classifier", _SCORES, len(s.labels))


def _modernbert_classifier_keys(s: Settings) -> Values:
    runs: Values = {
        "pooling": ["cls", "mean"],
        "activation": ["gelu", "silu", "tanh"],
        "bias": [False],
    }
    for name, allowed in runs.items():
        if (value := getattr(s, f"classifier_{name}")) not in allowed:
            reason = f"and llama.cpp runs only {', '.join(map(repr, allowed))}"
            raise unsupported(f"classifier_{name}", value, reason)
    pooling, activation = POOLINGS[s.classifier_pooling], s.classifier_activation
    return {"classifier.pooling_type": pooling, "classifier.activation": activation}


def _modernbert_derive(s: Settings) -> Values:
    numbers, names = range(s.num_hidden_layers), ("full_attention", "sliding_attention")
    kinds = s.layer_types or [names[n % s.global_attn_every_n_layers > 0] for n in numbers]
    if len(kinds) != len(numbers) or any(kind not in names for kind in kinds):
        raise unsupported("layer_types", kinds, "which is not a kind of attention for each layer")
    if names[0] not in kinds:
        raise unsupported("layer_types", kinds, "and llama.cpp needs one with full attention")
    # transformers counts sliding_window to one side, and llama.cpp to both.
    window = 2 * s.sliding_window if s.sliding_window else s.local_attention
    return {
        "is_sliding": [kind == names[1] for kind in kinds],
        "sliding_window": positive("the window", window) if names[1] in kinds else None,
    }


_MODERNBERT = Family(
    "modernbert",
    "modern-bert",
    sizes(50368, 8192, 768, 1152, 22, 12, norm_eps=1e-5, hidden_activation="gelu")
    | {"rope_theta": 160000.0, "rope_local_base_freq": 10000.0, "layer_types": []}
    | {"local_attention": 128, "sliding_window": None, "global_attn_every_n_layers": 3}
    | {"classifier_pooling": "cls", "classifier_activation": "gelu", "classifier_bias": False}
    | {"tie_word_embeddings": True},
    {**SIZES, **_HEAD_SIZES, "attention.layer_norm_epsilon": "norm_eps"}
    | {"hidden_activation": "hidden_activation", "rope.freq_base_swa": "rope_local_base_freq"}
    | {"attention.sliding_window": "sliding_window"}
    | {"attention.sliding_window_pattern": "is_sliding"},
    block=(_modernbert_block,),
    outer=(_modernbert_embedding, norms("embeddings.norm", "final_norm")),
    classifier=_modernbert_classifier,
    classifier_keys=_modernbert_classifier_keys,
    fixed={f"{layer}_bias": [False] for layer in ("norm", "attention", "mlp")}
    | {"hidden_activation": ["gelu", *TANH_GELU, "silu", "swish"], "is_causal": [False, None]},
    constants=_SEES_BOTH_WAYS,
    synonyms={"global_rope_theta": "rope_theta", "local_rope_theta": "rope_local_base_freq"}
    | {"rope_theta": "unread"},  # transformers ignores it in this family.
    ropes=("default",),
    stack="layers",
    extras=r"(head|decoder)\.",
    derive=_modernbert_derive,
)


def _t5_block(s: Settings) -> Iterator[Part]:
    width, inner, heads = s.hidden_size, s.intermediate_size, s.num_attention_heads
    for letter in "qkv":
        yield from linear(f"layer.0.SelfAttention.{letter}", heads * s.head_dim, width)
    yield from linear("layer.0.SelfAttention.o", width, heads * s.head_dim)
    if not s.number or s.family.model_type == "umt5":  # Otherwise all blocks share the first's.
        buckets = s.relative_attention_num_buckets
        yield Part("layer.0.SelfAttention.relative_attention_bias.weight", (buckets, heads))
    for name in ("wi_0", "wi_1") if s.is_gated_act else ("wi",):
        yield from linear(f"layer.1.DenseReluDense.{name}", inner, width)
    yield from linear("layer.1.DenseReluDense.wo", width, inner)


def _t5_embedding(s: Settings) -> Iterator[Part]:
    shape, shared = (s.vocab_size, s.hidden_size), "shared.weight"
    yield Part("encoder.embed_tokens.weight", shape, alias=shared, tied_to=shared)


def _t5_derive(s: Settings) -> Values:
    """llama.cpp picks the activation by whether there is a gate."""
    gate, _, activation = str(s.feed_forward_proj).rpartition("-")
    is_gated = gate == "gated" if s.is_gated_act is None else s.is_gated_act
    activation = s.dense_act_fn or activation
    if activation not in (["gelu", *TANH_GELU] if is_gated else ["relu"]):
        name = "dense_act_fn" if s.dense_act_fn else "feed_forward_proj"
        reason = "and llama.cpp runs only GELU with a gate, or ReLU without one"
        raise unsupported(name, getattr(s, name), reason)
    if not 4 <= (buckets := s.relative_attention_num_buckets) < 512:
        raise unsupported("relative_attention_num_buckets", buckets, "which is not from 4 to 511")
    return {"is_gated_act": is_gated}


_T5 = Family(
    "t5",
    "t5encoder",
    sizes(32128, 512, 512, 2048, 6, 8, head_dim=64, layer_norm_epsilon=1e-6)
    | {"relative_attention_num_buckets": 32, "feed_forward_proj": "relu"}
    | {"is_gated_act": None, "dense_act_fn": None},
    {**SIZES, **_HEAD_SIZES, "attention.layer_norm_rms_epsilon": "layer_norm_epsilon"}
    | {"attention.relative_buckets_count": "relative_attention_num_buckets"},
    block=(_t5_block, norms("layer.0.layer_norm", "layer.1.layer_norm")),
    outer=(_t5_embedding, norms("encoder.final_layer_norm")),
    fixed={"relative_attention_max_distance": [128], "is_causal": [False, None]},
    constants=_SEES_BOTH_WAYS,
    synonyms={"d_model": "hidden_size", "d_ff": "intermediate_size", "d_kv": "head_dim"}
    | {"num_layers": "num_hidden_layers", "num_heads": "num_attention_heads"}
    | {"n_positions": "max_position_embeddings", "intermediate_size": "unread"},
    ropes=(),
    stack="encoder.block",
    needed=("head_dim",),
    extras=r"(decoder|lm_head)\.",
    derive=_t5_derive,
)
_MT5 = replace(
    _T5,
    model_type="mt5",
    defaults={**_T5.defaults, **sizes(250112, 512, 512, 1024, 8, 6)}
    | {"feed_forward_proj": "gated-gelu"},
)
_UMT5 = replace(_MT5, model_type="umt5")

ENCODERS = _BERT, _ROBERTA, _XLM_ROBERTA, _CAMEMBERT, _MODERNBERT, _T5, _MT5, _UMT5
