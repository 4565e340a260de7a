"""Each of llama-quantize's flags, given to both programs, gives the same files."""

import gguf
import pytest

from devtools import gguf_models as models
from devtools.llama_cpp import last_output, run
from tests.cli.support import run_here
from tests.support.checkpoints import contents

pytestmark = pytest.mark.llama_cpp

SIZES = {"layers": 9, "hidden": 256}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save_llama(tmp_path_factory.mktemp("model") / "model.gguf", **SIZES)


@pytest.fixture
def imatrix(tmp_path, monkeypatch):
    """A bare name, since llama-quantize records the path as it is given, and nqk only the name."""
    monkeypatch.chdir(tmp_path)
    sums = models.importance_sums(models.llama_shapes(**SIZES))
    return models.save_imatrix(tmp_path / "imatrix.gguf", sums).name


@pytest.fixture
def quantize(tmp_path, capsys):
    def call(source, *flags, preset="Q4_K_M", folder="ours"):
        out = tmp_path / folder / "out.gguf"
        run_here(capsys, "quantize", source, out, "--format", preset, "--json", *flags).json()
        return out.parent

    return call


@pytest.fixture
def same_files(tmp_path, quantize):
    def compare(source, *flags):
        (theirs := tmp_path / "theirs").mkdir()
        run("llama-quantize", *flags, source, theirs / "out.gguf", "Q4_K_M", 1)
        ours, expected = contents(quantize(source, *flags)), contents(theirs)
        assert sorted(ours) == sorted(expected)
        assert [name for name in ours if ours[name] != expected[name]] == []

    return compare


@pytest.mark.parametrize(
    "flags",
    [
        "--leave-output-tensor",
        "--keep-split",
        "--prune-layers 8 --prune-layers 7",
        "--override-kv general.name=str:a=b:c --override-kv llama.context_length=int:128",
        "--override-kv llama.rope.freq_base=float:5e5 --override-kv a.b=bool:false",
    ],
)
def test_without_importance(same_files, model, flags):
    same_files(model, *flags.split())


@pytest.mark.parametrize(
    "flags",
    [
        "--include-weights attn_v --include-weights blk.1.",
        "--exclude-weights ffn_ --exclude-weights 3.attn_q",
        "--prune-layers 7,8 --override-kv general.name=str:x",
        "--prune-layers 0,4",
    ],
)
def test_with_importance(same_files, model, imatrix, flags):
    same_files(model, "--imatrix", imatrix, *flags.split())


def test_a_file_of_types_counts_where_its_flag_stands(same_files, model, tmp_path):
    (rules := tmp_path / "types.txt").write_text(
        "attn_v=q8_0  blk\\.[12]\\.ffn=Q5_1\r\n\nattn=q3_k"
    )
    first, last = ("--tensor-type", "0.attn_v=q4_0"), ("--tensor-type", "attn_k|up=q6_k")
    same_files(model, *first, "--tensor-type-file", rules, *last)


@pytest.mark.parametrize("flags", [(), ("--no-tensor-first-split",)])
def test_keep_split(same_files, model, tmp_path, flags):
    run("llama-gguf-split", "--split-max-tensors", 30, *flags, model, tmp_path / "part")
    same_files(min(tmp_path.glob("part-*")), "--keep-split")


@pytest.mark.parametrize("limit", [62_000, 700_000])
def test_llama_cpp_reads_shards_as_the_whole(quantize, model, limit):
    folder = quantize(model, "--split-max-size", limit)
    shards = sorted(folder.iterdir())
    assert limit / 2 < max(shard.stat().st_size for shard in shards) <= limit
    whole = quantize(model, folder="whole") / "out.gguf"
    assert (last_output(shards[0], "w1 w2")[1] == last_output(whole, "w1 w2")[1]).all()


def test_pruning_shortens_a_list_of_layers(quantize, tmp_path):
    """llama-quantize leaves it whole, and llama.cpp then refuses the model."""

    def describe(writer):
        models.describe_llama(writer, layers=3, kv_heads=[2, 2, 2])

    shapes = models.llama_shapes(layers=3)
    tensors = {name: models.weights(shape) for name, shape in shapes.items()}
    source = models.save(tmp_path / "model.gguf", tensors, describe)
    out = quantize(source, "--prune-layers", 1) / "out.gguf"
    assert gguf.GGUFReader(out).fields["llama.attention.head_count_kv"].contents() == [2, 2]
    assert last_output(out, "w1 w2")[1].any()
