"""A refusal says what to do next, and refusals of one kind share that step."""

from pathlib import Path

import pytest

import nqk
from tests.cli.support import run_here
from tests.containers.adapters.support import save_base
from tests.support.checkpoints import change_json

TO_GGUF = "quantize model out.gguf --format=q8_0"
MEND = "use the config.json that was saved with these weights"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_base(Path("model"))


@pytest.mark.parametrize(
    ("name", "content", "step"),
    [
        ("model.safetensors", b"\2\0\0\0\0\0\0\0{]", "download or copy it again"),
        ("tokenizer.json", b"[]", "download or copy it again"),
        ("config.json", b"[" * 200 + b"]" * 200, "check that the file is right"),
        ("config.json", b"[]", MEND),
    ],
    ids=["header", "tokenizer", "limit", "config"],
)
def test_bad_files(model, capsys, name, content, step):
    (model / name).write_bytes(content)
    assert step in run_here(capsys, *TO_GGUF.split()).refusal()


@pytest.mark.parametrize(
    ("settings", "command", "step"),
    [
        ({"num_hidden_layers": 2}, TO_GGUF, MEND),
        ({"hidden_size": 192}, "quantize model out/ --format=int4", MEND),
        ({"hidden_act": "gelu"}, TO_GGUF, "write safetensors instead"),
        pytest.param(
            {"model_type": "vit"},
            "compare model model",
            "judge it in its own runtime",
            marks=pytest.mark.torch,
        ),
    ],
)
def test_bad_settings(model, capsys, settings, command, step):
    change_json(model / "config.json", **settings)
    assert step in run_here(capsys, *command.split()).refusal()


@pytest.mark.parametrize(
    ("command", "status", "step"),
    [
        ("quantize --calibrate model out.gguf --size=1MB", 2, "before any option"),
        ("quantize model out.gguf Q4_K_M", 2, "see `nqk quantize --help`"),
        ("run python script.py", 2, "leave that word out"),
        ("modelfile model", 1, "name a file"),
    ],
)
def test_bad_commands(capsys, command, status, step):
    assert step in run_here(capsys, *command.split()).refusal(status)


@pytest.mark.parametrize(
    ("arguments", "step"),
    [
        ({"source": object()}, "`save_pretrained`"),
        ({"calibrate": ["some text"]}, "name the file"),
        ({"calibration": "text.txt"}, "did you mean 'calibrate'"),
        ({"exclude": 3}, "`exclude` must be a name"),
        ({"include": [3]}, "`include` must be a name"),
        ({"progress": True}, "`progress` must be a function"),
        ({"executor": "cluster"}, "`executor` must be an Executor"),
    ],
)
def test_bad_arguments(model, arguments, step):
    with pytest.raises(TypeError, match=step):
        nqk.quantize_file(**{"source": model} | arguments, destination="out.gguf", format="Q8_0")


@pytest.mark.torch
def test_text_in_place_of_its_file(model):
    with pytest.raises(nqk.CheckpointError, match="takes a local file's name"):
        nqk.quantize_file(model, "out.gguf", "Q8_0", calibrate="Some text. " * 99)


@pytest.mark.parametrize("given", [{"weight": [1.0]}, "model.gguf", object()])
def test_a_whole_model_is_no_array(given):
    with pytest.raises(TypeError, match=rf"not {type(given).__name__}; .*nqk.quantize_file"):
        nqk.quantize(given, "int8")
