"""nqk's functions with torch tensors as their results, which share the kernels' memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

import nqk
from nqk._api import arrays as _arrays
from nqk._api.blocks import Block
from nqk._api.names import AffineName, BlockName
from nqk._api.quantize import Options
from nqk._api.results import Rows
from nqk._api.results import with_arrays as _with_arrays
from nqk._storage import Storage as _Storage
from nqk.compat._libraries import import_library as _import_library

_torch: Any = _import_library("torch", "torch")
if not hasattr(_torch.library, "custom_op"):
    raise ImportError(
        f"nqk.compat.torch needs torch 2.4 or later, not {_torch.__version__}; upgrade it"
    )

from nqk.compat import _torch_operators as _operators  # noqa: E402  It needs torch.

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

__all__ = [
    "AffineTensor",
    "BlockTensor",
    "cast",
    "dequantize",
    "fake_quantize",
    "quantize",
    "round",
    "round_weights",
]


def _tensor(array: Any) -> Any:
    return None if array is None else _arrays.as_tensor(array, _torch)


def _graphs() -> Any:
    """Loaded late, since it imports torch's compiler."""
    from nqk.compat import _torch_graphs

    return _torch_graphs


def _outside_graphs(function: Any) -> Any:
    """torch.compile must not trace into Numba."""
    return _torch.compiler.disable(function) if _torch.compiler.is_compiling() else function


def _with_tensors(q: nqk.AffineTensor | nqk.BlockTensor) -> Any:
    if isinstance(q, nqk.BlockTensor):
        return BlockTensor(_tensor(q.data), q.format)
    codes, scale, zeros, index = map(_tensor, (q.codes, q.scale, q.zero_point, q.group_index))
    return AffineTensor(codes, scale, zeros, q.format, q.block, index, q.global_scale)


class _Result:
    __iter__ = None

    @property
    def nbytes(self) -> int:
        return int(_outside_graphs(lambda: _with_arrays(self).nbytes)())

    def __getitem__(self, rows: Rows) -> Self:
        some: Self = _outside_graphs(lambda: _with_tensors(_with_arrays(self)[rows]))()
        return some


@dataclass(frozen=True, eq=False)
class AffineTensor(_Result):
    """`nqk.AffineTensor` with tensors. torch has no 4- or 6-bit floats, so those codes are uint8.

    >>> quantize(torch.ones(2, 4), "fp8:row").codes.dtype
    torch.float8_e4m3fn
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    format: str
    block: tuple[int, ...]
    group_index: Tensor | None = None
    global_scale: float | Tensor | None = None
    """A tensor, if it was computed under torch.compile."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def numpy(self) -> nqk.AffineTensor:
        """The same memory, as arrays.

        >>> quantize(torch.ones(2, 4), "int4:row").numpy()
        AffineTensor(int4, shape=(2, 4), block=(1, 4))
        """
        arrays = self.codes, self.scale, self.zero_point
        rest = self.format, self.block, self.group_index, self.global_scale
        q: nqk.AffineTensor = _outside_graphs(_operators.affine_result)(*arrays, *rest)
        return q


@dataclass(frozen=True, eq=False)
class BlockTensor(_Result):
    """`nqk.BlockTensor` with a tensor of bytes.

    >>> quantize(torch.ones(2, 32), "q8_0").data.shape
    torch.Size([2, 34])
    """

    data: Tensor
    format: str

    @property
    def shape(self) -> tuple[int, ...]:
        if _torch.compiler.is_compiling():
            return tuple(_graphs().restored_shape(self.data, self.format))
        return self.numpy().shape

    def numpy(self) -> nqk.BlockTensor:
        """The same memory, as an array.

        >>> quantize(torch.ones(2, 32), "q8_0").numpy()
        BlockTensor(q8_0, shape=(2, 32))
        """
        q: nqk.BlockTensor = _outside_graphs(nqk.BlockTensor)(self.data, self.format)
        return q


def cast(
    x: Tensor,
    dtype: Any,
    *,
    rounding: str = "half_even",
    saturate: bool = False,
    seed: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`nqk.cast`, to any float type that torch has.

    >>> cast(torch.tensor([1.0, 1000.0]), "fp8", saturate=True).float()
    tensor([  1., 448.])
    """
    if _torch.compiler.is_compiling():
        return _graphs().cast(x, dtype, rounding, saturate, seed, out)
    name = _operators.float_name(dtype)
    return _tensor(nqk.cast(x, name, rounding=rounding, saturate=saturate, seed=seed, out=out))


def round(
    x: Tensor, mode: str = "half_even", *, seed: int | None = None, out: Tensor | None = None
) -> Tensor:
    """`nqk.round`.

    >>> round(torch.tensor([0.5, -2.5], dtype=torch.bfloat16), "half_away")
    tensor([ 1., -3.], dtype=torch.bfloat16)
    """
    if _torch.compiler.is_compiling():
        return _graphs().round(x, mode, seed, out)
    return _tensor(nqk.round(x, mode, seed=seed, out=out))


@overload
def quantize(
    x: Tensor, format: AffineName, *, block: Block = None, **options: Unpack[Options]
) -> AffineTensor: ...
@overload
def quantize(
    x: Tensor, format: BlockName, *, block: None = None, **options: Unpack[Options]
) -> BlockTensor: ...
@overload
def quantize(
    x: Tensor, format: str, *, block: Block = None, **options: Unpack[Options]
) -> AffineTensor | BlockTensor: ...
def quantize(
    x: Tensor, format: str, *, block: Block = None, **options: Unpack[Options]
) -> AffineTensor | BlockTensor:
    """`nqk.quantize`, with the same options.

    >>> quantize(torch.tensor([0.0, 1.0, 15.0]), "uint4").codes
    tensor([ 0,  1, 15], dtype=torch.uint8)
    """
    if _torch.compiler.is_compiling():
        fields = _graphs().quantize(x, format, block=block, **options)
        return BlockTensor(*fields) if len(fields) == 2 else AffineTensor(*fields)
    if isinstance(given := options.get("global_scale"), _torch.Tensor):
        options["global_scale"] = float(given)
    q: AffineTensor | BlockTensor = _with_tensors(nqk.quantize(x, format, block=block, **options))
    return q


def dequantize(
    q: AffineTensor | BlockTensor | nqk.AffineTensor | nqk.BlockTensor,
    *,
    dtype: Any = "float32",
    out: Tensor | None = None,
) -> Tensor:
    """`nqk.dequantize`, of a result with tensors or with arrays.

    >>> dequantize(quantize(torch.tensor([0.0, 1.0, 15.0]), "uint4"), dtype=torch.bfloat16)
    tensor([ 0.,  1., 15.], dtype=torch.bfloat16)
    """
    if _torch.compiler.is_compiling():
        return _graphs().dequantize(q, dtype, out)
    return _tensor(nqk.dequantize(q, dtype=dtype, out=out))  # type: ignore[arg-type]


def fake_quantize(
    tensor: Tensor, format: str, *, block: Block = None, **options: Unpack[Options]
) -> Tensor:
    """The values that `tensor` has in `format`, in its own dtype, for quantization-aware training.

    The options are those of `quantize`. A float format of 16 bits or more is a cast and back. The
    gradient passes unchanged, as in the straight-through estimator.

    >>> x = torch.tensor([0.0, 1.2, 15.0], requires_grad=True)
    >>> y = fake_quantize(x, "uint4")
    >>> y.tolist(), torch.autograd.grad(y.sum(), x)
    ([0.0, 1.0, 15.0], (tensor([1., 1., 1.]),))
    """
    if not isinstance(tensor, _torch.Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}")
    return _graphs().fake_quantize(tensor, format, block=block, **options)


def round_weights(
    module: Module,
    format: str,
    samples: Iterable[Any] | None = None,
    *,
    block: int | str | None = None,
    exclude: str | Iterable[str] = (),
) -> dict[str, Any]:
    """Give each linear layer of `module`, in place, the values that it would have in `format`.

    `format` is spelled as for `nqk report`, so blocks are 32 long unless it or `block` says
    otherwise. With `samples`, layers are solved by GPTQ. Each is a batch for `module`: a tensor, a
    tuple of arguments or a mapping of keywords. Tokens that its attention mask marks as padding are
    not counted. `exclude` holds patterns of names to leave alone. Returns each weight's result by
    name, and warns of large parameters that it cannot round. After an error, no weight has changed.

    >>> layer = torch.nn.Linear(64, 8)
    >>> round_weights(layer, "int4:32", [torch.randn(100, 64)])
    {'weight': AffineTensor(int4, shape=(8, 64), block=(1, 32))}
    """
    if _torch.compiler.is_compiling():
        arguments = module, format, samples
        return dict(_outside_graphs(round_weights)(*arguments, block=block, exclude=exclude))
    from nqk.compat._torch_layers import round_layers

    if not isinstance(module, _torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    storage = _Storage.parse(format, "float32", block)
    return round_layers(
        module, storage, samples, [exclude] if isinstance(exclude, str) else [*exclude]
    )
