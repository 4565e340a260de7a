"""safetensors as a container: a cast of any checkpoint, or a compressed-tensors checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nqk._containers.safetensors import choice, model_types
from nqk._containers.safetensors import config as configs
from nqk._containers.safetensors.completeness import check_checkpoint, check_contents
from nqk._containers.safetensors.loader_names import as_loaders_name_them
from nqk._containers.safetensors.model import Checkpoint, Config
from nqk._containers.safetensors.names import (
    ADAPTER_CONFIG,
    ADAPTER_STEM,
    CONFIG,
    NUMBERED,
    SENTENCE_MODULES,
)
from nqk._containers.safetensors.writer import lay_out_file, lay_out_folder
from nqk._errors import CheckpointError, OptionError, keyword, whole_number
from nqk._formats import COMPRESSED_MINIFLOATS, FORMATS, MICROSCALED, ROW, with_options
from nqk._model.container import Container
from nqk._model.folders import Folder
from nqk._model.options import GroupOptions
from nqk._model.plan import Plan, Step, targets_of
from nqk._model.request import Request
from nqk._storage import CASTS, FLOAT8, Storage

_DEFAULT_BLOCKS = {"int4": 32, "int8": ROW, FLOAT8: ROW}
_NOT_GGMLS = {"mxfp4": "ocp_mxfp4", "nvfp4": "nvidia_nvfp4"}
_QUANTIZED = "int4, int8, float8, mxfp8, mxfp6, mxfp4, nvfp4"


class Safetensors(Container):
    name, suffix, writes_folders, options = "safetensors", ".safetensors", True, GroupOptions
    formats = (
        f"{', '.join(CASTS)}, which cast any checkpoint; and {_QUANTIZED}, which write a"
        " compressed-tensors checkpoint of these model types:"
        f" {', '.join(sorted(model_types.MODEL_TYPES))}."
    )
    model: Checkpoint

    @staticmethod
    def open(path: Path) -> Checkpoint:
        if path.is_dir():
            return Checkpoint(Folder(path))
        return Checkpoint(Folder(path.parent), path.name)

    def __init__(self, model: Checkpoint, request: Request) -> None:
        storage = _choose_storage(request)
        if not (request.is_folder or storage.is_cast):
            raise OptionError(
                f"{request.destination}: {storage.format.name} needs a config.json beside it, so"
                " name a folder"
            )
        # These come before any header is fetched.
        self._configs = _read_configs(model, storage, to_folder=request.is_folder)
        if not (stored := model.tensors):
            raise CheckpointError(f"{request.source} holds no tensors; name the model's weights")
        if not storage.is_cast:
            model_type = self._configs[""]["model_type"]
            if request.options.symmetric is None and model_type in model_types.MIXTURES:
                storage = replace(storage, symmetric=storage.is_integer)
            configs.check_experts(self._configs[""], storage)
            check_contents(model, model_type)
            model = as_loaders_name_them(model, model_type, request.exclude)
        request.selection.check([tensor.name for tensor in (*stored, *model.tensors)])
        super().__init__(model, request)
        self._storage = storage

    def candidates(self) -> list[list[Step]]:
        model, steps = self.model, list[Step]()
        choose = choice.cast_steps if self._storage.is_cast else choice.quantized_steps
        for part, files in model.parts.items():
            tensors, config = model.tensors_of(part), self._configs.get(part)
            if config is not None and ADAPTER_STEM not in files[0]:
                names = [tensor.name.removeprefix(part) for tensor in tensors]
                check_checkpoint(model.folder.describe(part or model.named or ""), names, config)
            steps += choose(tensors, self._storage, config or {}, self.request.selection)
        return [[step] for step in steps]

    def lay_out(self, steps: Sequence[Step]) -> Plan:
        model, request, storage = self.model, self.request, self._storage
        new, notes = {}, list(model.notes)
        for part, config in self._configs.items():
            if storage.is_cast:
                tensors = (t for t in model.tensors_of(part) if not t.reason_to_leave)
                kept = [t for t in tensors if request.selection.reason_to_keep(t.name)]
                new[part], more = configs.after_cast(config, storage, kept)
            else:
                choice.check_loadable(steps)
                is_wrapped = any(map(model.folder.has, (SENTENCE_MODULES, ADAPTER_CONFIG)))
                new[part], more = configs.after_quantizing(config, storage, steps, is_wrapped)
            notes += more
        if request.is_folder:
            companions = model.companions(request.destination)
            blueprint = lay_out_folder(model, targets_of(steps), new, companions.files)
            notes += companions.notes()
        else:
            blueprint = lay_out_file(model, targets_of(steps))
            if not model.named and (others := model.companions(request.destination).names):
                notes.append(f"Left out, since one file holds only tensors: {', '.join(others)}.")
        return Plan(model, str(storage), steps, blueprint, notes)


def _choose_storage(request: Request) -> Storage:
    options: GroupOptions = request.options
    spelled = _NOT_GGMLS.get(request.format.lower(), request.format)
    try:
        name, block, symmetric, scales = with_options(
            spelled, options.block, bool(options.symmetric), None
        )
    except ValueError as error:
        raise OptionError(str(error)) from None
    if symmetric and options.symmetric is False:
        raise OptionError(f"{keyword('symmetric', False)} contradicts the format {request.format}")
    name = name.removeprefix("u")  # The loader's integers are signed, on the same grid.
    if not (
        (name, scales) in COMPRESSED_MINIFLOATS if scales else name in (*CASTS, *_DEFAULT_BLOCKS)
    ):
        raise OptionError(
            f"safetensors cannot be written as {request.format!r}; choose from {_QUANTIZED},"
            f" {', '.join(CASTS)} (presets such as Q4_K_M need a name that ends in .gguf or /)"
        )
    if (request.is_calibrated or options.search_scales) and not name.startswith("int"):
        option = keyword("calibrate" if request.is_calibrated else "search_scales")
        raise OptionError(f"{option} does not apply to {name}; it takes int4 or int8")
    if name in CASTS:
        if block is not None or symmetric:
            option = keyword("symmetric" if symmetric else "block")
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
    symmetric = name != FLOAT8 and (symmetric or (name == "int8" and options.symmetric is None))
    return Storage(FORMATS[name], block, symmetric, searches=bool(options.search_scales))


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
