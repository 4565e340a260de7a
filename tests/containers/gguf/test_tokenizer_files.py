"""Tokenizers, chat templates and cards that are damaged, foreign or too large to become GGUF."""

import json
import random

import pytest

import nqk
from devtools.generate_checkpoint import generate, write_tokenizer
from tests.containers.gguf.test_from_checkpoint import keys_of
from tests.support.checkpoints import change_json
from tests.support.limits import capped_refusal

FILE, CONFIG, OLDER = "tokenizer.json", "tokenizer_config.json", "added_tokens.json"
END, LAST = "<|endoftext|>", 511
TEMPLATE = (
    "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% break %}"
    "{% endfor %}"
)
ADDS_END = {
    "type": "TemplateProcessing",
    "single": [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": END}}],
    "special_tokens": {END: {"ids": [LAST]}},
}


@pytest.fixture
def source(tmp_path):
    generate(folder := tmp_path / "source", layers=1, width=64)
    return folder


@pytest.fixture
def out(out):
    return out.with_suffix(".gguf")


def edit(path, change):
    change(content := json.loads(path.read_bytes()))
    path.write_text(json.dumps(content))


def refusal(source, out):
    with pytest.raises(nqk.CheckpointError) as raised:
        nqk.quantize_file(source, out, "Q8_0", dry_run=True)
    return str(raised.value)


def nested(depth):
    return {"type": "Sequence", "normalizers": [nested(depth - 1)] if depth else []}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.update(normalizer={"type": "Sequence"}), "normalizer.normalizers is missing"),
        (lambda t: t.update(normalizer=nested(20)), "deeper than the limit of 16"),
        (lambda t: t["added_tokens"][0].update(content="a\0b"), "a NUL in token 511"),
        (lambda t: t["added_tokens"][0].update(content="\ud800"), "half of a surrogate pair"),
        (lambda t: t["added_tokens"][0].update(content="a" * 10_001), "limit of 10,000"),
        (lambda t: t["added_tokens"][0].update(special="false"), "special does not hold a JSON"),
        (lambda t: t["added_tokens"][0].update(id=0), "as token 0, which is '!'"),
        (lambda t: t["model"]["vocab"].update(a=-1), "has the id -1"),
        (lambda t: t["model"]["vocab"].update(a=64.0), "model.vocab['a'] does not hold"),
        (lambda t: t["model"]["vocab"].update(a=0), "two tokens have one id"),
        (lambda t: t["model"]["vocab"].pop("a"), "does not join two tokens"),
        (lambda t: t["model"]["merges"].append("a b c"), "the merge 'a b c'"),
        (lambda t: t["model"].pop("merges"), "model.merges is missing"),
        (lambda t: t["model"].update(type="WordLevel"), "'WordLevel' model"),
    ],
)
def test_a_damaged_tokenizer(source, out, change, cause):
    edit(source / FILE, change)
    assert (message := refusal(source, out)).startswith(str(source / FILE))
    assert cause in message


def test_a_tokenizer_far_smaller_than_the_embedding(tmp_path, out):
    generate(source := tmp_path / "source", layers=1, width=64, vocab_size=4000)
    write_tokenizer(source, 3600)
    assert keys_of(source, out)[0]["tokenizer.ggml.tokens"][3599:3601] == [END, "[PAD3600]"]
    write_tokenizer(source, 3599)
    assert "only 3,599 tokens, and the embedding has 4,000 rows" in refusal(
        source, tmp_path / "b.gguf"
    )


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("config.json", {"eos_token_id": 64}, "eos_token_id, 64, is its ordinary token 'a'"),
        (CONFIG, {"added_tokens_decoder": {"0": {"content": "<unk>"}}}, f"{CONFIG} adds '<unk>'"),
        (CONFIG, {"added_tokens_decoder": {"x": {"content": "<unk>"}}}, f"{CONFIG} is damaged"),
        (CONFIG, {"chat_template": {"default": {}}}, f"{CONFIG} is damaged: chat_template["),
        (CONFIG, {"auto_map": {"AutoTokenizer": ["a.B", None]}}, "the tokenizer's own code"),
        (CONFIG, {"chat_template": "Entry not found"}, "never reads the messages"),
        (CONFIG, {"chat_template": "{% raw %}a{% endraw %}" + TEMPLATE}, "has no 'raw' tag"),
        (CONFIG, {"chat_template": "{%- include 'a' %}" + TEMPLATE}, "has no 'include' tag"),
        (CONFIG, {"chat_template": TEMPLATE[:50]}, f"{CONFIG} has a chat template that is cut"),
    ],
)
def test_settings_that_do_not_fit(source, out, name, changes, cause):
    change_json(source / name, **changes)
    assert cause in refusal(source, out)


def test_merges_that_are_cut_off(source, out):
    model = json.loads((source / FILE).read_bytes())["model"]
    (source / FILE).unlink()
    change_json(source / "vocab.json", **model["vocab"] | {END: LAST})
    change_json(source / CONFIG, tokenizer_class="GPT2Tokenizer")
    (source / "merges.txt").write_text("\n".join(map(" ".join, model["merges"][:200])), "utf-8")
    assert "merges.txt is cut off, or is not vocab.json's: no merge gives 55" in refusal(
        source, out
    )


@pytest.mark.parametrize("content", [b"", b"\n\x03\n\x01a", b"IQ== 0\n"])
def test_a_file_that_is_no_sentencepiece_model(source, out, content):
    (source / FILE).unlink()
    (source / "tokenizer.model").write_bytes(content)
    assert "tokenizer.model is damaged" in refusal(source, out)


def test_a_chat_template_cut_anywhere(source, out):
    whole, path = "{{ bos_token }}{# a remark #}" + TEMPLATE, source / "chat_template.jinja"
    damaged = whole + "{", whole + "\0", whole.replace(" ", "\xa0")
    for text in [*(whole[:length] for length in range(len(whole))), *damaged]:
        path.write_text(text, encoding="utf-8")
        assert refusal(source, out).startswith(f"{path} has a chat template that is cut off")


def test_templates_by_name_in_the_settings(source, out):
    change_json(source / CONFIG, chat_template={"default": TEMPLATE, "rag": "{{ documents }}"})
    keys, _ = keys_of(source, out)
    assert keys["tokenizer.chat_template"] == TEMPLATE
    assert keys["tokenizer.chat_template.rag"] == "{{ documents }}"


@pytest.mark.parametrize("stray", [{"<pad>": 512}, {"<pad>": 0}, {END: 7}, {END: 9000}], ids=str)
def test_a_stray_list_of_added_tokens_changes_nothing(source, out, stray):
    expected, _ = keys_of(source, out)
    change_json(source / OLDER, **stray)
    keys, notes = keys_of(source, out)
    assert keys == expected
    assert any(OLDER in note for note in notes)


def test_the_older_list_counts_only_where_the_settings_have_none(source, out):
    write_tokenizer(source, 500)
    change_json(source / OLDER, **{"<new>": 500})
    assert keys_of(source, out)[0]["tokenizer.ggml.tokens"][500] == "<new>"
    change_json(source / CONFIG, added_tokens_decoder={})
    assert keys_of(source, out)[0]["tokenizer.ggml.tokens"][500] == "[PAD500]"


@pytest.mark.parametrize("pools", [False, True])
def test_only_a_sentence_model_gets_an_end_token_after_its_text(source, out, pools):
    change_json(source / FILE, post_processor=ADDS_END)
    if pools:
        (source / "modules.json").write_text('[{"type": "Pooling", "path": "pool"}]')
        (source / "pool").mkdir()
        change_json(source / "pool" / "config.json", pooling_mode="lasttoken")
    assert keys_of(source, out)[0]["tokenizer.ggml.add_eos_token"] == pools


@pytest.mark.parametrize(
    ("kind", "template", "adds"),
    [
        ("LlamaTokenizerFast", None, True),
        ("LlamaTokenizerFast", "{{ bos_token }}" + TEMPLATE, True),
        ("LlamaTokenizerFast", TEMPLATE, False),
        ("Qwen2Tokenizer", None, False),
    ],
)
def test_a_bos_that_only_the_settings_ask_for(source, out, kind, template, adds):
    settings = {"tokenizer_class": kind, "chat_template": template, "bos_token": END}
    change_json(source / CONFIG, add_bos_token=True, **settings)
    assert keys_of(source, out)[0]["tokenizer.ggml.add_bos_token"] == adds


def places(value):
    """Each container in a JSON value, with each of its keys. Of a long one, only the first few."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in list(keys)[: 3 if len(keys) > 20 else None]:
        yield value, key
        yield from places(value[key])


def test_no_value_of_a_wrong_type_gives_a_traceback(source, out):
    steps = {"type": "Sequence", "processors": [{"type": "ByteLevel"}, ADDS_END]}
    change_json(source / FILE, post_processor=steps, normalizer=nested(1))
    token = {"content": END, "special": True}
    settings = {"bos_token": token, "additional_special_tokens": [END], "add_bos_token": True}
    settings |= {"tokenizer_class": "LlamaTokenizer"}
    change_json(source / "special_tokens_map.json", pad_token=token)
    change_json(source / CONFIG, chat_template=[{"name": "default", "template": "a"}], **settings)
    change_json(source / OLDER, **{END: LAST})
    draw, unnamed = random.Random(0), []
    values = None, True, -1, 2**70, 0.5, "", "x", [], [[]], [None, 1], {}, {"type": {}}

    def mutate(content):
        container, key = draw.choice([*places(content)])
        container[key] = draw.choice(values)

    for name in draw.choices([FILE, CONFIG, OLDER, "special_tokens_map.json"], (8, 4, 1, 1), k=300):
        sound = (path := source / name).read_bytes()
        edit(path, mutate)
        try:
            nqk.quantize_file(source, out, "Q8_0", dry_run=True)
        except nqk.CheckpointError as error:
            unnamed += [str(error)] * (".json" not in str(error) or "\n" in str(error))
        path.write_bytes(sound)
    assert unnamed == []


def card(text):
    return f"---\n{text}\n---\n"


ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("README.md", card(f"a0: &a0 [x]\n{ALIASES}base_model: *a30"), "aliases written out"),
        ("README.md", card("tags: " + "[" * 50_000), "limit of 32 levels"),
        ("README.md", card("tags:\n" + "- a\n" * 10**6), "limit of 200,000 characters"),
        ("chat_template.jinja", "{{ messages }}" * 10**6, "limit of 500,000 characters"),
        ("chat_template.jinja", "{{ " + "(" * 400_000, "nests too deeply"),
    ],
    ids=["aliases", "deep card", "long card", "long template", "deep template"],
)
def test_limits(source, out, name, text, cause):
    (source / name).write_text(text)
    message = " ".join(capped_refusal("quantize", source, out, "--format=Q8_0").split())
    assert name in message
    assert cause in message


def test_a_card_with_aliases_and_many_scores(source, out):
    scores = "- task: a\n  value: 1\n\n" * 20_000
    text = f"language: &l [en]\nmodel-index:\n{scores}tags: *l\nlicense: mit"
    (source / "README.md").write_text(card(text), newline="\r")
    keys, _ = keys_of(source, out)
    assert (keys["general.tags"], keys["general.license"]) == (["en"], "mit")
