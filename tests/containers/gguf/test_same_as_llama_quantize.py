"""Whole files equal llama-quantize's, byte for byte, and llama.cpp runs them."""

import cffi
import numpy as np
import pytest

import nqk
from devtools import gguf_models as models
from devtools.llama_cpp import last_output, library_path, run
from nqk._containers.gguf.model import GgufModel
from nqk._containers.gguf.presets import PRESETS
from nqk._containers.gguf.tensor_types import TYPES
from nqk._model.damage import find_damage
from nqk._model.reading import SourceFile
from nqk._model.tensors import StoredTensor
from tests.support.block_cases import CODEBOOKS, each_codebook

pytestmark = pytest.mark.llama_cpp

SIZES = {"layers": 2, "hidden": 288}  # Rows of 288 take the fallbacks.
OF_CODEWORDS = [name for name, preset in PRESETS.items() if preset.base in CODEBOOKS]


@pytest.fixture
def same_file(tmp_path):
    def compare(source, preset, *flags, **options):
        theirs, ours = tmp_path / "theirs.gguf", tmp_path / "ours.gguf"
        if imatrix := options.get("imatrix"):
            flags += ("--imatrix", imatrix)
        run("llama-quantize", *flags, source, theirs, preset, 1)
        nqk.quantize_file(source, ours, preset, force=True, **options)
        assert np.array_equal(np.fromfile(ours, np.uint8), np.fromfile(theirs, np.uint8))
        return ours

    return compare


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save_llama(tmp_path_factory.mktemp("model") / "model.gguf", **SIZES)


@pytest.fixture(scope="module")
def measure(model):
    """Runs llama-imatrix on the model."""
    text = model.with_name("text.txt")
    text.write_text("".join(chr(33 + number * number % 90) for number in range(300)))

    def make(name, *flags):
        path = model.with_name(name)
        run("llama-imatrix", "-m", model, "-f", text, "-o", path, "-c", 64, "-t", 1, *flags)
        return path

    return make


@pytest.fixture(scope="module")
def imatrix(measure):
    return measure("imatrix.gguf", "--process-output")


@pytest.mark.parametrize(
    "preset", [name for name in PRESETS if name not in (*OF_CODEWORDS, "Q2_K_S", "Q1_0")]
)
def test_every_preset(same_file, model, preset):
    same_file(model, preset.lower())


def test_q1_0_for_which_llama_quantize_has_no_fallback(same_file, tmp_path):
    same_file(models.save_llama(tmp_path / "model.gguf"), "q1_0")


@pytest.mark.parametrize(
    "preset", ["Q4_0", "Q5_1", "Q8_0", "Q2_K_S", "Q3_K_M", "Q4_K_M", "IQ4_XS", "TQ2_0", "F16"]
)
def test_with_llama_imatrix(same_file, model, imatrix, preset):
    same_file(model, preset, imatrix=imatrix)


@pytest.mark.parametrize("preset", OF_CODEWORDS)
def test_llama_cpp_runs_codewords_as_the_floats_that_they_stand_for(
    model, imatrix, tmp_path, preset
):
    out, floats = tmp_path / "out.gguf", tmp_path / "floats.gguf"
    nqk.quantize_file(model, out, preset, imatrix=imatrix)
    nqk.quantize_file(out, floats, "F32", allow_requantize=True)
    ours, expected = (last_output(path, "w1 w2")[1] for path in (out, floats))
    assert np.linalg.norm(ours - expected) < 0.1 * np.linalg.norm(expected)


def test_llama_cpp_runs_a_ternary_model_in_q2_0_as_the_original(tmp_path):
    shapes = enumerate(models.llama_shapes().items())
    matrices = {name: models.weights(s, np.float32, n) for n, (name, s) in shapes if len(s) > 1}
    ternary = {name: np.rint(16 * x).clip(-1, 1) / 16 for name, x in matrices.items()}
    source, out = models.save_llama(tmp_path / "in.gguf", replaced=ternary), tmp_path / "out.gguf"
    result = nqk.quantize_file(source, out, "Q2_0", pure=True)
    assert ({t.format for t in result.tensors}, result.relative_error) == ({"q2_0", "f32"}, 0)
    ours, expected = (last_output(path, "w1 w2")[1] for path in (out, source))
    assert np.linalg.norm(ours - expected) < 0.05 * np.linalg.norm(expected)


def test_with_llama_imatrix_in_its_old_form(same_file, model, measure):
    same_file(model, "Q4_K_M", imatrix=measure("imatrix.dat", "--output-format", "dat"))


@pytest.mark.parametrize("form", ["gguf", "dat", "first dat"])
def test_each_expert_has_its_own_importance(same_file, tmp_path, monkeypatch, form):
    monkeypatch.setattr("nqk._model.tensors.SLAB_WEIGHTS", 100 * 256)
    sizes = {"layers": 1, "hidden": 256, "experts": 3}
    sums = models.importance_sums(models.llama_shapes(**sizes))
    del sums["blk.0.attn_q.weight"]
    sums["token_embd.weight"] = np.ones((1, 7), np.float32)  # Only here is a wrong size let pass.
    path = tmp_path / "imatrix"
    if form == "gguf":
        models.save_imatrix(path, sums)
    else:
        models.save_old_imatrix(path, sums, trailer=form == "dat")
    source = models.save_llama(tmp_path / "experts.gguf", **sizes)
    for preset in ("Q4_K_M", "Q4_0", "MXFP4_MOE"):
        same_file(source, preset, imatrix=path)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("preset", ["Q4_0", "F16", "BF16"])
def test_other_floats(same_file, tmp_path, dtype, preset):
    odd = {"lone.weight": models.weights((1, 1, 96), dtype), "x": np.arange(5, dtype=np.int32)}
    same_file(models.save_llama(tmp_path / "model.gguf", dtype, odd, layers=1), preset)


def test_options(same_file, model):
    flags = "--tensor-type", "ffn_up=nvfp4", "--token-embedding-type", "f32"
    options = {"tensor_types": {"ffn_up": "nvfp4"}, "token_embedding_type": "f32"}
    same_file(model, "Q4_K", *flags, **options)
    same_file(model, "Q4_0", "--pure", pure=True)


@pytest.mark.parametrize("flags", [(), ("--no-tensor-first-split",)])
def test_split_files(same_file, model, tmp_path, flags):
    run("llama-gguf-split", "--split-max-tensors", 8, *flags, model, tmp_path / "part")
    same_file(min(tmp_path.glob("part-*")), "Q4_K_M")


@pytest.mark.parametrize("first", ["Q8_0", "Q5_K_M", "IQ3_S", "Q2_0"])
def test_requantizing(same_file, model, tmp_path, first):
    run("llama-quantize", model, tmp_path / "first.gguf", first, 1)
    same_file(tmp_path / "first.gguf", "Q4_K_M", "--allow-requantize", allow_requantize=True)
    same_file(tmp_path / "first.gguf", "COPY")


@each_codebook
def test_any_codewords_are_read(same_file, tmp_path, format):
    # No byte is large enough to make a scale infinite.
    data = np.random.default_rng(0).integers(0, 0x40, (256, TYPES[format].block_bytes), np.uint8)
    replaced = {"blk.0.attn_q.weight": (data, models.Type[format.upper()])}
    source = models.save_llama(tmp_path / "model.gguf", replaced=replaced, layers=1)
    same_file(source, "F32", "--allow-requantize", allow_requantize=True)


@pytest.mark.parametrize("alignment", [None, 256])
def test_llama_cpp_runs_the_result(tmp_path, alignment):
    def describe(writer):
        models.describe_llama(writer, **SIZES)
        if alignment:
            writer.add_custom_alignment(alignment)

    def completion(path):
        options = "-p", "w1 w2", "-n", 4, "--temp", 0, "-t", 1
        return run("llama-completion", "-m", path, *options, last_words="total time")

    shapes = enumerate(models.llama_shapes(**SIZES).items())
    tensors = {name: models.weights(shape, seed=seed) for seed, (name, shape) in shapes}
    source = models.save(tmp_path / "model.gguf", tensors, describe)
    nqk.quantize_file(source, tmp_path / "ours.gguf", "Q4_K_M")
    # llama-quantize ignores an alignment that it copies, so it is given a model without one.
    plain = models.save_llama(tmp_path / "plain.gguf", **SIZES)
    run("llama-quantize", plain, tmp_path / "theirs.gguf", "Q4_K_M", 1)
    text = completion(tmp_path / "ours.gguf")
    assert len(text.strip()) > len("w1 w2")
    assert text == completion(tmp_path / "theirs.gguf")


def test_llama_cpp_runs_what_include_and_exclude_chose(tmp_path):
    source, out = models.save_llama(tmp_path / "model.gguf", experts=3), tmp_path / "out.gguf"
    nqk.quantize_file(source, out, "Q4_0", include="ffn_gate_inp", exclude="blk.1")
    routers = [t.type.name for t in GgufModel(out).tensors if "gate_inp" in t.name]
    assert routers == ["q4_0", "bf16"]
    options = "-p", "w1 w2", "-n", 4, "--temp", 0, "-t", 1
    assert len(run("llama-completion", "-m", out, *options, last_words="total time").strip()) > 5


@pytest.fixture(scope="module")
def ggml():
    ffi = cffi.FFI()
    ffi.cdef("""
        int64_t ggml_blck_size(int type);
        size_t ggml_type_size(int type);
        const char *ggml_type_name(int type);
        bool ggml_validate_row_data(int type, const char *data, size_t nbytes);
    """)
    return ffi, ffi.dlopen(str(library_path()))


@pytest.mark.parametrize("name", TYPES)
def test_the_table_of_types(ggml, name):
    (ffi, library), kind = ggml, TYPES[name]
    assert ffi.string(library.ggml_type_name(kind.ggml_number)).decode().lower() == kind.name
    assert library.ggml_blck_size(kind.ggml_number) == kind.block_size
    assert library.ggml_type_size(kind.ggml_number) == kind.block_bytes


# ggml's check does not know q8_1, and lets every nvfp4 scale pass.
@pytest.mark.parametrize(
    "name",
    [name for name in TYPES if TYPES[name].is_quantized and name not in ("q8_1", "nvfp4")],
)
def test_damage_is_what_ggml_refuses(ggml, tmp_path, capfd, name):
    kind = TYPES[name]
    blocks = np.random.default_rng(0).integers(0, 256, (3000, kind.block_bytes), np.uint8)
    check = ggml[1].ggml_validate_row_data
    refused = [not check(kind.ggml_number, block.tobytes(), len(block)) for block in blocks]
    blocks.tofile(path := tmp_path / "blocks")
    tensor = StoredTensor("x", (len(blocks), kind.block_size), kind, SourceFile.at(path), 0)
    found = find_damage(tensor, lambda _: None)
    found = [damage for damage in found if damage.problem != "broken"]
    assert min(damage.first_index for damage in found) == [refused.index(True), 0]
    # A block with two scales may count under both problems.
    assert 0 <= sum(damage.count for damage in found) - sum(refused) <= 1
