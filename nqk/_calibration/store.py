"""Keeps a calibration's finished work on disk, so that it outlives an interruption."""

import glob
import hashlib
import json
import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._errors import CheckpointError
from nqk._model.output import atomic_output
from nqk._model.plan import Fit
from nqk._model.reading import SourceFile
from nqk._storage import Quantized, Storage

Arrays = dict[str, NDArray[Any]]


class Store:
    """A folder beside the destination, named by all that the work depends on.

    Only its owner can read it, since it holds weights and traces of the text.
    """

    ENDING = r"\.\w{12}\.calibration"

    @staticmethod
    def stem(destination: Path) -> str:
        return Path(os.path.realpath(destination)).name[:40]

    def __init__(self, destination: Path, sources: Iterable[SourceFile], job: object) -> None:
        states = [(file.path.name, file.size, file.times[0]) for file in sources]
        digest = hashlib.sha256(ascii((nqk.__version__, states, job)).encode()).hexdigest()
        self._destination = destination
        self.folder = destination.resolve().with_name(
            f"{self.stem(destination)}.{digest[:12]}.calibration"
        )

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

    def require(self, name: str) -> Arrays:
        if not (arrays := self.load(name)):
            raise CheckpointError(f"{self.folder} lost the {name}; run this again")
        return arrays


@dataclass(frozen=True)
class _Codes:
    """A fitted tensor in the store."""

    store: Store
    name: str
    fit: Fit

    def read(self) -> Quantized:
        arrays = self.store.require(self.name)
        facts = json.loads(str(arrays["facts"]))
        if "data" in arrays:
            return nqk.BlockTensor(arrays["data"], facts["format"])
        fields = arrays["codes"], nqk.cast(arrays["scale"], facts["dtype"]), arrays["zero_point"]
        return nqk.AffineTensor(*fields, facts["format"], tuple(facts["block"]))


class Work:
    """What a calibration has made for some targets. Tensors go by the file's names and order."""

    def __init__(self, store: Store, targets: Mapping[str, Storage]) -> None:
        self._store, self.targets = store, targets
        self._digest = hashlib.sha256(ascii(sorted(targets.items())).encode()).hexdigest()
        self.codes: dict[str, _Codes] = {}
        self.damps: dict[str, float] = {}
        """The damping that each role had last."""
        self.rare_experts: list[str] = []
        self.resumed = 0
        """The blocks that an earlier run had finished."""

    def _key(self, name: str) -> str:
        return f"tensor {name} of plan {self._digest[:16]}"

    def save_codes(self, name: str, tensor: Quantized, fit: Fit) -> None:
        facts: dict[str, Any] = {"format": tensor.format}
        if isinstance(tensor, nqk.BlockTensor):
            arrays = {"data": tensor.data}
        else:
            facts |= {"block": tensor.block, "dtype": tensor.scale.dtype.name}
            scale = nqk.cast(tensor.scale, "float32")  # NumPy cannot save bfloat16.
            arrays = {"codes": tensor.codes, "scale": scale, "zero_point": tensor.zero_point}
        self._store.save(self._key(name), arrays | {"facts": np.array(json.dumps(facts))})
        self.codes[name] = _Codes(self._store, self._key(name), fit)

    def _facts(self) -> list[Any]:
        return [{n: codes.fit for n, codes in self.codes.items()}, self.damps, self.rare_experts]

    def _take_up(self, fits: dict[str, Any], damps: dict[str, float], rare: list[str]) -> None:
        self.codes = {n: _Codes(self._store, self._key(n), Fit(*fit)) for n, fit in fits.items()}
        self.damps, self.rare_experts = damps, rare


def _state_of(works: Sequence[Work], scales_digest: str) -> str:
    return f"state {[work._digest for work in works]} with scales {scales_digest}"


def finish_block(
    works: Sequence[Work], scales_digest: str, number: int, streams: Sequence[NDArray[np.float32]]
) -> None:
    """Saves all that another run needs to go on after this block."""
    facts = json.dumps([number, *(work._facts() for work in works)])
    arrays = {f"stream{index}": stream for index, stream in enumerate(streams)}
    works[0]._store.save(_state_of(works, scales_digest), {"facts": facts, **arrays})


def resume(works: Sequence[Work], scales_digest: str) -> tuple[int, list[NDArray[np.float32]]]:
    """Takes up an earlier run's blocks, if they are whole: their number, and the last outputs."""
    store = works[0]._store
    if "facts" not in (state := store.load(_state_of(works, scales_digest)) or {}):
        return 0, []
    number, *facts = json.loads(str(state.pop("facts")))
    pairs = list(zip(works, facts, strict=True))
    if not all(store.load(work._key(name)) for work, (fits, *_) in pairs for name in fits):
        return 0, []
    for work, own in pairs:
        work._take_up(*own)
        work.resumed = number
    return number, list(state.values())
