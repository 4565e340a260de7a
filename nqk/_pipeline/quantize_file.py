"""`nqk.quantize_file`: the one way from a model to its smaller copy."""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from nqk._calibration.settings import StageProgress, choose_settings
from nqk._containers.gguf.container import as_gguf, check_gguf_options, plan_gguf
from nqk._containers.gguf.model import GgufModel
from nqk._containers.gguf.presets import MIX
from nqk._containers.registry import is_onnx, open_model
from nqk._errors import OptionError, some_of, whole_number
from nqk._formats import NVFP4_HARMFUL_ERROR
from nqk._model.destination import check_sources
from nqk._model.plan import Plan, Progress, Request, Step, targets_of
from nqk._model.results import FileResult, TensorResult
from nqk._model.sizes import parse_size
from nqk._model.tensors import Model
from nqk._pipeline.budget import check_budget, fit_budget
from nqk._pipeline.encode import Tally, rehearsals
from nqk._pipeline.write import write
from nqk._runtime.ahead import compile_meanwhile
from nqk._storage import Storage

if TYPE_CHECKING:
    from nqk._calibration.job import Job
    from nqk._containers.onnx.model import OnnxModel
    from nqk._containers.safetensors.model import Checkpoint


def quantize_file(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    format: str | None = None,
    *,
    size: int | str | None = None,
    bits: float | None = None,
    types: str | Iterable[str] = (),
    measurements: str | os.PathLike[str] | None = None,
    block: int | str | None = None,
    symmetric: bool | None = None,
    search_scales: bool = False,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    executor: Executor | None = None,
    pure: bool = False,
    imatrix: str | os.PathLike[str] | None = None,
    tensor_types: Mapping[str, str] | None = None,
    token_embedding_type: str | None = None,
    output_tensor_type: str | None = None,
    allow_requantize: bool = False,
    leave_output_tensor: bool = False,
    include_weights: str | Iterable[str] = (),
    exclude_weights: str | Iterable[str] = (),
    tensor_type_file: str | os.PathLike[str] | None = None,
    override_kv: Mapping[str, bool | int | float | str] | None = None,
    prune_layers: Iterable[int] = (),
    keep_split: bool = False,
    split_max_size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
    calibrate: bool | str | os.PathLike[str] = False,
    samples: int | None = None,
    context: int | None = None,
    seed: int | None = None,
    damp: float | None = None,
    calibration_progress: StageProgress | None = None,
    revision: str | None = None,
) -> FileResult:
    """Write a smaller copy of a model, which appears at `destination` whole or not at all.

    `source` is a GGUF or ONNX file, or a safetensors file, folder or hub name. The output is GGUF
    if the source is, or if `destination` ends in .gguf. Then `format` is one of llama-quantize's
    presets, and the options from `pure` to `split_max_size` apply. Otherwise it is int4 or int8, or
    for safetensors a float type, MX or NVFP4, and `block`, `symmetric` and `search_scales` apply.
    An option of the other kind is an error.
    `progress` is called with the weights written so far and their total. `revision` is a hub
    model's branch or commit.

    In place of a format, `size` (bytes, or such as "4.5GB") or `bits` a weight has each GGUF
    tensor's type chosen, out of `types` if given. `measurements` is a file that keeps their costs.

    `calibrate` is a text file, or True to sample text from the model. `calibration_progress` is
    called with a stage's name, its work so far and its total.

    >>> nqk.quantize_file("model.gguf", "out.gguf", "Q8_0").relative_error < 0.01
    True
    """
    if [format, size, bits].count(None) != 2:
        raise OptionError("pass one of --format, --size and --bits")
    request = Request(
        source=os.fspath(source),
        destination=os.fspath(destination),
        format=MIX.name if format is None else format,
        size=None if size is None else parse_size(size, "--size"),
        bits=bits,
        types=[name.strip() for names in _listed(types) for name in names.split(",")],
        measurements=None if measurements is None else os.fspath(measurements),
        block=block,
        symmetric=symmetric,
        search_scales=search_scales,
        include=_listed(include),
        exclude=_listed(exclude),
        executor=executor,
        pure=pure,
        imatrix=None if imatrix is None else os.fspath(imatrix),
        tensor_types=tensor_types or {},
        token_embedding_type=token_embedding_type,
        output_tensor_type=output_tensor_type,
        allow_requantize=allow_requantize,
        leave_output_tensor=leave_output_tensor,
        include_weights=_listed(include_weights),
        exclude_weights=_listed(exclude_weights),
        tensor_type_file=None if tensor_type_file is None else os.fspath(tensor_type_file),
        override_kv=override_kv or {},
        prune_layers={whole_number(layer, "prune_layers") for layer in prune_layers},
        keep_split=keep_split,
        split_max_size=None
        if split_max_size is None
        else parse_size(split_max_size, "--split-max-size"),
        dry_run=dry_run,
        force=force,
        progress=progress,
        stage_progress=calibration_progress,
        calibration=choose_settings(calibrate, samples, context, seed, damp, calibration_progress),
    )
    model = _in_outputs_terms(open_model(request.source, revision), request)
    model, plan = _downloaded(model, _make_plan(model, request), request)
    with _calibration(plan, request) as job:
        if request.has_budget:
            replan = partial(plan_gguf, cast(GgufModel, model), request)
            plan = fit_budget(plan, request, replan, job)
        plan = _calibrated(plan, request, job) if job else plan
        tallies = {} if dry_run else write(plan, request)
    return _summarize(plan, request, tallies)


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _in_outputs_terms(model: Model, request: Request) -> Model:
    """A checkpoint that is to become GGUF is seen as a GGUF file from here on."""
    if is_onnx(model.path) and not isinstance(model, GgufModel):
        if not request.destination.lower().endswith(".onnx"):
            raise OptionError(f"ONNX stays ONNX, so {request.destination} must end in .onnx")
        return model
    if isinstance(model, GgufModel) or not request.destination.lower().endswith(".gguf"):
        return model
    if request.keep_split:
        raise OptionError("--keep-split needs a GGUF source; use --split-max-size")
    check_gguf_options(request)  # before any tokenizer is fetched
    return as_gguf(model)


def _make_plan(model: Model, request: Request) -> Plan:
    """Refuses all that settings and headers can show."""
    if isinstance(model, GgufModel):
        plan = plan_gguf(model, request)
    elif is_onnx(model.path):
        from nqk._containers.onnx.container import plan_onnx  # It imports onnx.

        plan = plan_onnx(cast("OnnxModel", model), request)
    else:
        from nqk._containers.safetensors.container import plan_checkpoint  # It imports safetensors.

        plan = plan_checkpoint(cast("Checkpoint", model), request)
    plan.check_destination(request)
    if request.has_budget:
        check_budget(plan, request)
    return plan


def _downloaded(model: Model, plan: Plan, request: Request) -> tuple[Model, Plan]:
    """The model with its files here, and its plan. A format's dry run leaves them on the hub."""
    if request.calibration and plan.model.is_remote:
        from nqk._calibration.layers import check_calibratable
        from nqk._inference.model import check_runnable

        check_runnable(plan.model, request.calibration.context, check_calibratable)
    if request.dry_run and not request.has_budget and (model.is_remote or not request.calibration):
        return model, plan
    if model.is_remote and request.compiles_ahead:
        compile_meanwhile(rehearsals(plan.steps))
    for name in plan.blueprint.copies:
        cast("Checkpoint", model).folder.fetch(name)
    here = model.downloaded(companions=False)
    return here, plan if here is model else _make_plan(here, request)


def _quantized_targets(plan: Plan) -> dict[str, Storage]:
    return {name: how for name, how in targets_of(plan.steps).items() if not how.is_cast}


@contextmanager
def _calibration(plan: Plan, request: Request) -> Iterator["Job | None"]:
    """Its work is kept on disk until the block succeeds."""
    if not request.calibration or plan.model.is_remote:
        yield None
        return
    from nqk._calibration.job import Job  # It imports torch.

    # A dry run has its own store, since it must not remove an unfinished run's.
    aim = (
        (request.size, request.bits, plan.options, request.dry_run) if request.has_budget else None
    )
    job = Job(
        plan.model, _quantized_targets(plan), request.calibration, Path(request.destination), aim
    )
    check_sources(job.store.folder, plan.sources(request))
    with nullcontext() if request.dry_run and not request.has_budget else job.store.held():
        yield job


def _calibrated(plan: Plan, request: Request, job: "Job") -> Plan:
    job.aim_at(_quantized_targets(plan))
    solved = {} if request.dry_run else job.run()
    steps = [replace(step, solved=solved.get(step.tensor.name)) for step in plan.steps]
    return replace(plan, steps=steps, notes=[*plan.notes, *job.notes()])


def _summarize(plan: Plan, request: Request, tallies: Mapping[str, Tally]) -> FileResult:
    measured = {name: tallies[name] for name in targets_of(plan.steps) if name in tallies}
    tensors = tuple(_result(plan, step, measured.get(step.tensor.name)) for step in plan.steps)
    total = sum(measured.values(), Tally())
    sources = {*plan.model.files, *plan.blueprint.copies.values()}
    destination, shards = Path(request.destination), plan.blueprint.shards
    return FileResult(
        source=str(Path(request.source)) if type(plan.model) is GgufModel else request.source,
        destination=str(destination.with_name(shards[0]) if shards else destination),
        format=plan.format,
        dry_run=request.dry_run,
        source_bytes=sum(tensor.source_bytes for tensor in tensors),
        bytes=sum(tensor.bytes for tensor in tensors),
        source_file_bytes=sum(file.size for file in sources),
        file_bytes=plan.blueprint.nbytes,
        relative_error=total.relative_error if total.weights else None,
        largest_error=total.largest_error if total.weights else None,
        tensors=tensors,
        notes=(*plan.notes, *_harm_of_nvfp4(tensors)),
    )


def _harm_of_nvfp4(tensors: Iterable[TensorResult]) -> Iterator[str]:
    errors = {t.name: t.relative_error or 0 for t in tensors if t.format == "nvfp4"}
    if harmed := sorted(
        (n for n in errors if errors[n] > NVFP4_HARMFUL_ERROR), key=lambda n: -errors[n]
    ):
        yield (
            f"ggml's nvfp4 has no scale for a whole tensor, and loses up to {errors[harmed[0]]:.0%}"
            f" of {some_of(harmed)}, whose weights are out of its range. iq4_nl has the same size."
        )


def _result(plan: Plan, step: Step, tally: Tally | None) -> TensorResult:
    tensor, slot, solved = step.tensor, plan.blueprint.slots[step.tensor.name], step.solved
    return TensorResult(
        name=tensor.name,
        shape=tensor.shape,
        source_format=tensor.type.label,
        format=slot.format,
        source_bytes=tensor.nbytes,
        bytes=slot.nbytes,
        quantized=step.storage is not None,
        reason=step.reason,
        relative_error=tally.relative_error if tally else None,
        largest_error=tally.largest_error if tally else None,
        output_error=solved.output_error if solved else None,
        plain_output_error=solved.plain_output_error if solved else None,
        raised_damp=solved.damp if solved and solved.was_raised else None,
    )
