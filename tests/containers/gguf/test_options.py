"""Shards, pruning, overrides and files of types: what needs no llama.cpp to check."""

import os
import re
import sys

import numpy as np
import pytest

import nqk
from devtools import gguf_models as models
from nqk._containers.gguf.model import GgufModel
from nqk._errors import OptionError
from nqk._model.options import as_size
from tests.cli.support import run_here
from tests.support.checkpoints import contents


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    models.save_imatrix(path.with_name("i.gguf"), models.importance_sums(models.llama_shapes()))
    return models.save_llama(path)


@pytest.mark.parametrize(
    ("size", "count"),
    [(5, 5), (4.5e9, 45 * 10**8), ("12", 12), ("4.5GB", 45 * 10**8), (" .5 mib", 1 << 19)],
)
def test_sizes(size, count):
    assert as_size(size, "--size") == count


@pytest.mark.parametrize("size", [0, True, 4.5, "4.5", "4,5GB", "-1", "GB", float("nan"), "1e9"])
def test_what_is_no_size(size):
    with pytest.raises(OptionError, match="is not a size"):
        as_size(size, "--size")


def test_shards_appear_together_and_replace_nothing_unasked(model, out):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    result = nqk.quantize_file(model, out, "Q8_0", split_max_size="0.4M")
    before = contents(out.parent)
    assert result.destination == f"{out}-00001-of-{len(before):05}.gguf"
    assert result.file_bytes == sum(map(len, before.values()))
    with pytest.raises(nqk.CheckpointError, match="exists; pass `force=True`"):
        nqk.quantize_file(model, out, "Q8_0", split_max_size="0.4M")
    with pytest.raises(KeyboardInterrupt):
        nqk.quantize_file(model, out, "Q8_0", split_max_size="0.4M", force=True, progress=stop)
    assert contents(out.parent) == before
    with pytest.raises(nqk.CheckpointError, match="is the source"):
        nqk.quantize_file(result.destination, out, "COPY", keep_split=True, force=True)


def test_a_model_within_the_limit_is_one_file(model, out):
    nqk.quantize_file(model, out, "Q8_0", split_max_size="1GiB")
    assert list(contents(out.parent)) == ["out"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_types(model, out, tmp_path, encoding):
    (rules := tmp_path / "types.txt").write_text("0.attn_q=q5_0\r\nattn_q=f16\r\n", encoding)
    result = nqk.quantize_file(model, out, "Q8_0", tensor_type_file=rules, dry_run=True)
    assert [t.format for t in result.tensors if "attn_q" in t.name] == ["q5_0", "f16"]
    rules.write_text("attn_q=f16\n# a remark\n", encoding)
    with pytest.raises(OptionError, match="line 2: '#' is not REGEX=TYPE"):
        nqk.quantize_file(model, out, "Q8_0", tensor_type_file=rules)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split_max_size": 100_000}, "weight needs a file of 139,"),
        ({"split_max_size": 1, "keep_split": True}, "not both"),
        ({"prune_layers": [2]}, "no layer 2"),
        ({"prune_layers": [0, 1]}, "no layer"),
        ({"override_kv": "general.name=str:Mine"}, "must be a mapping"),
        ({"override_kv": {"general.alignment": 64}}, "cannot set"),
        ({"override_kv": {"llama.context_length": 1.0}}, "is int in the model, not float"),
        ({"override_kv": {"llama.block_count": 3}}, "blk.2"),
        ({"override_kv": {"llama.block_count": 1}}, "blk.1."),
        ({"override_kv": {"llama.rope.scaling.factor": 4}}, "is float for llama.cpp, not int"),
        ({"override_kv": {"llama.attention.sliding_window": "8"}}, "is int for llama.cpp"),
        ({"override_kv": {"tokenizer.ggml.add_sep_token": 1}}, "is bool for llama.cpp"),
        ({"override_kv": {"tokenizer.ggml.eot_token_id": 10**6}}, "must be from 0 to"),
        ({"override_kv": {"llama.rope.scaling.type": "dynamic"}}, "one of none, linear"),
        ({"override_kv": {"llama.feed_forward_length": 64}}, "ffn_down.weight would not fit"),
        ({"override_kv": {"general.architecture": "qwen2"}}, "no settings for a qwen2"),
        ({"override_kv": {"tokenizer.ggml.pre": "llama-3"}}, "a rule that llama.cpp knows"),
        ({"override_kv": {"tokenizer.ggml.model": "gpt2"}}, "tokens are not of that kind"),
        ({"override_kv": {"tokenizer.ggml.add_eos_token": True}}, "set llama.pooling_type"),
        ({"override_kv": {"tokenizer.chat_template": "{% if messages %}"}}, "is cut off"),
        ({"override_kv": {"general.name": "my-phi3"}}, "needs the token <|endoftext|>"),
        ({"override_kv": {"llama.rope.dimension_count": 32}}, "from 64 to 64"),
        ({"override_kv": {"llama.rope.freq_base": 0.0}}, "must be positive"),
        ({"override_kv": {"llama.expert_used_count": 2}}, "from 0 to 0"),
        ({"override_kv": {"llama.expert_count": 2}}, "from 0 to 0"),
        ({"override_kv": {"llama.nextn_predict_layers": 1}}, "from 0 to 0"),
        ({"override_kv": {"a": -1}}, "from 0"),
        ({"override_kv": {"a": 1e39}}, "finite float32"),
        ({"include_weights": "attn"}, "only with `imatrix`"),
        ({"include_weights": "attention", "imatrix": True}, "part of no name"),
        ({"exclude_weights": "blk", "imatrix": True}, "leaves nothing"),
        ({"tensor_types": {"attn_q": "iq2_s"}}, "pass `imatrix` or `calibrate`"),
        ({"tensor_types": {"up": "iq1_s"}, "exclude_weights": "up", "imatrix": True}, "lacks blk"),
    ],
)
def test_refusals(model, out, options, cause):
    options = options | ({"imatrix": model.with_name("i.gguf")} if "imatrix" in options else {})
    with pytest.raises(ValueError, match=re.escape(cause)):
        nqk.quantize_file(model, out, "Q8_0", **options)
    assert not contents(out.parent)


def test_a_size_changes_only_to_mend_a_file(tmp_path, out):
    def describe(writer):
        models.describe_llama(writer, hidden=500)
        writer.add_ssm_state_size(16)

    tensors = {name: models.weights(shape) for name, shape in models.llama_shapes().items()}
    source = models.save(tmp_path / "model.gguf", tensors, describe)
    with pytest.raises(OptionError, match="state_size, which gives tensors' shapes"):
        nqk.quantize_file(source, out, "COPY", override_kv={"llama.ssm.state_size": 32})
    nqk.quantize_file(source, out, "COPY", override_kv={"llama.feed_forward_length": 512})
    assert GgufModel(out).setting("feed_forward_length") == 512


def test_a_layer_cannot_take_the_number_of_another_kind(tmp_path, out):
    extra = {"blk.0.attn_q.bias": models.weights((256,))}
    source = models.save_llama(tmp_path / "model.gguf", replaced=extra, layers=3)
    with pytest.raises(OptionError, match="layer 1 number 0"):
        nqk.quantize_file(source, out, "COPY", prune_layers=[0])
    nqk.quantize_file(source, out, "COPY", prune_layers=[1])
    assert GgufModel(out).setting("block_count") == 2


def _layers_alike(path, architecture, layers, **keys):
    def describe(writer):
        writer.add_block_count(layers)
        for key, value in keys.items():
            add = writer.add_array if isinstance(value, list) else writer.add_uint32
            add(f"{architecture}.attention.{key}", value)

    names = ["token_embd", "output_norm"]
    names += [f"blk.{n}.ffn_{way}" for n in range(layers) for way in ("up", "down")]
    tensors = {f"{name}.weight": models.weights((2, 32)) for name in names}
    return models.save(path, tensors, describe, architecture=architecture)


@pytest.mark.parametrize(
    ("architecture", "layers", "keys", "refused", "allowed"),
    [
        ("gemma2", 6, {}, [1], [1, 2]),
        ("gemma4", 4, {"sliding_window_pattern": [True, False] * 2}, [1, 3], [1]),
        ("gemma2", 48, {}, [46, 47], [44, 45, 46, 47]),  # 46 layers have another attention scale.
        ("gemma3", 12, {"sliding_window": 8}, [0, 1], range(3, 9)),
        ("gemma3", 12, {"sliding_window": 8, "sliding_window_pattern": 4}, range(6), range(4)),
        ("gemma3", 12, {"sliding_window": 8, "head_count": [2] * 12}, [0], [11]),
        ("smollm3", 8, {}, [0], range(4)),
        ("gpt-oss", 4, {}, [2], [3]),
        ("smallthinker", 6, {}, [4], [5]),
    ],
)
def test_a_layer_keeps_the_kind_that_its_number_gives(
    tmp_path, out, architecture, layers, keys, refused, allowed
):
    source = _layers_alike(tmp_path / "model.gguf", architecture, layers, **keys)
    with pytest.raises(OptionError, match="computes otherwise" if layers == 48 else "another kind"):
        nqk.quantize_file(source, out, "COPY", prune_layers=refused)
    nqk.quantize_file(source, out, "COPY", prune_layers=allowed)
    assert GgufModel(out).setting("block_count") == layers - len(allowed)


@pytest.mark.parametrize("architecture", ["minicpm3", "rwkv7", "unheard-of"])
def test_layers_that_may_not_move_at_all(tmp_path, out, architecture):
    source = _layers_alike(tmp_path / "model.gguf", architecture, 3)
    with pytest.raises(OptionError, match=f"is a {architecture}"):
        nqk.quantize_file(source, out, "COPY", prune_layers=[1])


def test_short_names_and_a_note_on_what_nvfp4_loses(tmp_path, out):
    small = {"blk.0.ffn_up.weight": models.weights((512, 256), np.float32) / 30}
    source = models.save_llama(tmp_path / "small.gguf", replaced=small)
    result = nqk.quantize_file(source, out, "Q8_0", tensor_types={"ffn_up": "nvfp4", "_v": "fp16"})
    assert any("% of blk.0.ffn_up.weight, whose" in note for note in result.notes)
    assert "f16" in {tensor.format for tensor in result.tensors}
    assert nqk.quantize_file(source, out, "fp16", dry_run=True, force=True).format == "F16"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "Q4_Z"}, "Q4_Z"),
        ({"format": "Q8_0", "split_max_size": 1, "keep_split": True}, "not both"),
        ({"format": "Q8_0", "tensor_types": {"(": "f16"}}, "not a regular expression"),
        ({"format": "Q8_0", "tensor_type_file": "absent.txt"}, "absent.txt: no such file"),
    ],
)
def test_options_are_refused_before_the_hub_is_asked(out, monkeypatch, options, cause):
    monkeypatch.setattr("nqk._model.hub.HubFolder", lambda *_, **__: pytest.fail("it was asked"))
    with pytest.raises(OptionError, match=cause):
        nqk.quantize_file("owner/model", out.with_suffix(".gguf"), **options)


def test_a_plots_name_is_refused_before_the_source_is_opened(out, capsys):
    done = run_here(capsys, "quantize", "absent.gguf", out, "--format=Q8_0", "--plot=plan.gif")
    assert done.status == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no /dev/fd")
def test_a_pipe_of_types_is_read_once(model, out):
    reader, writer = os.pipe()
    os.write(writer, b"attn_q=f16\n")
    os.close(writer)
    with os.fdopen(reader):
        rules = f"/dev/fd/{reader}"
        result = nqk.quantize_file(model, out, "Q8_0", tensor_type_file=rules, dry_run=True)
    assert [t.format for t in result.tensors if "attn_q" in t.name] == ["f16", "f16"]
