"""The slow steps. Each keeps its result in a folder, and is not done twice."""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from devtools.llama_cpp import perplexity_figures, program


def run(*command: object) -> tuple[str, float]:
    """All that it printed, and its seconds."""
    start = perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr, perf_counter() - start


@dataclass(frozen=True)
class Runs:
    folder: Path
    gguf: Path
    threads: int
    samples: int
    context: int
    chunks: int

    def _once(self, name: str, measure: Any) -> Any:
        if not (path := self.folder / f"{name}.json").exists():
            print(name, file=sys.stderr, flush=True)
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def _llama(self, name: str, model: Path, text: Path, *options: object) -> tuple[str, float]:
        sizes = "-c", self.context, "-t", self.threads
        return run(program(name), "-m", model, "-f", text, *sizes, *options)

    def imatrix(self, text: Path) -> Path:
        path = self.folder / f"imatrix-{text.stem}.gguf"
        command = "llama-imatrix", self.gguf, text, "--chunks", self.samples, "-o", path, "--no-ppl"
        self._once(path.name, lambda: self._llama(*command)[1])
        return path

    def peer(self, name: str, format: str, options: Sequence[str], text: Path | None) -> Path:
        path = self.folder / f"peer-{name}{'' if text else '-alone'}.gguf"
        guide = ["--imatrix", self.imatrix(text)] if text else []
        command = program("llama-quantize"), *guide, *options, self.gguf, path, format
        self._once(path.name, lambda: run(*command, self.threads)[1])
        return path

    def ours(self, name: str, *options: object) -> tuple[Path, float]:
        def measure() -> float:
            for unfinished in self.folder.glob(f"{name}.*.calibration"):
                shutil.rmtree(unfinished)  # Resuming would shorten the time.
            command = sys.executable, "-m", "nqk", "quantize", self.gguf, path
            output, seconds = run(*command, *options, "--force", "--threads", self.threads)
            path.with_suffix(".log").write_text(output, encoding="utf-8")
            return seconds

        path = self.folder / name
        return path, self._once(name, measure)

    def calibrating(self, text: Path | None) -> list[object]:
        sizes = ["--samples", self.samples, "--context", self.context]
        return [*sizes, "--calibrate", *([text] if text else [])]

    def divergence(self, model: Path, text: Path) -> float:
        logits = self.folder / f"{text.stem}.logits"
        options = "--chunks", self.chunks, "--kl-divergence-base", logits
        self._once(
            logits.name, lambda: self._llama("llama-perplexity", self.gguf, text, *options)[1]
        )
        options = "-f", text, "-c", self.context, "-t", self.threads, *options
        name = f"{model.name}-on-{text.stem}"
        return self._once(name, lambda: perplexity_figures(model, *options))["kl_divergence"]
