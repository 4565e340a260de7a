"""What loaders and the card need arrives, and all else is named in the summary."""

import json

import numpy as np
import pytest

import nqk
from tests.cli.support import INDEX, matrix, save
from tests.support.checkpoints import CONFIG, add_files, config_of, contents, save_llama, stored

ARRIVE = (
    *("README.md", "LICENSE", "LICENSE-APACHE-2.0.txt", "MODEL_LICENSE.md", "NOTICE"),
    *("modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "tokenizer.model"),
    *("2_Dense/config.json", "2_Dense/model.safetensors", "3_Dense/pytorch_model.bin"),
    *("adapter_config.json", "adapter_model.safetensors", "colbert_linear.pt", "model_head.pkl"),
    *("lora/adapter_config.json", "lora/adapter_model.bin", "additional_chat_templates/a.jinja"),
    *("generation_config.json", "chat_template.jinja", "vocab.txt", "preprocessor_config.json"),
)
LEFT = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "model.fp16.safetensors"),
    *("consolidated.safetensors", "optimizer.pt", "q4.gguf", "adapter_model.bin", ".DS_Store"),
    *("2_Dense/pytorch_model.bin", "old/adapter_config.json", "lora/train.jsonl", "1_Pooling/.env"),
    *(".env", "train.jsonl", "train.py", "preprocessing_data.py", "training_args.bin", "loss.png"),
    *("wandb_config.json", "trainer_state.json", "license_key.txt", "license.json", "vocab.csv"),
    *("notice_to_staff.txt", "embeddings.pt", "ema.safetensors", "config_prod.json"),
    "processing_data.py",
)
LEFT_FOLDERS = (
    *("onnx/model.onnx", "original/consolidated.00.pth", ".git/HEAD", "wandb/run/config.json"),
    *("checkpoint-50/adapter_config.json", "checkpoint-50/adapter_model.bin", "data/config.json"),
)


def named(result):
    lists = (note[:-1].partition(": ")[2] for note in result.notes if note.startswith("Left out"))
    return {name for listed in lists for name in listed.split(", ")}


@pytest.mark.parametrize("format", ["int4", "bfloat16"])
def test_every_file_arrives_or_is_named(llama, out, format):
    before = contents(llama)
    source = contents(add_files(llama, *ARRIVE, *LEFT, *LEFT_FOLDERS))
    for force in (False, True):
        result = nqk.quantize_file(llama, out, format, force=force)
    written = contents(out)
    assert written.keys() == {*before, *ARRIVE}
    assert all(written[name] == source[name] for name in ARRIVE)
    assert named(result) == {*LEFT, *(name.split("/")[0] + "/" for name in LEFT_FOLDERS)}
    assert result.file_bytes == sum(map(len, written.values()))


def test_code_arrives_with_what_it_imports_and_reads(llama, out):
    code = {
        "net.py": "import os, helper\nfrom .layers.mlp import MLP\nfrom . import (rope, other)\n"
        "WORDS = 'words.txt'\nif __name__ == '__main__':\n"
        "    import train\n    open('data.json')",
        "layers/mlp.py": "from ..shared import *",
        "layers/__init__.py": "from .norm import Norm",
        **dict.fromkeys(["helper.py", "rope.py", "layers/norm.py", "words.txt", "split.py"], ""),
        "other.py": "PRIVATE = 'hf_token.txt', 'train.json'",
        **{"shared.py": "from .net import Net", "pool.py": ""},
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["split.Slow", None]}}),
        "modules.json": json.dumps([{"path": "", "type": "pool.Pooling"}]),
    }
    private = {"train.py", "data.json", "layers/notes.py", "hf_token.txt", "train.json"}
    save_llama(llama, CONFIG | {"auto_map": {"AutoModel": "owner/model--net.Net"}})
    before = contents(llama)
    add_files(llama, *private)
    for name, text in code.items():
        (llama / name).write_text(text)
    assert named(nqk.quantize_file(llama, out, "float16")) == private
    assert contents(out).keys() == {*before, *code}
    (llama / "rope.py").write_text("def cut(")
    with pytest.raises(nqk.CheckpointError, match=r"rope\.py is the model's code, and is not"):
        nqk.quantize_file(llama, out, "float16", force=True)


def test_only_the_pictures_that_the_card_shows_arrive(llama, out, tmp_path):
    shown = {"a.png", "assets/b c.JPG", "assets/d.svg", "e.gif", "thumb.webp", "f (1).png"}
    private = {"assets/unused.png", "comment.png", "example.png", "train.jsonl", "named.png"}
    before = contents(llama)
    add_files(tmp_path, "outside.png")
    (add_files(llama, *shown, *private) / "README.md").write_text(
        "---\nthumbnail: thumb.webp\n---\n"
        "![a [1]](./a.png 'title') ![](assets/b%20c.JPG?raw=true)\n"
        '<img width="9" src="assets/d.svg"> ![e][e] ![f](<f (1).png>) and named.png\n\n[e]: e.gif\n'
        "<!-- ![](comment.png) -->\n```\n![](example.png)\n```\n[data](train.jsonl)"
        " ![](train.jsonl) ![](../outside.png) ![](https://example.org/named.png)"
    )
    assert named(nqk.quantize_file(llama, out, "int4")) == private
    assert contents(out).keys() == {*before, *shown, "README.md"}


def test_many_files_of_a_kind_are_counted(llama, out):
    add_files(llama, ".env", *(f"sample-{n}.wav" for n in range(30)))
    assert named(nqk.quantize_file(llama, out, "int4")) == {".env", "*.wav (30)"}


def test_a_link_is_followed_only_to_a_file_of_its_kind(llama, out, tmp_path):
    home = add_files(tmp_path / "home", "vocab.txt", "key", "README.md", ".docker/config.json")
    (llama / "vocab.txt").symlink_to(home / "vocab.txt")
    (llama / "1_Pooling").symlink_to(add_files(tmp_path / "elsewhere", "config.json"))
    (llama / "1_Pooling" / "back").symlink_to(llama)
    (llama / "LICENSE").symlink_to(home / "key")
    (llama / "NOTICE").symlink_to(add_files(llama, ".env") / ".env")
    (llama / "README.md").symlink_to(home / "README.md")
    left = {"1_Pooling/back", "LICENSE", "NOTICE", ".env", "README.md"}
    assert named(nqk.quantize_file(llama, out, "int4")) == left
    assert contents(out).keys() > {"1_Pooling/config.json", "vocab.txt"}
    for name, target in (("chat_template.jinja", "key"), ("2_Dense", ".docker")):
        (llama / name).symlink_to(home / target)
        with pytest.raises(nqk.CheckpointError, match=f"{name}.* may be private"):
            nqk.quantize_file(llama, out, "int4", force=True)
        (llama / name).unlink()


@pytest.mark.parametrize(("name", "kept"), [("/home/ann/run", None), ("owner/base", "owner/base")])
def test_the_config_does_not_tell_where_the_model_lay(llama, out, name, kept):
    nqk.quantize_file(save_llama(llama, CONFIG | {"_name_or_path": name}), out, "float16")
    assert config_of(out).get("_name_or_path") == kept


def test_a_named_file_takes_what_loaders_read_and_names_the_rest(llama):
    add_files(llama, "taxes.pdf", "photos/a.jpg", "1_Pooling/config.json", "adapter_config.json")
    add_files(llama, "adapter_model.safetensors")
    (llama / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "1_Pooling"}]))
    for force in (False, True):
        result = nqk.quantize_file(llama / INDEX, llama / "out", "int4", force=force)
    assert named(result) == {"taxes.pdf", "photos/"}
    assert contents(llama / "out").keys() > {"1_Pooling/config.json", "adapter_model.safetensors"}


def test_a_named_adapter_takes_its_config(tmp_path, out):
    source = add_files(tmp_path / "lora", "adapter_config.json", "adapter_model.safetensors")
    nqk.quantize_file(source / "adapter_model.safetensors", out, "bfloat16")
    assert contents(out).keys() == contents(source).keys()


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "2_Dense/pytorch_model.bin"])
def test_a_part_whose_weights_are_not_really_there(llama, out, name):
    (path := add_files(llama, name) / name).write_bytes(b"version https://git-lfs.github.com/spec")
    with pytest.raises(nqk.CheckpointError, match="Git LFS"):
        nqk.quantize_file(llama, out, "int4")
    path.unlink()
    path.symlink_to(llama / "absent")
    with pytest.raises(nqk.CheckpointError, match="dead link"):
        nqk.quantize_file(llama, out, "int4")


def test_an_adapter_that_peft_would_pass_over_is_refused_and_can_be_mended(llama, out):
    adapter = add_files(llama, "adapter_config.json") / "adapter_model.safetensors"
    save(adapter, **{"base_model.model._orig_mod.model.up_proj.lora_A.weight": matrix()})
    with pytest.raises(nqk.CheckpointError, match="PEFT would pass over"):
        nqk.quantize_file(llama, out, "int4")
    nqk.quantize_file(adapter, mended := out.with_suffix(".safetensors"), "float32")
    assert list(stored(mended)) == ["base_model.model.model.up_proj.lora_A.weight"]


def test_one_file_names_what_it_cannot_hold(llama, out):
    result = nqk.quantize_file(llama, out.with_suffix(".safetensors"), "bfloat16")
    assert named(result) == {"config.json", "tokenizer.json"}


def test_force_spares_other_work_in_a_subfolder(llama, out):
    nqk.quantize_file(add_files(llama, "1_Pooling/config.json"), out, "int4")
    with pytest.raises(nqk.CheckpointError, match=r"holds 1_Pooling/mine\.txt"):
        nqk.quantize_file(llama, add_files(out, "1_Pooling/mine.txt"), "int4", force=True)


@pytest.fixture
def pipeline(tmp_path):
    folder = add_files(tmp_path / "pipeline", "model_index.json", "scheduler/scheduler_config.json")
    for part, stem in (("unet", "diffusion_pytorch_model"), ("vae", "diffusion_pytorch_model")):
        add_files(folder, f"{part}/config.json", f"{part}/{stem}.fp16.safetensors")
        save(folder / part / f"{stem}.safetensors", weight=matrix(seed=len(part)))
    add_files(folder, "text/config.json", "text/model.safetensors", "all-in-one.safetensors")
    (folder / "text" / "config.json").write_text('{"torch_dtype": "float32"}')
    return add_files(folder, "checker/config.json", "checker/pytorch_model.bin")


def test_every_component_of_a_pipeline_is_cast(pipeline, out):
    result = nqk.quantize_file(pipeline, out, "float16", exclude="vae")
    left = {name for name in contents(pipeline) if "fp16" in name or "all-in-one" in name}
    assert (contents(out).keys(), named(result)) == (contents(pipeline).keys() - left, left)
    assert stored(out / "unet")["weight"]["data"] == matrix(seed=4).astype(np.float16).tobytes()
    assert stored(out / "vae") == stored(pipeline / "vae" / "diffusion_pytorch_model.safetensors")
    assert json.loads((out / "text" / "config.json").read_text()) == {"torch_dtype": "float16"}


@pytest.mark.parametrize(("name", "format"), [("out", "int4"), ("out.safetensors", "float16")])
def test_a_pipeline_is_only_cast_to_a_folder(pipeline, out, name, format):
    with pytest.raises(nqk.CheckpointError, match="pipeline of several models"):
        nqk.quantize_file(pipeline, out.with_name(name), format)


@pytest.mark.parametrize(
    "other", ["original.safetensors", "adapter_model.safetensors", "model.fp16.safetensors"]
)
def test_another_copy_is_not_merged_with_shards_that_have_no_index(llama, out, other):
    expected = stored(llama).keys()
    (llama / INDEX).unlink()
    result = nqk.quantize_file(add_files(llama, other), out, "float16")
    assert {tensor.name for tensor in result.tensors} == expected
    assert any(other in note for note in result.notes)


def test_files_that_are_merged_are_named(tmp_path, out):
    source = add_files(tmp_path / "two", "a.safetensors", "b.safetensors")
    (note,) = nqk.quantize_file(source, out, "float16").notes
    assert note.endswith("taken as one model: a.safetensors, b.safetensors.")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["model.fp16.safetensors", "model.bf16.safetensors"], "variants bf16, fp16 and no plain"),
        (["a-00001-of-00001.safetensors", "b-00001-of-00001.safetensors"], "several checkpoints"),
        (["pytorch_model.bin", "value_head.safetensors"], r"pytorch_model\.bin is"),
        (["weights.pt"], r"for a pickle checkpoint, name one, such as .*weights\.pt"),
        (["training_args.bin", "run/model.safetensors"], r"only in subfolders \(run\)"),
    ],
)
def test_a_folder_with_no_one_copy(tmp_path, out, names, cause):
    with pytest.raises(nqk.CheckpointError, match=cause):
        nqk.quantize_file(add_files(tmp_path / "source", *names), out, "float16")


def test_a_lone_variant_is_written_under_the_plain_name(llama, out):
    index = (llama / INDEX).read_text().replace("model-", "model.fp16-")
    (llama / INDEX).rename(llama / "model.safetensors.index.fp16.json").write_text(index)
    for shard in list(llama.glob("model-*")):
        shard.rename(llama / shard.name.replace("model-", "model.fp16-"))
    assert "fp16 variant" in nqk.quantize_file(llama, out, "int4").notes[0]
    assert INDEX in contents(out)
