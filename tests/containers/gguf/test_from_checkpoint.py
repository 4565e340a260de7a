"""A checkpoint becomes GGUF with no torch, or is refused. test_families.py runs the results."""

import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nqk
from devtools.generate_checkpoint import generate, write_tokenizer
from tests.cli.support import run_process
from tests.support.checkpoints import EMBEDDING, HEAD, UP, change_json

ORIGINAL = "original_max_position_embeddings"
WITHOUT_HOSTS = """
import sys
sys.modules.update(dict.fromkeys(("torch", "transformers", "tokenizers")))
from nqk._cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def source(tmp_path):
    generate(folder := tmp_path / "source", width=64)
    return folder


@pytest.fixture
def out(out):
    return out.with_suffix(".gguf")


def change_tensors(folder, change):
    change(tensors := load_file(path := folder / "model.safetensors"))
    save_file(tensors, path)


def keys_of(source, out):
    notes = nqk.quantize_file(source, out, "Q8_0", force=True).notes
    return {name: f.contents() for name, f in gguf.GGUFReader(out).fields.items()}, notes


def test_needs_no_torch_and_writes_one_file(source, out):
    command = [sys.executable, "-c", WITHOUT_HOSTS]
    result = run_process("quantize", source, out, "--format=Q4_0", "--json", command=command).json()
    assert [*out.parent.iterdir()] == [out]
    assert result["file_bytes"] == out.stat().st_size
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(out).tensors}
    expected = nqk.quantize(load_file(source / "model.safetensors")[UP], "q4_0")
    assert stored["blk.0.ffn_up.weight"].data.tobytes() == expected.data.tobytes()


def test_a_dry_run_knows_the_size(source, out):
    planned = nqk.quantize_file(source, out, "Q4_K_M", dry_run=True)
    assert not out.exists()
    nqk.quantize_file(source, out, "Q4_K_M")
    assert planned.file_bytes == out.stat().st_size


@pytest.mark.parametrize("head", ["equal", "different", "alone"])
def test_a_tied_head_that_is_stored(source, out, head):
    def add(tensors):
        table = tensors.pop(EMBEDDING) if head == "alone" else tensors[EMBEDDING]
        tensors[HEAD] = -table if head == "different" else table.copy()

    change_tensors(source, add)
    names = {tensor.name for tensor in nqk.quantize_file(source, out, "BF16").tensors}
    assert "token_embd.weight" in names
    assert ("output.weight" in names) == (head == "different")


def test_an_unknown_architecture_gets_the_list_and_the_way_round(quantize, source, out):
    change_json(source / "config.json", model_type="mamba")
    message = quantize(source, out, "--format=Q4_0").refusal()
    for words in ("'mamba'", "gemma2", "qwen3_moe", "git clone", "--llama-cpp", "NQK_LLAMA_CPP"):
        assert words in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ({"rope_parameters": {"rope_theta": 300}, "rope_scaling": {"type": "yarn"}}, "join them"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"model_type": "mixtral", "num_local_experts": None}, "num_experts to None"),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": None}, "moe_intermediate_size"),
        ({"model_type": "gemma4_text", "sliding_window": None}, "sliding_window"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}}, "own code"),
        ({"auto_map": {"AutoModel": "someone/model--own.Model"}}, "own code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "no such head"),
        ({"architectures": ["LlamaRewardModel"]}, "no such head"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2."),
        ({"num_hidden_layers": 1}, "holds model.layers.1."),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"intermediate_size": 128}, "gate_proj.weight has shape (256, 64)"),
        ({"model_type": "qwen3", "use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized already"),
    ],
    ids=str,
)
def test_a_config_that_the_file_would_not_match(quantize, source, out, changes, cause):
    change_json(source / "config.json", **changes)
    assert cause in quantize(source, out, "--format=Q4_0").refusal()
    assert not [*out.parent.iterdir()]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(UP), f"lacks {UP}"),
        (lambda t: t.update({"score.weight": t[UP].copy()}), "holds score.weight"),
        (lambda t: t.update({UP: t[UP].astype(np.int8)}), UP),
        (lambda t: t.update({UP: t[UP].astype("float8_e4m3fn")}), "has no scales"),
        (lambda t: t[UP].__setitem__((3, 5), np.nan), "blk.0.ffn_up.weight holds NaN"),
        (lambda t: t["model.norm.weight"].__setitem__(3, np.inf), "output_norm.weight holds"),
    ],
)
def test_a_bad_tensor_is_named(quantize, source, out, change, cause):
    change_tensors(source, change)
    assert cause in quantize(source, out, "--format=Q4_0").refusal()
    assert not [*out.parent.iterdir()]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json is damaged: model is missing"),
        ("tokenizer.json", '{"model": ', "tokenizer.json"),
        ("tokenizer_config.json", "[]", "does not hold a JSON object"),
        ("tokenizer_config.json", "{}", "no token to end a text"),
        ("tokenizer_config.json", '{"eos_token": "<|im_end|>"}', "not in its vocabulary"),
        ("generation_config.json", '{"suppress_tokens": [-1]}', "suppress_tokens"),
        ("config.json", None, "config.json is missing"),
        ("modules.json", '[{"type": "sentence_transformers.models.Dense"}]', "a Dense module"),
        ("chat_template.jinja", "caf\xe9", "save it as UTF-8"),
    ],
)
def test_a_bad_side_file_is_named(quantize, source, out, name, content, cause):
    (source / name).unlink(missing_ok=True)
    if content:
        (source / name).write_text(content, encoding="latin-1")
    assert cause in quantize(source, out, "--format=Q4_0").refusal()


def test_options_of_the_other_container(quantize, source, out):
    assert "--symmetric" in quantize(source, out, "--format=Q4_0", "--symmetric").refusal(2)


CARD = "---\nlicense: apache-2.0\nlanguage:\n- no\n- en\ntags: [1.10, café]\n---\n# A model\n"
TEMPLATE = "{% for m in messages %}\n«{{ m.content }}»\n{% endfor %}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(source, out, encoding):
    (source / "README.md").write_text(CARD, encoding="utf-8")
    (source / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    keys, _ = keys_of(source, out)
    assert (keys["general.license"], keys["general.languages"]) == ("apache-2.0", ["no", "en"])
    assert (keys["general.tags"], keys["tokenizer.chat_template"]) == (["1.10", "café"], TEMPLATE)
    clean = out.read_bytes()
    for path in (path for path in source.iterdir() if path.suffix != ".safetensors"):
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    keys_of(source, out)
    assert out.read_bytes() == clean


@pytest.mark.parametrize("line", ["license: [", "model_name: [a]"])
def test_a_card_that_cannot_be_read_is_only_noted(source, out, line):
    (source / "README.md").write_text(f"---\n{line}\n---\n")
    assert any("README.md" in note for note in keys_of(source, out)[1])


@pytest.mark.parametrize("place", ["settings", "files"])
def test_every_chat_template(source, out, place):
    templates = {"default": "one", "tool_use": "two"}
    if place == "settings":
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        change_json(source / "tokenizer_config.json", chat_template=listed)
    else:
        change_json(source / "tokenizer_config.json", chat_template="outdated")
        (source / "chat_template.jinja").write_text("one")
        (source / "additional_chat_templates").mkdir()
        (source / "additional_chat_templates" / "tool_use.jinja").write_text("two")
    keys, _ = keys_of(source, out)
    found = [keys[f"tokenizer.chat_template{end}"] for end in ("", ".tool_use", "s")]
    assert found == ["one", "two", ["tool_use"]]


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({"model_type": "mistral", "sliding_window": 100}, 1000),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, 4000),
        ({"rope_scaling": {"type": "yarn", "factor": 4, ORIGINAL: 800}}, 3200),
        ({"rope_scaling": {"type": "yarn", "factor": 4, ORIGINAL: 100}}, 1000),
        ({"rope_scaling": {"type": "linear", "factor": 2.5}}, 2500),
    ],
    ids=str,
)
def test_the_context_is_the_models(source, out, changes, context):
    """llama-server caps every slot at it."""
    change_json(source / "config.json", max_position_embeddings=1000, **changes)
    keys, notes = keys_of(source, out)
    assert keys["llama.context_length"] == context
    assert any("past 100 tokens" in note for note in notes) == ("sliding_window" in changes)


def test_suppressed_tokens_stay_suppressed(source, out):
    change_json(source / "generation_config.json", suppress_tokens=[7, 9])
    assert keys_of(source, out)[0]["tokenizer.ggml.suppress_tokens"] == [7, 9]


def test_spaces_that_llama_cpp_would_strip_are_noted(source, out):
    flags = {"<unk>": False, "<s>": False, "</s>": True, "<|user|>": True, "<tool>": False}
    added = {
        n: {"content": t, "special": True, "rstrip": flags[t]} for n, t in enumerate(flags, 500)
    }
    write_tokenizer(source, 500)
    change_json(source / "tokenizer_config.json", added_tokens_decoder=added)
    keys, notes = keys_of(source, out)
    assert "Phi-3" in keys["general.name"]
    assert any("the spaces around <tool> in" in note for note in notes)
