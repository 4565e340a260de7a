"""Copies of the nqk package: the tree's, the snapshot that a run saves, and any commit's."""

import hashlib
import shutil
import subprocess
import tarfile
from io import BytesIO
from pathlib import Path

import nqk
from devtools import ROOT

TREE = Path(nqk.__file__).resolve().parent.parent
"""The folder that holds the package under test."""

Sources = dict[str, bytes]
"""By path, from "nqk/" on."""


def read(folder: Path) -> Sources:
    paths = (path for path in sorted(folder.glob("nqk/**/*")) if path.is_file())
    found = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path.read_bytes() for name, path in found.items() if "__pycache__" not in name}


def write(sources: Sources, folder: Path) -> None:
    """Replaces the package in `folder`."""
    shutil.rmtree(folder / "nqk", ignore_errors=True)
    for name, content in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def digest(sources: Sources) -> str:
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]


def _git(*arguments: str, repository: Path) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=repository, capture_output=True)
    if done.returncode:
        raise ValueError(f"git {' '.join(arguments)}: {done.stderr.decode().strip()}")
    return done.stdout


def of_commit(name: str, repository: Path = ROOT) -> tuple[str, Sources]:
    """The commit's full hash, and its package."""
    found = _git("rev-parse", "--verify", f"{name}^{{commit}}", repository=repository)
    commit = found.decode().strip()
    with tarfile.open(
        fileobj=BytesIO(_git("archive", commit, "nqk", repository=repository))
    ) as tar:
        return commit, {
            entry.name: tar.extractfile(entry).read() for entry in tar if entry.isfile()
        }
