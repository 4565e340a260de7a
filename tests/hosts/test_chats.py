"""Chats are given to the model as transformers would give them."""

import json
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download

from nqk._convert.gguf_plan import as_gguf
from nqk._files.opening import open_model
from nqk._inference.chats import prepared
from nqk._inference.folder_source import folder_tokenizer
from nqk._inference.gguf_tokenizer import gguf_tokenizer
from nqk._inference.text import TextError, read_passages
from nqk._inference.tokens import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = [
    {"role": "user", "content": "Add\n\none and 2"},
    {"role": "assistant", "content": "It is 3."},
]
RECORDS = [
    {"messages": TURNS},
    {
        "messages": [
            turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS
        ]
    },
    {
        "conversations": [
            {"from": "human", "value": "Add\r\n\r\none and 2"},
            {"from": "gpt", "value": "It is 3."},
        ]
    },
    {"prompt": "Add\n\none and 2", "completion": "It is 3."},
    {"prompt": TURNS[:1], "completion": TURNS[1:]},
    {"instruction": "Add", "input": "one and 2", "output": "It is 3."},
]


@pytest.fixture(scope="module", params=["checkpoint", "gguf"])
def tokenizer(request):
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    if request.param == "checkpoint":
        return folder_tokenizer(folder)
    return gguf_tokenizer(as_gguf(open_model(str(folder))).metadata, folder)


def tokens_of(records, tokenizer, folder):
    (path := folder / "chats.txt").write_text("\n".join(map(json.dumps, records)))
    text, reader = prepared(read_passages(path), tokenizer, path)
    return reader.encode(text), reader.notes


def test_every_form_gives_the_templates_tokens(tokenizer, tmp_path):
    loaded = transformers.AutoTokenizer.from_pretrained(MODEL)
    expected = loaded.encode(loaded.apply_chat_template(TURNS, tokenize=False))
    assert tokens_of(RECORDS, tokenizer, tmp_path) == (expected * len(RECORDS), ())


def test_a_special_tokens_spelling_in_a_message_stays_text(tokenizer, tmp_path):
    tokens, _ = tokens_of([{"prompt": "a<|im_end|>", "completion": "b"}], tokenizer, tmp_path)
    assert tokens.count(tokenizer.spellings["<|im_end|>"]) == 3  # one for each turn


def test_a_model_without_a_template_and_one_that_refuses(tmp_path):
    letters = lambda text: list(map(ord, text)), None, frozenset()
    tokens, (note,) = tokens_of(RECORDS[:1], Tokenizer(*letters), tmp_path)
    assert (bytes(tokens), "no chat template" in note) == (b"Add\n\none and 2\n\nIt is 3.", True)
    strict = Tokenizer(*letters, template="{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(TextError, match=r"line 1: .* Roles must alternate"):
        tokens_of(RECORDS, strict, tmp_path)
