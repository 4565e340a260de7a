"""The command as a process: start-up, terminals, pipes and signals."""

import errno
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import nqk
from tests import ROOT
from tests.cli.support import COMMAND, matrix, run_process, save, without_notice

SHOW_CURSOR, HIDE_CURSOR = b"\x1b[?25h", b"\x1b[?25l"


def test_version():
    assert run_process("--version").out == f"nqk {nqk.__version__}\n"


def test_no_command():
    assert "required" in run_process().refusal(status=2)


@pytest.mark.parametrize("arguments", [["--help"], ["report", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    outcome = run_process(*arguments, command=[sys.executable, "-X", "importtime", "-m", "nqk"])
    assert outcome.status == 0
    assert "usage: nqk" in outcome.out
    imported = {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numba", "rich", "huggingface_hub", "safetensors"}


@pytest.mark.parametrize("option", ["--json", "--worst=1", "--help"])
def test_closed_pipe(model, option):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        command = [*COMMAND, "report", model, "--format=uint4", option]
        done = subprocess.run(command, cwd=ROOT, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, without_notice(done.stderr)) == (141, "")


def test_output_that_cannot_spell_a_name(tmp_path):
    path = save(tmp_path / "m.safetensors", **{"wéight": matrix()})
    outcome = run_process("report", path, "--format=uint4", PYTHONIOENCODING="ascii")
    assert (outcome.status, outcome.err) == (0, "")
    assert r"w\xe9ight" in outcome.out


def on_a_terminal(*arguments, interrupt_at=None, number=signal.SIGINT):
    """The exit status, the piped standard output, and what standard error showed."""
    screen, device = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "report", *arguments],
        cwd=ROOT,
        env=os.environ | {"TERM": "xterm"},
        stdout=subprocess.PIPE,
        stderr=device,
        # A test run started in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(device)
        shown = b""
        with suppress(OSError):  # How Linux reports that the other end has closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
                if interrupt_at and interrupt_at in shown:
                    process.send_signal(number)
                    interrupt_at = None
        os.close(screen)
        out = process.stdout.read()
    return process.returncode, out, shown


def test_progress_goes_to_the_terminal_and_not_into_the_json(model):
    status, out, shown = on_a_terminal(model, "--format=uint4", "--json")
    assert status == 0
    assert b"100%" in shown
    assert out.startswith(b"{")
    assert b"\x1b" not in out


def test_ctrl_c(model):
    status, out, shown = on_a_terminal(model, interrupt_at=b"Preparing")
    assert (status, out) == (130, b"")
    assert shown.rstrip().endswith(b"nqk: interrupted")
    assert b"Traceback" not in shown
    assert shown.rfind(SHOW_CURSOR) >= shown.rfind(HIDE_CURSOR)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_bar_leaves_the_cursor_showing(model, number):
    status, _, shown = on_a_terminal(model, interrupt_at=b"Preparing", number=number)
    assert status == -number
    assert shown.rfind(SHOW_CURSOR) >= shown.rfind(HIDE_CURSOR)


def test_a_closed_pipe_as_windows_reports_it(report, monkeypatch):
    def run(arguments):
        monkeypatch.setattr(sys, "platform", "win32")
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("nqk._cli.report.run", run)
    outcome = report("unused")
    assert (outcome.status, outcome.err) == (141, "")


SWALLOWED = """
import ctypes, signal, time
from nqk._cli import main, report
signal.signal(signal.SIGINT, signal.default_int_handler)
def run(arguments):
    ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))()
    for _ in range(3000):
        time.sleep(0.01)
    print("carried on")
report.run = run
raise SystemExit(main(["report", "unused"]))
"""


def test_ctrl_c_inside_a_callback_as_while_compiling():
    outcome = run_process("-c", SWALLOWED, command=[sys.executable])
    assert (outcome.status, outcome.out, outcome.err) == (130, "", "nqk: interrupted\n")


@pytest.mark.parametrize("closing", [">&-", "2>&-"])
def test_closed_stream(model, closing):
    command = ["sh", "-c", f'"$@" {closing}', "sh", *COMMAND]
    out = model.with_name("out.safetensors")
    outcome = run_process("quantize", model, out, "--format=bf16", "--dry-run", command=command)
    assert (outcome.status, outcome.err) == (0, "")


LIFETIME = """
import atexit, gc, os, nqk._cli
atexit._clear()
{before}
usual, main, leave = gc.get_threshold(), nqk._cli.main, os._exit
os._exit = lambda status: [print("at once", flush=True), leave(status)]
nqk._cli.main = lambda: [main(), atexit.register(lambda: print(gc.get_threshold() == usual))][0]
raise SystemExit(nqk._cli.{entry}())
"""


@pytest.mark.parametrize(
    ("entry", "before", "ending"),
    [
        ("main", "", ""),
        ("process_main", "", "at once\n"),
        ("process_main", "atexit.register(print, 'earlier')", "earlier\n"),
    ],
)
def test_only_the_process_entry_skips_the_teardown(model, entry, before, ending):
    """Every exit handler runs, and garbage is collected as usual once the work has begun."""
    words = "quantize", model, model.with_name("out.safetensors"), "--format=bf16"
    script = LIFETIME.format(entry=entry, before=before)
    outcome = run_process("-c", script, *words, command=[sys.executable])
    assert outcome.status == 0 and outcome.out.endswith(f"\nTrue\n{ending}")
