"""`nqk.patch` and `nqk run` on every host."""

import sys
import warnings
from importlib import import_module

import pytest

import nqk
from nqk.compat._patching import LIBRARY_NAMES, declaration
from tests.cli.support import run_process

pytestmark = [pytest.mark.torch, pytest.mark.patched_libraries]

HOOKED = {name: [hook.module for hook in declaration(name).hooks] for name in LIBRARY_NAMES}
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    for modules in HOOKED.values():
        for module in modules:
            import_module(module)


def functions(host):
    """Every function that a loaded module of the host has a name for."""
    return {
        (module_name, name): id(value)
        for module_name, module in list(sys.modules.items())
        if module_name.partition(".")[0] == host
        for name, value in vars(module).items()
        if callable(value)
    }


def snapshot():
    return {host: functions(host) for host in LIBRARY_NAMES}


@pytest.mark.parametrize("hosts", [*((name,) for name in LIBRARY_NAMES), ()], ids=str)
def test_patch_twice_and_undo(hosts):
    before = snapshot()
    with nqk.patch(*hosts):
        during = snapshot()
        with nqk.patch(*hosts):
            assert snapshot() == during
        assert snapshot() == during
    assert snapshot() == before
    assert tuple(host for host in before if before[host] != during[host]) == (
        hosts or LIBRARY_NAMES
    )
    for host, old in before.items():
        replaced = {old[key] for key in old if during[host][key] != old[key]}
        assert replaced.isdisjoint(during[host].values()), "a copy of an original was left"


def test_one_host_that_does_not_fit_stops_them_all(monkeypatch):
    monkeypatch.setattr(sys.modules[HOOKED["modelopt"][0]], "qdq_to_dq", lambda model, strict: 0)
    before = snapshot()
    with pytest.raises(ImportError, match=r"modelopt 0\.49.*\(model, strict\), not \(onnx_model\)"):
        nqk.patch()
    assert snapshot() == before


def test_run_patches_each_host_as_it_is_imported(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, gguf, bitsandbytes, coremltools, keras, modelopt.onnx\n"
        f"for host, modules in {HOOKED}.items():\n"
        "    values = [v for module in modules for v in vars(sys.modules[module]).values()]\n"
        "    files = [v.__code__.co_filename for v in values if type(v) is type(lambda: 0)]\n"
        f"    print(host, any(file.startswith({nqk.__path__[0]!r}) for file in files))\n"
        "print(sys.modules['modelopt.onnx.quantization.quantize'].qdq_to_dq.__globals__['__name__'])\n"
    )
    outcome = run_process("run", tmp_path / "script.py")
    assert (outcome.status, "nqk: warning" in outcome.err) == (0, False), outcome.err
    expected = [*(f"{host} True" for host in LIBRARY_NAMES), "nqk.compat._patches.modelopt"]
    assert outcome.out.splitlines()[-6:] == expected
