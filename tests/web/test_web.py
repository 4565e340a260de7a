"""onnxruntime-web runs the outputs, under Node. `make test-web` installs it."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests import ROOT
from tests.containers.onnx.support import TOLERANCES, converted, errors, every_layer, run


def run_in_node(path, feeds):
    given = {
        name: {"type": x.dtype.name, "values": x.ravel().tolist(), "shape": x.shape}
        for name, x in feeds.items()
    }
    command = "node", Path(__file__).with_name("run.mjs"), ROOT / "build/web", path
    printed = subprocess.check_output(command, input=json.dumps(given), text=True)
    return [np.float32(values).reshape(shape) for shape, values in json.loads(printed)]


@pytest.mark.parametrize("standard", [True, False])
@pytest.mark.parametrize("format", TOLERANCES)
def test_every_layer(tmp_path, format, standard):
    model, feeds = every_layer()
    path, _ = converted(tmp_path, model, format, standard_ops=standard)
    found = run_in_node(path, feeds)
    assert max(errors(found, run(model, feeds))) < TOLERANCES[format]
    assert max(errors(found, run(path, feeds))) < (1e-4 if standard else 0.02)
