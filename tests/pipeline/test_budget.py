"""`--size` and `--bits` without torch."""

import itertools
import json
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
import pytest

import nqk
from devtools import gguf_models as models
from nqk._containers.gguf.model import GgufModel
from nqk._containers.gguf.priors import guessed_sensitivity
from nqk._model.tensors import StoredTensor
from nqk._pipeline.knapsack import pick
from nqk._pipeline.measurements import Measurements
from nqk._pipeline.trials import Sample
from tests.cli.support import run_here, run_process

TYPES = "q2_k,q4_k,q6_k,q8_0"  # Each one more is a kernel to compile.
KEPT = Path(__file__).with_name("released") / "measurements-1.json"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save_llama(tmp_path_factory.mktemp("model") / "model.gguf", layers=4)


@pytest.fixture
def sized(model, out):
    def run(source=model, **options):
        return nqk.quantize_file(source, out, force=True, **{"types": TYPES} | options)

    return run


def formats(result):
    return {tensor.name: tensor.format for tensor in result.tensors if len(tensor.shape) > 1}


@pytest.mark.parametrize("seed", range(20))
def test_the_pick_is_the_best_of_all(seed):
    random = np.random.default_rng(seed)
    sizes, costs = np.sort(random.integers(1, 900, (6, 4))), -np.sort(-random.random((6, 4)))
    items = [list(zip(s.tolist(), c, strict=True)) for s, c in zip(sizes, costs, strict=True)]
    most = int(sizes.mean(1).sum())
    every = np.array(list(itertools.product(*items))).sum(1)
    fitting = every[every[:, 0] <= most]
    best = fitting[:, 1].min()
    for least in (0, most - 20):
        picked = zip(items, pick(items, most, least), strict=True)
        size, cost = np.sum([item[n] for item, n in picked], 0)
        filled = fitting[fitting[:, 0] >= least, 1].min()
        assert size <= most
        assert cost == pytest.approx(filled if filled <= 1.2 * best else best)


def test_a_large_tensor_does_not_starve_the_rest_to_fill_a_budget(sized, tmp_path):
    sizes = {"width": 64, "hidden": 128, "layers": 4, "vocabulary": 3900, "tied": True}
    source = models.save_llama(tmp_path / "model.gguf", **sizes)
    result = sized(source, bits=11.8, types="q4_0,q8_0,bf16", split_max_size="400kB")
    assert "q4_0" not in formats(result).values()
    assert any("No fuller mix" in note for note in result.notes)


@pytest.mark.parametrize(("size", "limit"), [(1_000_000, 10**6), ("1.5mb", 1.5e6), ("2MiB", 2**21)])
def test_a_size_is_filled_and_not_passed(sized, out, size, limit):
    result = sized(size=size)
    assert 0.99 * limit <= out.stat().st_size == result.file_bytes <= limit
    assert set(formats(result).values()) <= set(TYPES.split(","))


@pytest.mark.parametrize(
    ("bits", "commonest", "label"),
    [(3, "q2_k", "Q2_K"), (4.7, "q4_k", "Q4_K_M"), (6.7, "q6_k", "Q6_K"), (8.5, "q8_0", "Q8_0")],
)
def test_the_file_is_labelled_by_its_commonest_type(sized, out, bits, commonest, label):
    tensors = sized(bits=bits).tensors
    weights = [np.prod(tensor.shape) * (tensor.format == commonest) for tensor in tensors]
    assert sum(weights) > sum(np.prod(tensor.shape) for tensor in tensors) / 2
    written = gguf.GGUFReader(out).fields["general.file_type"].contents()
    assert written == gguf.LlamaFileType[f"MOSTLY_{label}"]


def test_bits_count_the_tensors(sized):
    result = sized(bits=3.7)
    assert 0.99 * 3.7 <= 8 * result.bytes / sum(np.prod(t.shape) for t in result.tensors) <= 3.7


def test_a_size_bounds_all_shards_together(sized, out):
    sized(size=1_500_000, split_max_size=300_000)
    assert 1_485_000 <= sum(path.stat().st_size for path in out.parent.iterdir()) <= 1_500_000


def test_a_model_that_fits_is_copied(sized):
    result = sized(size="1GB", types=())
    assert set(formats(result).values()) == {"bf16"}


def test_too_small_a_budget_names_the_smallest_that_works(sized, out):
    with pytest.raises(ValueError, match="too small") as refusal:
        sized(size=1000)
    size, bits = re.search(r"has ([\d,]+) bytes, or ([\d.]+) bits", str(refusal.value)).groups()
    size = int(size.replace(",", ""))
    with pytest.raises(ValueError, match="too small"):
        sized(size=size - 1)
    assert sized(size=size).file_bytes == size <= sized(bits=float(bits)).file_bytes


def test_type_options_pin_tensors(sized):
    pins = {"tensor_types": {"attn_v": "q2_k"}, "output_tensor_type": "f16", "exclude": "0.ffn_up"}
    result = sized(size=2_000_000, **pins)
    names = "blk.3.attn_v.weight", "output.weight", "blk.0.ffn_up.weight"
    assert [formats(result)[name] for name in names] == ["q2_k", "f16", "bf16"]
    assert 1_980_000 <= result.file_bytes <= 2_000_000


def test_a_tensor_that_loses_nothing_gets_the_least(sized, tmp_path):
    zeros = {"blk.1.attn_v.weight": np.zeros((128, 256), np.float32)}
    source = models.save_llama(tmp_path / "model.gguf", replaced=zeros, layers=4)
    assert formats(sized(source, bits=5))["blk.1.attn_v.weight"] == "q2_k"


@pytest.mark.parametrize(("tied", "head"), [(True, "token_embd.weight"), (False, "output.weight")])
def test_the_head_is_rounded_for_the_columns_that_the_last_norm_enlarges(
    sized, out, tmp_path, tied, head
):
    def errors_with(gains):
        replaced = {"output_norm.weight": gains.astype(np.float32)}
        source = models.save_llama(tmp_path / "model.gguf", replaced=replaced, tied=tied)
        notes = sized(source, bits=5, output_tensor_type="q4_k").notes
        before, after = (
            next(t.read() for t in GgufModel(path).tensors if t.name == head).astype(np.float32)
            for path in (source, out)
        )
        assert any(head in note for note in notes) == (gains[7] == 16)
        return np.square(after - before).reshape(-1, 256).mean(0)

    is_large = np.arange(256) == 7
    usual, guided = errors_with(np.ones(256)), errors_with(np.where(is_large, 16, 1))
    assert guided[7] < usual[7] / 4
    assert guided.mean() < 1.2 * usual.mean()
    for gains in (np.zeros(256), np.where(is_large, 0.01, 1), np.where(is_large, 2, 1)):
        np.testing.assert_array_equal(errors_with(gains), usual)


def test_codebook_types_wait_for_importance(sized, model, tmp_path):
    with pytest.raises(ValueError, match="`imatrix` or `calibrate` allows smaller"):
        sized(bits=2.5, types=())
    sums = models.importance_sums(models.llama_shapes(layers=4))
    imatrix = models.save_imatrix(tmp_path / "imatrix.gguf", sums)
    chosen = formats(sized(bits=2.5, types="iq2_xs,q2_k", imatrix=imatrix))
    assert "iq2_xs" in chosen.values()
    assert chosen["token_embd.weight"] == chosen["output.weight"] == "q2_k"


def test_a_saved_plan_gives_the_same_tensors(quantize, model, out, tmp_path):
    plan, plot = tmp_path / "plan.txt", tmp_path / "plan.svg"
    options = "--bits", 4.2, "--types", TYPES
    shown = quantize(model, out, *options, "--dry-run", "--save-plan", plan, "--plot", plot)
    assert re.search(r"\n  3 +(q\w+ +){6}q\w+\n", shown.out)
    assert "ffn_down" in plot.read_text()
    assert not out.exists()
    first = quantize(model, out, *options, "--json").json()
    again = quantize(model, out, "--format=q8_0", "--tensor-type-file", plan, "--json", "--force")
    assert again.json()["tensors"] == first["tensors"]
    assert "exists" in quantize(model, tmp_path / "new", *options, "--save-plan", plan).refusal()


def test_measurements_serve_a_second_size(sized, tmp_path, monkeypatch):
    expected = sized(bits=3).tensors
    sized(bits=6, measurements=(kept := tmp_path / "kept.json"))
    monkeypatch.delattr("nqk._pipeline.measurements.Sample")
    assert sized(bits=3, measurements=kept).tensors == expected
    other = {"blk.2.attn_q.weight": models.weights((256, 256), seed=99)}
    tuned = models.save_llama(tmp_path / "tuned.gguf", replaced=other, layers=4)
    with pytest.raises(nqk.CheckpointError, match="another model"):
        sized(tuned, bits=3, measurements=kept)
    with pytest.raises(nqk.CheckpointError, match=r"has no measurement of .* as q5_0"):
        sized(bits=6, measurements=kept, types="q5_0,q8_0")


def test_measurements_are_refused_for_another_matrix(sized, tmp_path):
    shapes, kept = models.llama_shapes(layers=4), tmp_path / "kept.json"
    sums = models.importance_sums(shapes)
    first = models.save_imatrix(tmp_path / "first.gguf", sums)
    other = models.save_imatrix(tmp_path / "other.gguf", {n: s[:, ::-1] for n, s in sums.items()})
    sized(bits=6, imatrix=first, measurements=kept)
    sized(bits=5, imatrix=first, measurements=kept)
    with pytest.raises(nqk.CheckpointError, match="measured with another importance matrix"):
        sized(bits=5, imatrix=other, measurements=kept)


def test_measurements_of_version_1_still_choose_types(sized, tmp_path):
    expected = formats(sized(bits=5, measurements=(kept := tmp_path / "kept.json")))
    old = json.loads(kept.read_text()) | {"version": 1}
    del old["text"]
    old["costs"]["blk.1.attn_q.weight"]["q8_0"] = 0
    old["costs"]["blk.1.attn_q.weight"] |= dict.fromkeys(("q2_k", "q4_k", "q6_k"), 9)
    kept.write_text(json.dumps(old))
    found = formats(sized(bits=5, measurements=kept))
    assert found["blk.1.attn_q.weight"] == "q8_0" != expected["blk.1.attn_q.weight"]


def test_measurements_of_version_2_are_read():
    kept = Measurements.read(path := KEPT.with_name("measurements-2.json"))
    assert (kept.text[:8], kept.costs["output.weight"]["q4_0"]) == ("9f86d081", 0.25)
    assert kept.as_json() == path.read_text().strip()


def test_measurements_of_version_1_are_read(tmp_path):
    kept = Measurements.read(KEPT)
    assert (kept.basis, kept.costs["output.weight"]) == (
        "calibration",
        {"q4_0": 0.25, "f16": np.inf},
    )
    path = tmp_path / "kept.json"
    for text, cause in [
        (KEPT.read_text()[:-9], "damaged"),
        (KEPT.read_text().replace("0.25", "-1"), "damaged"),
        (json.dumps(json.loads(KEPT.read_text()) | {"version": 3}), "needs a newer nqk"),
    ]:
        path.write_text(text)
        with pytest.raises(nqk.CheckpointError, match=cause):
            Measurements.read(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "one of --format, --size and --bits"),
        ("--size 1GB --format q4_0", "one of --format, --size and --bits"),
        ("--size 4.5", "is not a size"),
        ("--bits nan", "must be above 0"),
        ("--bits 4 --pure", "use --types"),
        ("--bits 4 --types q4k", "nearest are q4_k"),
        ("--bits 4 --types iq2_s", "need --imatrix or --calibrate"),
        ("--format q4_0 --types q4_0", "only with --size or --bits"),
    ],
)
def test_refusals(quantize, model, out, options, cause):
    assert cause in quantize(model, out, *options.split()).refusal(2)


def test_safetensors_have_no_budget(quantize, llama, out):
    refusal = quantize(llama, f"{out}.safetensors", "--size", "1GB").refusal(2)
    assert "--size applies only to GGUF" in refusal


def test_no_torch_is_imported(model, out):
    program = "import sys, nqk._cli; sys.exit(nqk._cli.main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "quantize"]
    assert run_process(model, out, "--bits=4", "--types", TYPES, command=command).status == 0


def test_report_lists_each_presets_size(model, out, capsys):
    presets = run_here(capsys, "report", model, "--format=q8_0", "--json").json()["presets"]
    by_name = {row["preset"]: row for row in presets}
    assert by_name["Q4_K_M"]["file_bytes"] == nqk.quantize_file(model, out, "Q4_K_M").file_bytes
    assert (by_name["IQ3_XS"]["needs_importance"], by_name["IQ3_S"]["needs_importance"]) == (1, 0)
    assert "IQ2_M*" in run_here(capsys, "report", model, "--format=q8_0").out


def test_a_sample_reads_only_its_rows(model):
    tensor = next(t for t in GgufModel(model).tensors if t.name == "blk.0.ffn_up.weight")
    counted = []

    class Counting(StoredTensor):
        @contextmanager
        def reader(self):
            with tensor.reader() as read:
                yield lambda first, slab: counted.append(slab.nbytes) or read(first, slab)

    sample = Sample(Counting(**vars(tensor)), guessed_sensitivity(tensor, None), weights=1)
    rows = tensor.read()[(2 * np.arange(8) + 1) * tensor.shape[0] // 16 - 1]
    assert sum(counted) == rows.nbytes
    assert sample.mean_square() == pytest.approx(np.square(rows.astype(float)).mean())
