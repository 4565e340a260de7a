"""The cache's files: damage, permissions, renames and pruning."""

import os
import stat
import time
from pathlib import Path

import pytest

from nqk._runtime import cache, pruning

NAME, DAY = "package.module.factory.<locals>.kernel", 24 * 3600


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("NQK_CACHE_DIR", str(tmp_path / "root"))
    monkeypatch.setattr(cache, "_unsaved", None)
    return tmp_path / "root"


def saved(name=NAME):
    cache.save(name, "types", b"machine code")
    [path] = cache.writable_folder().iterdir()
    return path


@pytest.mark.parametrize("damage", [lambda whole: whole[:-1], lambda whole: whole[:-1] + b"?"])
def test_a_damaged_file_is_ignored_and_replaced(damage):
    path = saved()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load(NAME, "types") is None
    saved()
    assert cache.load(NAME, "types") == b"machine code"


def test_permissions_follow_the_umask(root):
    before = os.umask(0o002)
    try:
        path = saved()
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (root, path.parent, path)]
    assert modes == [0o775, 0o775, 0o664]


def test_names_are_short_and_legal_on_windows(root):
    name = saved("module.<lambda>" + "x" * 300).relative_to(root).as_posix()
    assert len(name) <= 70
    assert not set(name) & set('<>:"|?*')


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_file_that_cannot_be_replaced_is_a_fault_only_if_damaged(monkeypatch, is_whole):
    def refuse(*_):
        raise PermissionError(13, "Access is denied")

    path = saved()
    if not is_whole:
        path.write_bytes(b"")
    monkeypatch.setattr(Path, "replace", refuse)
    assert saved() == path
    if is_whole:
        cache.check_all_saved()
    else:
        with pytest.raises(OSError, match="Access is denied"):
            cache.check_all_saved()


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def other_cache(folder, days, files=("kernel-0123456789abcdef.bin", "0123456789abcdef.draft")):
    folder.mkdir(parents=True)
    for name in files:
        (folder / name).touch()
        age(folder / name, days)
    age(folder, days)
    return folder


def test_only_caches_unused_for_a_month_are_pruned(root):
    old, recent, read = (
        other_cache(root / f"kernels-{digit * 16}", days)
        for digit, days in (("a", 31), ("b", 29), ("c", 31))
    )
    age(next(read.iterdir()), 1)
    saved()
    assert [folder.exists() for folder in (old, recent, read)] == [False, True, True]


def test_pruning_leaves_what_is_not_ours(root, tmp_path):
    foreign = other_cache(root / "kernels-of-mine", 99)
    linked = other_cache(tmp_path / "elsewhere", 99)
    (root / f"kernels-{'a' * 16}").symlink_to(linked)
    mixed = other_cache(root / f"kernels-{'b' * 16}", 99, ("notes.bin", f"k-{'0' * 16}.bin"))
    (root / f"kernels-{'c' * 16}").touch()
    age(root / f"kernels-{'c' * 16}", 99)
    saved()
    assert [len(list(folder.iterdir())) for folder in (foreign, linked)] == [2, 2]
    assert [path.name for path in mixed.iterdir()] == ["notes.bin"]
    assert (root / f"kernels-{'c' * 16}").exists()


def test_loading_keeps_a_cache_alive_and_a_pruned_one_comes_back(root):
    def prune_from_another_environment():
        pruning.note_use.cache_clear()
        pruning.note_use(root / f"kernels-{'a' * 16}")

    path = saved()
    age(path.parent, 99)
    pruning.note_use.cache_clear()
    assert cache.load(NAME, "types")
    age(path, 99)
    prune_from_another_environment()
    assert path.exists()
    age(path.parent, 99)
    prune_from_another_environment()
    assert not path.parent.exists()
    assert saved() == path
