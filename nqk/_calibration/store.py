"""Keeps a calibration's finished work on disk, so that it outlives an interruption."""

import glob
import hashlib
import json
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._errors import CheckpointError
from nqk._model.output import atomic_output
from nqk._model.reading import SourceFile
from nqk._storage import Quantized

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Fitted:
    """A layer's codes, with the relative error of its output."""

    tensor: Quantized
    output_error: float
    plain_output_error: float
    damp: float
    was_raised: bool
    """Whether the Hessian needed more damping than was meant."""
    refit_share: float


@dataclass(frozen=True)
class Solved:
    """A tensor that waits in a store."""

    store: "Store"
    name: str
    output_error: float
    plain_output_error: float
    damp: float
    was_raised: bool
    refit_share: float

    @classmethod
    def of(cls, store: "Store", name: str, fitted: Fitted) -> "Solved":
        return cls(store, name, *list(vars(fitted).values())[1:])

    def read(self) -> Quantized:
        if (fitted := self.store.load_fitted(self.name)) is None:
            raise CheckpointError(
                f"{self.store.folder} lost the tensor {self.name}; run this again"
            )
        return fitted.tensor


class Store:
    """A folder beside the destination, named by all that the work depends on.

    Only its owner can read it, since it holds weights and traces of the text.
    """

    def __init__(self, destination: Path, sources: Iterable[SourceFile], job: object) -> None:
        states = [(file.path.name, file.size, file.times[0]) for file in sources]
        digest = hashlib.sha256(ascii((nqk.__version__, states, job)).encode()).hexdigest()
        place = destination.resolve()
        self._destination = destination
        self.folder = place.with_name(f"{place.name[:40]}.{digest[:12]}.calibration")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other runs out. The folder is removed unless the block fails with work in it."""
        from filelock import FileLock, Timeout

        new_parents = [parent for parent in self.folder.parents if not parent.exists()]
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (lock := FileLock(self.folder / "lock")).acquire(timeout=0)
        except Timeout:
            raise CheckpointError(
                f"the same calibration is running already, in {self.folder}; wait for it to end"
            ) from None
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._destination)) from None
        is_wanted = False
        try:
            yield
        except BaseException as error:
            is_wanted = any(self.folder.glob("*.npz"))
            if is_wanted and isinstance(error, KeyboardInterrupt):
                error.add_note(f"the same command goes on from the work in {self.folder}")
            raise
        finally:
            lock.release()
            if not is_wanted:
                shutil.rmtree(self.folder, ignore_errors=True)
                with suppress(OSError):  # They stay if the output is in them.
                    for parent in new_parents:
                        parent.rmdir()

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

    def remove(self, name: str) -> None:
        self._path(name).unlink()

    def load(self, name: str) -> Arrays | None:
        """None if it is missing, or fails its checksum."""
        try:
            with self._path(name).open("rb") as file, np.load(file) as archive:
                return dict(archive)
        except (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile):
            return None

    def save_fitted(self, name: str, fitted: Fitted) -> Solved:
        tensor, *figures = vars(fitted).values()
        facts: dict[str, Any] = {"format": tensor.format, "figures": figures}
        if isinstance(tensor, nqk.BlockTensor):
            arrays = {"data": tensor.data}
        else:
            facts |= {"block": tensor.block, "scale_dtype": tensor.scale.dtype.name}
            scale = nqk.cast(tensor.scale, "float32")  # NumPy cannot save bfloat16.
            arrays = {"codes": tensor.codes, "scale": scale, "zero_point": tensor.zero_point}
        self.save(f"tensor {name}", arrays | {"facts": np.array(json.dumps(facts))})
        return Solved.of(self, name, fitted)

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
