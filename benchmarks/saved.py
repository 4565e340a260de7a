"""A run on disk, with what it ran on."""

import json
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import nqk
from benchmarks.ratios import Measurements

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
        return cls(_hardware(), nqk.get_num_threads(), side, versions, measurements)

    @classmethod
    def load(cls, path: Path) -> "SavedRun":
        fields = json.loads(path.read_bytes())
        return cls(**fields | {"measurements": Measurements(**fields["measurements"])})

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @property
    def setting(self) -> str:
        """Ratios compare only within one setting."""
        side = f", every side {self.side}" if self.side else ""
        return f"{self.hardware}, {self.threads} threads{side}"


def _hardware() -> str:
    from llvmlite.binding import get_host_cpu_name

    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    return f"{name} ({get_host_cpu_name()})"
