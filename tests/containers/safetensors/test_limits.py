"""Headers and JSON of absurd size or depth are refused within seconds."""

import json
import struct

import pytest

from tests.support.checkpoints import save_llama
from tests.support.limits import capped_refusal, run_capped


def safetensors(header):
    return struct.pack("<Q", len(header)) + header.encode()


def empty_tensors(count, shape):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}
    return safetensors(json.dumps(dict.fromkeys(range(count), entry)))


def gguf_with_array(count):
    key = struct.pack("<Q", 1) + b"k" + struct.pack("<IIQ", 9, 0, count)
    return b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + key + bytes(count)


CASES = {
    "nests its JSON over 100": ("config.json", lambda: b'{"a":' * 500 + b"0" + b"}" * 500),
    "5,000,000 JSON values": ("config.json", lambda: b'{"a":[' + b"[]," * 20_000_000 + b"0]}"),
    "2,000,000 JSON values": ("model.safetensors", lambda: empty_tensors(400_000, [0])),
    "over 200,000 tensors": ("model.safetensors", lambda: empty_tensors(200_001, [0])),
    "100,000 of each": (
        "model.gguf",
        lambda: b"GGUF" + struct.pack("<IQQ", 3, 100_001, 0) + bytes(10**7),
    ),
    "limit of 20,000,000 bytes": ("README.md", lambda: b"![" * 10_000_001),
    "over 32 axes": ("model.safetensors", lambda: empty_tensors(1, [0] * 99)),
    "limit is 5,000,000": ("model.gguf", lambda: gguf_with_array(5_000_001)),
    "limit of 1,000,000 bytes": ("modeling_a.py", lambda: b"a\n" * 1_000_000),
}


@pytest.mark.parametrize("cause", CASES)
def test_refused_with_the_limit(tmp_path, cause):
    name, content = CASES[cause]
    (path := save_llama(tmp_path / "model") / name).write_bytes(content())
    source = path if name.endswith(".gguf") else path.parent
    message = capped_refusal("quantize", source, tmp_path / "out", "--format=bf16")
    assert cause in message
    assert name in message


def test_a_module_with_an_endless_path_is_not_looked_for(tmp_path):
    model = save_llama(tmp_path / "model")
    (model / "modules.json").write_text(json.dumps([{"path": "a/" * 10**6}]))
    assert (
        run_capped("quantize", model, tmp_path / "out", "--format=bf16", "--dry-run").returncode
        == 0
    )


def test_code_of_too_many_files(tmp_path):
    model = save_llama(tmp_path / "model")
    for number in range(1001):
        (model / f"modeling_{number}.py").touch()
    message = capped_refusal("quantize", model, tmp_path / "out", "--format=bf16")
    assert "its code has over 1,000 files" in message
