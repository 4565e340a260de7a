"""Keeps a calibration's finished work on disk, so that it outlives an interruption."""

import glob
import hashlib
import json
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._calibration.outcome import Fitted
from nqk._files.output import atomic_output

Arrays = dict[str, NDArray[Any]]


class Store:
    """A folder beside the destination, named by all that the work depends on."""

    def __init__(self, destination: Path, sources: Iterable[Path], job: object) -> None:
        states = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in sources]
        digest = hashlib.sha256(ascii((nqk.__version__, states, job)).encode()).hexdigest()
        place = destination.resolve()
        self._destination = destination
        self.folder = place.with_name(f"{place.name[:40]}.{digest[:12]}.calibration")

    def create(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._destination)) from None

    def others(self) -> list[Path]:
        """The unfinished work of other jobs for the same destination."""
        stem = glob.escape(self.folder.name.rsplit(".", 2)[0])
        found = self.folder.parent.glob(f"{stem}.{'?' * 12}.calibration")
        return sorted(set(found) - {self.folder})

    def _path(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}.npz"

    def save(self, name: str, arrays: Mapping[str, Any]) -> None:
        with atomic_output(self._path(name), [], force=True) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)

    def load(self, name: str) -> Arrays | None:
        """None if it is missing, or fails its checksum."""
        try:
            with self._path(name).open("rb") as file, np.load(file) as archive:
                return dict(archive)
        except (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile):
            return None

    def save_fitted(self, name: str, fitted: Fitted) -> None:
        tensor = fitted.tensor
        facts: dict[str, Any] = {"format": tensor.format, "figures": fitted.figures}
        if isinstance(tensor, nqk.BlockTensor):
            arrays = {"data": tensor.data}
        else:
            facts |= {"block": tensor.block, "scale_dtype": tensor.scale.dtype.name}
            scale = nqk.cast(tensor.scale, "float32")  # NumPy cannot save bfloat16.
            arrays = {"codes": tensor.codes, "scale": scale, "zero_point": tensor.zero_point}
        self.save(f"tensor {name}", arrays | {"facts": np.array(json.dumps(facts))})

    def load_fitted(self, name: str) -> Fitted | None:
        if not (arrays := self.load(f"tensor {name}")) or "facts" not in arrays:
            return None
        facts = json.loads(str(arrays["facts"]))
        if "data" in arrays:
            return Fitted(nqk.BlockTensor(arrays["data"], facts["format"]), *facts["figures"])
        scale = nqk.cast(arrays["scale"], facts["scale_dtype"])
        fields = arrays["codes"], scale, arrays["zero_point"]
        tensor = nqk.AffineTensor(*fields, facts["format"], tuple(facts["block"]))
        return Fitted(tensor, *facts["figures"])

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
