"""A checkpoint that transformers would not load is not quantized."""

import json

import pytest

import nqk
from devtools.generate_checkpoint import generate


@pytest.mark.parametrize("key", ["vocab_size", "hidden_size", "intermediate_size"])
def test_a_config_that_the_tensors_contradict(tmp_path, key):
    generate(source := tmp_path / "source", layers=1, width=64)
    config = source / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: 32}))
    with pytest.raises(nqk.CheckpointError, match=f"config.json sets {key} to 32, and"):
        nqk.quantize_file(source, tmp_path / "out", "int4")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_attention_heads": 4, "head_dim": 32}, "o_proj.* call for 128 columns"),
        ({"num_attention_heads": 2, "num_key_value_heads": 5}, "k_proj.* call for 160 rows"),
    ],
)
def test_head_counts_that_the_tensors_contradict(tmp_path, changes, cause):
    generate(source := tmp_path / "source", layers=1, width=64)
    config = source / "config.json"
    # Without a head_dim, transformers divides the hidden size among the heads.
    unstated = {"num_key_value_heads": None, "head_dim": None}
    config.write_text(json.dumps(json.loads(config.read_text()) | unstated | changes))
    with pytest.raises(nqk.CheckpointError, match=f"json sets num_attention_heads to .*{cause}"):
        nqk.quantize_file(source, tmp_path / "out", "int4")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_tokenizer_file_that_is_cut_off(tmp_path, name):
    generate(source := tmp_path / "source", layers=1, width=64)
    (source / name).write_bytes((source / name).read_bytes()[:-9])
    with pytest.raises(nqk.CheckpointError, match=f"{name} is not valid JSON"):
        nqk.quantize_file(source, tmp_path / "out", "int4")
