"""A run on disk, with what it ran on."""

import json
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import nqk
from benchmarks.ratios import Measurements
from nqk._runtime import target
from tests.support import llama_cpp

_PACKAGES = ("numba", "numpy", "torch", "onnxruntime", "gguf", "coremltools", "keras")


@dataclass(frozen=True)
class SavedRun:
    hardware: str
    threads: int
    side: int | None
    """If every case was given one side."""
    versions: dict[str, str]
    measurements: Measurements

    @classmethod
    def here(cls, measurements: Measurements, side: int | None) -> "SavedRun":
        versions = {"nqk": nqk.__version__} | {name: version(name) for name in _PACKAGES}
        versions["llama.cpp"] = llama_cpp.version()
        return cls(_hardware(), nqk.get_num_threads(), side, versions, measurements)

    @classmethod
    def load(cls, path: Path) -> "SavedRun":
        try:
            fields = json.loads(path.read_bytes())
            return cls(**fields | {"measurements": Measurements(**fields["measurements"])})
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} is no saved run ({error}); run `make bench`") from None

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @property
    def setting(self) -> str:
        """Ratios compare only within one setting."""
        side = f", every side {self.side}" if self.side else ""
        return f"{self.hardware}, {self.threads} threads{side}"


def _hardware() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    vectors = ", AVX-512" if target.HAS_AVX512 else ", AVX2" if target.HAS_AVX2 else ""
    return f"{name} ({target.CPU_NAME}{vectors})"
