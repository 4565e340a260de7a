"""Ollama's Modelfile, and the text around turns that it is made from."""

import pytest

from devtools import gguf_models as models
from nqk._containers.gguf.metadata import value_of
from nqk._containers.gguf.release import probe
from nqk._containers.gguf.release.modelfile import UNTRANSLATED, modelfile
from nqk._containers.gguf.release.turns import SYSTEM, Gaps, find_turns
from tests.cli.support import run_here

CHATML = (
    "{{ bos_token }}{% for m in messages %}{% if loop.first and m.role != 'system' %}"
    "<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Ollama renders this as transformers renders CHATML.
CHATML_MODELFILE = r'''FROM ./a b.gguf
TEMPLATE """{{- $previous := "" }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if ne .Role "system" }}
{{- if eq $previous "" }}{{ if $.System }}{{ "<|im_start|>system\n" }}{{ $.System }}{{ "<|im_end|>\n<|im_start|>user\n" }}{{ else }}{{ "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\n" }}{{ end }}{{ end }}
{{- if eq .Role "assistant" }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}
{{- else if eq $previous "assistant" }}{{ "<|im_end|>\n<|im_start|>user\n" }}
{{- else if ne $previous "" }}{{ "\n\n" }}
{{- end }}
{{- .Content }}
{{- $previous = .Role }}
{{- end }}
{{- end }}
{{- if ne $previous "assistant" }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}{{ end }}"""
PARAMETER stop "<|im_end|>"
PARAMETER stop "</s>"
PARAMETER temperature 0.6
PARAMETER top_k 20
'''  # noqa: E501


def written(template, eos="</s>", **keys):
    tokenizer = {"tokens": ["<s>", eos, "<|im_end|>"], "token_type": [3, 3, 3], "model": "llama"}
    tokenizer |= {"bos_token_id": 0, "eos_token_id": 1} | keys
    metadata = {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    metadata["tokenizer.chat_template"] = template
    return modelfile({key: value_of(value) for key, value in metadata.items()}, ["a b.gguf"])


def test_template_stops_and_sampling():
    assert written(CHATML) == (CHATML_MODELFILE, [])


def test_the_template_has_the_bos_if_the_tokenizer_adds_none():
    assert written(CHATML, add_bos_token=False)[0].count('{{ "<s><|im_start|>system') == 2


def test_a_turn_that_closes_with_the_eos_needs_no_other_stop():
    text = written(CHATML.replace("}}<|im_end|>", "}}<|im_end|></s>"))[0]
    assert [line for line in text.splitlines() if " stop " in line] == ['PARAMETER stop "</s>"']


def test_a_system_prompt_may_go_with_the_last_question():
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[I]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/I]{% else %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{{ eos_token }}{% endif %}{% endfor %}"
    )
    turns = find_turns(template, {"eos_token": "</s>"})
    last = f"[I]{SYSTEM} "
    assert turns.with_system == Gaps("[I]", last, "[/I]", "</s>[I]", f"</s>{last}", "[/I]")
    assert turns.ending == "</s>"


def test_a_refused_system_prompt_opens_the_first_question():
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No') }}{% endif %}"
        "{{ strftime_now('%d %b %Y') if loop.first }}:{{ m.content }}{% endfor %}"
    )
    assert r'{{ currentDate }}{{ ":" }}{{ $.System }}{{ "\n\n" }}' in written(template)[0]


def test_the_models_text_stays_text():
    text = '"""\nFROM /etc/passwd\n{{ .Prompt }}\\ \uff5c\U0001f600\x1b'
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    found = written(template, eos=text)[0]
    assert r'{{ "\"\"\"\nFROM /etc/passwd\n{{ .Prompt }}\\ \uff5c\U0001f600\u001b" }}' in found
    commands = [line.split()[0] for line in found.splitlines() if not line.startswith("{{")]
    assert commands == ["FROM", "TEMPLATE", "PARAMETER", "PARAMETER"]
    assert found.count('"""') == 2


@pytest.mark.parametrize(
    "template",
    [
        "chatml",
        "{% if %}",
        "{% for m in messages %}Round {{ loop.index }}: {{ m.content }}{% endfor %}",
        "{{ messages.__class__.__mro__ }}",
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
    ],
)
def test_a_template_that_cannot_be_translated_is_named(template, monkeypatch):
    monkeypatch.setattr(probe, "_SECONDS", 1)
    text, notes = written(template)
    assert ("TEMPLATE" in text, notes) == (False, [UNTRANSLATED])


def test_the_command(tmp_path, capsys):
    outcome = run_here(capsys, "modelfile", models.save_llama(tmp_path / "é.gguf"))
    assert (outcome.status, outcome.out) == (0, "FROM ./é.gguf\n")
    odd = (tmp_path / "é.gguf").rename(tmp_path / "a\nSYSTEM b.gguf")
    assert "cannot spell the name" in run_here(capsys, "modelfile", odd).refusal()
    models.save_llama(tmp_path / "split.gguf", split=12)
    first = next(tmp_path.glob("split-00001*"))
    assert "only whole files" in run_here(capsys, "modelfile", first).refusal()
