"""nqk's functions with torch tensors as their results, which share the kernels' memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack, overload

import nqk
from nqk._api import arrays as _arrays
from nqk._api.blocks import Block
from nqk._api.names import AffineName, BlockName
from nqk._api.quantize import Options
from nqk._api.results import with_arrays as _with_arrays
from nqk._formats import Format as _Format
from nqk._formats import find_format as _find_format
from nqk._storage import Storage as _Storage
from nqk.compat._libraries import import_library as _import_library

_torch: Any = _import_library("torch", "torch")

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

__all__ = [
    "AffineTensor",
    "BlockTensor",
    "cast",
    "dequantize",
    "quantize",
    "round",
    "round_weights",
]


def _tensor(array: Any) -> Any:
    return None if array is None else _arrays.as_tensor(array, _torch)


class _Result:
    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(_with_arrays(self).shape)

    @property
    def nbytes(self) -> int:
        return int(_with_arrays(self).nbytes)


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
    global_scale: float | None = None

    def numpy(self) -> nqk.AffineTensor:
        """The same memory, as arrays.

        >>> quantize(torch.ones(2, 4), "int4:row").numpy()
        AffineTensor(int4, shape=(2, 4), block=(1, 4))
        """
        codes, scale, zeros = map(_arrays.as_array, (self.codes, self.scale, self.zero_point))
        if self.format.startswith(("float4", "float6")):
            codes, zeros = codes.view(self.format), zeros.view(self.format)
        rest = self.format, self.block, self.group_index, self.global_scale
        return nqk.AffineTensor(codes, scale, zeros, *rest)


@dataclass(frozen=True, eq=False)
class BlockTensor(_Result):
    """`nqk.BlockTensor` with a tensor of bytes.

    >>> quantize(torch.ones(2, 32), "q8_0").data.shape
    torch.Size([2, 34])
    """

    data: Tensor
    format: str

    def numpy(self) -> nqk.BlockTensor:
        """The same memory, as an array.

        >>> quantize(torch.ones(2, 32), "q8_0").numpy()
        BlockTensor(q8_0, shape=(2, 32))
        """
        return nqk.BlockTensor(self.data, self.format)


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
    known = [name for name in nqk.FORMATS if "float" in name and hasattr(_torch, name)]
    name = _find_format(dtype, _Format, "dtype", known).name
    return _tensor(nqk.cast(x, name, rounding=rounding, saturate=saturate, seed=seed, out=out))


def round(
    x: Tensor, mode: str = "half_even", *, seed: int | None = None, out: Tensor | None = None
) -> Tensor:
    """`nqk.round`.

    >>> round(torch.tensor([0.5, -2.5], dtype=torch.bfloat16), "half_away")
    tensor([ 1., -3.], dtype=torch.bfloat16)
    """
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
    q = nqk.quantize(x, format, block=block, **options)
    if isinstance(q, nqk.BlockTensor):
        return BlockTensor(_tensor(q.data), q.format)
    codes, scale, zeros = map(_tensor, (q.codes, q.scale, q.zero_point))
    return AffineTensor(codes, scale, zeros, q.format, q.block, None, q.global_scale)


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
    return _tensor(nqk.dequantize(_with_arrays(q), dtype=dtype, out=out))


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
    from nqk.compat._torch_layers import round_layers

    if not isinstance(module, _torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    storage = _Storage.parse(format, "float32", block)
    return round_layers(
        module, storage, samples, [exclude] if isinstance(exclude, str) else [*exclude]
    )
