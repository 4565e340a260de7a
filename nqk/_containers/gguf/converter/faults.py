"""Finds what the converter lets pass, though llama.cpp would refuse it or compute otherwise."""

import re
from collections.abc import Iterator, Mapping

from nqk._containers.gguf.architectures import NEEDED_BIASES
from nqk._containers.gguf.converter.job import Entry
from nqk._containers.gguf.from_checkpoint.chat_templates import template_fault
from nqk._containers.gguf.from_checkpoint.side_files import SideFiles
from nqk._containers.gguf.metadata import Metadata, decoded, first_string
from nqk._containers.safetensors.model import Checkpoint
from nqk._containers.safetensors.names import SENTENCE_MODULES
from nqk._errors import MEND_CONFIG, some_of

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
            " in its embedding; use the model's own config and tokenizer"
        )
    yield from _feed_forward_faults(metadata, entries)
    yield from _size_faults(metadata, entries)
    yield from _bias_faults(metadata, entries)
    template = first_string(metadata, "tokenizer.chat_template")
    if template and (fault := template_fault(template, is_default=False)):
        yield f"has a chat template that is cut off or damaged: {fault}; mend it"


def _feed_forward_faults(metadata: Metadata, entries: Mapping[str, Entry]) -> Iterator[str]:
    """Qwen 1's size counts both halves. Beside experts, each family has a rule of its own."""
    architecture = first_string(metadata, "general.architecture")
    size = decoded(metadata, f"{architecture}.feed_forward_length")
    widths = {entry.shape[-1] for name, entry in entries.items() if _DOWN.fullmatch(name)}
    is_dense = not any("_exps." in name for name in entries)
    if is_dense and widths and isinstance(size, int) and not widths & {size, size // 2}:
        yield (
            f"has a feed-forward size of {size:,} in its config, but weights of {min(widths):,};"
            f" {MEND_CONFIG}"
        )


def _size_faults(metadata: Metadata, entries: Mapping[str, Entry]) -> Iterator[str]:
    """The sizes that mean the same in every architecture. One block that fits is enough."""
    architecture = first_string(metadata, "general.architecture")

    def size(key: str) -> int:
        """0 if it is absent, or differs by block."""
        return value if type(value := decoded(metadata, f"{architecture}.{key}")) is int else 0

    width, heads, experts = map(size, ("embedding_length", "attention.head_count", "expert_count"))
    is_grouped = f"{architecture}.attention.head_count_kv" in metadata
    groups = size("attention.head_count_kv") if is_grouped else heads
    expected = [
        ("attn_norm", [width], f"a hidden size of {width:,}"),
        ("ffn_down_exps", [experts], f"{experts:,} experts"),
    ]
    # Linear attention gives these names to tensors of other sizes.
    if heads and groups and not any(".ssm_" in name for name in entries):
        key, value = (size(f"attention.{n}_length") or width // heads for n in ("key", "value"))
        what = f"{heads:,} heads of {key:,}, and {groups:,} for keys and values"
        if any(".attn_k." in name for name in entries):  # A query may come with a gate.
            expected += [
                ("attn_k", [groups * key], what),
                ("attn_q", [heads * key, 2 * heads * key], what),
            ]
        else:
            expected += [("attn_qkv", [(heads + groups) * key + groups * value], what)]
    for layer, lengths, what in expected:
        own = [entry for name, entry in entries.items() if name.endswith(f".{layer}.weight")]
        if own and all(lengths) and not any(entry.shape[0] in lengths for entry in own):
            name, shape = own[0].name, own[0].shape
            yield f"has {what} by its config, but {name} has the shape {shape}; {MEND_CONFIG}"
    if 0 < experts < (used := size("expert_used_count")):
        yield f"has {experts:,} experts, and its config uses {used:,} for each token; {MEND_CONFIG}"


def _bias_faults(metadata: Metadata, entries: Mapping[str, Entry]) -> Iterator[str]:
    architecture = first_string(metadata, "general.architecture")
    layers = (name.removesuffix(".weight") for name in entries if name.endswith(".weight"))
    biases = (f"{n}.bias" for n in layers if (architecture, n.split(".")[-1]) in NEEDED_BIASES)
    if absent := [name for name in biases if name not in entries]:
        yield (
            f"has no weights for {some_of(absent)}, without which llama.cpp loads no"
            f" {architecture} model; add the biases, as zeros if it was trained with none"
        )
