"""`nqk.patch`, on gguf. test_patch_every_library.py has the others."""

import sys

import gguf
import numpy as np
import pytest

import nqk
from nqk.compat import _patching
from tests.cli.support import run_process

ROWS = np.ones((1, 256), np.float32)


def state():
    classes = gguf.quants._type_traits.values()
    return [dict(vars(owner)) for owner in (gguf, gguf.quants, *classes)]


def is_patched():
    try:
        return gguf.quantize(ROWS, gguf.GGMLQuantizationType.Q6_K).shape == (1, 210)
    except NotImplementedError:
        return False


@pytest.fixture(autouse=True)
def everything_is_put_back():
    before = state()
    yield
    assert state() == before


def python(code):
    return run_process("-c", code, command=[sys.executable])


def test_takes_effect_at_once_and_a_block_undoes_it():
    patch = nqk.patch("gguf")
    assert is_patched()
    for _ in range(2):
        with patch:
            assert is_patched()
            assert gguf.quantize is gguf.quants.quantize
        assert not is_patched()


def test_an_exception_undoes_it():
    with pytest.raises(KeyError), nqk.patch("gguf"):
        raise KeyError
    assert not is_patched()


def test_twice_is_harmless():
    with nqk.patch("gguf", "gguf"):
        once = state()
        nqk.patch("gguf")
        with nqk.patch("gguf"):
            assert state() == once
        assert is_patched()


def test_no_argument_means_all_that_are_installed(monkeypatch):
    for name in set(_patching.LIBRARY_NAMES) - {"gguf"}:
        monkeypatch.setitem(sys.modules, name, None)
    with nqk.patch():
        assert is_patched()


def test_with_no_argument_a_host_that_fails_to_import_is_passed_over(monkeypatch, tmp_path):
    (tmp_path / "modelopt.py").write_text("import a_missing_requirement")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("modelopt")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(_patching, "LIBRARY_NAMES", ("gguf", "modelopt"))
    with pytest.warns(UserWarning, match="modelopt .* 'a_missing_requirement'"), nqk.patch():
        assert is_patched()
    with pytest.raises(ModuleNotFoundError, match="a_missing_requirement"):
        nqk.patch("gguf", "modelopt")

    (tmp_path / "modelopt.py").write_text("__version__ = '0.1'")
    with pytest.raises(ImportError, match=r"modelopt 0\.1: it has no module .* fits nvidia-mod"):
        nqk.patch()
    del sys.modules["modelopt"]


def test_unknown_host():
    with pytest.raises(ValueError, match="unknown library 'onnx'; choose from gguf, coremltools"):
        nqk.patch("gguf", "onnx")


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (gguf.quants, "quantize", lambda data, qtype, imatrix=None: 0, "qtype, imatrix="),
        (gguf.quants, "_apply_over_grouped_rows", None, "no function _apply_over_grouped_rows"),
        (gguf.Q5_K, "type_size", 180, r"Q5_K .* \(256, 180\)"),
    ],
)
def test_a_version_that_does_not_fit_is_refused(owner, name, value, reason):
    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(owner, name, value)
        before = state()
        with pytest.raises(ImportError, match=f"cannot patch the gguf .*{reason}.* fits gguf 0.19"):
            nqk.patch("gguf")
        assert state() == before


def test_a_reloaded_host_can_be_patched_again():
    outcome = python(
        "import importlib, gguf, nqk; nqk.patch('gguf'); importlib.reload(gguf.quants)\n"
        "nqk.patch('gguf'); print(gguf.quants.Q4_K.quantize_blocks.__module__)"
    )
    assert outcome.out == "nqk.compat._gguf.rows\n", outcome.err


@pytest.mark.parametrize(
    ("host", "code", "package"),
    [
        ("gguf", "import nqk.compat.gguf", "gguf"),
        ("onnx", "import nqk.compat.onnx", "onnx"),
        ("gguf", "nqk.patch('gguf')", "gguf"),
        ("modelopt", "nqk.patch('modelopt')", "nvidia-modelopt"),
    ],
)
def test_a_missing_host_says_what_to_install(host, code, package):
    outcome = python(f"import sys, nqk; sys.modules[{host!r}] = None; {code}")
    assert outcome.err.endswith(f"not installed; install it with `pip install {package}`\n")


def test_importing_nqk_imports_no_host():
    outcome = python(
        "import sys, nqk, nqk.compat; from nqk import *\n"
        "print({'gguf', 'coremltools', 'keras', 'modelopt', 'onnx', 'torch'} & set(sys.modules))"
    )
    assert outcome.out == "set()\n", outcome.err
