"""pytorch_model.bin gives what the same weights give from safetensors, and runs no code."""

import json
import os
import sys
import zipfile

import pytest
import torch
import transformers
from safetensors.torch import load_file

import nqk
from devtools.generate_checkpoint import generate
from tests.support.checkpoints import EMBEDDING, HEAD, contents

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("layout", ["whole", "shards", "shards with no index"])
def test_a_folder_gives_the_same_files(tmp_path, layout):
    generate(source := tmp_path / "model", 1, 64, vocab_size=300)
    nqk.quantize_file(source, tmp_path / "expected.gguf", "Q8_0")
    state = load_file(source / "model.safetensors")
    (source / "model.safetensors").rename(tmp_path / "kept")
    state = {name: tensor.clone() for name, tensor in state.items()}
    layers = {name: state.pop(name) for name in list(state) if ".layers." in name}
    state[HEAD] = state[EMBEDDING]
    files = {"pytorch_model-00001-of-00002.bin": state, "pytorch_model-00002-of-00002.bin": layers}
    for name, some in (
        {"pytorch_model.bin": state | layers} if layout == "whole" else files
    ).items():
        torch.save(some, source / name)
    if layout == "shards":
        index = {"weight_map": {name: file for file in files for name in files[file]}}
        (source / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    nqk.quantize_file(source, tmp_path / "found.gguf", "Q8_0")
    assert (tmp_path / "found.gguf").read_bytes() == (tmp_path / "expected.gguf").read_bytes()
    assert HEAD not in [t.name for t in nqk.quantize_file(source, tmp_path / "out", "int8").tensors]
    assert not [name for name in contents(tmp_path / "out") if "pytorch" in name]


@pytest.mark.parametrize(
    "kind", ["T5ForConditionalGeneration", "BertForMaskedLM", "RobertaForMaskedLM"]
)
def test_tied_weights_are_written_once(tmp_path, kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
    model = (kind := getattr(transformers, kind))(kind.config_class(**sizes))
    model.save_pretrained(tmp_path / "usual")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    nqk.quantize_file(tmp_path / "pickled", tmp_path / "out", "float32")
    found, expected = (load_file(tmp_path / n / "model.safetensors") for n in ("out", "usual"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_views_and_every_kind_of_element(tmp_path):
    whole = torch.arange(600.0).reshape(20, 30)
    state = {
        "part": whole[3:5],
        "turned": whole.T,
        "strided": whole[1::2, 2::3],
        "one": whole[4, 4],
    }
    state |= {"empty": torch.empty(0, 3), "mask": whole > 9, "ids": torch.arange(5).expand(2, 5)}
    state |= {"half": torch.nn.Parameter(whole.half()), "bytes": whole.to(torch.uint8)}
    torch.save(state, tmp_path / "a.pt")
    nqk.quantize_file(tmp_path / "a.pt", tmp_path / "a.safetensors", "float32", exclude="half")
    torch.testing.assert_close(load_file(tmp_path / "a.safetensors"), state, rtol=0, atol=0)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"weight": MakesAFolder(tmp_path / "ran")}, tmp_path / "a.bin")
    with pytest.raises(nqk.CheckpointError, match=r"holds more than weights \(\w+\.mkdir\)"):
        nqk.quantize_file(tmp_path / "a.bin", tmp_path / "a.safetensors", "float16")
    assert not (tmp_path / "ran").exists()


def compress(path):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), "truncated or damaged"),
        (lambda path: path.write_bytes(b"version https://git-lfs.github.com"), "Git LFS pointer"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "before PyTorch"),
        (lambda path: torch.save({"epoch": 3}, path), "plain tensors, at 'epoch'"),
        (lambda path: torch.save([torch.ones(1)], path), "not a dictionary"),
        (lambda path: torch.save({"w": torch.ones(1).expand(10**6, 10**6)}, path), "cannot read w"),
        (compress, "compressed pickle"),
    ],
)
def test_refusal(tmp_path, spoil, cause):
    torch.save({"weight": torch.ones(8, 64)}, path := tmp_path / "a.bin")
    spoil(path)
    with pytest.raises(nqk.CheckpointError, match=cause):
        nqk.quantize_file(path, tmp_path / "a.safetensors", "float16")


def test_without_torch_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(8, 64)}, tmp_path / "a.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(nqk.MissingExtraError, match="pip install"):
        nqk.quantize_file(tmp_path / "a.bin", tmp_path / "a.safetensors", "float16")
