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


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_tokenizer_file_that_is_cut_off(tmp_path, name):
    generate(source := tmp_path / "source", layers=1, width=64)
    (source / name).write_bytes((source / name).read_bytes()[:-9])
    with pytest.raises(nqk.CheckpointError, match=f"{name} is not valid JSON"):
        nqk.quantize_file(source, tmp_path / "out", "int4")
