"""A container of NumPy's .npz files, added with no change to the pipeline."""

import io
import struct
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest

import nqk
from nqk._containers import registry
from nqk._model.blueprint import LONE_FILE, Blueprint, Slot
from nqk._model.container import Container, MixedContainer
from nqk._model.options import Options, option
from nqk._model.plan import Plan, Step
from nqk._model.reading import SourceFile
from nqk._model.tensors import Model, StoredTensor, StoredType
from nqk._storage import Storage
from tests.cli.support import run_here


class NpzModel(Model):
    def __init__(self, path):
        self.path, self.files, self.tensors = path, [SourceFile.at(path)], []
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            for entry in archive.infolist():
                file.seek(entry.header_offset + 26)
                file.seek(sum(struct.unpack("<HH", file.read(4))), io.SEEK_CUR)
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                kind, name = StoredType(dtype.name, 1, dtype.itemsize, dtype), entry.filename[:-4]
                self.tensors.append(StoredTensor(name, shape, kind, self.files[0], file.tell()))


@dataclass(frozen=True, kw_only=True)
class NpzOptions(Options):
    keep_vectors: bool = option(False, "leave vectors as they are")


class Npz(Container):
    """It is only read."""

    name, suffix, open = "NumPy", ".npz", staticmethod(NpzModel)


class Npy(MixedContainer):
    """Arrays in the .npy format, one after another, from an .npz file."""

    name, suffix, converts, options, open = "arrays", ".npy", ["NumPy"], NpzOptions, None

    def candidates(self):
        self.request.selection.check([tensor.name for tensor in self.model.tensors])
        return list(map(self.steps, self.model.tensors))

    def steps(self, tensor):
        is_kept = self.request.options.keep_vectors and len(tensor.shape) == 1
        if reason := self.request.selection.reason_to_keep(tensor.name) or "a vector" * is_kept:
            return [Step(tensor, None, reason)]
        cast = Step(tensor, Storage(nqk.FORMATS[self.request.format or "float16"]))
        return [cast, Step(tensor, None, "it fits")] if self.request.budget else [cast]

    def stored_as(self, step):
        dtype = step.storage.format.dtype if step.storage else step.tensor.type.dtype
        return dtype.name, dtype.itemsize * step.tensor.size

    def lay_out(self, steps):
        data, slots = io.BytesIO(), {}
        for step in steps:
            name, nbytes = self.stored_as(step)
            np.save(data, np.zeros(step.tensor.shape, name))
            place = range(data.tell() - nbytes, data.tell())
            slots[step.tensor.name] = Slot(LONE_FILE, name, (place,))
        blueprint = Blueprint({LONE_FILE: (data.getvalue(), 0)}, slots=slots)
        return Plan(self.model, self.request.format, steps, blueprint)


ARRAYS = {
    "whole": np.arange(4096, dtype=np.float32).reshape(64, 64) % 7,
    "random": np.random.default_rng(0).standard_normal((64, 64), np.float32),
    "bias": np.float32([0.1, 0.2]),
}


@pytest.fixture
def source(tmp_path):
    registry.CONTAINERS.extend([Npz, Npy])
    np.savez(tmp_path / "model.npz", **ARRAYS)
    yield tmp_path / "model.npz"
    del registry.CONTAINERS[-2:]


def types_in(path):
    with path.open("rb") as file:
        found = {name: np.load(file) for name in ARRAYS}
    for name, array in found.items():
        assert np.array_equal(array, ARRAYS[name].astype(array.dtype))
    return [array.dtype.name for array in found.values()]


def test_a_format_with_a_pattern(source, tmp_path):
    result = nqk.quantize_file(source, out := tmp_path / "out.npy", "float16", exclude="whole")
    assert types_in(out) == ["float32", "float16", "float16"]
    assert 0 < result.relative_error < 1e-3


def test_its_option_is_a_flag_and_a_size_spares_the_tensor_that_would_lose(source, capsys):
    out = source.with_name("out.npy")
    done = run_here(capsys, "quantize", source, out, "--size=25000", "--keep-vectors")
    assert (done.status, types_in(out)) == (0, ["float16", "float32", "float32"])


def test_the_other_containers_options_and_names_are_refused(source, tmp_path):
    with pytest.raises(nqk.OptionError, match="`pure` applies only to GGUF"):
        nqk.quantize_file(source, tmp_path / "out.npy", "float16", pure=True)
    with pytest.raises(nqk.OptionError, match=r"end the name in \.npz or \.npy"):
        nqk.quantize_file(source, tmp_path / "out.gguf", "Q4_0")


def test_it_can_be_reported_on(source, capsys):
    assert run_here(capsys, "report", source, "--format=bf16", "--json").json()["matrices"] == 2
