"""A transformers checkpoint's tokenizer, and the ways in which one is missing."""

import json
import logging

import pytest
import tokenizers
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from nqk._errors import CheckpointError
from nqk._inference.folder_source import folder_tokenizer

pytestmark = pytest.mark.torch

TOKENS = ["<s>", "</s>", *sorted(ByteLevel.alphabet())]


def save(folder, template="$A"):
    vocabulary = {token: id for id, token in enumerate(TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", model_max_length=4
    ).save_pretrained(folder)
    config = {"model_type": "llama", "vocab_size": len(TOKENS) + 2}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("template", "first"), [("$A", None), ("<s> $A", 0), ("$A </s>", None), ("</s> $A </s>", 1)]
)
def test_text_stays_plain_and_unmarked(tmp_path, caplog, monkeypatch, template, first):
    tokenizer = folder_tokenizer(save(tmp_path, template), len(TOKENS) + 2)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    assert tokenizer.encode("a<s>b</s>") == [TOKENS.index(c) for c in "a<s>b</s>"]
    assert "sequence length" not in caplog.text
    assert tokenizer.first == first
    assert tokenizer.special == {0, 1, len(TOKENS), len(TOKENS) + 1}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": None}, "has no tokenizer"),
        (
            {
                "tokenizer.json": None,
                "tokenizer_config.json": '{"tokenizer_class": "GPT2Tokenizer"}',
                "vocab.txt": "",
            },
            "has no tokenizer",
        ),
        ({"tokenizer.json": "version https://git-lfs"}, "not valid JSON"),
        ({"tokenizer.json": "{}"}, "does not load"),
    ],
)
def test_a_missing_or_broken_tokenizer(tmp_path, files, cause):
    save(tmp_path)
    for name, content in files.items():
        (tmp_path / name).unlink(missing_ok=True)
        if content is not None:
            (tmp_path / name).write_text(content)
    with pytest.raises(CheckpointError, match=cause):
        folder_tokenizer(tmp_path)


def test_the_checkpoints_own_code_is_not_run(tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (save(tmp_path) / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").unlink()
    (tmp_path / "own.py").write_text("raise RuntimeError('it ran')")
    with pytest.raises(CheckpointError, match="own code, which nqk never runs"):
        folder_tokenizer(tmp_path)
