"""Bad files, bad weights and bad arguments each get one line that names the cause."""

import io
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest

from nqk._containers.registry import open_model
from nqk._errors import CheckpointError
from nqk._model import tensors
from tests.cli.support import matrix, save


@pytest.mark.parametrize("name", ["absent", "./a/b", "a/b/c", "models/m.safetensors", ""])
def test_missing_path(report, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert "no such file" in report(name).refusal()


def test_file_truncated_anywhere(report, tmp_path):
    path = save(tmp_path / "m.safetensors", weight=matrix(2, 2))
    whole = path.read_bytes()
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        assert f"{path} is truncated" in report(path).refusal()


def test_file_truncated_after_it_was_opened(model):
    last = open_model(str(model)).tensors[-1]
    model.write_bytes(model.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="truncated"):
        list(last.slabs())


def zipped_pickle():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return content.getvalue()


def with_header(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (zipped_pickle(), "pickle checkpoint"),
        (pickle.dumps({"weight": [1.0]}, protocol=2), "pickle checkpoint"),
        (b"GGUF\3\0\0\0" + bytes(16), "holds no tensors"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"some notes about a model", "not a safetensors file"),
        (with_header(b'{"w": }'), "damaged header"),
        (with_header(b'{"w":{"dtype":"F32","shape":[9,9],"data_offsets":[0,0]}}'), "damaged"),
        (with_header(b"{}"), "no matrix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_of_another_kind(report, model, content, cause):
    model.write_bytes(content)
    assert cause in report(model).refusal()


@pytest.mark.parametrize("format", ["uint4", "float16", "float4_e2m1fn", "q8_0"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "an infinity")])
def test_weight_that_is_not_finite(report, tmp_path, monkeypatch, format, dtype, value, word):
    monkeypatch.setattr(tensors, "SLAB_WEIGHTS", 128)
    bad = matrix().reshape(2, 4, 64).astype(dtype)
    bad[1, 3, 5] = value
    path = save(tmp_path / "m.safetensors", good=matrix(), **{"mlp\x1b[0m": bad})
    message = report(path, "--format", format, "--json").refusal()
    assert rf"tensor mlp\x1b[0m holds {word} at [1, 3, 5]" in message


def test_scale_too_large_for_its_type(report, tmp_path):
    path = save(tmp_path / "m.safetensors", huge=1e9 * matrix())
    assert "too large for uint4:32 with float16 scales" in report(path, "--format=uint4").refusal()
    assert report(path, "--format=uint4", "--scale-dtype=float32").status == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--format", "unit4"], "uint4"),
        (["--format", "uint4:0"], "positive number"),
        (["--format", "uint4:32:64"], "[:BLOCK]"),
        (["--format", "bfloat16:32"], "takes no block"),
        (["--format", "q4_k:32"], "takes no block"),
        (["--format", "float8_e4m3fn:0"], "positive number"),
        (["--threads", "0"], "1 or more"),
        (["--worst", "many"], "whole number"),
        (["--colour"], "unrecognized"),
    ],
)
def test_bad_arguments(report, model, arguments, cause):
    assert cause in report(model, *arguments).refusal(status=2)


def test_a_header_over_the_limit_names_it(report, model):
    with model.open("wb") as file:
        file.write((100_000_008).to_bytes(8, "little") + b"{")
        file.truncate(100_000_016)
    assert "the limit is 100,000,000" in report(model).refusal()
