"""Fast, bit-exact quantization kernels for CPUs."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.1.0"

if _TYPE_CHECKING:
    from nqk import scalar as scalar
    from nqk._api.cast import cast as cast
    from nqk._api.concatenate import concatenate as concatenate
    from nqk._api.gptq import gptq as gptq
    from nqk._api.hessian import Hessian as Hessian
    from nqk._api.host_layouts import pack as pack
    from nqk._api.linear import dequantize_linear as dequantize_linear
    from nqk._api.linear import quantize_linear as quantize_linear
    from nqk._api.packing import pack_bits as pack_bits
    from nqk._api.packing import unpack_bits as unpack_bits
    from nqk._api.quantize import dequantize as dequantize
    from nqk._api.quantize import quantize as quantize
    from nqk._api.results import AffineTensor as AffineTensor
    from nqk._api.results import BlockTensor as BlockTensor
    from nqk._api.results import GptqResult as GptqResult
    from nqk._api.rounding import round as round
    from nqk._containers.safetensors.saved import load as load
    from nqk._containers.safetensors.saved import save as save
    from nqk._errors import CheckpointError as CheckpointError
    from nqk._errors import HubUnreachableError as HubUnreachableError
    from nqk._errors import MissingExtraError as MissingExtraError
    from nqk._errors import OptionError as OptionError
    from nqk._errors import QuantizationError as QuantizationError
    from nqk._errors import QuantizationWarning as QuantizationWarning
    from nqk._formats import FORMATS as FORMATS
    from nqk._model.results import FileResult as FileResult
    from nqk._model.results import TensorResult as TensorResult
    from nqk._pipeline.entry import quantize_file as quantize_file
    from nqk._runtime.parallel import get_num_threads as get_num_threads
    from nqk._runtime.parallel import set_num_threads as set_num_threads
    from nqk.compat._patching import patch as patch

# Names load on first use, so that `import nqk` and `nqk --help` do not wait for Numba.
_HOMES = {
    "AffineTensor": "_api.results",
    "BlockTensor": "_api.results",
    "CheckpointError": "_errors",
    "FORMATS": "_formats",
    "FileResult": "_model.results",
    "GptqResult": "_api.results",
    "Hessian": "_api.hessian",
    "HubUnreachableError": "_errors",
    "MissingExtraError": "_errors",
    "OptionError": "_errors",
    "QuantizationError": "_errors",
    "QuantizationWarning": "_errors",
    "TensorResult": "_model.results",
    "cast": "_api.cast",
    "concatenate": "_api.concatenate",
    "dequantize": "_api.quantize",
    "dequantize_linear": "_api.linear",
    "get_num_threads": "_runtime.parallel",
    "gptq": "_api.gptq",
    "load": "_containers.safetensors.saved",
    "pack": "_api.host_layouts",
    "pack_bits": "_api.packing",
    "patch": "compat._patching",
    "quantize": "_api.quantize",
    "quantize_file": "_pipeline.entry",
    "quantize_linear": "_api.linear",
    "round": "_api.rounding",
    "save": "_containers.safetensors.saved",
    "set_num_threads": "_runtime.parallel",
    "unpack_bits": "_api.packing",
}

if not _TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "scalar":
            return _import_module("nqk.scalar")
        if name not in _HOMES:
            raise AttributeError(f"module 'nqk' has no attribute {name!r}")
        import inspect

        value = globals()[name] = getattr(_import_module(f"nqk.{_HOMES[name]}"), name)
        if inspect.isfunction(value):  # Or help() would spell out every type before its first word.
            parameters = inspect.signature(value).parameters.values()
            bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
            vars(value)["__signature__"] = inspect.Signature(bare)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
