"""Rounds the linear layers of a torch module in place."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import nqk
from nqk._api.arrays import as_floats, as_tensor
from nqk._api.gptq import GPTQ_FORMATS
from nqk._api.values import largest_finite_magnitude
from nqk._patterns import matches, unmatched
from nqk._storage import Storage

_HESSIAN_ENTRIES_AT_ONCE = 1 << 29  # Half of each is kept, so they take a gigabyte.
_CALLER = 3


class _Layer(NamedTuple):
    name: str
    matrix: Any
    """The weight's own memory, with a row for each output."""
    modules: list[Any]
    """Those that multiply their input by it."""


def _matrices(module: Any) -> Iterator[tuple[str, Any]]:
    """None stands for one that cannot be rounded in place."""
    kinds = [kind.__name__ for kind in type(module).__mro__]
    own = dict(module.named_parameters(recurse=False))
    if isinstance(module, torch.nn.MultiheadAttention):
        yield from ((name, weight) for name, weight in own.items() if name.endswith("_weight"))
    elif isinstance(module, torch.nn.Linear) or "Conv1D" in kinds:
        weight = own.get("weight")  # It is computed anew for each call if it is pruned or normed.
        # Conv1D is transformers' linear layer, whose weight is transposed.
        yield "weight", weight.T if weight is not None and "Conv1D" in kinds else weight
    elif "Expert" in kinds[0]:
        is_known = hasattr(module, "_apply_gate") and not getattr(module, "is_transposed", False)
        for name, stack in ((name, stack) for name, stack in own.items() if stack.ndim == 3):
            yield name, stack.flatten(0, 1) if is_known and stack.is_contiguous() else None


def _layers(root: Any, exclude: Sequence[str]) -> tuple[list[_Layer], list[str]]:
    """Without a head that is also the embedding. Then the names of those that are out of reach."""
    tables = {m.weight.data_ptr() for m in root.modules() if isinstance(m, torch.nn.Embedding)}
    layers: dict[int, _Layer] = {}
    left_out, names, unreachable = set(tables), [], []
    for path, module in root.named_modules():
        for leaf, matrix in _matrices(module):
            names.append(name := f"{path}.{leaf}".lstrip("."))
            if matches(name, exclude):
                left_out |= set() if matrix is None else {matrix.data_ptr()}
            elif matrix is None:
                unreachable.append(name)
            elif matrix.numel():
                as_floats(matrix[:0], name)  # It refuses other devices and types.
                layer = layers.setdefault(matrix.data_ptr(), _Layer(name, matrix.detach(), []))
                layer.modules.extend([module] if leaf == "weight" else [])
    for pattern in unmatched(exclude, names):
        raise ValueError(f"exclude={pattern!r} matches no linear layer's weight")
    return [layer for key, layer in layers.items() if key not in left_out], unreachable


def _in_groups(layers: Sequence[_Layer]) -> Iterator[list[_Layer]]:
    group: list[_Layer] = []
    for layer in layers:
        if (
            group
            and sum(one.matrix.shape[1] ** 2 for one in (*group, layer)) > _HESSIAN_ENTRIES_AT_ONCE
        ):
            yield group
            group = []
        group.append(layer)
    yield group


def _hessians(root: Any, layers: Sequence[_Layer], samples: Sequence[Any]) -> list[nqk.Hessian]:
    def note(hessian: nqk.Hessian, _: Any, given: Any, named: Any) -> None:
        inputs = (*given, *named.values())[0]
        for part in inputs.unbind() if inputs.is_nested else [inputs]:
            hessian.add(part)

    hessians = [nqk.Hessian(layer.matrix.shape[1]) for layer in layers]
    modes = {module: module.training for module in root.modules()}
    hooks = [
        module.register_forward_pre_hook(partial(note, hessian), with_kwargs=True)
        for layer, hessian in zip(layers, hessians, strict=True)
        for module in layer.modules
    ]
    try:
        root.eval()
        for sample in samples:
            if isinstance(sample, Mapping):
                root(**sample)
            else:
                root(*sample if isinstance(sample, tuple | list) else [sample])
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode
    return hessians


def _rounded(layer: _Layer, storage: Storage, hessian: nqk.Hessian | None) -> Any:
    try:
        if storage.is_cast:
            result: Any = nqk.cast(layer.matrix, storage.format.name)
            largest_finite_magnitude(nqk.cast(result, layer.matrix.dtype), f"its cast to {storage}")
        elif hessian and hessian.samples:
            solving: Any = {"act_order": True, "search_scales": True, **storage.options()}
            result = nqk.gptq(layer.matrix, hessian, storage.format.name, **solving).tensor
        else:
            result = storage.quantize(layer.matrix)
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
    (every, unreachable), results, unreached = _layers(root, exclude), {}, []
    layers = [layer for layer in every if layer.matrix.shape[1] % storage.row_multiple == 0]
    if not layers:
        raise ValueError(f"the module has no linear layer that {storage} fits")
    with torch.no_grad():
        for group in _in_groups(layers):
            hessians: Any = _hessians(root, group, batches) if batches else [None] * len(group)
            for layer, hessian in zip(group, hessians, strict=True):
                results[layer.name] = _rounded(layer, storage, hessian)
                unreached += [layer.name] if hessian and not hessian.samples else []
        for layer in layers:
            result = results[layer.name]
            values = result if storage.is_cast else nqk.dequantize(result, dtype=layer.matrix.dtype)
            layer.matrix.copy_(as_tensor(values, torch))
    unfit = [layer.name for layer in every if layer.name not in results]
    for names, what in (
        (unfit, f"left as they were, since {storage} has blocks of {storage.row_multiple}"),
        (unreachable, "left as they were, since they are computed or of an unknown layout"),
        (unreached, "rounded without GPTQ, since no sample was seen to reach them"),
    ):
        if names:
            warnings.warn(
                f"{what}: {', '.join(names)}", nqk.QuantizationWarning, stacklevel=_CALLER
            )
    return results
