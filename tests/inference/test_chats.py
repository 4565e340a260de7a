"""Chats are given to the model as transformers would give them."""

import json
from pathlib import Path

import pytest
import transformers
from huggingface_hub import hf_hub_download

from nqk import CheckpointError
from nqk._containers.gguf.from_checkpoint.model import CheckpointAsGguf
from nqk._containers.registry import open_model
from nqk._inference.chats import prepared
from nqk._inference.folder_source import folder_tokenizer
from nqk._inference.gguf_tokenizer import gguf_tokenizer
from nqk._inference.text import read_text
from nqk._inference.tokens import Tokenizer
from tests.calibration.support import save_checkpoint
from tests.inference.test_records import LAYOUTS
from tests.support.limits import capped_refusal
from tests.support.tiny_tokenizers import TOKENIZERS

pytestmark = pytest.mark.torch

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
    names = "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
    (folder,) = {Path(hf_hub_download(MODEL, name)).parent for name in names}
    if request.param == "checkpoint":
        return folder_tokenizer(folder)
    return gguf_tokenizer(CheckpointAsGguf(open_model(str(folder))).metadata, folder)


def tokens_of(records, tokenizer, folder):
    (path := folder / "chats.txt").write_text("\n".join(map(json.dumps, records)))
    text, reader = prepared(read_text(path), tokenizer)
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
    with pytest.raises(CheckpointError, match=r"line 1: .* Roles must alternate"):
        tokens_of(RECORDS, strict, tmp_path)


def test_text_that_has_been_through_the_template_keeps_its_tokens(tokenizer, tmp_path):
    loaded = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = loaded.apply_chat_template(TURNS, tokenize=False)
    halves = {"prompt": text[:-15], "completion": text[-15:]}
    assert (
        tokens_of([{"text": text}, halves] * 2, tokenizer, tmp_path)[0] == loaded.encode(text) * 4
    )
    (path := tmp_path / "plain.txt").write_text(text * 99)
    whole, reader = prepared(read_text(path), tokenizer)
    assert reader.encode(whole) == loaded.encode(text * 99)


def test_spaces_around_special_tokens_are_the_tokenizers_own(tmp_path):
    TOKENIZERS["llama"]().save_pretrained(tmp_path)
    loaded, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "<s>the a</s> of<s>the</s>"
    tokens, _ = tokens_of([{"text": text}], folder_tokenizer(tmp_path), tmp_path)
    assert tokens == loaded.encode(text, add_special_tokens=False)
    tokens, _ = tokens_of([{"text": "the <unk>"}], folder_tokenizer(tmp_path), tmp_path)
    assert tokens == folder_tokenizer(tmp_path).encode("the <unk>")


TOOLS = '[{"type": "function", "function": {"name": "add", "description": "Adds", "parameters":'
TOOLS += ' {"type": "object"}}}]'
CALL = '{"name": "add", "arguments": {"a": 1}}'
EACH = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}"
CALLS = "{% for call in m.tool_calls %}({{ ARGUMENTS }}){% endfor %}"
STRICT = "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ 1 / 0 }}{% endif %}"
FOLDED = f"Be brief.\n\n{TOOLS}"


@pytest.mark.parametrize(
    ("templates", "expected"),
    [
        (
            {
                "template": "Not for tools",
                "tool_template": "{{ tools | tojson }}"
                + EACH.replace("CALLS", CALLS.replace("ARGUMENTS", "call.function | tojson")),
            },
            f"{TOOLS}[system]Be brief.[user]Add\n\n1[assistant]({CALL})[tool]2",
        ),
        (
            {
                "template": EACH.replace(
                    "CALLS", CALLS.replace("ARGUMENTS", "'' + call.function.arguments")
                )
            },
            f'[system]{FOLDED}[user]Add\n\n1[assistant]({{"a": 1}})[tool]2',
        ),
        (
            {"template": EACH.replace("CALLS", "")},
            f"[system]{FOLDED}[user]Add\n\n1[assistant]{CALL}[tool]2",
        ),
        (
            {"template": EACH.replace("CALLS", STRICT)},
            f"[user]{FOLDED}\n\nAdd\n\n1[assistant]{CALL}[user]2",
        ),
    ],
    ids=["tools", "arguments as text", "no tools", "two roles"],
)
def test_no_template_drops_a_turn_or_a_field(tmp_path, templates, expected):
    letters = Tokenizer(lambda text: list(map(ord, text)), None, frozenset(), **templates)
    tokens, _ = tokens_of([LAYOUTS["sharegpt"][0]], letters, tmp_path)
    assert bytes(tokens).decode() == f"{expected}[assistant]It is 2."


@pytest.mark.parametrize("template", ["{{ 'a' * 10**10 }}", "{{ 'a' * 10**6 }}"])
def test_a_template_that_builds_a_huge_text_is_refused(tmp_path, template):
    with pytest.raises(CheckpointError, match=r"line 1: .* builds a text far longer than the chat"):
        tokens_of(RECORDS, Tokenizer(list, None, frozenset(), template=template), tmp_path)


def test_a_template_that_loops_is_refused(tmp_path):
    save_checkpoint(model := tmp_path / "model", "llama")
    loops = "{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3
    (model / "chat_template.jinja").write_text(loops)
    (text := tmp_path / "chats.jsonl").write_text(json.dumps(RECORDS[0]))
    options = "--text", text, "--context", 8
    message = capped_refusal("compare", model, model, *options, seconds=40, megabytes=2000)
    assert "chat template runs past its limit of 3 seconds" in " ".join(message.split())
