"""Output on Windows' and macOS's disks, whose habits are imitated here."""

import errno
import os
from pathlib import Path

import pytest

import nqk
from nqk._model import output
from nqk._model.blueprint import Blueprint
from nqk._model.destination import check_destination


@pytest.fixture
def earlier(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.safetensors").write_bytes(b"old")
    return tmp_path / "out"


def replace(folder):
    with output.atomic_output(folder, [], Blueprint(), force=True) as partial:
        (partial / "model.safetensors").write_bytes(b"new")


def contents(folder):
    return [path.read_bytes() for path in folder.parent.glob("*/*")]


def hold_new_files_open(monkeypatch, attempts):
    refusals, move = iter(range(attempts)), Path.replace

    def move_unless_open(path, place):
        if path.suffix == ".partial" and next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied", str(path))
        return move(path, place)

    monkeypatch.setattr(Path, "replace", move_unless_open)
    monkeypatch.setattr(output, "_IS_WINDOWS", True)
    monkeypatch.setattr(output, "_PAUSES", (0, 0))


def test_a_rename_waits_for_a_virus_scanner(monkeypatch, earlier):
    hold_new_files_open(monkeypatch, 2)
    replace(earlier)
    assert contents(earlier) == [b"new"]


def test_a_file_that_stays_open_leaves_the_old_output(monkeypatch, earlier):
    hold_new_files_open(monkeypatch, 3)
    with pytest.raises(PermissionError):
        replace(earlier)
    assert contents(earlier) == [b"old"]


def test_the_twins_that_macos_leaves_are_no_work_of_the_users(earlier):
    (earlier / "._model.safetensors").touch()
    replace(earlier)
    assert contents(earlier) == [b"new"]


def test_a_disk_whose_files_have_no_identity(monkeypatch, earlier):
    def stat(*arguments, real=os.stat, **options):
        mode, _, *rest = real(*arguments, **options)
        return os.stat_result((mode, 0, *rest))

    monkeypatch.setattr(os, "stat", stat)
    check_destination(earlier.with_name("beside"), [earlier], force=False)
    with pytest.raises(nqk.CheckpointError, match="lies inside the source"):
        check_destination(earlier / "inside", [earlier], force=False)
