"""Families without a record, through the converter of a checkout of llama.cpp."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nqk
from devtools.llama_cpp import run
from nqk._containers.gguf.converter.model import ConvertedModel
from nqk._containers.gguf.converter.process import Computed
from nqk._containers.gguf.model import GgufModel
from nqk._containers.registry import open_model
from nqk._inference.model import StreamedModel, borrowed_torch
from tests.calibration.support import SMALL, TEXT, judged
from tests.containers.gguf.converter_cases import (
    CASES,
    WITHOUT_MTP,
    convert,
    save_family,
)
from tests.containers.gguf.family_cases import distance, randomized
from tests.support.checkpoints import change_json
from tests.support.tiny_tokenizers import SIZE, TOKENIZERS

pytestmark = [
    pytest.mark.torch,
    pytest.mark.llama_cpp,
    pytest.mark.filterwarnings("ignore:::(torch|transformers)"),
]


def save_llava(folder, text):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 2, "head_dim": 32}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "pixtral", "image_size": 32, "patch_size": 8, **sizes},
        text_config={**text, "vocab_size": SIZE, "num_key_value_heads": 2, **sizes},
        image_token_index=5,
    )
    model = randomized(transformers.LlavaForConditionalGeneration(config))
    model.bfloat16().save_pretrained(folder)
    tokenizer = TOKENIZERS["gpt-2"]()
    tokenizer.add_tokens(["[IMG_BREAK]"])
    tokenizer.save_pretrained(folder)
    images = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))


@pytest.fixture(scope="module")
def saved(tmp_path_factory, checkout):
    """The folder with each case and what the converter wrote of it, and each case's model."""
    top = tmp_path_factory.mktemp("families")
    models = {name: save_family(top / name, name) for name in CASES}
    save_family(top / "doubled", "olmo", doubled=True, intermediate_size=1024)
    save_family(top / "float16", "falcon", torch.float16, {"max_shard_size": "1MB"})
    save_llava(top / "llava", {"model_type": "mistral"})
    commands = [
        [top / n, "--outfile", top / f"{n}.gguf", *["--no-mtp"] * (n in WITHOUT_MTP)]
        for n in (*CASES, "doubled", "float16")
    ]
    convert(checkout, *commands, [top / "llava", "--mmproj", "--outfile", top / "llava.gguf"])
    return top, models


@pytest.fixture
def olmo(saved, tmp_path):
    return shutil.copytree(saved[0] / "olmo", tmp_path / "olmo")


def tensors_of(file):
    return {tensor.name: tensor.read().tobytes() for tensor in GgufModel(file).tensors}


@pytest.mark.parametrize("name", [*CASES, "doubled", "float16"])
def test_the_file_equals_the_converters_and_llama_quantizes(saved, checkout, tmp_path, name):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    nqk.quantize_file(saved[0] / name, ours, "Q4_K_M", llama_cpp=checkout)
    run("llama-quantize", saved[0] / f"{name}.gguf", theirs, "Q4_K_M", 1)
    assert tensors_of(ours) == tensors_of(theirs)
    assert ours.read_bytes() == theirs.read_bytes()
    if name in CASES:
        nqk.quantize_file(saved[0] / name, ours, "F32", llama_cpp=checkout, force=True)
        assert distance(saved[1][name], ours) < 0.03


@pytest.mark.parametrize("name", ["deepseek_v3", "falcon", "bloom", "olmoe", "qwen3_next"])
def test_moved_matrices_are_read_without_the_converter(saved, checkout, name):
    model = ConvertedModel(open_model(str(saved[0] / name)), checkout)
    assert [e.name for e in model.entries.values() if len(e.shape) > 1 and not e.move] == []


def test_gpt_neox_converts_though_transformers_5_drops_a_setting(checkout, tmp_path):
    model = save_family(tmp_path / "neox", "gpt_neox")
    nqk.quantize_file(tmp_path / "neox", tmp_path / "out.gguf", "F32", llama_cpp=checkout)
    assert distance(model, tmp_path / "out.gguf") < 0.03


def test_options_and_a_size_give_what_the_converters_file_gives(saved, checkout, tmp_path):
    options = {"size": "1.2MB", "exclude": "attn_k", "prune_layers": [0], "types": "q4_k,q8_0"}
    files = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    with ThreadPoolExecutor(2) as pool:
        nqk.quantize_file(
            saved[0] / "doubled", files[0], llama_cpp=checkout, executor=pool, **options
        )
    nqk.quantize_file(saved[0] / "doubled.gguf", files[1], **options)
    assert files[0].read_bytes() == files[1].read_bytes()
    tensors = ConvertedModel(open_model(str(saved[0] / "doubled")), checkout).tensors
    assert [t.name for t in tensors if isinstance(t, Computed)] == [
        f"blk.{n}.ffn_up.weight" for n in range(2)
    ]


def test_the_environment_names_the_checkout_and_the_published_gguf_stays(
    olmo, checkout, tmp_path, monkeypatch
):
    monkeypatch.setenv("NQK_LLAMA_CPP", str(checkout))
    assert nqk.quantize_file(olmo, tmp_path / "out.gguf", "Q8_0").relative_error < 0.01
    assert "gguf-py" not in gguf.__file__
    assert "conversion" not in sys.modules
    monkeypatch.setenv("NQK_LLAMA_CPP", str(olmo))
    with pytest.raises(nqk.OptionError, match=r"NQK_LLAMA_CPP: .* not a checkout.*git clone"):
        nqk.quantize_file(olmo, tmp_path / "other.gguf", "Q8_0")


def test_an_adapter_and_pickled_weights_go_through_it(olmo, checkout, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(olmo, dtype=torch.float32)
    (olmo / "model.safetensors").unlink()
    torch.save(base.state_dict(), olmo / "pytorch_model.bin")
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(base, settings)).save_pretrained(tmp_path / "lora")
    nqk.quantize_file(tmp_path / "lora", out := tmp_path / "out.gguf", "F32", llama_cpp=checkout)
    with adapted.disable_adapter():
        assert distance(adapted, out) > 0.3
    assert distance(adapted, out) < 0.03


def test_the_models_own_code_never_runs(olmo, checkout, tmp_path):
    """The converter loads this class's tokenizer with trust_remote_code=True."""
    (olmo / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    change_json(olmo / "config.json", architectures=["DreamModel"], **own)
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    change_json(olmo / "tokenizer_config.json", **own)
    with pytest.raises(nqk.CheckpointError, match="own code, which nqk never runs"):
        nqk.quantize_file(olmo, tmp_path / "out.gguf", "Q8_0", llama_cpp=checkout)
    assert [path.name for path in tmp_path.iterdir()] == ["olmo"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["NewForCausalLM"]}, "NewForCausalLM is not supported.*newer llama.cpp"),
        ({"num_hidden_layers": 1}, "failed: ValueError: Can not map tensor 'model.layers.1"),
        ({"num_hidden_layers": 3}, "blk.2"),
        ({"intermediate_size": 96}, "feed-forward size of 96 in its config"),
        ({"vocab_size": SIZE - 64}, "AssertionError: assert max.* < vocab_size"),
        ({"vocab_size": SIZE + 64}, f"{SIZE + 64:,} tokens .* {SIZE:,} rows"),
    ],
)
def test_a_refusal_names_its_cause(olmo, checkout, tmp_path, changes, cause):
    change_json(olmo / "config.json", **changes)
    with pytest.raises(nqk.CheckpointError, match=f"olmo.*{cause}"):
        nqk.quantize_file(olmo, tmp_path / "out.gguf", "Q8_0", llama_cpp=checkout)


@pytest.mark.parametrize(
    ("name", "changes", "removed", "cause"),
    [
        ("olmo", {"num_key_value_heads": 4}, "", r"4 for keys.*attn_k.weight has the shape \(128,"),
        ("phi", {"hidden_size": 512}, "", "a hidden size of 512"),
        ("gpt_bigcode", {"n_head": 8}, "", "8 heads of 32.*attn_qkv"),
        ("olmoe", {"num_experts_per_tok": 5}, "", "4 experts, and its config uses 5"),
        ("mamba", {"state_size": 8}, "", r"A_log of the shape \(512, 16\).*for \(512, 8\)"),
        ("qwen2_moe", {"moe_intermediate_size": 32}, "", r"experts.0.*of the shape"),
        ("deepseek_v3", {"first_k_dense_replace": 2}, "", "lacks layers.1.mlp.down_proj.weight"),
        ("seed_oss", {}, "1.self_attn.q_proj.bias", "lacks layers.1.self_attn.q_proj.bias"),
        ("qwen3_next", {}, "dt_bias", "lacks layers.0.linear_attn.dt_bias"),
        ("starcoder2", {"use_bias": False}, "_proj.bias", "ffn_down.bias and 3 more.*as zeros"),
    ],
)
def test_weights_that_contradict_the_config(
    saved, checkout, tmp_path, name, changes, removed, cause
):
    source = shutil.copytree(saved[0] / name, tmp_path / name)
    change_json(source / "config.json", **changes)
    tensors = load_file(saved[0] / name / "model.safetensors")
    kept = {key: t for key, t in tensors.items() if not (removed and key.endswith(removed))}
    save_file(kept, source / "model.safetensors")
    with pytest.raises(nqk.CheckpointError, match=f"{name} .*{cause}"):
        nqk.quantize_file(source, tmp_path / "out.gguf", "Q8_0", llama_cpp=checkout)


def test_a_model_that_transformers_lacks_has_its_main_sizes_checked(olmo, checkout, tmp_path):
    def notes():
        out = tmp_path / "out.gguf"
        return str(nqk.quantize_file(olmo, out, "Q8_0", llama_cpp=checkout, dry_run=True).notes)

    assert "cannot build" not in notes()
    change_json(olmo / "config.json", model_type="own", head_dim=64)
    assert "transformers cannot build this model" in notes()
    change_json(olmo / "config.json", num_attention_heads=8)
    with pytest.raises(nqk.CheckpointError, match=r"8 heads of 64.*attn_q"):
        notes()


def test_a_damaged_template_and_a_missing_head_are_refused(olmo, checkout, tmp_path):
    """The converter writes both. llama.cpp aborts at one, and takes the embedding for the other."""
    (template := olmo / "chat_template.jinja").write_text("{% for message in messages")
    with pytest.raises(nqk.CheckpointError, match="olmo has a chat template that is cut off"):
        nqk.quantize_file(olmo, tmp_path / "out.gguf", "Q8_0", llama_cpp=checkout)
    template.unlink()
    tensors = load_file(weights := olmo / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, weights)
    with pytest.raises(nqk.CheckpointError, match="no output head"):
        nqk.quantize_file(olmo, tmp_path / "out.gguf", "Q8_0", llama_cpp=checkout)


def test_a_model_that_sees_gets_the_converters_mmproj(saved, checkout, tmp_path):
    source, out = shutil.copytree(saved[0] / "llava", tmp_path / "llava"), tmp_path / "out.gguf"
    assert "needs `llama_cpp`" in nqk.quantize_file(source, out, "Q8_0", dry_run=True).notes[-1]
    result = nqk.quantize_file(source, out, "Q8_0", llama_cpp=checkout)
    assert "mmproj-out.gguf" in result.notes[-1]
    ours, theirs = tmp_path / "mmproj-out.gguf", saved[0] / "llava.gguf"
    assert ours.read_bytes() == theirs.read_bytes()
    out.unlink()
    with pytest.raises(nqk.CheckpointError, match=r"mmproj-out\.gguf exists"):
        nqk.quantize_file(source, out, "Q8_0", llama_cpp=checkout)
    ours.unlink()
    (source / "preprocessor_config.json").unlink()
    with pytest.raises(nqk.CheckpointError, match=r"image_mean.*`mmproj=False`"):
        nqk.quantize_file(source, out, "Q8_0", llama_cpp=checkout)
    nqk.quantize_file(source, out, "Q8_0", llama_cpp=checkout, mmproj=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llava", "out.gguf"]


def test_the_files_of_a_release_share_one_mmproj(saved, checkout, tmp_path):
    for _ in range(2):  # The second run replaces the first one's folder.
        presets = ["Q8_0", "Q4_0"]
        nqk.quantize_file(
            saved[0] / "llava", tmp_path / "r", presets, llama_cpp=checkout, force=True
        )
    [mmproj] = (tmp_path / "r").glob("mmproj*")
    assert mmproj.read_bytes() == (saved[0] / "llava.gguf").read_bytes()
    assert "--mmproj mmproj-llava.gguf" in (tmp_path / "r" / "README.md").read_text()


@pytest.mark.parametrize("name", CASES)
def test_the_map_gives_transformers_its_own_weights_back(saved, checkout, name):
    converted = ConvertedModel(open_model(str(saved[0] / name)), checkout, checks_all=True)
    expected = saved[1][name].state_dict()
    with borrowed_torch(), (model := StreamedModel(converted)).loaded(model.weights):
        for key, values in model.network.state_dict().items():
            torch.testing.assert_close(values, expected[key], rtol=0, atol=2e-7, msg=key)


@pytest.mark.parametrize(
    ("name", "rounded"),
    [("bloom", []), ("mamba", []), ("olmoe", []), ("deepseek_v3", ["attn_k_b", "attn_v_b"])],
)
def test_calibration_helps_in_llama_cpp(saved, checkout, tmp_path, name, rounded):
    fitted, plain = tmp_path / "fitted.gguf", tmp_path / "plain.gguf"
    nqk.quantize_file(saved[0] / name, plain, "Q4_0", llama_cpp=checkout)
    result = nqk.quantize_file(
        saved[0] / name, fitted, "Q4_0", llama_cpp=checkout, calibrate=TEXT, **SMALL
    )
    left = [t.name for t in result.tensors if t.format == "q4_0" and t.output_error is None]
    assert sorted({tensor.split(".")[-2] for tensor in left}) == rounded
    assert all(tensor in " ".join(result.notes) for tensor in left[:1])
    figures = [judged(saved[0] / f"{name}.gguf", file)["kl_divergence"] for file in (fitted, plain)]
    assert figures[0] < figures[1]
