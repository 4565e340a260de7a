"""Tiny seeded transformers models, and the check that a quantized one loads as we wrote it."""

import json

import ml_dtypes
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer

import nqk

# Each architecture reads the names that it knows.
_SIZES = {
    "vocab_size": 96,
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "word_embed_proj_dim"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "hidden_dim"), 96),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 96),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("head_dim", "d_kv", "rotary_dim"), 32),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
    "max_position_embeddings": 64,
}
_HEADS = (
    (transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
    (transformers.AutoModelForMaskedLM, transformers.MODEL_FOR_MASKED_LM_MAPPING),
    (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
)


def save_tiny(folder, model_type, dtype=torch.float32, shard_size="1GB", auto=None, **settings):
    """Returns the class that loads it."""
    kind = transformers.CONFIG_MAPPING[model_type]
    usual = kind()
    sizes = {
        name: size
        for name, size in _SIZES.items()
        if hasattr(usual, name) and not isinstance(getattr(kind, name, None), property)
    }
    auto = auto or next(auto for auto, mapping in _HEADS if kind in mapping)
    torch.manual_seed(0)
    model = auto.from_config(kind(**sizes | settings))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return auto


def aligned(model):
    """On some CPUs, torch's sums depend on the address at which a file's weights are mapped."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def as_users_run_it(auto, folder):
    """An encoder's sentence embeddings, or what another model generates. A first call matters."""
    if auto is transformers.AutoModelForMaskedLM:
        add_tokenizer(folder)
        encoder = aligned(SentenceTransformer(str(folder), device="cpu"))
        return encoder.encode(["a b"], convert_to_tensor=True)
    model, tokens = aligned(auto.from_pretrained(folder)).eval(), torch.arange(2, 14).reshape(1, -1)
    options = {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
    options |= {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(tokens, do_sample=False, **options).logits[0]


def add_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"?": 0, "_": 1, "a": 2, "b": 3}, "?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="_").save_pretrained(
        folder
    )


def outputs(auto, folder, **options):
    model = auto.from_pretrained(folder, **options).eval()
    tokens = torch.arange(2, 14).reshape(1, -1)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    with torch.no_grad():
        return model(input_ids=tokens, **more)[0]


def save_dequantized(source, folder, result, format, **options):
    """A plain checkpoint of what the array API restores."""
    folder.mkdir()
    weights = {}
    for file in source.glob("*.safetensors"):
        weights |= load_file(file)
    for name in (tensor.name for tensor in result.tensors if tensor.quantized):
        dtype = weights[name].dtype
        assert dtype in (np.float32, np.float16, ml_dtypes.bfloat16)
        stored = nqk.quantize(weights[name], format, scale_dtype=dtype.name, **options)
        weights[name] = nqk.dequantize(stored, dtype=dtype.name)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())


def check_loads(auto, source, work, format="int4", block=32, symmetric=False, **choices):
    """The outputs equal those of our own dequantized weights, to the bit."""
    options = {"block": block, "symmetric": symmetric}
    result = nqk.quantize_file(source, work / "quantized", format, **options, **choices)
    save_dequantized(source, work / "restored", result, format, **options)
    expected = outputs(auto, work / "restored")
    assert torch.equal(outputs(auto, work / "quantized"), expected)
    assert not torch.equal(outputs(auto, source), expected)
    return result


def restores_on_loading(work):
    config = json.loads((work / "quantized" / "config.json").read_text())
    return config["quantization_config"].get("dequantize", False)
