"""The parsers of GGUF headers, split models and importance matrices, on good and bad files."""

import os
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nqk
from devtools import gguf_models as models
from nqk._containers.gguf import header
from nqk._containers.gguf.imatrix import read_imatrix
from nqk._containers.gguf.model import GgufModel
from nqk._containers.gguf.writer import Layout
from nqk._errors import CheckpointError, QuantizationError
from nqk._model.damage import find_damage


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, data):
    return text(name) + struct.pack("<I", kind) + data


def tensor(name=b"w", lengths=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(lengths)}QIQ", len(lengths), *lengths, kind, offset)


def file(keys=(), tensors=(), version=3):
    counts = struct.pack("<IQQ", version, len(tensors), len(keys))
    return b"".join([b"GGUF", counts, *keys, *tensors, bytes(128)])


BAD_FILES = [
    (b"", "is empty"),
    (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    (b"\x80\x02}q\x00", "pickle"),
    (b"<!DOCTYPE html>", "web page"),
    (b"tjgg" + bytes(40), "not a GGUF file"),
    (b"GGUF\3\0", "truncated"),
    (file(version=1), "version 1"),
    (file(version=3 << 24), "big-endian"),
    (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "cannot hold 1,152,921,504,606,846,976 tensors"),
    (b"GGUF" + struct.pack("<IQQ", 3, 0, 200_000) + bytes(3_000_000), "the limit is 100,000"),
    (file([struct.pack("<Q", 1 << 63)]), "cannot hold a metadata key"),
    (file([key(b"k" * 70_000, 0, b"1")]), "the limit is 65,535"),
    (file([key(b"k", 9, struct.pack("<IQ", 8, 1 << 40))]), "cannot hold the value of k"),
    (file([key(b"k", 9, struct.pack("<IQ", 6, 1 << 62))]), "cannot hold the value of k"),
    (file([key(b"k", 8, b"\xff" * 8)]), "cannot hold the value of k"),
    (file([key(b"k", 9, struct.pack("<IQ", 9, 1))]), "array of arrays"),
    (file([key(b"k", 13, b"")]), "unknown type 13"),
    (file([key(b"k", 0, b"1")] * 2), "the key k appears twice"),
    (file([key(b"general.alignment", 4, bytes(4))]), "power of two"),
    (file([key(b"general.alignment", 4, struct.pack("<I", 1 << 31))]), "power of two"),
    (file(tensors=[tensor(lengths=(1,) * 5)]), "5 axes"),
    (file(tensors=[tensor(kind=4)]), "ggml type 4"),
    (file(tensors=[tensor(kind=2)]), "do not fill q4_0 blocks"),
    (file(tensors=[tensor(offset=4)]), "not aligned"),
    (file(tensors=[tensor(lengths=(1 << 32, 1 << 32))]), "truncated: the tensor w ends"),
    (file(tensors=[tensor(), tensor(b"v")]), "w and v overlap"),
    (file(tensors=[tensor(), tensor(offset=32)]), "a second tensor named w"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_a_bad_header_is_refused_with_its_cause(tmp_path, content, cause):
    (path := tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(CheckpointError, match=cause) as refusal:
        GgufModel(path)
    assert str(path) in str(refusal.value)


def test_a_header_past_the_limit_is_not_read(tmp_path):
    path = tmp_path / "huge.gguf"
    path.write_bytes(file([key(b"k", 8, struct.pack("<Q", header.LARGEST_HEADER))]))
    os.truncate(path, 2 * header.LARGEST_HEADER)
    with pytest.raises(CheckpointError, match="header of over 100,000,000 bytes"):
        GgufModel(path)


def test_tensors_lie_where_the_gguf_package_finds_them(tmp_path):
    path = models.save_llama(tmp_path / "model.gguf", layers=1, experts=2)
    theirs = [(t.name, t.data_offset, t.n_bytes) for t in gguf.GGUFReader(path).tensors]
    assert {(t.name, t.offset, t.nbytes) for t in GgufModel(path).tensors} == set(theirs)


def test_metadata_of_every_type_is_copied_exactly(tmp_path):
    sizes = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
    keys = [key(b"%d" % kind, kind, b"\xff" * size) for kind, size in sizes.items()]
    keys += [
        key(b"not UTF-8 \xff", 8, text(b"\xc3\0")),
        key(b"none", 9, struct.pack("<IQ", 8, 0)),
        key(b"words", 9, struct.pack("<IQ", 8, 2) + text(b"") + text(b"a")),
    ]
    (source := tmp_path / "in.gguf").write_bytes(file(keys))
    Layout(GgufModel(source).metadata, 32, {}, False).in_one_file([]).create(tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes().rstrip(b"\0") == file(keys).rstrip(b"\0")


@pytest.fixture
def shards(tmp_path):
    models.save_llama(tmp_path / "model.gguf", layers=1, split=5)
    return sorted(tmp_path.iterdir())


def test_shards_make_one_model(shards):
    model = GgufModel(shards[0])
    assert {tensor.name for tensor in model.tensors} == set(models.llama_shapes(layers=1))
    assert [file.path for file in model.files] == shards
    assert not any(key.startswith("split.") for key in model.metadata)


def test_what_goes_wrong_with_shards(shards):
    def refused(path, cause):
        with pytest.raises(CheckpointError, match=cause):
            GgufModel(path)

    refused(shards[1], "shard 2 of 3; name the first")
    shards[2].write_bytes(file([key(b"split.no", 2, b"\2\0")]))
    refused(shards[0], "promises 12 tensors, and its shards hold 10")
    shards[2].write_bytes(shards[1].read_bytes())
    refused(shards[0], "is not shard 3")
    shards[2].unlink()
    refused(shards[0], "missing the shard model-00003-of-00003.gguf")
    refused(shards[0].rename(shards[0].with_name("renamed.gguf")), "its name must end in")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    def describe(writer):
        writer.add_block_count(1)
        writer.add_head_count_kv([1, 2])
        writer.add_token_list(["a", "bc"])
        writer.add_custom_alignment(32)

    folder = tmp_path_factory.mktemp("samples")
    shapes = {"blk.0.attn_v.weight": (2, 32), "blk.0.ffn_down_exps.weight": (2, 2, 32)}
    tensors = {name: models.weights(shape) for name, shape in shapes.items()}
    sums = models.importance_sums(shapes)
    return {
        "model": models.save(folder / "model", tensors, describe),
        "imatrix": models.save_imatrix(folder / "imatrix", sums),
        "dat": models.save_old_imatrix(folder / "dat", sums),
    }


def test_a_model_cut_anywhere_is_refused(samples, tmp_path):
    content, path = samples["model"].read_bytes(), tmp_path / "cut.gguf"
    for length in range(len(b"GGUF"), len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(CheckpointError, match="truncated"):
            GgufModel(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"Some text to calibrate on.", "not an importance matrix"),
        (file(tensors=[tensor()]), "a GGUF file, but not an importance matrix"),
        (file(tensors=[tensor(b"w.in_sum2")]), "sums and counts of w do not match"),
        (struct.pack("<ii1sii", 1, 1, b"w", 1, -1), "cannot hold the entry for w"),
    ],
    ids=range(6),
)
def test_a_bad_importance_matrix_is_refused(tmp_path, content, cause):
    (tmp_path / "imatrix").write_bytes(content)
    with pytest.raises(CheckpointError, match=cause):
        read_imatrix(tmp_path / "imatrix")


EDGES = [0, 1, 2, 8, 9, 32, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63, 2**64 - 1]
PATCHES = st.binary(min_size=1, max_size=4) | st.sampled_from(
    [n.to_bytes(size, "little") for n in EDGES for size in (1, 4, 8) if n < 256**size]
)


@pytest.mark.parametrize("victim", ["model", "imatrix", "dat"])
@settings(max_examples=400, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 600), PATCHES), max_size=3), st.integers(-40, 0))
def test_a_corrupted_file_is_read_or_refused(samples, victim, patches, cut):
    content = bytearray(samples[victim].read_bytes())
    for place, patch in patches:
        content[place % len(content) : place % len(content) + len(patch)] = patch
    (path := samples[victim].with_name("corrupted.gguf")).write_bytes(content[: cut or None])
    source, imatrix = (path, None) if victim == "model" else (samples["model"], path)
    out = path.with_name("out.gguf")
    with suppress(CheckpointError, QuantizationError):
        planned = nqk.quantize_file(source, out, "Q4_0", imatrix=imatrix, dry_run=True, force=True)
        assert planned.source_bytes <= source.stat().st_size
        if victim == "model":
            for stored in GgufModel(source).tensors:
                find_damage(stored, lambda _: None)
            nqk.quantize_file(source, out, "COPY", force=True)
            sizes = [np.prod(tensor.shape, dtype=object) for tensor in planned.tensors]
            assert [tensor.size for tensor in GgufModel(out).tensors] == sizes
