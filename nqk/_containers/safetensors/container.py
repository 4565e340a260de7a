"""Plans a safetensors output: a cast of any checkpoint, or a compressed-tensors one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nqk._containers.safetensors import config as configs
from nqk._containers.safetensors import model_types as known
from nqk._containers.safetensors.completeness import check_checkpoint
from nqk._containers.safetensors.loader_names import as_loaders_name_them
from nqk._containers.safetensors.model import Checkpoint, Config
from nqk._containers.safetensors.model_types import is_block_layer
from nqk._containers.safetensors.names import (
    ADAPTER_CONFIG,
    ADAPTER_STEM,
    CONFIG,
    NUMBERED,
    PICKLE_SUFFIXES,
    SENTENCE_MODULES,
)
from nqk._containers.safetensors.writer import lay_out_file, lay_out_folder
from nqk._errors import CheckpointError, OptionError, whole_number
from nqk._formats import COMPRESSED_MINIFLOATS, FORMATS, MICROSCALED, ROW, with_options
from nqk._model.completeness import EMBEDDING
from nqk._model.destination import is_spelled_as_folder
from nqk._model.plan import EXCLUDED, Plan, Request, Step, check_some_quantized, targets_of
from nqk._model.tensors import StoredTensor
from nqk._patterns import matches
from nqk._storage import CASTS, FLOAT8, Storage

LONGEST_ROW = 1 << 20  # Zero points are packed eight rows at a time, and those must fit a slab.

_DEFAULT_BLOCKS = {"int4": 32, "int8": ROW, FLOAT8: ROW}
_ON_GPUS = {"mxfp4": "fp4:e8m0", "nvfp4": "fp4:fp8"}  # Elsewhere, these name ggml's layouts.
# Not every suffix, since folders have names such as Qwen2.5-0.5B and model.int4.
_OTHER_FILES = (
    *PICKLE_SUFFIXES,
    *(".safetensor", ".sft", ".st", ".ggml", ".onnx", ".npy", ".npz", ".h5", ".hdf5", ".keras"),
    *(".msgpack", ".pb", ".tflite", ".mlmodel", ".json", ".zip", ".tar", ".gz", ".tgz"),
)
_SCALE = re.compile("scale|absmax|quant_map")
_FLOAT_EXPERTS = "stacked experts, which transformers loads only as floats; GGUF quantizes them"
_FEW = 0.1  # of a model's weights


def plan_checkpoint(model: Checkpoint, request: Request) -> Plan:
    storage = _choose_storage(request)
    to_folder = _is_folder(request.destination, storage)
    old = _read_configs(model, storage, to_folder=to_folder)  # before any header is fetched
    if not (stored := model.tensors):
        raise CheckpointError(f"{request.source} holds no tensors")
    if not storage.is_cast:
        model_type = old[""]["model_type"]
        if request.symmetric is None and storage.is_integer and model_type in known.MIXTURES:
            storage = replace(storage, symmetric=True)
        configs.check_experts(old[""], storage)
        model = as_loaders_name_them(model, model_type, request.exclude)
    request.check_patterns([tensor.name for tensor in (*stored, *model.tensors)])
    steps, new, notes = [], {}, list(model.notes)
    for part, chosen in model.parts.items():
        tensors, config = model.tensors_of(part), old.get(part)
        if config is not None and ADAPTER_STEM not in chosen[0]:
            names = [tensor.name.removeprefix(part) for tensor in tensors]
            check_checkpoint(model.folder.describe(part or model.named or ""), names, config)
        choose = _cast_steps if storage.is_cast else _quantized_steps
        steps += (some := list(choose(tensors, storage, config or {}, request)))
        if config is not None and storage.is_cast:
            new[part], more = configs.after_cast(config, storage, some)
            notes += more
        elif config is not None:
            _check_loadable(some)
            is_wrapped = any(map(model.folder.has, (SENTENCE_MODULES, ADAPTER_CONFIG)))
            new[part], more = configs.after_quantizing(config, storage, some, is_wrapped)
            notes += more
    companions = model.companions(request.destination) if to_folder or not model.named else None
    if to_folder and companions:
        blueprint = lay_out_folder(model, targets_of(steps), new, companions.files)
        notes += companions.notes()
    else:
        blueprint = lay_out_file(model, targets_of(steps))
        if companions and (others := companions.names):
            notes.append(f"Left out, since one file holds only tensors: {', '.join(others)}.")
    return Plan(model, str(storage), steps, blueprint, notes)


def _choose_storage(request: Request) -> Storage:
    request.refuse_gguf_options()
    spelled = _ON_GPUS.get(request.format.lower(), request.format)
    try:
        name, block, symmetric, scales = with_options(
            spelled, request.block, bool(request.symmetric), None
        )
    except ValueError as error:
        raise OptionError(str(error)) from None
    if symmetric and request.symmetric is False:
        raise OptionError(f"--no-symmetric contradicts the format {request.format}")
    name = name.removeprefix("u")  # The loader's integers are signed, on the same grid.
    if not (
        (name, scales) in COMPRESSED_MINIFLOATS if scales else name in (*CASTS, *_DEFAULT_BLOCKS)
    ):
        raise OptionError(
            f"safetensors cannot be written as {request.format!r}; choose from int4, int8, float8,"
            f" mxfp8, mxfp6, mxfp4, nvfp4, {', '.join(CASTS)} (presets such as Q4_K_M need a"
            " destination that ends in .gguf)"
        )
    if (request.calibration or request.search_scales) and not name.startswith("int"):
        option = "--calibrate" if request.calibration else "--search-scales"
        raise OptionError(f"{option} does not apply to {name}; it takes int4 or int8")
    if name in CASTS:
        if block is not None or symmetric:
            option = "--symmetric" if symmetric else "--block"
            raise OptionError(f"{option} does not apply to {name}, which is a cast with no scales")
        return Storage(FORMATS[name])
    if scales:
        if block not in (None, usual := MICROSCALED[scales].block):
            raise OptionError(f"loaders take {request.format} only in blocks of {usual}")
        return Storage(FORMATS[name], usual, scale_dtype=scales)
    block = _DEFAULT_BLOCKS[name] if block is None else whole_number(block, "block")
    if block < 1 and block != ROW:
        raise OptionError(f"block must be positive, or {ROW} for whole rows, not {block}")
    # The servers' kernels take zero points only with 4 bits.
    symmetric = name != FLOAT8 and (symmetric or (name == "int8" and request.symmetric is None))
    return Storage(FORMATS[name], block, symmetric, searches=bool(request.search_scales))


def _is_folder(name: str, storage: Storage) -> bool:
    if is_spelled_as_folder(name):
        return True
    suffix = Path(name).suffix.lower()
    if suffix == ".safetensors" and not storage.is_cast:
        raise OptionError(
            f"{name}: {storage.format.name} needs a config.json beside it, so name a folder"
        )
    if suffix in _OTHER_FILES and not Path(name).is_dir():
        advice = "end the name in .safetensors for one file, or" if storage.is_cast else "end it"
        source = " from safetensors" * (suffix == ".onnx")
        raise OptionError(
            f"{name}: nqk writes no {suffix} file{source}; {advice} in / for a folder"
        )
    return suffix != ".safetensors"


def _read_configs(model: Checkpoint, storage: Storage, *, to_folder: bool) -> dict[str, Config]:
    """Each part's config, if it has one. A file that is cast to a file has none."""
    folder = model.folder
    if set(model.parts) != {""} and not (storage.is_cast and to_folder):
        raise CheckpointError(
            f"{folder.describe()} is a pipeline of several models, which can only be cast to a"
            f" folder; for anything else, {folder.advice(max(model.parts))}"
        )
    if model.named and not to_folder:
        return {}
    found = {part: config for part in model.parts if (config := model.config(part)) is not None}
    for part, config in found.items() if to_folder else ():
        config.pop("transformers_weights", None)  # The output's have the usual name.
        configs.check_unquantized(config, folder.describe(part + CONFIG))
    if not storage.is_cast:
        configs.check_loadable(found.get(""), folder.describe(CONFIG))
    if found and (shard := NUMBERED.match(model.named or "")) and int(shard["count"]) > 1:
        raise CheckpointError(
            f"{model.path} is one shard of {int(shard['count'])}, not a whole model;"
            " name its folder"
        )
    return found


def _cast_steps(
    tensors: Sequence[StoredTensor], storage: Storage, config: Config, request: Request
) -> Iterator[Step]:
    format, floats = storage.format.name, [t for t in tensors if t.type.is_float]
    wide = sum(tensor.size for tensor in floats if tensor.type.block_bytes > 2)
    wide_share = wide / (sum(tensor.size for tensor in floats) or 1)
    inner = (value for value in (config, *config.values()) if isinstance(value, dict))
    patterns = [p for some in inner for p in known.wide_patterns(some.get("model_type"), format)]
    coded = {t.name.rpartition(".")[0] for t in tensors if not t.type.is_float and t.size > 1}

    def reason_to_keep(tensor: StoredTensor) -> str | None:
        if matches(tensor.name, request.exclude):
            return EXCLUDED
        if tensor.type.label == format:
            return f"already {format}"
        if format == "float32" or matches(tensor.name, request.include):
            return None
        layer, _, leaf = tensor.name.rpartition(".")
        if layer in coded and _SCALE.search(leaf):
            return "a quantized matrix's scales, kept unless --include names them"
        is_vector = sum(length > 1 for length in tensor.shape) < 2
        stands_out = wide_share < (0.5 if is_vector or known.ROUTER.search(tensor.name) else _FEW)
        if tensor.type.block_bytes > 2 and (stands_out or matches(tensor.name, patterns)):
            return "wider than the rest on purpose, and kept so unless --include names it"
        return None

    for tensor in tensors:
        reason = tensor.reason_to_leave or reason_to_keep(tensor)
        yield Step(tensor, None if reason else storage, reason, allows_infinity=True)


def _quantized_steps(
    tensors: Sequence[StoredTensor], storage: Storage, config: Config, request: Request
) -> Iterator[Step]:
    by_name = {tensor.name: tensor for tensor in tensors}
    for tensor in tensors:
        is_stack = len(tensor.shape) > 2 and known.EXPERTS.search(tensor.name)
        if config["model_type"] in known.FLOAT_EXPERTS and is_stack:
            yield Step(tensor, None, _FLOAT_EXPERTS, allows_infinity=True)
        elif reason := tensor.reason_to_leave or _reason_not_to_quantize(tensor, storage, request):
            yield Step(tensor, None, reason, allows_infinity=True)
        elif storage.is_microscaled:
            # Servers join some layers, and keep only one global scale for them.
            names = configs.joined_with(tensor.name) if storage.has_global_scale else ()
            yield Step(tensor, storage, peers=tuple(by_name[n] for n in names if n in by_name))
        else:
            yield Step(tensor, replace(storage, scale_dtype=configs.scale_dtype(config, tensor)))


def _reason_not_to_quantize(tensor: StoredTensor, storage: Storage, request: Request) -> str | None:
    name, shape = tensor.name, tensor.shape
    if matches(name, request.exclude):
        return EXCLUDED
    if len(shape) < 2:
        return "a norm, a bias or another vector"
    if known.ROUTER.search(name):
        return "a router, which transformers does not load as a linear layer"
    if len(shape) > 2 or not name.endswith(".weight"):
        return "not a linear layer's weight, so no loader would restore it"
    if not matches(name, request.include) and (kind := _kind_to_keep(name)):
        return f"{kind}, kept unless --include names it"
    if shape[1] > LONGEST_ROW:
        return f"rows are over {LONGEST_ROW:,} long"
    if storage.block and storage.block != ROW and shape[1] % storage.block:
        advice = "" if storage.is_microscaled else "; try --block"
        return f"rows are not a multiple of {storage.block} long, as loaders need{advice}"
    return None


def _kind_to_keep(name: str) -> str | None:
    kinds = (
        (known.BESIDE_THE_LANGUAGE_MODEL, "not of the language model"),
        (known.DELTA_GATE, "a gate with too few rows for the servers' kernels"),
        (EMBEDDING, "an embedding"),
    )
    if kind := next((kind for pattern, kind in kinds if pattern.search(name)), None):
        return kind
    if is_block_layer(name):
        return None
    return "the output head" if known.HEAD.search(name) else "a matrix outside the model's blocks"


def _check_loadable(steps: Sequence[Step]) -> None:
    check_some_quantized(steps)
    kept = (step for step in steps if step.reason and len(step.tensor.shape) < 3)
    for step in (s for s in kept if ".experts." in s.tensor.name and is_block_layer(s.tensor.name)):
        raise CheckpointError(
            "transformers loads a quantized model only if all its experts are quantized, and"
            f" {step.tensor.name} would not be: {step.reason}"
        )
