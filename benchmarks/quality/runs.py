"""The slow steps. Each keeps its result in a folder, and is not done twice."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from devtools.llama_cpp import perplexity_figures, program


def run(*command: object) -> tuple[str, float, int]:
    """All that it printed, its seconds, and its peak of resident bytes. Needs Linux."""
    start, output = perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(list(map(str, command)), errors="replace", **output) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed:\n{printed[-2000:]}")
    return printed, perf_counter() - start, 1024 * usage.ru_maxrss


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

    def _llama(self, name: str, model: Path, text: Path, *options: object) -> float:
        sizes = "-c", self.context, "-t", self.threads
        return run(program(name), "-m", model, "-f", text, *sizes, *options)[1]

    def imatrix(self, text: Path) -> tuple[Path, float]:
        """The importance matrix, and the seconds that it took."""
        path = self.folder / f"imatrix-{text.stem}.gguf"
        command = "llama-imatrix", self.gguf, text, "--chunks", self.samples, "-o", path, "--no-ppl"
        return path, self._once(path.name, lambda: self._llama(*command))

    def peer(self, name: str, format: str, options: Sequence[str], text: Path | None) -> Path:
        path = self.folder / f"peer-{name}{'' if text else '-alone'}.gguf"
        guide = ["--imatrix", self.imatrix(text)[0]] if text else []
        command = program("llama-quantize"), *guide, *options, self.gguf, path, format
        self._once(path.name, lambda: run(*command, self.threads)[1])
        return path

    def ours(self, name: str, *options: object) -> tuple[Path, float, int]:
        """The file, the seconds that it took, and the peak of memory."""

        def measure() -> list[float]:
            for unfinished in self.folder.glob(f"{name}.*.calibration"):
                shutil.rmtree(unfinished)  # Resuming would shorten the time.
            command = sys.executable, "-m", "nqk", "quantize", self.gguf, path
            output, *cost = run(*command, *options, "--force", "--threads", self.threads)
            path.with_suffix(".log").write_text(output, encoding="utf-8")
            return cost

        path = self.folder / name
        return path, *self._once(name, measure)

    def auto_round(
        self, checkpoint: Path, preset: str, iterations: int, text: Path
    ) -> tuple[Path, float, int]:
        """As `ours`, for the `auto-round` on the PATH. It drops a sample that is too short."""

        def measure() -> list[float]:
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(checkpoint)
            tokens = tokenizer.encode(text.read_text(encoding="utf-8"))
            starts = range(0, self.samples * self.context, self.context)
            parts = (tokenizer.decode(tokens[at : at + self.context + 8]) for at in starts)
            lines = "\n".join(json.dumps({"text": part}) for part in parts)
            (samples := self.folder / "samples.jsonl").write_text(lines, encoding="utf-8")
            types = "--scheme", f"GGUF:{preset}", "--format", f"gguf:{preset.lower()}"
            sizes = "--iters", iterations, "--nsamples", self.samples, "--seqlen", self.context
            files = "--model", checkpoint, "--dataset", samples, "--output_dir", out
            return run("auto-round", *types, *sizes, *files, "--device_map", "cpu")[1:]

        out = self.folder / f"auto-round-{preset}-{iterations}"
        cost = self._once(out.name, measure)
        return next(out.rglob("*.gguf")), *cost

    def calibrating(self, text: Path | None) -> list[object]:
        sizes = ["--samples", self.samples, "--context", self.context]
        return [*sizes, "--calibrate", *([text] if text else [])]

    def divergence(self, model: Path, text: Path) -> float:
        logits = self.folder / f"{text.stem}.logits"
        options = "--chunks", self.chunks, "--kl-divergence-base", logits
        self._once(logits.name, lambda: self._llama("llama-perplexity", self.gguf, text, *options))
        options = "-f", text, "-c", self.context, "-t", self.threads, *options
        name = f"{model.relative_to(self.folder).parts[0]}-on-{text.stem}"
        return self._once(name, lambda: perplexity_figures(model, *options))["kl_divergence"]
