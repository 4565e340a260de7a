"""llama.cpp runs every family that nqk writes as GGUF, and computes what transformers does."""

import json
from dataclasses import fields, replace

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nqk
from devtools.llama_cpp import run
from nqk._containers.gguf.families.records import FAMILIES
from nqk._containers.gguf.families.rope import TABLES
from nqk._containers.registry import open_model
from nqk._errors import CheckpointError
from nqk._inference.model import StreamedModel
from nqk._model.rearrangement import UNCHANGED, Rearrangement
from tests.calibration.support import SMALL, TEXT, compared
from tests.containers.gguf.family_cases import (
    CASES,
    DECODERS,
    check_tokens,
    config_of,
    distance,
    randomized,
    save_case,
)
from tests.support.tiny_tokenizers import AWKWARD, TOKENIZERS

pytestmark = [
    pytest.mark.torch,
    pytest.mark.llama_cpp,
    pytest.mark.filterwarnings("ignore:::(torch|transformers|compressed_tensors)"),
]

# ggml reads GELU from a table of float16, and is otherwise exact to a few millionths.
CLOSE, FAR = 0.01, 0.1
UNPOOLED = "--embedding", "--pooling", "none", "--embd-normalize", -1


def converted(folder, preset="F32", name="model.gguf", **options):
    nqk.quantize_file(folder, file := folder.parent / name, preset, **options)
    return file


def tensors_of(file):
    return {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(file).tensors}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a case's model, its folder and its F32 file."""
    made = {}

    def get(name):
        if name not in made:
            model = save_case(folder := tmp_path_factory.mktemp("case") / "source", name)
            made[name] = model, folder, converted(folder)
        return made[name]

    return get


def test_every_family_has_a_case():
    assert {case.model_type for case in CASES.values()} == FAMILIES.keys()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_setting_that_a_config_omits_has_transformers_default(model_type):
    family = FAMILIES[model_type]
    spelled_out = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(False))
    bare, full = (family.settings(config) for config in ({}, spelled_out))
    assert {n: p.shape for n, p in family.parts(bare).items()} == {
        n: p.shape for n, p in family.parts(full).items()
    }
    if model_type != "qwen3_moe":  # llama.cpp cannot run its default routing.
        assert family.in_gguf(bare)[0] == family.in_gguf(full)[0]


@pytest.mark.parametrize("name", CASES)
def test_logits_and_tokens(saved, name):
    model, folder, file = saved(name)
    assert distance(model, file, *UNPOOLED * (name not in DECODERS)) < CLOSE
    check_tokens(folder, file, AWKWARD)


def _rearrangements():
    """Each kind of change to each kind of tensor, in the first case of its architecture."""
    found = {}
    for name, case in CASES.items():
        family = FAMILIES[case.model_type]
        for tensor, part in family.parts(family.settings(config_of(name).to_dict())).items():
            for field in (f.name for f in fields(Rearrangement) if f.name != "squeezed"):
                if not np.array_equal(getattr(part.change, field), getattr(UNCHANGED, field)):
                    kind = tensor.split(".", 2)[-1] if tensor.startswith("blk.") else tensor
                    key = field, kind, family.architecture.removesuffix("moe")
                    found.setdefault(key, (name, field, kind))
    return found.values()


def _edited(file, copy, change):
    """A copy in which `change` is given each tensor's name and values."""
    copy.write_bytes(file.read_bytes())
    for tensor in gguf.GGUFReader(copy, "r+").tensors:
        change(tensor.name, tensor.data)
    return copy


@pytest.mark.parametrize(("name", "field", "kind"), _rearrangements())
def test_a_rearrangement_that_is_left_out_shows(saved, tmp_path, name, field, kind):
    model, _, file = saved(name)
    family = FAMILIES[CASES[name].model_type]
    parts = family.parts(family.settings(model.config.to_dict()))

    def undo(tensor, values):
        if tensor.endswith(kind):
            part = parts[tensor]
            alone = replace(UNCHANGED, **{field: getattr(part.change, field)})
            alone.undo(values.reshape(part.shape))

    assert not distance(model, _edited(file, tmp_path / "wrong.gguf", undo)) < 2 * CLOSE


@pytest.mark.parametrize("name", [name for name in CASES if "expert" in name] + ["mixtral"])
def test_experts_in_another_order_show(saved, tmp_path, name):
    def reverse(tensor, values):
        if tensor.endswith("up_exps.weight"):
            values[...] = values[::-1].copy()

    model, _, file = saved(name)
    assert distance(model, _edited(file, tmp_path / "wrong.gguf", reverse)) > FAR


@pytest.mark.parametrize("name", ["llama 3", "phi-3 with longrope", "gemma 4"])
def test_a_rope_without_its_table_shows(saved, tmp_path, name):
    model, _, file = saved(name)
    wrong = _edited(file, tmp_path / "wrong.gguf", lambda n, v: n in TABLES and v.fill(1))
    assert distance(model, wrong) > FAR


@pytest.mark.parametrize("name", DECODERS)
def test_nqk_runs_the_file_and_the_folder_as_transformers_does(saved, name):
    (model, *sources), tokens = saved(name), torch.arange(3, 67)[None]
    for source in sources:
        streamed = StreamedModel(open_model(str(source)))
        with torch.no_grad(), streamed.streaming():
            ours, theirs = (one(input_ids=tokens).logits for one in (streamed.network, model))
        assert (ours - theirs).abs().max() < 1e-3 * theirs.std()


def test_longrope_on_a_short_text_as_the_summary_advises(tmp_path):
    lengths = {"max_position_embeddings": 4096, "original_max_position_embeddings": 512}
    rope = CASES[name := "phi-3 with longrope"].settings["rope_parameters"]
    rope = rope | {"original_max_position_embeddings": 512}
    model = save_case(tmp_path / "source", name, **lengths, rope_parameters=rope)
    result = nqk.quantize_file(tmp_path / "source", file := tmp_path / "out.gguf", "F32")
    assert any(note.endswith("pass it -c 512.") for note in result.notes)
    assert distance(model, file, "-c", 512) < CLOSE


def test_a_decoder_that_only_embeds_needs_no_head(tmp_path):
    body = save_case(folder := tmp_path / "source", "mistral").model
    body.save_pretrained(folder)
    (folder / "modules.json").write_text('[{"type": "models.Pooling", "path": "pooling"}]')
    (folder / "pooling").mkdir()
    (folder / "pooling" / "config.json").write_text('{"pooling_mode_lasttoken": true}')
    assert distance(body, converted(folder), "--embedding", "--embd-normalize", -1) < CLOSE


WIDE = {"hidden_size": 256, "intermediate_size": 256}


@pytest.mark.parametrize(
    "name",
    [
        "llama 3",
        "mixtral",
        "qwen3.5",
        "gemma 4 with shared keys",
        "phi-3",
        "gpt-2",
        "bert",
        "xlm-roberta",
        "modernbert",
        "t5",
    ],
)
def test_one_step_equals_16_bits_and_then_llama_quantize(tmp_path, name):
    save_case(folder := tmp_path / "source", name, torch.bfloat16, **WIDE)
    floats, theirs = converted(folder, "BF16", "floats.gguf"), tmp_path / "theirs.gguf"
    run("llama-quantize", floats, theirs, "Q4_K_M", 1)
    assert converted(folder, "Q4_K_M").read_bytes() == theirs.read_bytes()


def test_llama_imatrix_and_the_type_options_apply(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # llama-quantize records paths as they are given, and nqk names.
    (tmp_path / "text.txt").write_bytes(TEXT.read_bytes())
    save_case(folder := tmp_path / "source", "llama 2", torch.bfloat16, **WIDE)
    floats, imatrix = converted(folder, "BF16", "floats.gguf"), "imatrix.gguf"
    text = "-f", "text.txt", "-c", 64, "--chunks", 2
    run("llama-imatrix", "-m", floats, *text, "-o", imatrix, "-t", 1)
    flags = "--imatrix", imatrix, "--tensor-type", "attn_q=q5_k", "--token-embedding-type", "q8_0"
    run("llama-quantize", *flags, floats, theirs := tmp_path / "theirs.gguf", "Q3_K_M", 1)
    options = {"tensor_types": {"attn_q": "q5_k"}, "token_embedding_type": "q8_0"}
    ours = converted(folder, "Q3_K_M", imatrix=imatrix, **options)
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("name", ["mixtral", "granite with experts", "qwen3 with experts"])
def test_experts_stored_apart_or_fused(saved, tmp_path, name):
    _, usual, file = saved(name)
    save_case(folder := tmp_path / "source", name, saving={"save_original_format": False})
    names = [load_file(place / "model.safetensors").keys() for place in (usual, folder)]
    assert names[0] != names[1]
    assert tensors_of(converted(folder)) == tensors_of(file)


_SEEING = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SEEING |= {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8}


@pytest.mark.parametrize(
    ("wrapper", "name", "vision"),
    [
        ("gemma3", "gemma 3", _SEEING),
        ("llava", "llama 2", _SEEING),
        ("qwen3_5", "qwen3.5", {"hidden_size": 32, "depth": 1, "num_heads": 2}),
        ("gemma4_unified", "gemma 4 unified", {"mm_embed_dim": 32, "output_proj_dims": 32}),
    ],
)
def test_the_text_model_of_one_that_also_sees(tmp_path, wrapper, name, vision):
    parts = {"text_config": config_of(name, pad_token_id=0).to_dict(), "vision_config": vision}
    config = transformers.AutoConfig.for_model(wrapper, **parts)
    auto = transformers.AutoModelForImageTextToText
    model = randomized(auto.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder := tmp_path / "source")
    TOKENIZERS[CASES[name].tokenizer]().save_pretrained(folder)
    result = nqk.quantize_file(folder, file := tmp_path / "model.gguf", "F32")
    assert any(note.startswith("Left out") and "vis" in note for note in result.notes)
    assert distance(model, file) < CLOSE
    assert compared(folder, file).kl_divergence < 1e-8


@pytest.mark.parametrize(
    ("settings", "block", "suffix"),
    [
        ({"quant_method": "fp8", "weight_block_size": [48, 48]}, (48, 48), "_scale_inv"),
        ({"quant_method": "fbgemm_fp8"}, (1, 1000), "_scale"),
        ({"quant_method": "fp8"}, (1000, 1000), "_scale"),
    ],
)
@pytest.mark.parametrize("name", ["llama 2", "qwen3 with experts"])
def test_float8_is_restored(tmp_path, name, settings, block, suffix):
    for kind in ("plain", "float8"):
        save_case(tmp_path / kind, name, torch.bfloat16)
    plain = load_file(tmp_path / "plain" / "model.safetensors")
    stored = dict(plain)
    for key in (key for key in plain if key.endswith("_proj.weight")):
        rows, columns = (torch.arange(n) // b for n, b in zip(plain[key].shape, block, strict=True))
        scales = 0.01 + torch.rand(rows[-1] + 1, columns[-1] + 1) / 100
        spread = scales[rows][:, columns]
        stored |= {key: (plain[key] / spread).to(torch.float8_e4m3fn), key + suffix: scales}
        plain[key] = (stored[key].float() * spread).bfloat16()
    save_file(plain, tmp_path / "plain" / "model.safetensors")
    save_file(stored, tmp_path / "float8" / "model.safetensors")
    config = tmp_path / "float8" / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": settings})
    )
    ours, theirs = (
        converted(tmp_path / kind, "BF16", f"{kind}.gguf") for kind in ("float8", "plain")
    )
    assert tensors_of(ours) == tensors_of(theirs)


def test_nqks_own_float8_is_restored_and_its_integers_refused(saved, tmp_path):
    model, folder, _ = saved("llama 2")
    for format in ("float8", "int8"):
        nqk.quantize_file(folder, tmp_path / format, format)
    assert (
        compared(tmp_path / "float8", file := converted(tmp_path / "float8")).kl_divergence < 1e-8
    )
    assert distance(model, file) > CLOSE
    with pytest.raises(CheckpointError, match="quantized already"):
        converted(tmp_path / "int8", name="other.gguf")


@pytest.mark.parametrize("name", ["llama 3", "gpt-2", "phi-3", "qwen3.5", "gemma 3", "gemma 4"])
def test_calibrating_a_checkpoint(saved, tmp_path, name):
    model, folder, floats = saved(name)
    files = [tmp_path / f"{kind}.gguf" for kind in ("plain", "fitted", "from floats")]
    nqk.quantize_file(folder, files[0], "Q4_0", pure=True, token_embedding_type="f32")
    for source, file in zip((folder, floats), files[1:], strict=True):
        options = {"pure": True, "token_embedding_type": "f32", "calibrate": TEXT, **SMALL}
        nqk.quantize_file(source, file, "Q4_0", **options)
    plain, fitted, from_floats = (compared(folder, file).kl_divergence for file in files)
    assert max(fitted, from_floats) < 0.9 * plain
    assert distance(model, files[1]) < 2.5  # Unrelated logits are more than 4 apart.


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gemma 4 with shared keys", "cannot"), ("bert", "only")],
)
def test_what_cannot_be_calibrated(saved, tmp_path, name, cause):
    for source in saved(name)[1:]:
        with pytest.raises(CheckpointError, match=cause):
            nqk.quantize_file(source, tmp_path / "out.gguf", "Q4_0", calibrate=TEXT, **SMALL)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma 4", "gpt-2"])
def test_calibrating_on_the_models_own_text(saved, tmp_path, name):
    options = {"calibrate": True, "samples": 96, "context": 32}
    result = nqk.quantize_file(saved(name)[1], tmp_path / "out.gguf", "Q4_0", **options)
    solved = [tensor for tensor in result.tensors if tensor.output_error]
    assert sum(t.output_error for t in solved) < sum(t.plain_output_error for t in solved)
