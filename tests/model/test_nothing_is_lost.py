"""The source and an earlier result outlive every way that a run can go wrong."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nqk
from devtools.generate_checkpoint import generate
from nqk._containers.gguf.writer import shard_pattern
from nqk._model.blueprint import Blueprint
from nqk._model.output import atomic_output
from tests import ROOT
from tests.cli.support import INDEX, SHARDS, run_here, run_process
from tests.support.checkpoints import contents

# The real command, held still once it has written a slab.
HELD = """
import sys, time, nqk
from nqk._cli import main
def hold(done, total):
    print("writing", flush=True)
    time.sleep(60)
from nqk._cli import quantize
quantize.start = lambda *names, real=quantize.start, **options: real(
    *names, **options | {"progress": hold}
)
sys.exit(main())
"""
SMALL_DISK = """
import resource, sys
from nqk._cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
sys.exit(main())
"""


@pytest.fixture
def earlier(llama, out):
    nqk.quantize_file(llama, out, "int8")
    return contents(out)


@pytest.mark.parametrize(
    ("number", "status", "message"),
    [
        (signal.SIGINT, 130, "nqk: interrupted\n"),
        (signal.SIGTERM, -signal.SIGTERM, ""),
        (signal.SIGKILL, -signal.SIGKILL, ""),
    ],
)
def test_signal(llama, out, earlier, number, status, message):
    with subprocess.Popen(
        [sys.executable, "-c", HELD, "quantize", llama, out, "--format=int4", "--force"],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
    ) as process:
        assert process.stdout.readline() == "writing\n"
        assert len(list(out.parent.glob("*.partial"))) == 1
        process.send_signal(number)
        assert (process.communicate()[1], process.returncode) == (message, status)
    assert contents(out) == earlier
    left = [path.suffix for path in out.parent.iterdir() if path != out]
    assert left == ([".partial"] if number == signal.SIGKILL else [])


def test_full_disk(llama, out, earlier):
    command = [sys.executable, "-B", "-c", SMALL_DISK]
    outcome = run_process("quantize", llama, out, "--format=int8", "--force", command=command)
    assert f"{out}: File too large" in outcome.refusal()
    assert list(out.parent.iterdir()) == [out]
    assert contents(out) == earlier


def test_failed_rename_puts_the_old_folder_back(llama, out, earlier, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(KeyboardInterrupt):
        nqk.quantize_file(llama, out, "int4", force=True)
    assert list(out.parent.iterdir()) == [out]
    assert contents(out) == earlier


def test_replacing_needs_force(quantize, llama, out, earlier):
    assert "--force" in quantize(llama, out, "--format=int4").refusal()
    assert contents(out) == earlier
    assert quantize(llama, out, "--format=int4", "--force").status == 0
    assert contents(out) != earlier
    assert list(out.parent.iterdir()) == [out]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_name_taken_during_the_run(llama, out):
    out = out.with_suffix(".safetensors")
    with pytest.raises(nqk.CheckpointError, match="exists"):
        nqk.quantize_file(llama, out, "bf16", progress=lambda *_: out.write_bytes(b"theirs"))
    assert contents(out.parent) == {out.name: b"theirs"}


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "llama/../llama", "llama/inner", f"llama/{SHARDS[0]}", "."),
        *("link", "link/inner", "soft.safetensors", "hard.safetensors"),
    ],
)
def test_source_is_never_written(quantize, tmp_path, llama, name):
    (tmp_path / "link").symlink_to(llama)
    (tmp_path / "soft.safetensors").symlink_to(llama / SHARDS[0])
    os.link(llama / SHARDS[0], tmp_path / "hard.safetensors")
    before = contents(llama)
    assert "the source" in quantize(llama, tmp_path / name, "--format=bf16", "--force").refusal()
    assert contents(llama) == before


def test_source_made_of_links(quantize, tmp_path, llama):
    links = tmp_path / "links"
    links.mkdir()
    for path in llama.iterdir():
        (links / path.name).symlink_to(path)
    for source, destination in ((links, llama), (links / INDEX, links)):
        assert "the source" in quantize(source, destination, "--format=bf16", "--force").refusal()


def test_force_spares_a_folder_of_other_work(quantize, llama, out):
    out.mkdir()
    (out / "thesis.tex").write_bytes(b"years")
    assert "not even --force" in quantize(llama, out, "--format=int4", "--force").refusal()
    assert contents(out) == {"thesis.tex": b"years"}


@pytest.mark.parametrize("name", ["notes.txt", "other.safetensors", "other.gguf"])
def test_force_spares_other_work_beside_a_checkpoint(quantize, llama, out, earlier, name):
    (out / name).write_bytes(b"years")
    assert f"holds {name}" in quantize(llama, out, "--format=int4", "--force").refusal()
    assert contents(out) == earlier | {name: b"years"}


def test_force_replaces_a_folder_that_a_desktop_has_opened(llama, out, earlier):
    (out / ".DS_Store").touch()
    nqk.quantize_file(llama, out, "int4", force=True)
    assert contents(out) != earlier


@pytest.fixture
def model(tmp_path):
    """A checkpoint that can become GGUF."""
    (tmp_path / "model").mkdir()
    generate(tmp_path / "model", width=64)
    return tmp_path / "model"


def split(model, out, size, **options):
    nqk.quantize_file(model, out.with_suffix(".gguf"), "F16", split_max_size=size, **options)
    return contents(out.parent)


def sizes_of_shards(model, out):
    """Limits that give several shards, and one file."""
    whole = nqk.quantize_file(model, out.with_suffix(".gguf"), "F16", dry_run=True).file_bytes
    return whole * 2 // 3, whole * 2


def test_force_replaces_every_earlier_shard(model, out):
    small, large = sizes_of_shards(model, out)
    (out.parent / "out-2-00001-of-00002.gguf").write_bytes(b"another model")
    assert len(many := split(model, out, small)) > 2
    with pytest.raises(nqk.CheckpointError, match="`force=True`"):
        split(model, out, large)
    assert split(model, out, large, force=True).keys() == {"out.gguf", "out-2-00001-of-00002.gguf"}
    (out.parent / "out-00007-of-00009.gguf").write_bytes(b"of an earlier run")
    assert split(model, out, small, force=True) == many


def test_shards_that_are_the_source_stay(model, out):
    shards = split(model, out, sizes_of_shards(model, out)[0])
    joined = split(out.with_name(min(shards)), out, None, force=True)
    assert joined.keys() == {*shards, "out.gguf"}


@pytest.mark.parametrize("is_signal", [False, True])
def test_an_interrupt_at_any_rename_leaves_one_whole_set(out, monkeypatch, is_signal):
    def write(count):
        names = [f"out-{n + 1:05}-of-{count:05}.gguf" for n in range(count)]
        files = dict.fromkeys(names, (b"", 0))
        shards = Blueprint(files, is_split=True, siblings=shard_pattern(out.name))
        with atomic_output(out, [], shards, force=True) as partial:
            for name in names:
                (partial / name).write_text(str(next(numbers)))
        return contents(out.parent)

    def move(path, place, real=Path.replace):
        real(path, place)
        if next(countdown) == 0:
            if not is_signal:
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)

    numbers = itertools.count()
    for moves in range(6):
        old, countdown = write(3), itertools.count(-moves)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", move)
            handler = signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                write(3)
            signal.signal(signal.SIGINT, handler)
        shift = 3 if is_signal or moves == 5 else 0
        assert contents(out.parent) == {n: b"%d" % (int(old[n]) + shift) for n in old}


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ("--save-plan=rules.txt --tensor-type-file=rules.txt", 1, "is the source"),
        ("--save-plan=model/config.json", 1, "inside the source"),
        ("--save-plan=base/tokenizer.json", 1, "is the source"),
        ("--save-plan=hard.txt", 1, "is the source"),
        ("--plot=soft.png", 1, "inside the source"),
        ("--save-plan=a.png --plot=a.png", 2, "named twice"),
        ("--save-plan=kept.json --measurements=kept.json", 2, "named twice"),
        ("--save-plan=out-00001-of-00001.gguf --split-max-size=1GB", 2, "may need"),
        ("--measurements=out-00001-of-00001.gguf --split-max-size=1GB", 2, "may need"),
        ("--measurements=out.gguf.0123456789ab.calibration/kept.json", 2, "may need"),
        ("--save-plan=out.gguf/plan.txt", 2, "named twice"),
        ("--tensor-type-file=out.gguf", 1, "is the source"),
    ],
)
def test_no_output_takes_another_files_place(
    quantize, model, tmp_path, monkeypatch, options, status, cause
):
    monkeypatch.chdir(tmp_path)
    for name in ("rules.txt", *["out.gguf"] * options.endswith("=out.gguf")):
        Path(name).write_text("attn_v=q8_0")
    Path("base").mkdir()
    (model / "tokenizer.json").symlink_to(
        (model / "tokenizer.json").rename(tmp_path / "base/tokenizer.json")
    )
    os.link(model / "model.safetensors", "hard.txt")
    Path("soft.png").symlink_to(model / "model.safetensors")
    before = contents(tmp_path)
    outcome = quantize(model, "out.gguf", "--bits=6", "--force", *options.split())
    assert cause in outcome.err
    assert (outcome.status, contents(tmp_path)) == (status, before)


def test_a_plot_spares_every_file_of_the_models(capsys, model, out):
    shards = split(model, out, sizes_of_shards(model, out)[0])
    (plot := out.with_name("plot.png")).symlink_to(max(shards))
    first = out.with_name(min(shards))
    for command in (("report", first), ("compare", model, first)):
        assert "the source" in run_here(capsys, *command, "--plot", plot, "--force").refusal()
    assert "the source" in run_here(capsys, "report", model, "--plot", model / "a.png").refusal()
