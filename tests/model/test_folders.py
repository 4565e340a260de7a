"""Finding a checkpoint's files."""

import pytest

from nqk._containers.registry import open_model
from tests.cli.support import INDEX, SHARDS, matrix, save, save_sharded, write_index


@pytest.fixture
def folder(tmp_path):
    return save_sharded(tmp_path / "model")


def contents(path):
    return {t.name: t.read().tobytes() for t in open_model(str(path)).tensors}


EXPECTED = {"first": matrix().tobytes(), "second": matrix(16, seed=1).tobytes()}


def test_index_chooses_the_files(folder):
    save(folder / "consolidated.safetensors", other=matrix())
    assert contents(folder) == contents(folder / INDEX) == EXPECTED


def test_shards_without_an_index(folder):
    (folder / INDEX).unlink()
    (folder / f"._{SHARDS[0]}").write_bytes(b"\0\5\26\7")
    assert contents(folder) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_index_saved_by_a_windows_editor(folder, encoding):
    text = (folder / INDEX).read_text().replace(",", ",\r\n")
    (folder / INDEX).write_bytes(text.encode(encoding))
    assert contents(folder) == EXPECTED


def test_shards_may_be_links_as_in_the_hub_cache(folder, tmp_path):
    (folder / SHARDS[0]).symlink_to((folder / SHARDS[0]).rename(tmp_path / "blob"))
    assert contents(folder) == EXPECTED


@pytest.mark.parametrize("with_index", [True, False])
def test_missing_shard(report, folder, with_index):
    (folder / SHARDS[1]).unlink()
    if not with_index:
        (folder / INDEX).unlink()
    assert f"missing the shard {SHARDS[1]}" in report(folder).refusal()


@pytest.mark.parametrize("shard", ["../x.safetensors", "a/../../x.safetensors", r"..\x", "{}"])
def test_shard_outside_the_folder(report, folder, tmp_path, shard):
    outside = save(tmp_path / "x.safetensors", first=matrix())
    write_index(folder, first=shard.format(outside))
    assert "outside its folder" in report(folder).refusal()


def test_tensor_that_its_shard_lacks(report, folder):
    write_index(folder, first=SHARDS[0], second=SHARDS[0])
    assert f"puts second in {SHARDS[0]}" in report(folder).refusal()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {', "not valid JSON"),
        ("[]", "no weight_map"),
        ('{"weight_map": {"first": 1}}', "no weight_map"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_broken_index(report, folder, text, cause):
    (folder / INDEX).write_text(text)
    assert cause in report(folder).refusal()


def test_two_files_with_the_same_tensor(report, tmp_path):
    for name in ("fp16.safetensors", "fp32.safetensors"):
        save(tmp_path / name, weight=matrix())
    assert "both hold weight" in report(tmp_path).refusal()


def test_folder_without_safetensors(report, tmp_path):
    assert "no safetensors file" in report(tmp_path).refusal()
    (tmp_path / "pytorch_model.bin").touch()
    assert "pytorch_model.bin is empty" in report(tmp_path).refusal()


def test_folder_of_gguf_files_names_the_model(report, tmp_path):
    names = ["imatrix.gguf", "mmproj-f16.gguf", "z-00001-of-00002.gguf", "z-00002-of-00002.gguf"]
    for name in names:
        (tmp_path / name).touch()
    assert f"such as {tmp_path / names[2]}" in report(tmp_path).refusal()
