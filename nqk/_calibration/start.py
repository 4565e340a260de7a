"""Turns a writer's plan into a calibration. Only here does a writer come to import torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nqk._calibration.outcome import Calibration
from nqk._calibration.settings import Settings
from nqk._files.gguf.model import Model
from nqk._files.gguf.plan import Step
from nqk._files.recipes import Recipe
from nqk._formats import FORMATS

if TYPE_CHECKING:  # A GGUF run need not import safetensors.
    from nqk._files.safetensors.plan import PlannedTensor


def calibrate_gguf(
    model: Model, steps: Sequence[Step], settings: Settings, destination: Path
) -> Calibration:
    from nqk._calibration.gguf_source import gguf_source
    from nqk._calibration.job import Job

    quantized = (step for step in steps if step.target.is_quantized and not step.is_copy)
    targets = {step.tensor.name: Recipe(FORMATS[step.target.name]) for step in quantized}
    return Job(lambda: gguf_source(model), targets, settings, destination)


def calibrate_folder(
    folder: Path, planned: Sequence["PlannedTensor"], settings: Settings, destination: Path
) -> Calibration:
    from nqk._calibration.folder_source import folder_source
    from nqk._calibration.job import Job

    targets = {tensor.source.name: tensor.recipe for tensor in planned if not tensor.reason}
    tensors = [tensor.source for tensor in planned]
    return Job(lambda: folder_source(folder, tensors), targets, settings, destination)
