"""A folder as the destination of an ONNX model, which Optimum and transformers.js load as it is."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, cast

from nqk._containers.onnx.container import Onnx
from nqk._containers.onnx_folders.model import Export
from nqk._containers.onnx_folders.names import (
    SUBFOLDER,
    graph_of,
    home_of,
    inner_of,
    is_part,
    listed,
    onnx_files,
)
from nqk._containers.safetensors.companions import Companions, find_companions
from nqk._containers.safetensors.names import CONFIG, base_of, is_companion
from nqk._containers.safetensors.writer import config_file, reason_not_to_replace
from nqk._errors import CheckpointError, OptionError, config_error, keyword
from nqk._model.blueprint import Blueprint
from nqk._model.plan import Plan, Step, check_some_quantized, targets_of
from nqk._model.reading import read_json
from nqk._model.request import Request
from nqk._model.selection import matches
from nqk._model.tensors import Model

_ENDINGS = {"q8": "_quantized", "q4": "_q4", "q4f16": "_q4f16", "fp16": "_fp16"}
"""What a file's name ends in, for each of transformers.js's `dtype`s."""
_FOR_JS = "transformers.js_config"


class OnnxFolder(Onnx):
    """It plans the model's first graph itself, and has a container for each other one."""

    @classmethod
    def view(cls, source: Model, request: Request) -> Model:
        return source if isinstance(source, Export) else Export.around(cast(Any, source))

    def __init__(self, model: Any, request: Request) -> None:
        self._export: Export = model
        folder, names = self._export.folder, self._export.names
        if (home := home_of(folder, names[0])) is None:
            raise CheckpointError(
                f"{folder.describe(names[0])} has no {CONFIG} with it, which the loaders of a"
                " folder need; end the destination's name in .onnx"
            )
        if request.budget and names[1:]:
            raise OptionError(
                f"{folder.describe()} has several ONNX files ({listed(names)}), and a size is for"
                f" one; pass {keyword('format')}"
            )
        self._home, self._destination = home, request.destination
        self._config = read_json(file := self._export.fetch(home + CONFIG))
        if not isinstance(self._config, dict):
            raise config_error(f"{file.path} does not hold a JSON object")
        first, *others = self._export.graphs
        super().__init__(first, request)
        stems = [*map(graph_of, names)] if names[1:] or is_part(names[0]) else ["model"]
        parts = [self, *(Onnx(graph, request) for graph in others)]
        self._parts = dict(zip(stems, parts, strict=True))
        request.selection.check([name for part in parts for name in part.names()])
        for part in parts:
            names, patterns = part.names(), vars(request.selection).items()
            own: Any = {
                option: tuple(p for p in given if any(matches(name, [p]) for name in names))
                for option, given in patterns
            }
            part.request = replace(request, **own)

    def _prefix(self, stem: str) -> str:
        """Tells the graphs' tensors apart, since each graph names its own."""
        return f"{stem}/" * (len(self._parts) > 1)

    def candidates(self) -> list[list[Step]]:
        return [
            [_renamed(step, self._prefix(stem) + step.tensor.name) for step in own]
            for stem, part in self._parts.items()
            for own in Onnx.candidates(part)
        ]

    def lay_out(self, steps: Sequence[Step]) -> Plan:
        check_some_quantized(steps)
        blueprint, dtype, plans, external = Blueprint(), _dtype(steps), [], dict[str, int]()
        for stem, part in self._parts.items():
            name, prefix = f"{stem}{_ENDINGS[dtype]}.onnx", self._prefix(stem)
            own = (step for step in steps if step.tensor.name.startswith(prefix))
            part.request = replace(
                part.request, destination=str(Path(self._destination, SUBFOLDER, name))
            )
            plan = Onnx.lay_out(
                part, [_renamed(s, s.tensor.name.removeprefix(prefix)) for s in own]
            )
            places = {file: SUBFOLDER + (file or name) for file in plan.blueprint.files}
            blueprint.files |= {places[file]: head for file, head in plan.blueprint.files.items()}
            for tensor, slot in plan.blueprint.slots.items():
                blueprint.slots[prefix + tensor] = replace(slot, file=places[slot.file])
            external |= {name: len(places) - 1} if len(places) > 1 else {}
            plans.append(plan)
        graphs = [name for name in blueprint.files if name.endswith(".onnx")]
        blueprint.files[CONFIG] = config_file(_for_transformers_js(self._config, dtype, external))
        blueprint.copies = {n: file for n, file in self._companions.files.items() if n != CONFIG}
        any_format = product(self._parts, _ENDINGS.values(), (".onnx", ".onnx_data"))
        written = {*(blueprint.names or ()), *(SUBFOLDER + "".join(name) for name in any_format)}
        blueprint.reason_not_to_replace = partial(reason_not_to_replace, written, ".onnx")
        notes = [
            *self._export.notes,
            *(note for plan in plans for note in plan.notes),
            *self._left_out(),
            f"The model is {listed(graphs)}, which transformers.js knows as dtype {dtype}.",
        ]
        return replace(
            plans[0],
            model=self._export,
            steps=steps,
            blueprint=blueprint,
            notes=[*dict.fromkeys(notes)],
        )

    @cached_property
    def _companions(self) -> Companions:
        """The tokenizer, the configs and the card, downloaded."""
        folder, home = self._export.folder, self._home
        if home:
            names = [name for name in folder.entries(home) if is_companion(base_of(name))]
            return Companions({base_of(name): self._export.fetch(name) for name in names})
        own = {SUBFOLDER, *(n for n in folder.entries() if ".onnx" in n.lower())}
        found = find_companions(folder, own, [""], None, self._destination)
        folder.download(found.files)
        return replace(found, files={name: folder.fetch(name) for name in found.files})

    def _left_out(self) -> Iterator[str]:
        names = self._export.names
        beside = (n for n in onnx_files(self._export.folder) if inner_of(n) == inner_of(names[0]))
        if others := sorted({*map(graph_of, filter(is_part, beside))} - {*map(graph_of, names)}):
            yield f"Left out, of the source's graphs: {listed(others)}."
        yield from self._companions.notes()


def _renamed(step: Step, name: str) -> Step:
    return replace(step, tensor=replace(step.tensor, name=name))


def _dtype(steps: Sequence[Step]) -> str:
    formats = {storage.format.name.removeprefix("u") for storage in targets_of(steps).values()}
    if "int4" in formats:
        is_half = all(step.tensor.type.label == "float16" for step in steps if step.storage)
        return "q4f16" if is_half else "q4"
    return "q8" if "int8" in formats else "fp16"


def _for_transformers_js(config: dict[str, Any], dtype: str, external: dict[str, int]) -> Any:
    """The config with the settings by which transformers.js finds the files, on any device."""

    def section(value: Any) -> dict[str, Any]:
        items = value.items() if isinstance(value, dict) else ()
        return {k: v for k, v in items if k not in ("dtype", "use_external_data_format")}

    own = section(config.get(_FOR_JS)) | {"dtype": dtype}
    if devices := section(own.get("device_config")):
        own["device_config"] = {device: section(value) for device, value in devices.items()}
    return config | {_FOR_JS: own | ({"use_external_data_format": external} if external else {})}
