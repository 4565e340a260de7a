"""Fetches a checkpoint's weights from the Hugging Face hub into its local cache."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError

from nqk._files.companions import is_companion
from nqk._files.errors import CheckpointError, HubUnreachableError
from nqk._files.safetensors.writer import TYPE_NAMES
from nqk._files.shards import INDEX_SUFFIX, choose_files, read_index
from nqk._files.tensors import TypeListener

_PATIENCE_SECONDS = 20
_KERNEL_TYPES = {stored: np.dtype(name) for name, stored in TYPE_NAMES.items()}


def download(
    name: str, *, companions: bool, before: TypeListener | None = None
) -> tuple[Path, bool]:
    """The cache's folder for the model `name`, and whether an earlier download had to serve."""
    try:
        return _fetch(name, companions, before), False
    except CheckpointError:
        raise
    except HFValidationError:
        raise CheckpointError(f"{name}: no such file or folder, and not a valid hub name") from None
    except GatedRepoError:
        raise CheckpointError(
            f"{name} is gated: accept its terms on the hub, then run `hf auth login`"
        ) from None
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise CheckpointError(
                f"{name}: no such file or folder, and the hub has no such model for you"
                f" (HTTP {status}); check the name, or run `hf auth login` if it is private"
            ) from None
        return _cached(name, f"HTTP {status}"), True
    except Exception as error:  # The client's transport, and so its errors, vary by release.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # The cache's disk is full or read-only.
        return _cached(name, type(error).__name__), True


def _fetch(name: str, companions: bool, before: TypeListener | None) -> Path:
    info = model_info(name, timeout=_PATIENCE_SECONDS)
    listing = info.siblings or []
    files = choose_files([f.rfilename for f in listing if "/" not in f.rfilename], name)
    counts = info.safetensors.parameters if info.safetensors else {}
    commonest = max(counts, key=counts.__getitem__, default="")
    if before and commonest in _KERNEL_TYPES:
        with suppress(Exception):  # No fault of the hub's; the real work meets it and reports it.
            before(_KERNEL_TYPES[commonest])
    first, *_ = [Path(hf_hub_download(name, file)) for file in files]
    if first.name.endswith(INDEX_SUFFIX):
        for shard in read_index(first):
            if shard not in (file.rfilename for file in listing):
                raise CheckpointError(f"{name} is missing the shard {shard}")
            hf_hub_download(name, shard)
    for file in listing:
        if companions and is_companion(file.rfilename):
            hf_hub_download(name, file.rfilename)
    return first.parent


def _cached(name: str, cause: str) -> Path:
    try:
        folder = Path(snapshot_download(name, local_files_only=True, allow_patterns=[]))
        first = choose_files([path.name for path in folder.iterdir()], name)[0]
        shards = read_index(folder / first) if first.endswith(INDEX_SUFFIX) else {}
        if all((folder / shard).is_file() for shard in shards):
            return folder
    except (OSError, CheckpointError):
        pass
    raise HubUnreachableError(
        f"cannot reach the model hub ({cause}), and {name} is neither in its cache nor a path here"
    )
