"""Each tensor gets the type that llama-quantize gives it. Dry runs make this cheap."""

import re
import subprocess

import pytest

import nqk
from devtools import gguf_models as models
from devtools.llama_cpp import program
from nqk._containers.gguf.presets import PRESETS
from nqk._containers.gguf.roles import KEPT_PARTS

pytestmark = pytest.mark.llama_cpp

LINE = re.compile(r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+), size = .*?(?:\((\w+)\))?$", re.M)
MIXES = [name for name in PRESETS if name not in ("F16", "F32", "COPY")]


def assert_same_choice(path, preset, *flags, **options):
    command = [program("llama-quantize"), "--dry-run", *flags, path, preset]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-500:]
    theirs = [(name, (new or old).lower()) for name, old, new in LINE.findall(done.stderr)]
    ours = nqk.quantize_file(path, path.with_name("out.gguf"), preset, dry_run=True, **options)
    assert [(tensor.name, tensor.format) for tensor in ours.tensors] == theirs, preset


def hollow(folder, architecture="llama", change=dict, **sizes):
    return models.save_hollow(
        folder / "model.gguf",
        change(models.llama_shapes(**sizes)),
        lambda writer: models.describe_llama(writer, **sizes),
        architecture,
    )


def fused(shapes):
    kept = {n: shape for n, shape in shapes.items() if not re.search(r"attn_[qk]\.", n)}
    return {name.replace("attn_v", "attn_qkv"): shape for name, shape in kept.items()}


def with_shared_experts(shapes):
    return shapes | {n.replace("_exps", "_shexp"): s[1:] for n, s in shapes.items() if "_exps" in n}


def hybrid(shapes):
    """Only some layers have attention, and one has two matrices that count as values."""
    kept = {n: shape for n, shape in shapes.items() if not re.search(r"[0-46]\.attn", n)}
    return kept | {"blk.5.attn_kv_b.weight": (64, 256), "per_layer_token_embd.weight": (8, 256)}


MODELS = {
    "one layer": {"layers": 1},
    "tied": {"layers": 17, "tied": True},
    "four heads to a value": {"layers": 32, "heads": 8, "kv_heads": 2},
    "rows of 576": {"layers": 9, "width": 576, "heads": 9, "kv_heads": 3, "tied": True},
    "rows of 96": {"layers": 8, "hidden": 96, "width": 384},
    "70B": {"layers": 80},
    "65B": {"layers": 80, "kv_heads": 4},
    "8 experts": {"layers": 16, "experts": 8},
    "shared experts": {"layers": 18, "experts": 4, "change": with_shared_experts},
    "falcon": {"layers": 33, "architecture": "falcon", "change": fused},
    "falcon's experts": {"layers": 3, "architecture": "falcon", "experts": 8},
    "hybrid": {"layers": 40, "change": hybrid},
}


@pytest.mark.parametrize("model", MODELS)
def test_every_preset(tmp_path, model):
    path = hollow(tmp_path, **MODELS[model])
    for preset in MIXES:
        if preset == "Q1_0" and model.startswith("rows of"):
            continue  # llama-quantize has no fallback for it, and stops.
        assert_same_choice(path, preset)


@pytest.mark.parametrize(
    "preset", ["Q4_0", "Q5_0", "IQ3_XXS", "IQ2_M", "IQ4_NL", "IQ4_XS", "Q2_K_S", "Q4_K_M"]
)
def test_an_importance_matrix_changes_the_mix(tmp_path, preset):
    sums = models.importance_sums(models.llama_shapes(layers=17))
    imatrix = models.save_imatrix(tmp_path / "imatrix.gguf", sums)
    assert_same_choice(hollow(tmp_path, layers=17), preset, "--imatrix", imatrix, imatrix=imatrix)


@pytest.mark.parametrize("architecture", ["llama-embed", "deci", "qwen2", "olmo", "qwen3", "gemma"])
@pytest.mark.parametrize("kv_heads", [2, 4])
def test_which_models_of_80_layers_count_as_70b(tmp_path, architecture, kv_heads):
    assert_same_choice(hollow(tmp_path, architecture, layers=80, kv_heads=kv_heads), "Q4_K_S")


@pytest.mark.parametrize(
    ("architecture", "layers"), [("jais2", 68), ("jais2", 80), ("qwen2vl", 80)]
)
def test_other_models_of_70b(tmp_path, architecture, layers):
    def describe(writer):
        models.describe_llama(writer, layers=layers)
        writer.add_rope_dimension_sections([8, 12, 12, 0])

    shapes = models.llama_shapes(layers=layers)
    assert_same_choice(
        models.save_hollow(tmp_path / "model.gguf", shapes, describe, architecture), "Q3_K_S"
    )


def test_head_counts_for_each_layer(tmp_path):
    for kv_heads in ([1, 4], [4, 1], [0, 1]):
        assert_same_choice(
            models.save_hollow(
                tmp_path / "model.gguf",
                models.llama_shapes(),
                lambda writer, n=kv_heads: models.describe_llama(writer, kv_heads=n),
            ),
            "IQ4_XS",
        )


def test_names_and_shapes_that_are_kept(tmp_path):
    parts = [part for parts in KEPT_PARTS.values() for part in parts]
    names = [part if part.endswith("weight") else f"{part}x.weight" for part in parts]
    names += ["position_embd.weight", "token_types.weight", "blk.0.ffn_up.bias", "normal.weight"]
    odd = dict.fromkeys(names, (4, 256)) | {
        "one_row.weight": (1, 256),
        "rows_of_one.weight": (3, 1, 256),
        "rows_of_40.weight": (4, 40),
    }
    assert_same_choice(hollow(tmp_path, change=lambda shapes: shapes | odd), "Q4_K_M")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("preset", "pure"), [("Q4_K_M", 0), ("Q4_K_M", 1), ("BF16", 0)])
@pytest.mark.parametrize(
    "options",
    [
        {"token_embedding_type": "q5_1"},
        {"output_tensor_type": "F32"},
        {"token_embedding_type": "q4_0", "output_tensor_type": "q8_0"},
        {"tensor_types": {r"\.[0-2]\.ATTN_V": "q4_k", "3.attn|[14].ffn_down|embd": "Q8_0"}},
    ],
    ids=lambda options: "+".join(options),
)
def test_options(tmp_path, options, preset, pure, tied):
    flags = ["--pure"] * pure
    for option, value in options.items():
        if option == "tensor_types":
            flags += [word for pair in value.items() for word in ("--tensor-type", "=".join(pair))]
        else:
            flags += ["--" + option.replace("_", "-"), value]
    path = hollow(tmp_path, layers=12, tied=tied)
    assert_same_choice(path, preset, *flags, pure=bool(pure), **options)
