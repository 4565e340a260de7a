"""`nqk.save` and `nqk.load`."""

from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import nqk
from tests.support.block_cases import heavy_tailed
from tests.support.compare import assert_same
from tests.support.dlpack import Exported

# In hex, since it is no model but has a model's suffix.
VERSION_1 = Path(__file__).with_name("saved-1.hex")
VERSION_2 = Path(__file__).with_name("saved-2.hex")


def results():
    x = heavy_tailed((2, 32))
    formats = "int3:8", "uint16:row:symmetric:bf16", "nf4:16", "fp4:16:fp8", "mxfp8", "q4_0"
    solved = nqk.gptq(x, np.diag(np.arange(32.0)), "uint4:8", act_order=True)
    odd = {"": nqk.quantize(1.5, "int8"), "é.\n": nqk.quantize(x[:0], "int4"), "solved": solved}
    return {format: nqk.quantize(x, format) for format in formats} | odd


def results_and_arrays():
    numbers = np.arange(6).reshape(2, 3)
    names = "bool int8 uint16 int32 uint64 float16 bfloat16 float64 int4 float8_e5m2 float4_e2m1fn"
    arrays = {name: numbers.astype(np.float32).astype(name) for name in names.split()}
    odd = {"up.scale": np.array(0.5, np.float32), "empty": np.empty((0, 3), np.int16)}
    return {"up": nqk.quantize(heavy_tailed((2, 8)), "int4:4")} | arrays | odd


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


def test_arrays_come_back_beside_results(tmp_path):
    nqk.save(path := tmp_path / "saved.safetensors", results_and_arrays())
    assert_equal_results(nqk.load(path), results_and_arrays())
    with safe_open(path, "numpy") as file:
        assert file.metadata()["nqk.version"] == "2"
        for name in "bool", "int8", "uint16", "uint64":
            assert_same(file.get_tensor(f"{name}.values"), results_and_arrays()[name])


def test_arrays_in_any_memory_order(tmp_path):
    x = heavy_tailed((3, 5))
    nqk.save(path := tmp_path / "saved", {"a": x.T, "b": x.astype(">f4"), "c": Exported(x)})
    assert_equal_results(nqk.load(path), {"a": x.T.copy(), "b": x, "c": x})


@pytest.mark.parametrize(
    ("sample", "expected"), [(VERSION_1, results), (VERSION_2, results_and_arrays)]
)
def test_every_version_opens(sample, expected, tmp_path):
    (path := tmp_path / "saved").write_bytes(bytes.fromhex(sample.read_text()))
    assert_equal_results(nqk.load(path), expected())


@pytest.mark.parametrize("is_plain", [False, True])
def test_no_changed_bit_goes_unnoticed(is_plain, tmp_path):
    x = heavy_tailed((2, 8))
    expected = {"a": x.astype(np.int16) if is_plain else nqk.quantize(x, "int4:4")}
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
    for value, cause in ({}, "'a' must be an array.*not dict"), (np.array(["b"]), "'a' is .* <U1"):
        with pytest.raises(TypeError, match=cause):
            nqk.save(path, {"a": value})
    assert nqk.load(path) == {}
    path.write_bytes(path.read_bytes().replace(b'version":"1', b'version":"3'))
    with pytest.raises(nqk.CheckpointError, match="version 3, which needs a newer nqk"):
        nqk.load(path)
