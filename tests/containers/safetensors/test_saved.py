"""`nqk.save` and `nqk.load`."""

from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import nqk
from tests.support.block_cases import heavy_tailed
from tests.support.compare import assert_same

# In hex, since it is no model but has a model's suffix.
VERSION_1 = Path(__file__).with_name("saved-1.hex")


def results():
    x = heavy_tailed((2, 32))
    formats = "int3:8", "uint16:row:symmetric:bf16", "nf4:16", "fp4:16:fp8", "mxfp8", "q4_0"
    solved = nqk.gptq(x, np.diag(np.arange(32.0)), "uint4:8", act_order=True)
    odd = {"": nqk.quantize(1.5, "int8"), "é.\n": nqk.quantize(x[:0], "int4"), "solved": solved}
    return {format: nqk.quantize(x, format) for format in formats} | odd


def assert_equal_results(loaded, expected):
    assert list(loaded) == list(expected)
    for name, result in expected.items():
        assert type(loaded[name]) is type(result)
        assert_same(loaded[name], result)


def test_every_kind_comes_back(tmp_path):
    nqk.save(path := tmp_path / "saved.safetensors", results())
    assert_equal_results(nqk.load(path), results())
    with safe_open(path, "numpy") as file:
        assert (file.metadata()["nqk.version"], file.get_tensor("int3:8.codes").size) == ("1", 24)


def test_version_1_opens(tmp_path):
    (path := tmp_path / "saved").write_bytes(bytes.fromhex(VERSION_1.read_text()))
    assert_equal_results(nqk.load(path), results())


def test_no_changed_bit_goes_unnoticed(tmp_path):
    expected = {"a": nqk.quantize(heavy_tailed((2, 8)), "int4:4")}
    nqk.save(path := tmp_path / "saved", expected)
    whole = path.read_bytes()
    for place in range(len(whole)):
        for damaged in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :],
        ):
            path.write_bytes(damaged)
            with pytest.raises(nqk.CheckpointError, match="saved"):
                nqk.load(path)


def test_a_newer_file_and_a_failed_save(tmp_path):
    nqk.save(path := tmp_path / "saved", {})
    with pytest.raises(TypeError, match="not ndarray"):
        nqk.save(path, {"a": np.ones(2)})
    assert nqk.load(path) == {}
    path.write_bytes(path.read_bytes().replace(b'version":"1', b'version":"2'))
    with pytest.raises(nqk.CheckpointError, match="version 2, which needs a newer nqk"):
        nqk.load(path)
