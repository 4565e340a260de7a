"""Tiny models with tokenizers, a text to run them on, and llama.cpp's verdict."""

import tokenizers
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from devtools import ROOT, SAMPLE_TEXT
from devtools.gguf_models import describe_llama, save
from devtools.llama_cpp import perplexity_figures, run
from nqk._containers.registry import open_model
from nqk._inference.compare import compare
from tests.support.tiny_models import save_tiny

TEXT = SAMPLE_TEXT
HELD_OUT = ROOT / "LICENSE"
SMALL = {"samples": 16, "context": 64}
CHUNKS = 8


def save_checkpoint(folder, model_type, **settings):
    """With a token for each byte, after two special ones. Returns the class that loads it."""
    auto = save_tiny(folder, model_type, vocab_size=258, initializer_range=0.1, **settings)
    words = ["<unk>", "<s>", *sorted(ByteLevel.alphabet())]
    model = tokenizers.models.BPE({word: number for number, word in enumerate(words)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "<s>", "pad_token": "<s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(
        folder
    )
    return auto


def save_variant(path, tensors, architecture, more):
    """A GGUF file described as a small Llama, to which `more`, if given, adds metadata."""

    def describe(writer):
        describe_llama(writer)
        if more:
            more(writer)

    return save(path, tensors, describe, architecture)


def compared(original, quantized):
    models = [(name, open_model(name, in_float32=True)) for name in map(str, (original, quantized))]
    return compare(models, HELD_OUT, 64, CHUNKS, lambda *_: None)[0]


def judged(original, quantized):
    """llama-perplexity's figures, under the names of `compared`."""
    logits = quantized.with_suffix(".logits")
    options = "-f", HELD_OUT, "-c", 64, "--chunks", CHUNKS, "-t", 1, "--kl-divergence-base", logits
    run("llama-perplexity", "-m", original, *options)
    return perplexity_figures(quantized, *options)
