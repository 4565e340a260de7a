"""The source and an earlier result outlive every way that a run can go wrong."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nqk
from tests import ROOT
from tests.cli.support import INDEX, SHARDS, run_process
from tests.convert.support import contents

# The real command, held still once it has written a slab.
HELD = """
import sys, time, nqk
from nqk._cli import main
def hold(done, total):
    print("writing", flush=True)
    time.sleep(60)
real = nqk.quantize_file
nqk.quantize_file = lambda *names, **options: real(*names, **options | {"progress": hold})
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
