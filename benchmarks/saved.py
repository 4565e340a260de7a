"""Runs on disk, with what they ran on."""

import json
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import nqk
from benchmarks.ratios import Measurements

_PACKAGES = ("numba", "numpy", "torch", "onnxruntime", "gguf", "coremltools", "keras")


@dataclass(frozen=True)
class Setting:
    cpu: str
    vectors: str
    """The widest that nqk is compiled for. Its peers choose their own."""
    threads: int
    side: int | None
    """If every case was given one side."""

    @property
    def text(self) -> str:
        side = f", every side {self.side} (the goals were not set for it)" if self.side else ""
        return f"{self.cpu}, {self.vectors}, {self.threads} threads{side}"


def setting_here(side: int | None) -> Setting:
    from nqk._runtime import target

    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    wide = "AVX-512" if target.HAS_AVX512 else "AVX2" if target.HAS_AVX2 else None
    vectors = wide or ("NEON" if target.IS_ARM else "128-bit")
    return Setting(f"{name} ({target.CPU_NAME})", vectors, nqk.get_num_threads(), side)


def versions_here() -> dict[str, str]:
    from devtools import llama_cpp

    versions = {"nqk": nqk.__version__} | {name: version(name) for name in _PACKAGES}
    return versions | {"llama.cpp": llama_cpp.version()}


@dataclass(frozen=True)
class SavedRun:
    code: str
    """A digest of the package's sources."""
    setting: Setting
    versions: dict[str, str]
    measurements: Measurements

    def repeats(self, other: "SavedRun") -> bool:
        return (self.code, self.setting, self.versions) == (
            other.code,
            other.setting,
            other.versions,
        )


def load(path: Path) -> list[SavedRun]:
    def run(code, setting, versions, measurements) -> SavedRun:
        return SavedRun(code, Setting(**setting), versions, Measurements(**measurements))

    try:
        return [run(**fields) for fields in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{path} holds no saved runs ({error})") from None


def save(runs: list[SavedRun], path: Path) -> None:
    """A contender's times go on one line, to five digits."""

    def on_one_line(numbers: re.Match[str]) -> str:
        return json.dumps([float(f"{number:.5g}") for number in json.loads(numbers[0])])

    text = json.dumps([asdict(run) for run in runs], indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(re.sub(r"\[\n[-+\d\s.,e]+\]", on_one_line, text) + "\n")


def runs_in(folder: Path) -> list[SavedRun]:
    """The oldest first."""
    return [run for path in sorted(folder.glob("run-*.json")) for run in load(path)]


def add_run(run: SavedRun, folder: Path) -> Path:
    save([run], path := folder / f"run-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.json")
    return path


def snapshot_in(folder: Path) -> Path:
    return folder / "snapshot"
