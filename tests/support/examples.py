"""The Python examples of the README and docs/, each run as a reader would run it."""

import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest

from devtools.onnx_models import layer_model, matmul_model
from tests import ROOT

_FENCE = re.compile(r"^ *```py(?:thon)?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
_PROMISE = re.compile(r"^print\(.*\)  # (.*)$", re.MULTILINE)
_HOST = re.compile(
    r"^[^#\n]*\b(?:bitsandbytes|coremltools|keras|modelopt|torch|transformers)\b", re.MULTILINE
)


def examples(*, needing_a_host):
    """pytest parameters, named by page and line."""
    found = []
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for fence in _FENCE.finditer(text):
            code, line = textwrap.dedent(fence[1]), text.count("\n", 0, fence.start()) + 1
            if bool(_HOST.search(code)) == needing_a_host:
                found.append(pytest.param(code, id=f"{page.name}:{line}"))
    assert found
    return found


def assert_runs(code, folder):
    """It must succeed, and print just what the comments on its `print` lines say."""
    onnx.save(matmul_model(np.ones((64, 8), np.float32)), folder / "model.onnx")
    onnx.save(layer_model("MatMul"), folder / "qdq.onnx")
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == _PROMISE.findall(code)
