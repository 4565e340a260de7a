"""The size of the file that each GGUF preset would give a model."""

from dataclasses import dataclass, replace

from nqk._containers.gguf.container import as_gguf, plan_gguf
from nqk._containers.gguf.importance import starved
from nqk._containers.gguf.presets import PRESETS
from nqk._containers.registry import is_onnx
from nqk._errors import CheckpointError, HubUnreachableError, OptionError
from nqk._model.plan import Request
from nqk._model.tensors import Model


@dataclass(frozen=True)
class PresetSize:
    preset: str
    file_bytes: int
    bits_per_weight: float
    needs_importance: bool
    """Whether it needs --imatrix or --calibrate."""


def preset_sizes(model: Model) -> list[PresetSize]:
    """Smallest first. There are none for a model that cannot become GGUF."""
    if is_onnx(model.path):
        return []
    sizes = []
    request = Request(
        source=str(model.path),
        destination="any.gguf",
        format="COPY",
        allow_requantize=True,
        dry_run=True,
    )
    try:
        gguf = as_gguf(model)
        weights = sum(tensor.size for tensor in gguf.tensors) or 1
        for name in (name for name, preset in PRESETS.items() if preset.base):
            plan = plan_gguf(gguf, replace(request, format=name))
            bits = 8 * plan.blueprint.tensor_bytes / weights
            sizes.append(
                PresetSize(name, plan.blueprint.nbytes, bits, bool(starved(plan.steps, name)))
            )
    except HubUnreachableError:
        raise
    except (CheckpointError, OptionError):
        pass
    return sorted(sizes, key=lambda size: size.file_bytes)
