"""Which tensors are quantized, and why the others are not. Names and shapes decide it."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from nqk._files.errors import OptionError
from nqk._files.recipes import ROW
from nqk._files.safetensors.scheme import Scheme
from nqk._files.safetensors.writer import TYPE_NAMES
from nqk._files.tensors import StoredTensor

LONGEST_ROW = 1 << 20  # Zero points are packed eight rows at a time, and those must fit a slab.

_IN_A_BLOCK = re.compile(r"(^|\.)(layers?|blocks?|h|albert_layers)\.\d+\.")
_EMBEDDING = re.compile(r"(embed\w*|wte|wpe|shared|relative_attention_bias)\.weight$")
_HEAD = re.compile(
    r"(^|\.)(lm_head|embed_out|cls|classifier|score|qa_outputs|vocab_projector|proj_out)\."
)
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)\.")


def matches(name: str, patterns: Sequence[str]) -> bool:
    """A shell pattern matches any run of a name's dotted parts."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def check_patterns(option: str, patterns: Sequence[str], tensors: Sequence[StoredTensor]) -> None:
    for pattern in patterns:
        if not any(matches(tensor.name, [pattern]) for tensor in tensors):
            raise OptionError(
                f"{option} {pattern!r} matches no tensor; patterns are like the shell's,"
                f" and names like {tensors[-1].name}"
            )


def is_block_layer(name: str) -> bool:
    """Whether a matrix is one of those that are quantized by default."""
    return bool(_IN_A_BLOCK.search(name)) and not _EMBEDDING.search(name)


def reason_to_keep(
    tensor: StoredTensor, scheme: Scheme, include: Sequence[str], exclude: Sequence[str]
) -> str | None:
    if reason := tensor.reason_to_leave:
        return reason
    if matches(tensor.name, exclude):
        return "matches --exclude"
    if scheme.is_cast:
        return f"already {scheme.format}" if tensor.stored_as == TYPE_NAMES[scheme.format] else None
    if reason := _unloadable(tensor):
        return reason
    if not is_block_layer(tensor.name) and not matches(tensor.name, include):
        kind = "a matrix outside the model's blocks"
        if _EMBEDDING.search(tensor.name):
            kind = "an embedding"
        elif _HEAD.search(tensor.name):
            kind = "the output head"
        return f"{kind}, kept unless --include names it"
    if tensor.shape[1] > LONGEST_ROW:
        return f"rows are over {LONGEST_ROW:,} long"
    if scheme.block != ROW and tensor.shape[1] % scheme.block:
        return f"rows are not a multiple of {scheme.block} long, as loaders need; try --block"
    return None


def _unloadable(tensor: StoredTensor) -> str | None:
    if len(tensor.shape) < 2:
        return "a norm, a bias or another vector"
    if _ROUTER.search(tensor.name):
        return "a router, which transformers does not load as a linear layer"
    if len(tensor.shape) > 2 or not tensor.name.endswith(".weight"):
        return "not a linear layer's weight, so no loader would restore it"
    return None
