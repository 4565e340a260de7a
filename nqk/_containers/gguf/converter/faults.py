"""Finds what the converter lets pass, though llama.cpp would refuse it or compute otherwise."""

import re
from collections.abc import Iterator, Mapping

from nqk._containers.gguf.converter.job import Entry
from nqk._containers.gguf.from_checkpoint.chat_templates import template_fault
from nqk._containers.gguf.from_checkpoint.side_files import SideFiles
from nqk._containers.gguf.metadata import Metadata, decoded, first_string
from nqk._containers.safetensors.model import Checkpoint
from nqk._containers.safetensors.names import SENTENCE_MODULES

_DENSE = re.compile(r"dense_\d\.weight")
_DOWN = re.compile(r"blk\.\d+\.ffn_down\.weight")
_WAY_ROUND = "write safetensors, which keeps it"


def dense_modules(checkpoint: Checkpoint) -> int:
    """How many matrices a sentence model has after its pooling."""
    modules = SideFiles(checkpoint.folder).json(SENTENCE_MODULES, list)
    return sum(isinstance(m, dict) and str(m.get("type")).endswith("Dense") for m in modules)


def faults(
    checkpoint: Checkpoint, metadata: Metadata, entries: Mapping[str, Entry]
) -> Iterator[str]:
    """Yields each as the end of a sentence about the checkpoint."""
    config = checkpoint.config() or {}
    classes = str(config.get("architectures"))
    if dense_modules(checkpoint) > sum(bool(_DENSE.fullmatch(name)) for name in entries):
        yield f"has a Dense module, which the converter leaves out for this family; {_WAY_ROUND}"
    if "DistilBertForSequenceClassification" in classes:
        yield f"has a ReLU in its classifier, where llama.cpp would run tanh; {_WAY_ROUND}"
    sources = (name for entry in entries.values() for name in entry.sources)
    has_head = "output.weight" in entries or any("head" in name for name in sources)
    pools = any(key.endswith(".pooling_type") for key in metadata)
    is_untied = "ForCausalLM" in classes and config.get("tie_word_embeddings") is False
    if is_untied and not (has_head or pools):
        yield (
            "has untied embeddings, by its config or its adapter, and the converter wrote no output"
            " head for it; if it does have a head, write safetensors"
        )
    tokens = len(decoded(metadata, "tokenizer.ggml.tokens") or ())
    if (table := entries.get("token_embd.weight")) and table.shape[0] < tokens:
        yield (
            f"has {tokens:,} tokens by its vocab_size or its tokenizer, and {table.shape[0]:,} rows"
            " in its embedding"
        )
    yield from _feed_forward_faults(metadata, entries)
    template = first_string(metadata, "tokenizer.chat_template")
    if template and (fault := template_fault(template, is_default=False)):
        yield f"has a chat template that is cut off or damaged: {fault}"


def _feed_forward_faults(metadata: Metadata, entries: Mapping[str, Entry]) -> Iterator[str]:
    """Qwen 1's size counts both halves. Beside experts, each family has a rule of its own."""
    architecture = first_string(metadata, "general.architecture")
    size = decoded(metadata, f"{architecture}.feed_forward_length")
    widths = {entry.shape[-1] for name, entry in entries.items() if _DOWN.fullmatch(name)}
    is_dense = not any("_exps." in name for name in entries)
    if is_dense and widths and isinstance(size, int) and not widths & {size, size // 2}:
        yield f"has a feed-forward size of {size:,} in its config, but weights of {min(widths):,}"
