"""Tells an adapter's folder from a model's, and finds the adapter's base."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from nqk._containers.adapters.settings import Settings
from nqk._containers.safetensors import names
from nqk._containers.safetensors.model import Checkpoint
from nqk._errors import CheckpointError, HubUnreachableError, keyword
from nqk._model.folders import Folder

# Old names, such as gpt2, lack an owner.
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def has_adapter(folder: Folder) -> bool:
    """A config without weights is left over from a merge."""
    has_weights = any(name.startswith(names.ADAPTER_STEM) for name in folder.entries())
    return has_weights and folder.has(names.ADAPTER_CONFIG)


def has_model(folder: Folder) -> bool:
    """Whether a loader would find a whole model in the folder."""
    has_weights = any(names.is_whole_model(n) or names.NUMBERED.match(n) for n in folder.entries())
    return (has_weights and folder.has(names.CONFIG)) or folder.has(names.PIPELINE_INDEX)


def base_in(folder: Folder, adapter: Folder) -> Checkpoint:
    """The model in `folder`, which may be the adapter's own."""
    if folder is adapter and not has_model(folder):
        raise CheckpointError(
            f"{folder.describe()} holds an adapter and no model, so it cannot be its own base;"
            f" leave out {keyword('base')}, or name the model with it"
        )
    if folder is not adapter and has_adapter(folder):
        raise CheckpointError(
            f"the base {folder.describe()} holds an adapter too; merge that one first, and name the"
            f" result with {keyword('base')}"
        )
    return Checkpoint(folder)


def named_base(
    adapter: Folder,
    settings: Settings,
    on_hub: Callable[[str, str | None], Folder],
    *,
    may_be_here: bool,
) -> Checkpoint:
    """The base that the adapter's config names. A hub's adapter may not choose a folder here."""
    place, advice = settings.file.path, f"name its base with {keyword('base')}"
    if not (name := settings.get("base_model_name_or_path")):
        raise CheckpointError(f"{place} names no base model; {advice}")
    if may_be_here and os.path.isdir(name):  # noqa: PTH112 (Path's raises on a long name)
        return base_in(Folder(Path(name)), adapter)
    if not _HUB_NAME.fullmatch(name):
        raise CheckpointError(
            f"{place} names the base {name!r:.200}, a path on the machine that trained it; {advice}"
        )
    try:
        return base_in(on_hub(name, settings.get("revision") or None), adapter)
    except CheckpointError as error:
        kind = HubUnreachableError if isinstance(error, HubUnreachableError) else CheckpointError
        raise kind(f"{place} names the base {name:.200}: {error}; or {advice}") from None
