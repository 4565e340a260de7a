"""Other layouts, heads and edits of a family's checkpoint give GGUF files that llama.cpp runs."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import nqk
from devtools.llama_cpp import embeddings, in_checkout, last_output
from nqk._containers.gguf.architectures import RUN_BY_LLAMA_CPP
from nqk._errors import CheckpointError
from tests.calibration.support import SMALL, TEXT, compared
from tests.containers.gguf.family_cases import PROMPT, distance, save_case
from tests.containers.gguf.test_families import CLOSE, WIDE, converted, tensors_of
from tests.support.tiny_tokenizers import TOKENIZERS

pytestmark = [
    pytest.mark.torch,
    pytest.mark.llama_cpp,
    pytest.mark.filterwarnings("ignore:::(torch|transformers)"),
]


def rewrite(folder, change):
    tensors = change(load_file(path := folder / "model.safetensors"))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)


def change_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def wrap(folder):
    change_config(folder, lambda inner: {"model_type": "qwen3_5", "text_config": inner})


def keys_of(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def test_the_architectures_are_llama_cpps():
    table = re.search(
        r"(?s)LLM_ARCH_NAMES = \{.*?\n\};", in_checkout("src/llama-arch.cpp").read_text()
    )
    assert set(re.findall(r'"([\w-]+)"', table[0])) == RUN_BY_LLAMA_CPP


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_qwen35_with_nested_names(tmp_path, is_wrapped):
    save_case(folder := tmp_path / "source", "qwen3.5")
    usual, nested = converted(folder, name="usual.gguf"), "model." + "language_model." * 3
    eye = {"model.language_model.visual.blocks.0.attn.proj.weight": torch.eye(4)}
    rewrite(folder, lambda old: {re.sub(r"^model\.", nested, n): t for n, t in old.items()} | eye)
    if is_wrapped:
        wrap(folder)
    result = nqk.quantize_file(folder, file := tmp_path / "nested.gguf", "F32")
    assert any(note.endswith("from this file: visual.") for note in result.notes)
    assert tensors_of(file) == tensors_of(usual)
    assert compared(folder, file).kl_divergence < 1e-8


def as_mlx_saves(tensors, *, is_qwen):
    found, experts = {}, "switch_mlp" if is_qwen else "experts.switch_glu"
    for name, tensor in tensors.items():
        stem, _, way = name.partition("experts.")
        if way:
            ways = way.split("_")[:-1]
            for own, half in zip(ways, tensor.chunk(len(ways), 1), strict=True):
                found[f"{stem}{experts}.{own}_proj.weight"] = half
        elif is_qwen and re.search(r"(layer|model\.|[qk]_)norm\.weight", name):
            found[name] = tensor + 1
        else:
            found[name] = tensor.transpose(1, 2) if "conv1d" in name else tensor
    return {f"language_model.{name}": tensor for name, tensor in found.items()}


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 with experts", "gemma 4 with experts"])
def test_a_model_saved_by_mlx(tmp_path, name):
    save_case(folder := tmp_path / "source", name, saving={"save_original_format": False})
    usual = converted(folder, name="usual.gguf")
    rewrite(folder, lambda tensors: as_mlx_saves(tensors, is_qwen="qwen" in name))
    assert tensors_of(converted(folder)) == tensors_of(usual)


def save_with_mtp(folder, name="qwen3.5", **changes):
    """Its MTP block is a copy of its last one."""

    def add(tensors):
        last, width = "model.layers.1.", model.config.hidden_size
        block = {n.replace(last, "mtp.layers.0."): t for n, t in tensors.items() if last in n}
        norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
        block |= {f"mtp.{n}.weight": torch.full([width], float(i)) for i, n in enumerate(norms)}
        return tensors | block | {"mtp.fc.weight": torch.randn(width, 2 * width)}

    model = save_case(folder, name, mtp_num_hidden_layers=1, **changes)
    rewrite(folder, add)
    return model


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 with experts"])
def test_mtp_is_kept_as_one_more_block(tmp_path, name):
    model = save_with_mtp(folder := tmp_path / "source", name)
    wrap(folder)
    tensors = tensors_of(file := converted(folder))
    keys = {key.partition(".")[2]: value for key, value in keys_of(file).items()}
    assert (keys["block_count"], keys["nextn_predict_layers"]) == (3, 1)
    last = {n.replace("blk.1.", "blk.2."): t for n, t in tensors.items() if "blk.1." in n}
    assert last.items() < tensors.items()
    for number, norm in enumerate(("shared_head_norm", "enorm", "hnorm"), 1):
        assert set(np.frombuffer(tensors[f"blk.2.nextn.{norm}.weight"][1], np.float32)) == {number}
    assert distance(model, file) < CLOSE
    assert compared(folder, file).kl_divergence < 1e-8
    assert distance(model, converted(folder, name="pruned.gguf", prune_layers=[2])) < CLOSE


def test_half_an_mtp_block_is_refused(tmp_path):
    save_with_mtp(folder := tmp_path / "source")
    rewrite(folder, lambda tensors: {n: t for n, t in tensors.items() if n != "mtp.fc.weight"})
    with pytest.raises(CheckpointError, match=r"lacks mtp\.fc\.weight"):
        converted(folder)


def test_mtp_gets_a_type_that_needs_no_importance(tmp_path):
    save_with_mtp(folder := tmp_path / "source", **WIDE)
    options = {"calibrate": TEXT, "dry_run": True, **SMALL}
    result = nqk.quantize_file(folder, tmp_path / "out.gguf", "IQ2_XS", **options)
    formats = {tensor.name: tensor.format for tensor in result.tensors}
    assert [formats[f"blk.{n}.ffn_up.weight"] for n in (1, 2)] == ["iq2_xs", "q4_k"]


@pytest.mark.parametrize("is_tied", [True, False])
def test_qwen3_reranker_scores_yes_against_no(tmp_path, is_tied):
    tokenizer = TOKENIZERS["qwen2"]()
    tokenizer.add_tokens(["no", "yes"])
    sizes = {"vocab_size": len(tokenizer), "tie_word_embeddings": is_tied}
    model = save_case(folder := tmp_path / "source", "qwen3", max_position_embeddings=512, **sizes)
    tokenizer.save_pretrained(folder)
    (folder / "README.md").write_text(
        "---\nbase_model:\n- Qwen/Qwen3-0.6B\n---\n# Qwen3-Reranker\n"
    )
    tokens, scores = last_output(
        file := converted(folder), PROMPT, "--embedding", "--embd-normalize", -1
    )
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([tokens])).logits[0, -1]
    expected = logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)
    assert scores[:2] == pytest.approx(expected.numpy(), abs=1e-3)
    prompt = keys_of(file)["tokenizer.chat_template.rerank"].format(query="who?", document="DOG")
    assert "<Query>: who?\n<Document>: DOG" in prompt
    with torch.no_grad():
        logits = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1]
    expected = logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)
    assert embeddings(file, ["who?\tDOG"])[0] == pytest.approx(expected.numpy(), abs=2e-3)
    assert compared(folder, file).kl_divergence < 1e-8


def test_phi3_may_name_the_code_that_transformers_has(tmp_path):
    model = save_case(folder := tmp_path / "source", "phi-3")
    code = {"AutoModelForCausalLM": "microsoft/Phi-3-mini--modeling_phi3.Phi3ForCausalLM"}
    change_config(folder, lambda config: config | {"auto_map": code})
    assert distance(model, converted(folder)) < CLOSE


@pytest.mark.parametrize(
    ("name", "layers", "pruned"),
    [("gemma 2", 4, [1, 2]), ("gemma 4", 4, [0]), ("qwen3.5", 4, [0, 1])],
)
def test_pruned_layers_compute_what_they_did(tmp_path, name, layers, pruned):
    model = save_case(folder := tmp_path / "source", name, num_hidden_layers=layers)
    for layer in pruned:
        model.model.layers[layer].register_forward_hook(lambda _, inputs, __: inputs[0])
    assert distance(model, converted(folder, prune_layers=pruned)) < CLOSE


def test_calibration_fits_the_model_with_its_overrides(tmp_path):
    options = {"calibrate": TEXT, "pure": True, **SMALL}
    save_case(folder := tmp_path / "source", "llama 2")
    override = {"llama.rope.freq_base": 50.0}
    overridden = converted(folder, "Q4_0", "overridden.gguf", override_kv=override, **options)
    change_config(folder, lambda config: config | {"rope_parameters": {"rope_theta": 50.0}})
    assert tensors_of(overridden) == tensors_of(converted(folder, "Q4_0", **options))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "own code"),
        ({"num_labels": 10**9}, "the limit is 131,072"),
    ],
)
def test_a_config_that_nqk_does_not_run(tmp_path, changes, cause):
    save_case(folder := tmp_path / "source", "llama 2")
    change_config(folder, lambda config: config | changes)
    with pytest.raises(CheckpointError, match=cause):
        nqk.quantize_file(folder, tmp_path / "out", "int4", calibrate=TEXT, **SMALL)
