"""The ONNX benchmark's measures tell better from worse."""

from dataclasses import replace

import numpy as np

from benchmarks.onnx_goals.measure import speech_distance
from benchmarks.onnx_goals.results import RESULTS, goals


def notes(*hertz_and_samples):
    return np.concatenate([np.sin(np.arange(n) * np.pi * f / 12_000) for f, n in hertz_and_samples])


def test_speech_may_change_its_pace_but_not_its_sounds():
    spoken = notes((300, 9000), (900, 9000))
    slower, other = notes((300, 12_000), (900, 8000)), notes((300, 9000), (1500, 9000))
    assert np.divide(*speech_distance(spoken, slower)) < 0.01
    assert np.divide(*speech_distance(spoken, other)) > 0.5


def test_a_cpu_with_vnni_has_a_stricter_goal():
    row = replace(
        RESULTS.stored()[0], kind="encoder", run_seconds={"float": 10, "int8": 8, "int4": 9}
    )
    for has_vnni in (False, True):
        missed = [
            what for what, ratio, most in goals(replace(row, has_vnni=has_vnni)) if ratio > most
        ]
        assert ("run_seconds of int8 over float" in missed) == has_vnni
