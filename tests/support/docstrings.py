"""The examples in public docstrings."""

import doctest
import inspect
from importlib import import_module

import numpy as np
import onnx
import pytest

import nqk
from devtools.gguf_models import save_llama
from devtools.onnx_models import matmul_model, restoring_model


def public_objects(*modules):
    """pytest parameters: each function, class and method that nqk documents, and its module."""
    for module in map(import_module, modules):
        for value in (getattr(module, name) for name in module.__all__):
            members = vars(value).items() if inspect.isclass(value) else ()
            methods = [m for name, m in members if inspect.isfunction(m) and name[0] != "_"]
            for one in (value, *methods):
                is_ours = callable(one) and one.__module__.startswith("nqk")
                if is_ours and (one.__doc__ or module is nqk):
                    yield pytest.param(one, module, id=f"{module.__name__}.{one.__qualname__}")


def assert_example_runs(value, module, folder, monkeypatch, **names):
    monkeypatch.chdir(folder)
    save_llama(folder / "model.gguf")
    onnx.save(matmul_model(np.ones((64, 8), np.float32)), "model.onnx")
    onnx.save(restoring_model(np.ones(2, np.float32), np.float32(1), np.int8(0)), "qdq.onnx")
    names |= {"nqk": nqk, "np": np, "onnx": onnx}
    names |= {} if module is nqk else {name: getattr(module, name) for name in module.__all__}
    test = doctest.DocTestParser().get_doctest(value.__doc__, names, value.__name__, None, 0)
    failed, tried = doctest.DocTestRunner().run(test)
    assert (failed, tried > 0) == (0, True)
