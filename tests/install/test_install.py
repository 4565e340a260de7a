"""nqk installs into an empty environment, and quantizes a model away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import nqk
from devtools.generate_checkpoint import generate
from tests import ROOT


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_wheel_holds_the_package_and_nothing_else(dist):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("nqk/**/*.py")}
    assert packed == sources | {"nqk/py.typed"}


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_an_install_writes_what_the_checkout_writes(route, dist, tmp_path):
    source = {
        "wheel": next(dist.glob("*.whl")),
        "sdist": next(dist.glob("*.tar.gz")),
        "git": f"git+{ROOT.as_uri()}",
    }[route]
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/nqk"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", source, cwd=tmp_path)

    home = run(python, "-c", "import nqk; print(nqk.__file__)", cwd=tmp_path)
    assert Path(home).is_relative_to(tmp_path / "env")
    version = "from importlib.metadata import version; print(version('nqk'))"
    assert run(python, "-c", version, cwd=tmp_path) == nqk.__version__
    assert run(command, "--version", cwd=tmp_path) == f"nqk {nqk.__version__}"

    generate(tmp_path / "model", layers=1, width=128)
    run(command, "quantize", "model", "installed", "--format", "int8", cwd=tmp_path)
    expected = nqk.quantize_file(tmp_path / "model", tmp_path / "checkout", "int8")
    assert any(tensor.quantized for tensor in expected.tensors)
    assert contents(tmp_path / "installed") == contents(tmp_path / "checkout")
