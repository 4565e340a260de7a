"""One model's figures: nqk's files and `quantize_dynamic`'s, each run in ONNX Runtime."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from benchmarks.onnx_goals.models import CASES, Feeds, prepared
from benchmarks.onnx_goals.results import Row
from benchmarks.saved import setting_here

_DYNAMIC = """
import sys
from onnxruntime.quantization import quantize_dynamic
quantize_dynamic(*sys.argv[1:3], per_channel=sys.argv[3] == "per_channel")
"""
_OURS, _THEIRS = ("int8", "int4"), ("dynamic", "per_channel")
_RUN_SECONDS = 8  # for all of a model's timed runs, unless that gives too few rounds
_FRAME, _HOP, _BANDS, _HIGHEST_HERTZ = 1024, 128, 40, 12_000


def _write(way: str, source: Path, destination: Path) -> None:
    ours = "-m", "nqk", "quantize", source, destination, "--format", way, "--force"
    words = ours if way in _OURS else ("-c", _DYNAMIC, source, destination, way)
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def _session(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options)


def _without_saturation(path: Path) -> bytes:
    """The same model with unsigned weights, whose results on any CPU are those with VNNI."""
    model = onnx.load(path)
    for tensor in (t for t in model.graph.initializer if t.data_type == t.INT8):
        shifted = numpy_helper.to_array(tensor).view(np.uint8) ^ np.uint8(128)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(shifted), tensor.name))
    return model.SerializeToString()


def _spectrogram(samples: np.ndarray) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(samples.ravel(), _FRAME)[::_HOP]
    power = np.square(np.abs(np.fft.rfft(frames * np.hanning(_FRAME))))
    mels = np.log1p(np.linspace(0, _HIGHEST_HERTZ, power.shape[1]) / 700)
    distances = mels[:, None] * (_BANDS + 1) / mels[-1] - np.arange(1, _BANDS + 1)
    return np.sqrt(power @ np.maximum(1 - np.abs(distances), 0))


def speech_distance(expected: np.ndarray, found: np.ndarray) -> tuple[float, float]:
    """The squared error of the mel spectrogram after dynamic time warping, and its squared norm.

    Samples cannot be compared, since any error shifts phases and the phonemes' lengths.
    """
    a, b = map(_spectrogram, (expected, found))
    costs = np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T
    totals = np.where(np.arange(len(b)) == 0, costs[0], np.inf)
    for row in costs[1:]:  # Each expected frame advances by up to two found ones.
        before = np.pad(totals, (2, 0), constant_values=np.inf)
        totals = row + np.minimum.reduce([before[2:], before[1:-1], before[:-2]])
    return max(float(totals[-1]), 0), float(np.square(a).sum())


def _distance(expected: np.ndarray, found: np.ndarray) -> tuple[float, float]:
    return float(np.square(found - expected).sum()), float(np.square(expected).sum())


def _outputs(session: onnxruntime.InferenceSession, feeds: list[Feeds]) -> list[np.ndarray]:
    return [session.run(None, own)[0].astype(np.float64) for own in feeds]


def _seconds(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The least times. The calls take turns, so that the machine's slow moments fall on all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * rounds:
        began = perf_counter()
        call()
        times[name].append(perf_counter() - began)
    return {name: min(own) for name, own in times.items()}


def measure(name: str, folder: Path, rounds: int) -> Row:
    (source, feeds), kind = prepared(name, folder), CASES[name].kind
    paths = {way: folder / f"{name}-{way}.onnx" for way in (*_OURS, *_THEIRS)}
    writers = {way: partial(_write, way, source, path) for way, path in paths.items()}
    for write in writers.values():  # It also fills the caches.
        write()
    timed = {"float": source} | {way: paths[way] for way in (*_OURS, "dynamic")}
    sessions = {way: _session(path) for way, path in timed.items()}
    expected, errors = _outputs(sessions["float"], feeds), {}
    for way in paths:
        session = sessions[way] if way in _OURS else _session(_without_saturation(paths[way]))
        distance = speech_distance if kind == "speech" else _distance
        error, norm = np.sum([*map(distance, expected, _outputs(session, feeds))], axis=0)
        errors[way] = float(np.sqrt(error / norm))
    runs = {way: partial(session.run, None, feeds[0]) for way, session in sessions.items()}
    run_rounds = max(rounds, int(_RUN_SECONDS / sum(_seconds(runs, 1).values())))
    return Row(
        model=name,
        kind=kind,
        setting=f"{setting_here(None).cpu}, with ONNX Runtime {onnxruntime.__version__}",
        has_vnni="vnni" in Path("/proc/cpuinfo").read_text(),
        bytes={way: path.stat().st_size for way, path in timed.items()},
        errors=errors,
        run_seconds=_seconds(runs, run_rounds),
        quantize_seconds=_seconds({way: writers[way] for way in ("int8", "dynamic")}, rounds),
    )
