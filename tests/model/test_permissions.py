"""No output can be read by someone who cannot read what it is made from."""

import os
import stat
import sys

import pytest

import nqk
from devtools.generate_checkpoint import generate
from nqk._model.permissions import permitted
from tests.cli.support import INDEX, SHARDS, run_here
from tests.containers.onnx.test_quantize import external_model
from tests.support.checkpoints import add_files


@pytest.fixture(autouse=True)
def usual_umask():
    old = os.umask(0o022)
    yield
    os.umask(old)


def modes(folder):
    paths = folder, *folder.rglob("*")
    return {p.relative_to(folder).as_posix(): stat.S_IMODE(p.stat().st_mode) for p in paths}


def test_each_file_and_folder_keeps_its_mode(llama, out):
    add_files(llama, "1_Pooling/config.json", "LICENSE", "vocab.txt")
    chosen = {".": 0o750, "1_Pooling": 0o700, "LICENSE": 0o400, "tokenizer.json": 0o600}
    for name, mode in (chosen | dict.fromkeys([*SHARDS, INDEX], 0o640)).items():
        (llama / name).chmod(mode)
    seen = set()

    def look(*_):
        seen.update(stat.S_IMODE(path.stat().st_mode) for path in out.parent.iterdir())

    nqk.quantize_file(llama, out, "int4", progress=look)
    assert (modes(out), seen) == (modes(llama), {0o700})


@pytest.mark.parametrize(
    ("private", "mode"), [("model.safetensors", 0o600), (".", 0o600), (None, 0o644)]
)
@pytest.mark.parametrize("is_split", [False, True])
def test_gguf_and_the_files_about_it(quantize, tmp_path, out, private, mode, is_split):
    (model := tmp_path / "model").mkdir()
    generate(model, width=64)
    (model / "model.safetensors").chmod(0o644)
    if private:
        (model / private).chmod((model / private).stat().st_mode & 0o700)
    files = f"--save-plan={out}.txt", f"--measurements={out}.json", "--types=q4_0,q8_0"
    size = nqk.quantize_file(model, f"{out}.gguf", "Q4_0", dry_run=True).file_bytes
    split = [f"--split-max-size={size}"] * is_split
    assert quantize(model, f"{out}.gguf", "--bits=7", *files, *split).status == 0
    found = [stat.S_IMODE(path.stat().st_mode) for path in out.parent.iterdir()]
    assert found == [mode] * (3 + is_split)


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_onnx_and_its_plot(capsys, tmp_path, out, mode):
    source = external_model(tmp_path, (32, 8))
    (tmp_path / "weights").write_bytes(bytes(range(64)) * 16)
    (tmp_path / "weights").chmod(mode)
    tmp_path.chmod(0o755)
    nqk.quantize_file(source, f"{out}.onnx", "int4")
    assert run_here(capsys, "report", source, "--format=int4", f"--plot={out}.svg").status == 0
    found = {path.name: stat.S_IMODE(path.stat().st_mode) for path in out.parent.iterdir()}
    assert found == dict.fromkeys(["out.onnx", "out.onnx.data", "out.svg"], mode)


def test_a_private_output_stays_private_when_it_is_replaced(llama, out):
    for shard in SHARDS:
        (llama / shard).chmod(0o666)
    nqk.quantize_file(llama, out := out.with_suffix(".safetensors"), "float16")
    assert modes(out) == {".": 0o644}
    out.chmod(0o600)
    nqk.quantize_file(llama, out, "float16", force=True)
    assert modes(out) == {".": 0o600}


def test_another_group_gets_only_what_others_had(llama):
    (path := llama / INDEX).chmod(0o640)
    own = path.stat().st_gid
    assert [permitted([path], group, exact=True) for group in (own, own + 1)] == [0o640, 0o600]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep ACLs elsewhere")
def test_one_users_access_does_not_become_the_groups(llama, monkeypatch):
    (path := llama / INDEX).chmod(0o640)
    monkeypatch.setattr(os, "listxattr", lambda _: ["system.posix_acl_access"])
    assert permitted([path], exact=True) == 0o600
