"""An adapter as a source, with no torch: its base, its files, its sums and its refusals."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import nqk
from nqk._api.low_rank import LowRankProduct
from nqk._containers.registry import open_model
from tests.cli.support import matrix, run_here, run_process
from tests.containers.adapters.support import MODULE, SHAPE, factors, save_adapter, save_base
from tests.support.checkpoints import EMBEDDING, config_of, contents

WEIGHT = f"{MODULE}.weight"


@pytest.fixture
def base(tmp_path):
    return save_base(tmp_path / "base")


@pytest.fixture
def lora(tmp_path, base):
    return save_adapter(tmp_path / "lora", base)


def in_order(values, left, right, scale):
    """Each product of two float32 is exact in float64, so this rounds as a fused multiply-add."""
    sums = np.zeros(values.shape, np.float32)
    for one, other in zip(left, right, strict=True):
        sums = (sums + np.outer(one.astype(float), other)).astype(np.float32)
    return values.astype(np.float32) + sums * np.float32(scale)


@pytest.mark.parametrize(("rows", "columns", "rank"), [(1, 1, 1), (130, 9000, 3), (70, 64, 67)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_each_sum_takes_its_terms_in_order(rows, columns, rank, dtype):
    values, left = matrix(rows, columns).astype(dtype), matrix(rank, rows + 3, seed=1)
    right, out = matrix(rank, columns, seed=2), np.empty((rows, columns), dtype)
    LowRankProduct(left, right, 0.3).add(3, values, out)
    assert out.tobytes() == in_order(values, left[:, 3:], right, 0.3).astype(dtype).tobytes()


@pytest.mark.parametrize("format", ["float32", "bfloat16"])
def test_only_a_float32_output_is_not_rounded_to_the_bases_type(lora, base, out, format):
    result = nqk.quantize_file(lora, out, format)
    expected, (a, b) = load_file(base / "model.safetensors"), factors().values()
    expected[WEIGHT] = in_order(expected[WEIGHT], b.T, a, 2)
    found = load_file(out / "model.safetensors")
    assert {n: t.tobytes() for n, t in found.items()} == {
        name: tensor.astype(format).tobytes() for name, tensor in expected.items()
    }
    assert result.notes == (f"The adapter was merged into {base}.",)
    assert contents(out).keys() == contents(base).keys()


def test_any_range_reads_as_the_whole_does(tmp_path, base):
    more = {f"{MODULE}.lora_magnitude_vector": matrix(1, SHAPE[0])[0]}
    model = open_model(str(save_adapter(tmp_path / "dora", base, more, use_dora=True)))
    (tensor,) = (tensor for tensor in model.tensors if tensor.name == WEIGHT)
    with tensor.reader() as read:
        read(333, part := np.empty(2 * 1000, np.uint8))
    assert part.tobytes() == tensor.read().reshape(-1)[333:1333].tobytes()


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.gguf", {"format": "Q8_0"}), ("a.gguf", {"bits": 12}), ("a", {"format": "int8"})],
)
def test_an_output_has_the_tensors_that_the_merged_model_gives(lora, out, name, options):
    nqk.quantize_file(lora, out, "bfloat16")
    direct, two_steps = (out.with_name(prefix + name) for prefix in "12")
    with ThreadPoolExecutor(1) as workers:  # They get each tensor as a pickle.
        nqk.quantize_file(lora, direct, executor=workers, **options)
    nqk.quantize_file(out, two_steps, **options)
    if direct.is_dir():
        assert contents(direct) == contents(two_steps)
    else:
        one, other = (gguf.GGUFReader(file).tensors for file in (direct, two_steps))
        assert [t.data.tobytes() for t in one] == [t.data.tobytes() for t in other]


def test_merging_needs_no_torch(lora, out):
    code = "import sys; sys.modules['torch'] = None; from nqk._cli import main; sys.exit(main())"
    arguments = "quantize", lora, out, "--format", "bfloat16", "--json"
    assert run_process(*arguments, command=[sys.executable, "-c", code]).json()["tensors"]


def test_base_names_another_model_and_the_note_says_which(tmp_path, base, out, capsys):
    lora = save_adapter(tmp_path / "lora", "/content/model-bnb-4bit")
    with pytest.raises(nqk.CheckpointError, match="trained it; name its base with `base`"):
        nqk.quantize_file(lora, out, "bfloat16")
    note = f"merged into {base}, in place of the 4-bit /content/model-bnb-4bit"
    assert note in nqk.quantize_file(lora, out, "bfloat16", base=base).notes[0]
    report = run_here(capsys, "report", lora, "--base", base, "--format", "bfloat16", "--json")
    assert note in report.json()["notes"][0]


def test_base_is_only_for_an_adapter(base, out):
    with pytest.raises(nqk.OptionError, match="`base` applies only to an adapter"):
        nqk.quantize_file(base, out, "bfloat16", base=base)


def test_an_adapter_beside_its_model_is_merged_on_request(base, lora, out):
    nqk.quantize_file(lora, out, "bfloat16")
    nqk.quantize_file(save_adapter(base, "elsewhere"), out.with_name("b"), "bfloat16", base=base)
    assert contents(out.with_name("b")) == contents(out)


@pytest.mark.parametrize("name", ["base", "base/out", "lora", "lora/out"])
def test_no_output_touches_the_adapter_or_its_base(tmp_path, lora, name):
    with pytest.raises(nqk.CheckpointError, match="the source"):
        nqk.quantize_file(lora, tmp_path / name, "bfloat16", force=True)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
@pytest.mark.parametrize(
    ("private", "name", "inner"),
    [
        ("lora/adapter_model.safetensors", "a", "model.safetensors"),
        ("base/tokenizer.json", "a", "tokenizer.json"),
        ("base", "a", ""),
        ("base", "a.gguf", ""),
    ],
)
def test_an_output_is_as_private_as_either_source(tmp_path, lora, private, name, inner):
    for path in tmp_path.rglob("*"):
        path.chmod(0o700 if path == tmp_path / private else 0o755)
    nqk.quantize_file(lora, tmp_path / name, "bf16")
    assert (tmp_path / name / inner).stat().st_mode & 0o077 == 0


def test_the_adapters_tokenizer_and_template_win(base, lora, out):
    (base / "chat_template.jinja").write_text("the base's")
    (base / "special_tokens_map.json").write_text("{}")
    own = {"tokenizer.model": "pieces", "tokenizer_config.json": '{"chat_template": "its own"}'}
    for name, text in (own | {"config.json": '{"quantization_config": {"bits": 4}}'}).items():
        (lora / name).write_text(text)
    nqk.quantize_file(lora, out, "bfloat16")
    assert contents(out).keys() == {*own, "config.json", "model.safetensors"}
    assert {name: (out / name).read_text() for name in own} == own
    assert config_of(out) == config_of(base)


@pytest.mark.parametrize(
    ("word", "added", "is_kept"), [("b", "<s>", True), ("c", "<s>", False), ("b", "<new>", False)]
)
def test_the_bases_pieces_serve_for_the_same_tokens(base, lora, out, word, added, is_kept):
    for folder, last, special in ((base, "b", "<s>"), (lora, word, added)):
        tokens = {"added_tokens": [{"id": 2, "content": special}], "padding": folder.name}
        tokens["model"] = {"vocab": {"a": 0, last: 1}}
        (folder / "tokenizer.json").write_text(json.dumps(tokens, indent=2), newline="\n")
    (base / "tokenizer.model").write_text("pieces")
    (base / "tokenizer_config.json").write_text('{"added_tokens_decoder": {"2": {}}}')
    (lora / "tokenizer_config.json").write_text("{}")
    nqk.quantize_file(lora, out, "bfloat16")
    assert (out / "tokenizer.model").exists() == is_kept
    assert ("added_tokens_decoder" in (out / "tokenizer_config.json").read_text()) == is_kept
    assert contents(out)["tokenizer.json"] == contents(lora)["tokenizer.json"]


def test_the_bases_template_and_licence_serve_if_the_adapter_has_none(base, lora, out):
    template = "{{ messages }}"
    (base / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (lora / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    (base / "README.md").write_text("---\nlicense: mit\ntags:\n- base\n---\nThe base")
    (lora / "README.md").write_text(f"---\nbase_model: {base}\nlibrary_name: peft\n---\nMine")
    nqk.quantize_file(lora, out, "bfloat16")
    assert (out / "README.md").read_text() == "---\nlicense: mit\n---\nMine"
    nqk.quantize_file(lora, file := out.with_suffix(".gguf"), "BF16")
    keys = "tokenizer.chat_template", "general.license", "tokenizer.ggml.eos_token_id"
    assert [gguf.GGUFReader(file).fields[key].contents() for key in keys] == [template, "mit", 299]


def test_trained_tokens_alone_grow_a_tied_embedding(tmp_path, base, out):
    rows = {"model.embed_tokens.token_adapter.trainable_tokens_delta": matrix(3, SHAPE[0])}
    lora = save_adapter(tmp_path / "lora", base, rows, trainable_token_indices=[301, 7, 300])
    nqk.quantize_file(lora, out, "float32")
    table = load_file(out / "model.safetensors")[EMBEDDING]
    np.testing.assert_array_equal(table[[301, 7, 300]], matrix(3, SHAPE[0]))
    assert config_of(out) == config_of(base) | {"vocab_size": 302, "dtype": "float32"}


REFUSED = "layer_replication alora_invocation_tokens arrow_config kasa_config use_bdlora use_qalora"


@pytest.mark.parametrize(
    ("settings", "more", "cause"),
    [
        *(({key: [1]}, {}, f"with {key}, which") for key in (*REFUSED.split(), "next_years")),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "with init_lora_weights 'pissa_niter_4'"),
        ({"peft_type": "IA3"}, {}, "its peft_type is 'IA3'"),
        ({"base_model_name_or_path": None}, {}, "names no base model"),
        ({"use_dora": "yes"}, {}, "bad use_dora"),
        ({"rank_pattern": {"(": 1}}, {}, "bad rank_pattern"),
        ({"r": 4}, {}, "r or lora_alpha does not fit"),
        ({"lora_alpha": float("nan")}, {}, "r or lora_alpha does not fit"),
        ({"use_dora": True}, {}, "fits no weight.* with `base`, or .* `merge_and_unload`"),
        ({}, {f"{MODULE}.lora_A.weight": matrix(5, 64)}, "fits no weight"),
        ({}, {f"{MODULE}.lora_A.weight": matrix(0, 0)}, "fits no weight"),
        ({}, {"model.layers.9.mlp.up_proj.lora_A.weight": matrix()}, "fits no weight"),
        ({}, {f"{MODULE}.lora_B.weight": factors()["B"] * np.nan}, "lora_B.weight holds NaN"),
        ({}, {"model.norm.weight": matrix()[0]}, r"gives model.norm.weight the shape \(64,\)"),
        ({"task_type": "SEQ_CLS"}, {"score.weight": matrix(2, 96)}, "task_type SEQ_CLS"),
        ({"lora_bias": True}, {f"{MODULE}.lora_B.bias": matrix(1, 96)[0]}, "has no bias"),
        (
            {"modules_to_save": ["embed_tokens"]},
            {EMBEDDING: matrix(305, 96)},
            "305 tokens in model.embed_tokens.weight, and not in lm_head.weight",
        ),
        (
            {"trainable_token_indices": [310]},
            {"model.embed_tokens.token_adapter.trainable_tokens_delta": matrix(1, 96)},
            "has the id 310",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal(tmp_path, base, out, settings, more, cause):
    with pytest.raises(nqk.CheckpointError, match=cause):
        nqk.quantize_file(save_adapter(tmp_path / "lora", base, more, **settings), out, "bfloat16")
    assert not out.exists()


def test_a_base_that_cannot_be_restored_or_is_an_adapter_is_refused(base, lora, out):
    with pytest.raises(nqk.CheckpointError, match="holds an adapter too"):
        nqk.quantize_file(lora, out, "bfloat16", base=save_adapter(out.with_name("other"), base))
    with pytest.raises(nqk.CheckpointError, match="cannot be its own base; leave out `base`"):
        nqk.quantize_file(lora, out, "bfloat16", base=lora)
    config = config_of(base) | {"quantization_config": {"quant_method": "gptq"}}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(nqk.CheckpointError, match="cannot restore; `base` can name the 16-bit"):
        nqk.quantize_file(lora, out, "bfloat16")
