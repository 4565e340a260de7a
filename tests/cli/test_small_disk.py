"""`--shard-by-shard`, on the stand-in hub, and the check for room on each disk."""

import errno
import json
import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import Executor

import pytest
from huggingface_hub import constants, hf_api
from safetensors.numpy import load_file

import nqk
from devtools.generate_checkpoint import generate
from tests import ROOT
from tests.cli.support import COMMAND, SHARDS, run_here, save, write_index
from tests.cli.test_hub import NAME, hub, report_from  # noqa: F401
from tests.containers.adapters.support import save_adapter, save_base
from tests.support.checkpoints import add_files, contents, save_llama
from tests.support.compare import threads

# ruff: noqa: F811

DISK_USAGE = shutil.disk_usage
SECOND = "model-00002-of-00003.safetensors"


@pytest.fixture
def served(hub, tmp_path, monkeypatch):
    """The hub, for runs in this process. Its Mixtral's experts are spread over three shards."""
    endpoint = f"http://127.0.0.1:{hub.socket.getsockname()[1]}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    hub.folder = tmp_path / "model"
    generate(hub.folder, layers=1, width=64, num_local_experts=2)
    tensors = load_file(whole := hub.folder / "model.safetensors")
    whole.unlink()
    # The config says that the head is tied, and only its weights tell that it is not.
    tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    tensors["model.norm.weight"][3] = 50  # Under a size, such a gain guides the head's rounding.
    places = {
        name: f"model-{number % 3 + 1:05}-of-00003.safetensors"
        for number, name in enumerate(sorted(tensors, key=lambda name: name[::-1]))
    }
    for shard in set(places.values()):
        save(hub.folder / shard, **{n: tensors[n] for n in places if places[n] == shard})
    write_index(hub.folder, **places)
    return hub


def shard_sizes(folder):
    return [path.stat().st_size for path in folder.glob("model-*")]


def with_free(monkeypatch, nbytes, total=10**12):
    usage = type(DISK_USAGE("."))(total, total - nbytes, nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def refusal(*arguments, **options):
    with pytest.raises(OSError, match="the run needs") as raised:
        nqk.quantize_file(*arguments, **options)
    assert raised.value.errno == errno.ENOSPC
    return raised.value.strerror


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.gguf", {"format": "Q4_0"}),
        ("out.gguf", {"bits": 6, "types": ["q4_0", "q8_0"]}),
        ("release", {"format": "Q4_0,Q8_0"}),
        ("out", {"format": "int4"}),
        ("out.safetensors", {"format": "float16"}),
    ],
)
def test_the_same_bytes_from_one_shard_at_a_time(served, tmp_path, name, options):
    def note(file):
        downloads[file] += 1
        held.extend(tmp_path.glob("*.download/**/*.safetensors"))

    def count(*_):
        counts.add(len([*tmp_path.glob("*.download/**/*.safetensors")]))

    small, usual, downloads, held = tmp_path / "small", tmp_path / "usual", Counter(), []
    served.hold, counts = note, set()
    result = nqk.quantize_file(NAME, small / name, shard_by_shard=True, progress=count, **options)
    assert (held, max(counts), set(downloads.values())) == ([], 1, {1})
    assert not [*tmp_path.glob("cache"), *tmp_path.glob("*.download")]
    assert [path.name for path in small.iterdir()] == [name]
    expected = nqk.quantize_file(NAME, usual / name, **options)
    assert contents(small) == contents(usual)
    assert (result.tensors, result.notes) == (expected.tensors, expected.notes)


def test_cached_shards_are_used_and_stay(served, tmp_path):
    nqk.quantize_file(NAME, tmp_path / "usual", "int4")
    lost = next((tmp_path / "cache").glob("*/snapshots/*/model-00002*"))
    lost.resolve().unlink()
    lost.unlink()
    before, served.asked = contents(tmp_path / "cache"), set()
    nqk.quantize_file(NAME, tmp_path / "small", "int4", shard_by_shard=True)
    assert served.asked == {lost.name}
    assert contents(tmp_path / "cache") == before
    assert contents(tmp_path / "small") == contents(tmp_path / "usual")


def test_the_command_copies_companions_and_leaves_nothing_else(report_from, hub, tmp_path):
    add_files(save_llama(hub.folder), "2_Dense/config.json", "2_Dense/model.safetensors")
    (hub.folder / "modules.json").write_text(json.dumps([{"path": "2_Dense"}]))
    (temporary := tmp_path / "temporary").mkdir()
    arguments = hub.socket, NAME, tmp_path / "small/out", "--shard-by-shard"
    report_from(*arguments, command="quantize", format="bf16", TMPDIR=str(temporary)).json()
    nqk.quantize_file(hub.folder, tmp_path / "usual/out", "bf16")
    assert "out/2_Dense/model.safetensors" in (written := contents(tmp_path / "small"))
    assert written == contents(tmp_path / "usual")
    assert not [*temporary.iterdir(), *tmp_path.glob("cache/*")]


def test_an_interrupted_run_leaves_no_shard(served, tmp_path):
    def interrupt(done, total):
        if any(tmp_path.glob("*.download/**/model-*")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nqk.quantize_file(
            NAME, tmp_path / "small/out", "int4", shard_by_shard=True, progress=interrupt
        )
    assert not [*tmp_path.glob("small/*"), *tmp_path.glob("*.download")]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_a_terminated_run_leaves_no_shard(served, tmp_path):
    def terminate(name):
        if name.startswith("model-00002"):
            seen.extend(path.suffix for path in (tmp_path / "small").iterdir())
            process.terminate()

    (tmp_path / "small").mkdir()
    seen, served.hold = [], terminate
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path / "home")}
    settings |= {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_TOKEN": "", "HF_HUB_OFFLINE": "0"}
    arguments = "quantize", NAME, tmp_path / "small/out", "--format=float16", "--shard-by-shard"
    with subprocess.Popen([*COMMAND, *arguments], cwd=ROOT, env=os.environ | settings) as process:
        assert process.wait(600) == -signal.SIGTERM
    assert (sorted(seen), [*tmp_path.glob("small/*")]) == ([".download", ".partial"], [])


def test_passing_faults_are_waited_out(served, tmp_path, monkeypatch):
    def fail_from_now(name):
        if name.startswith("model-") and not served.faults:
            served.faults = {("RANGE", name): [(503, {}), (None, {})]}

    monkeypatch.setattr(time, "sleep", lambda _: None)
    served.hold = fail_from_now
    nqk.quantize_file(NAME, tmp_path / "small/out.gguf", "Q4_0", shard_by_shard=True)
    assert [*served.faults.values()] == [[]]
    served.hold, served.faults = lambda _: None, {("GET", SECOND): [(503, {}), (None, {})]}
    nqk.quantize_file(NAME, tmp_path / "small/out", "int4", shard_by_shard=True)
    assert served.faults == {("GET", SECOND): []}
    for name, format in ("out.gguf", "Q4_0"), ("out", "int4"):
        nqk.quantize_file(NAME, tmp_path / "usual" / name, format)
    assert contents(tmp_path / "small") == contents(tmp_path / "usual")


def test_no_shard_comes_from_a_later_commit(served, tmp_path):
    def move_on(*_):
        served.commit = "b" * 40  # This hub then forgets the first.

    # More threads would read ahead of the progress.
    with threads(1), pytest.raises(nqk.CheckpointError, match=f"refuses its file {SECOND}"):
        nqk.quantize_file(NAME, tmp_path / "out", "int4", shard_by_shard=True, progress=move_on)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hub", "model"]


def test_a_lone_shard_is_downloaded_once_for_every_pass(served, tmp_path):
    def note(name):
        if name == "model.safetensors":
            downloads.append(name)
            served.peeked.clear()

    generate(folder := tmp_path / "lone", layers=1, width=64)
    served.folder, served.hold, downloads = folder, note, []
    options = {"bits": 6, "types": ["q4_0", "q8_0"]}
    nqk.quantize_file(NAME, tmp_path / "small/out.gguf", shard_by_shard=True, **options)
    assert (len(downloads), served.peeked) == (1, set())


def test_a_shard_that_was_read_in_parts_is_not_downloaded_too(served, tmp_path):
    generate(folder := tmp_path / "tied", layers=1, width=64)
    tensors = load_file(whole := folder / "model.safetensors")
    whole.unlink()
    own = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    own["model.norm.weight"] = tensors.pop("model.norm.weight")
    save(folder / SHARDS[0], **tensors)
    save(folder / SHARDS[1], **own)
    write_index(folder, **dict.fromkeys(tensors, SHARDS[0]), **dict.fromkeys(own, SHARDS[1]))
    served.folder = folder
    nqk.quantize_file(NAME, tmp_path / "small/out.gguf", "Q4_0", shard_by_shard=True)
    assert served.asked & {*SHARDS} == {SHARDS[0]}
    nqk.quantize_file(NAME, tmp_path / "usual/out.gguf", "Q4_0")
    assert contents(tmp_path / "small") == contents(tmp_path / "usual")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-2], "is truncated"),
        (lambda data: data.replace(b'"data_offsets":[0,', b'"data_offsets":[2,'), "has a damaged"),
    ],
)
def test_a_damaged_shard_is_refused_before_any_download(served, tmp_path, damage, cause):
    shard = served.folder / SECOND
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(nqk.CheckpointError, match=f"{NAME}/{SECOND} {cause}"):
        nqk.quantize_file(NAME, tmp_path / "out", "int4", shard_by_shard=True)
    assert not any(tmp_path.glob("*.download"))
    assert not any(name.startswith("model-") for name in served.asked)


@pytest.mark.parametrize(
    "other",
    [pytest.param({"calibrate": True}, marks=pytest.mark.torch), {"executor": Executor()}],
)
def test_options_that_need_the_whole_model(served, tmp_path, other):
    with pytest.raises(nqk.OptionError, match=f"{next(iter(other))}.* needs the whole model"):
        nqk.quantize_file(NAME, tmp_path / "out", "int4", shard_by_shard=True, **other)
    assert not served.asked


def test_an_adapters_base_goes_shard_by_shard(served, tmp_path):
    served.folder = save_base(tmp_path / "base")
    lora = save_adapter(tmp_path / "lora", NAME)
    nqk.quantize_file(lora, tmp_path / "small/out.gguf", "Q8_0", shard_by_shard=True)
    nqk.quantize_file(lora, tmp_path / "usual/out.gguf", "Q8_0", base=served.folder)
    base, served.folder = served.folder, lora
    nqk.quantize_file(NAME, tmp_path / "small/out", "bf16", base=base, shard_by_shard=True)
    nqk.quantize_file(lora, tmp_path / "usual/out", "bf16", base=base)
    assert contents(tmp_path / "small") == contents(tmp_path / "usual")
    assert not [*tmp_path.glob("cache"), *tmp_path.glob("*.download")]


@pytest.mark.torch
@pytest.mark.llama_cpp
@pytest.mark.filterwarnings("ignore:::(torch|transformers)")
def test_the_converter_reads_shards_that_are_on_the_hub(served, tmp_path, monkeypatch):
    from tests.containers.gguf.converter_cases import copy_checkout, save_family

    monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)  # for the converter's process
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    served.folder, downloads = tmp_path / "olmo", Counter()
    served.hold = lambda name: downloads.update([name])
    # The converter computes these up_proj itself, and nqk reads the other matrices.
    sizes = {"doubled": True, "intermediate_size": 1024}
    save_family(served.folder, "olmo", saving={"max_shard_size": "2MB"}, **sizes)
    assert len(shard_sizes(served.folder)) > 2
    options = {"format": "Q8_0", "llama_cpp": copy_checkout(tmp_path / "checkout")}
    nqk.quantize_file(NAME, tmp_path / "small/out.gguf", shard_by_shard=True, **options)
    assert set(downloads.values()) == {1}
    assert not [*tmp_path.glob("cache"), *tmp_path.glob("*.download")]
    nqk.quantize_file(NAME, tmp_path / "usual/out.gguf", **options)
    assert contents(tmp_path / "small") == contents(tmp_path / "usual")


def test_each_shard_is_checked_for_room_when_its_turn_comes(served, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        with_free(monkeypatch, 1)

    with threads(1):  # More would read ahead of the progress.
        cause = refusal(NAME, tmp_path / "out", "bf16", shard_by_shard=True, progress=fill_the_disk)
    assert "for one shard" in cause
    assert SECOND not in served.asked


def test_pickles_in_shards_are_refused(served, tmp_path):
    names = [f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)]
    served.folder = add_files(tmp_path / "pickled", *names)
    index = {"weight_map": dict(zip("ab", names, strict=True))}
    (served.folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    with pytest.raises(nqk.OptionError, match="pickles, which must all be downloaded"):
        nqk.quantize_file(NAME, tmp_path / "out", "bf16", shard_by_shard=True)
    assert not served.asked & {*names}


def test_a_path_here_has_nothing_to_download(model, tmp_path):
    with pytest.raises(nqk.OptionError, match=r"shard_by_shard.* only to a hub name"):
        nqk.quantize_file(model, tmp_path / "out", "bf16", shard_by_shard=True)


def test_a_disk_with_room_for_the_output_and_one_shard(served, tmp_path, monkeypatch):
    arguments, shards = (NAME, tmp_path / "out.gguf", "Q4_0"), shard_sizes(served.folder)
    output = nqk.quantize_file(
        served.folder, tmp_path / "usual.gguf", "Q4_0", dry_run=True
    ).file_bytes
    with_free(monkeypatch, free := output + max(shards))
    cause = refusal(*arguments)
    assert f"{sum(shards):,} for the download), and this disk has {free:,} free" in cause
    assert f"downloads only {max(shards):,} at a time" in cause
    with_free(monkeypatch, output)
    assert f"{max(shards):,} for one shard" in refusal(*arguments, shard_by_shard=True)
    assert not any(name.startswith("model-") for name in served.asked)
    with_free(monkeypatch, free)
    written = nqk.quantize_file(*arguments, shard_by_shard=True).file_bytes
    assert written == (tmp_path / "out.gguf").stat().st_size


def test_a_report_checks_the_room_for_its_download(served, capsys, monkeypatch, tmp_path):
    with_free(monkeypatch, (needed := sum(shard_sizes(served.folder))) - 1)
    assert run_here(capsys, "report", NAME, "--format=int8").refusal() == (
        f"nqk: error: {tmp_path / 'cache'}: the run needs {needed:,} bytes for the download, and"
        f" this disk has {needed - 1:,} free; set HF_HUB_CACHE to a folder on another disk\n"
    )


def test_the_output_must_fit_to_the_byte(tmp_path, monkeypatch):
    arguments = save_llama(tmp_path / "model"), tmp_path / "new/out", "bf16"
    with_free(monkeypatch, 0)
    size = nqk.quantize_file(*arguments, dry_run=True).file_bytes
    with_free(monkeypatch, size - 1)
    assert f"needs {size:,} bytes for the output, and this disk has {size - 1:,}" in refusal(
        *arguments
    )
    assert not (tmp_path / "new").exists()
    for free, total in ((size, 10**12), (0, 0)):  # The second is a disk that gives no figures.
        with_free(monkeypatch, free, total)
        nqk.quantize_file(*arguments, force=True)
    assert (tmp_path / "new/out" / SHARDS[0]).exists()


def test_a_size_needs_no_more_than_the_largest_types(tmp_path, monkeypatch):
    generate(source := tmp_path / "model", layers=1, width=64)
    with_free(monkeypatch, 149_999)
    assert "needs 150,000 bytes" in refusal(source, tmp_path / "out.gguf", size=150_000)
    with_free(monkeypatch, 10**6)
    assert nqk.quantize_file(source, tmp_path / "out.gguf", size="1GB").file_bytes < 10**6


@pytest.mark.torch
@pytest.mark.parametrize(("name", "format"), [("out.gguf", "Q4_0"), ("out", "int4")])
def test_the_room_for_a_calibration_is_near_what_it_takes(tmp_path, monkeypatch, name, format):
    def measure(*_):
        sizes.append(sum(f.stat().st_size for f in (tmp_path / "new").rglob("*") if f.is_file()))

    generate(source := tmp_path / "model", layers=2, width=128, vocab_size=512)
    options = {"calibrate": True, "samples": 8, "context": 32}
    arguments, sizes = (source, tmp_path / "new" / name, format), []
    with_free(monkeypatch, 1)
    needed = int(refusal(*arguments, **options).split()[3].replace(",", ""))
    with_free(monkeypatch, needed)
    nqk.quantize_file(*arguments, **options, progress=measure, calibration_progress=measure)
    assert 0.75 < needed / max(sizes) < 1.25
