"""Rounds the linear layers of a torch module in place."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import nqk
from nqk._api.arrays import as_array, as_floats, as_tensor
from nqk._api.gptq import GPTQ_FORMATS
from nqk._api.values import largest_finite_magnitude
from nqk._model.selection import Selection
from nqk._storage import Storage
from nqk.compat._torch_padding import Padding

_HESSIAN_ENTRIES_AT_ONCE = 1 << 29  # Half of each is kept, so they take a gigabyte.
_CALLER = 3
_LARGE, _LARGE_SHARE = 1 << 16, 0.01  # A parameter is large with that many of the weights.
_UNKNOWN = "left as they were, since they are computed or of an unknown layout"
_SHARED = "left as they were, since they share memory with other parameters"
_WITHIN = "given the values of another layer, in whose memory they lie"
# transformers' stacks of matrices that do not say whether they are transposed
_IS_TRANSPOSED = {
    "Llama4TextExperts": True,
    **dict.fromkeys(("JetMoeParallelExperts", "InklingSharedExperts"), False),
    **dict.fromkeys(("MoshiFlexibleLinear", "KyutaiSpeechToTextFlexibleLinear"), False),
}
_ATTENDED = "query", "key", "value"  # MultiheadAttention's first arguments
_ARGUMENTS = {f"{x}_proj_weight": [n] for n, x in enumerate("qkv")} | {"in_proj_weight": [0, 1, 2]}


class _Layer(NamedTuple):
    name: str
    matrix: Any
    """The weight's own memory, with a row for each output. It may be a stack of matrices."""
    modules: dict[str, tuple[Any, Sequence[int]]]
    """By name, those that multiply arguments by it, and the places of these."""


def _matrices(module: Any) -> Iterator[tuple[str, Any]]:
    """Yields a module's weight matrices by name, with None for one that cannot be rounded."""
    kinds = [kind.__name__ for kind in type(module).__mro__]
    own = dict(module.named_parameters(recurse=False))
    if isinstance(module, torch.nn.MultiheadAttention):
        yield from ((name, weight) for name, weight in own.items() if name.endswith("_weight"))
    elif isinstance(module, torch.nn.Linear) or "Conv1D" in kinds:
        weight = own.get("weight")  # It is computed anew for each call if it is pruned or normed.
        # Conv1D is transformers' linear layer, whose weight is transposed.
        yield "weight", weight.T if weight is not None and "Conv1D" in kinds else weight
    elif isinstance(module, torch.nn.RNNBase | torch.nn.RNNCellBase):
        yield from ((name, weight) for name, weight in own.items() if name.startswith("weight_"))
    elif "DbrxExpertGLU" in kinds:
        down = own["w2"].unflatten(0, (module.moe_num_experts, -1)).mT
        yield from (own | {"w2": down}).items()
    else:
        listed = next((_IS_TRANSPOSED[kind] for kind in kinds if kind in _IS_TRANSPOSED), None)
        is_transposed = getattr(module, "is_transposed", listed)
        for name, stack in own.items() if is_transposed is not None else ():
            if stack.ndim == 3:
                yield name, stack.mT if is_transposed else stack


def _view(tensor: Any) -> tuple[Any, ...]:
    """Equal for two tensors only if they are the same elements in the same order."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _span(tensor: Any) -> tuple[int, int]:
    """The addresses of its first byte, and of the one after its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _lies_within(inner: Any, outer: Any) -> bool:
    (start, end), (first, last) = _span(outer), _span(inner)
    is_dense = end - start == outer.nbytes and inner.dtype == outer.dtype
    return bool(is_dense and start <= first and last <= end)


def _layers(root: Any, exclude: Sequence[str]) -> tuple[list[_Layer], dict[str, list[str]]]:
    """The layers to quantize, and by cause the names of the skipped weights to warn of."""
    layers: dict[object, _Layer] = {}
    names, unknown, others, meant_to_stay = [], [], [], set()
    stored = (p for p in root.parameters() if not torch.nn.parameter.is_lazy(p))
    large = min(_LARGE, _LARGE_SHARE * sum(parameter.numel() for parameter in stored))
    for path, module in root.named_modules():
        matrices, own = dict(_matrices(module)), dict(module.named_parameters(recurse=False))
        is_table = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
        for leaf, tensor in (own | matrices).items():
            names.append(name := f"{path}.{leaf}".lstrip("."))
            stays = is_table or Selection((), exclude).reason_to_keep(name)
            if tensor is None or torch.nn.parameter.is_lazy(tensor):
                unknown += [] if stays else [name]
                others += [own[leaf]] if tensor is None and leaf in own else []
            elif stays or leaf not in matrices:
                others.append(tensor)
                meant_to_stay |= {_view(tensor)} if stays else set()
                is_large = sum(size > 1 for size in tensor.shape) > 1 and tensor.numel() >= large
                unknown += [name] if is_large and not (stays or leaf.endswith("bias")) else []
            elif tensor.numel():
                as_floats(tensor[:0], name)  # It refuses other devices and types.
                layer = layers.setdefault(_view(tensor), _Layer(name, tensor.detach(), {}))
                if (leaf == "weight" and tensor.ndim == 2) or leaf in _ARGUMENTS:
                    layer.modules[path] = module, _ARGUMENTS.get(leaf, [0])
    Selection((), exclude).check(names)
    chosen = [layer for view, layer in layers.items() if view not in meant_to_stay]
    shared, within = _overlapping(chosen, [t for t in others if t.is_cpu and t.numel()])
    left = {*shared, *within}
    causes = {_UNKNOWN: unknown, _SHARED: shared, _WITHIN: within}
    return [layer for layer in chosen if layer.name not in left], causes


def _overlapping(layers: Sequence[_Layer], others: Sequence[Any]) -> tuple[list[str], list[str]]:
    """The layers whose rounding would spoil another tensor, and those inside a rounded layer."""
    tensors = [*(layer.matrix for layer in layers), *others]
    starts, ends = np.array([*map(_span, tensors)], np.uint64).reshape(-1, 2).T
    shared: list[int] = []
    within: set[int] = set()
    for index in sorted(range(len(layers)), key=lambda index: -tensors[index].numel()):
        if index in within:
            continue
        own, near = tensors[index], (starts < ends[index]) & (ends > starts[index])
        met = [n for n in np.flatnonzero(near).tolist() if n != index]
        met = [n for n in met if np.shares_memory(as_array(own), as_array(tensors[n]))]
        if all(n < len(layers) and n not in shared and _lies_within(tensors[n], own) for n in met):
            within.update(met)
        else:
            shared.append(index)
    return [layers[n].name for n in shared], [layers[n].name for n in sorted(within)]


def _in_groups(layers: Sequence[_Layer]) -> Iterator[list[_Layer]]:
    group: list[_Layer] = []
    for layer in layers:
        if (
            group
            and sum(one.matrix.shape[-1] ** 2 for one in (*group, layer)) > _HESSIAN_ENTRIES_AT_ONCE
        ):
            yield group
            group = []
        group.append(layer)
    yield group


def _hessians(root: Any, layers: Sequence[_Layer], samples: Sequence[Any]) -> list[nqk.Hessian]:
    def note(hessian: nqk.Hessian, path: str, places: Any, _: Any, given: Any, named: Any) -> None:
        given = *given, *([named[name] for name in _ATTENDED if name in named] or named.values())
        for inputs in {id(given[place]): given[place] for place in places}.values():
            for part in inputs.unbind() if inputs.is_nested else [padding.removed(path, inputs)]:
                hessian.add(part)

    hessians = [nqk.Hessian(layer.matrix.shape[-1]) for layer in layers]
    modes = {module: module.training for module in root.modules()}
    padding = Padding(root)
    hooks = padding.watch() + [
        module.register_forward_pre_hook(partial(note, hessian, path, places), with_kwargs=True)
        for layer, hessian in zip(layers, hessians, strict=True)
        for path, (module, places) in layer.modules.items()
    ]
    try:
        root.eval()
        for sample in samples:
            if isinstance(sample, Mapping):
                root(**sample)
            else:
                root(*sample if isinstance(sample, tuple | list) else [sample])
    except (AttributeError, RuntimeError, TypeError) as error:
        error.add_note(
            "Each of samples must be a batch that the module takes: a tensor, a tuple of arguments"
            " or a mapping of keywords. Tokenize any text first."
        )
        raise
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode
    return hessians


def _rounded(layer: _Layer, storage: Storage, hessian: nqk.Hessian | None) -> Any:
    matrix = layer.matrix.flatten(0, -2)
    try:
        if storage.is_cast:
            result: Any = nqk.cast(matrix, storage.format.name)
            largest_finite_magnitude(nqk.cast(result, matrix.dtype), f"its cast to {storage}")
        elif hessian and hessian.samples:
            solving: Any = {"act_order": True, "search_scales": True, **storage.options()}
            result = nqk.gptq(matrix, hessian, storage.format.name, **solving).tensor
        else:
            result = storage.quantize(matrix)
    except nqk.QuantizationError as error:
        raise nqk.QuantizationError(f"{layer.name}: {error}") from None
    return result


def round_layers(
    root: Any, storage: Storage, samples: Iterable[Any] | None, exclude: Sequence[str]
) -> dict[str, Any]:
    """No weight changes until every layer's result is known."""
    batches = None if samples is None else list(samples)
    if batches is not None and (not batches or isinstance(samples, torch.Tensor | Mapping)):
        raise ValueError("samples must be a list of batches, with at least one")
    if batches and storage.format.name not in GPTQ_FORMATS:
        raise ValueError(f"GPTQ does not serve {storage}, so leave out samples")
    (every, causes), results, unreached = _layers(root, exclude), {}, []
    layers = [layer for layer in every if layer.matrix.shape[-1] % storage.row_multiple == 0]
    if not layers:
        more = "".join(f"; {what}: {names[0]}" for what, names in causes.items() if names)
        advice = "take a format with shorter blocks" if every else "check the module, and exclude"
        raise ValueError(f"the module has no linear layer that {storage} fits{more}; {advice}")
    with torch.no_grad():
        for group in _in_groups(layers):
            hessians: Any = _hessians(root, group, batches) if batches else [None] * len(group)
            for layer, hessian in zip(group, hessians, strict=True):
                results[layer.name] = _rounded(layer, storage, hessian)
                unreached += [layer.name] if hessian and not hessian.samples else []
        for layer in layers:
            result = results[layer.name]
            values = result if storage.is_cast else nqk.dequantize(result, dtype=layer.matrix.dtype)
            layer.matrix.copy_(as_tensor(values, torch).view(layer.matrix.shape))
    unfit = [layer.name for layer in every if layer.name not in results]
    for names, what in (
        (unfit, f"left as they were, since {storage} has blocks of {storage.row_multiple}"),
        *((names, what) for what, names in causes.items()),
        (unreached, "rounded without GPTQ, since no sample was seen to reach them"),
    ):
        if names:
            message = f"{what}: {', '.join(names)}; to leave any with no warning, use exclude"
            warnings.warn(message, nqk.QuantizationWarning, stacklevel=_CALLER)
    return results
