"""Finds the padded tokens among a layer's inputs, from the masks that its model is called with."""

import inspect
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

# transformers' masks are 0 at the padding. torch's are 0 at the real tokens.
_MASKS = ("attention_mask", "src_key_padding_mask", "key_padding_mask")
_DECODER_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")
_IGNORED_LABEL = -100
_READS_THE_ENCODER = re.compile(r"(encoder_attn|EncDecAttention|cross_?att\w*)\.(\w+\.)?[kv]\w*$")


class Padding:
    """The masks of the outermost call that is running and has any."""

    def __init__(self, root: Any) -> None:
        self._root, self._owner = root, None
        self._masks: dict[str, Any] = {}
        stacks = (path for path, module in root.named_modules() if [*module.children()])
        self._has_two_stacks = {"encoder", "decoder"} <= {p.rpartition(".")[2] for p in stacks}
        attentions = (m for m in root.modules() if isinstance(m, torch.nn.MultiheadAttention))
        self._is_batch_first = all(attention.batch_first for attention in attentions)

    def watch(self) -> list[Any]:
        """Adds hooks, which the caller must remove."""
        hooks = []
        for module in self._root.modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            enter = partial(self._enter, list(inspect.signature(module.forward).parameters))
            hooks.append(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.append(module.register_forward_hook(self._leave))
        return hooks

    def _enter(self, names: list[str], module: Any, given: Any, named: Any) -> None:
        if self._owner is not None:
            return
        arguments = dict(zip(names, given, strict=False)) | named
        for batch in [value for value in arguments.values() if isinstance(value, Mapping)]:
            arguments |= batch
        flat = {n: t for n, t in arguments.items() if isinstance(t, torch.Tensor) and t.ndim == 2}
        for name in flat.keys() & {*_MASKS, *_DECODER_MASKS}:
            is_real = flat[name] == 0 if "padding" in name else flat[name] != 0
            self._masks[name] = is_real if self._is_batch_first else is_real.T
        if self._has_two_stacks and "labels" in flat:
            self._masks["labels"] = flat["labels"] != _IGNORED_LABEL
        self._owner = module if self._masks else None

    def _leave(self, module: Any, *_: Any) -> None:
        if module is self._owner:
            self._owner, self._masks = None, {}

    def removed(self, path: str, inputs: Any) -> Any:
        """The inputs of the layer at `path`, without the rows of padded tokens."""
        is_decoder = self._has_two_stacks and "encoder" not in path.split(".")
        has_own_tokens = is_decoder and not _READS_THE_ENCODER.search(path)
        names = (*_DECODER_MASKS, "labels") if has_own_tokens else _MASKS
        is_real = next((self._masks[name] for name in names if name in self._masks), None)
        if is_real is None or inputs.shape[:-1] not in (is_real.shape, (is_real.numel(),)):
            return inputs
        return inputs.flatten(0, -2)[is_real.flatten()]
