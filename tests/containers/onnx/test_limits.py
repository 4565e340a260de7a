"""Odd and damaged ONNX models convert in linear time, or are refused with the cause."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import nqk
from devtools.onnx_models import graph_of, info, matmul_model, op_types, restoring_model
from nqk.compat.onnx import qdq_to_dq, quantize_matmuls
from tests.containers.onnx.support import every_layer, node, run
from tests.containers.onnx.test_quantize import W, external_model, outputs, restored
from tests.support.limits import capped_refusal, run_capped


def saved(folder, model):
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


def behind_identities(model, reader, index, count=1500):
    names = [reader.input[index], *(f"alias{n}" for n in range(count))]
    reader.input[index] = names[-1]
    chain = [helper.make_node("Identity", [names[n]], [names[n + 1]]) for n in range(count)]
    nodes = [*chain, *model.graph.node]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def test_a_long_chain_of_identities(tmp_path):
    model = matmul_model(W)
    source = saved(tmp_path, behind_identities(model, model.graph.node[0], 1))
    nqk.quantize_file(source, out := tmp_path / "out.onnx", "int4")
    np.testing.assert_allclose(outputs(out, np.eye(200, dtype="f"))[0], restored(W), atol=1e-7)
    model = restoring_model(W, np.float32(0.1), np.int8(0))
    folded = qdq_to_dq(behind_identities(model, model.graph.node[0], 0))
    assert list(op_types(folded.graph)) == ["DequantizeLinear"]


def test_a_file_for_each_tensor(tmp_path):
    model = matmul_model(W)
    for number in range(10_000):
        (tmp_path / f"t{number}").write_bytes(bytes(8))
        tensor = model.graph.initializer.add(name=f"t{number}", dims=[1], data_type=7)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=tensor.name)
    done = run_capped("report", saved(tmp_path, model), "--format=int4")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", [b"product", b"weight", b"MatMul"])
def test_names_that_are_not_utf_8(tmp_path, name):
    model = matmul_model(W)
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "weight"
    content = model.SerializeToString().replace(name, b"\xff" + name[1:])
    (source := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(nqk.CheckpointError, match=r"model\.onnx.*not UTF-8"):
        nqk.quantize_file(source, tmp_path / "out.onnx", "int4")


@pytest.mark.parametrize(
    ("wiring", "cause"),
    [
        ([("a", "b"), ("b", "a")], "a cycle through"),
        ([("w", "w")], "w is defined twice"),
        ([("absent", "a")], "'absent', which nothing defines"),
        ([("w", "")], "has no output"),
    ],
)
def test_graphs_that_cannot_run(tmp_path, wiring, cause):
    nodes = (helper.make_node("Identity", [read], [*made]) for read, made in wiring)
    with pytest.raises(nqk.CheckpointError, match=cause):
        nqk.quantize_file(saved(tmp_path, matmul_model(W, *nodes)), tmp_path / "out.onnx", "int4")


@pytest.mark.parametrize(
    ("dims", "cause"),
    [([1 << 20, 1 << 20], "does not fit its shape"), ([1 << 62] * 200_000, "over 32 axes")],
    ids=["long", "many"],
)
def test_absurd_shapes(tmp_path, dims, cause):
    (model := matmul_model(W)).graph.initializer[0].dims[:] = dims
    source = saved(tmp_path, model)
    assert cause in capped_refusal("quantize", source, tmp_path / "out.onnx", "--format=int4")


def unsorted(model):
    model.graph.node.extend([node("Relu", "a", "b"), node("Relo", "y", "a")])


def mistyped(model):
    model.graph.node.append(node("Relu", "y", "a"))
    model.graph.value_info.append(info("a", [1], "int64"))


def cyclic(model):
    branch = graph_of([node("Not", "c", "a")], [], [info("a", [], "bool")])
    choice = node("If", "f", "b", then_branch=branch, else_branch=branch)
    model.graph.node.extend([choice, node("Not", "b", "c")])
    model.graph.input.append(info("f", [], "bool"))


def setting(change):
    return lambda model: setattr(*change(model))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (setting(lambda m: (m.graph.node[0], "op_type", "MatMol")), "No Op registered for MatMol"),
        (setting(lambda m: (m.graph.node[0], "domain", "own")), "No opset import for domain"),
        (setting(lambda m: (m.opset_import[0], "version", 6)), "opset 6.*version_converter"),
        (setting(lambda m: (m, "ir_version", 0)), "IR version is 0"),
        (setting(lambda m: (m, "ir_version", 99)), "IR version 99.*newer onnx"),
        (setting(lambda m: (m.opset_import[0], "version", 99)), "opset 99.*newer onnx"),
        (setting(lambda m: (m.graph.output[0].type.tensor_type, "elem_type", 99)), "unknown type"),
        (lambda m: m.graph.node.add(op_type="GRU", input="xww", output="h"), "no hidden_size"),
        (lambda m: m.graph.node.add(op_type="Not", input="y", output="n"), "unsupported type"),
        (lambda m: m.graph.node.append(node("Softmax", "y", "s", axis=5)), "'axis' must be"),
        (unsorted, "No Op registered for Relo"),
        (mistyped, "elem type differs"),
        (cyclic, "a cycle through"),
        (setting(lambda m: (m.graph.input[0].type.tensor_type, "elem_type", 7)), "types or shapes"),
        (lambda m: m.graph.input[0].ClearField("type"), "'type' of 'value_info' is required"),
        (lambda m: m.graph.initializer[0].dims.reverse(), "types or shapes do not fit"),
        (lambda m: m.graph.node[0].input.append("x"), "MatMul.*input size 3"),
        (lambda m: m.graph.node[0].attribute.add(name="alpha", type=1), "attribute: alpha"),
    ],
)
def test_graphs_that_no_runtime_loads(tmp_path, damage, cause):
    damage(model := matmul_model(W))
    with pytest.raises(nqk.CheckpointError, match=cause):
        nqk.quantize_file(saved(tmp_path, model), tmp_path / "out.onnx", "int8")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize("is_unsorted", [False, True])
def test_what_only_onnx_refuses_is_converted(tmp_path, is_unsorted):
    """Kokoro gives STFT a signal of two axes, and exporters leave shapes that no longer hold."""
    sizes = [numpy_helper.from_array(np.int64(16), "length")]
    transform = helper.make_node("STFT", ["y", "length", "", "length"], ["spectrum"])
    model = matmul_model(W, transform, initializers=sizes)
    model.graph.value_info.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 2]))
    model.graph.output[0].ClearField("type")
    model.graph.node.add(op_type="SimplifiedLayerNormalization", input=["y", "y"], output=["n"])
    model.graph.name = ""
    if is_unsorted:
        model.graph.node.reverse()
    nqk.quantize_file(saved(tmp_path, model), out := tmp_path / "out.onnx", "int4")
    assert "STFT" in op_types(onnx.load(out).graph)


def test_a_changed_byte_is_refused_or_leaves_a_model_as_sound_as_its_source(tmp_path):
    (model, feeds), random, refused = every_layer(), np.random.default_rng(0), 0
    content, source, out = model.SerializeToString(), tmp_path / "in.onnx", tmp_path / "out.onnx"
    places = np.ones(len(content), bool)
    for tensor in model.graph.initializer:
        places[content.index(tensor.raw_data) :][: len(tensor.raw_data)] = False
    for place in random.choice(np.flatnonzero(places), 150):
        (damaged := bytearray(content))[place] ^= 1 << random.integers(8)
        source.write_bytes(damaged)
        try:
            nqk.quantize_file(source, out, "int8")
        except nqk.CheckpointError:
            assert not out.exists()
            refused += 1
            continue
        try:
            run(source, feeds)
        except Exception:  # Only a runtime can tell, as of an input that has a new name.
            pass
        else:
            run(out, feeds)
        out.unlink()
    assert refused > 100


def test_deep_subgraphs(tmp_path):
    graph = (model := matmul_model(W)).graph
    for _ in range(31):
        graph = graph.node.add(op_type="If", output=["z"]).attribute.add(name="then_branch").g
        graph.name = "branch"
    with pytest.raises(nqk.CheckpointError, match="more than 30 deep"):
        nqk.quantize_file(saved(tmp_path, model), tmp_path / "out.onnx", "int4")
    with pytest.raises(ValueError, match="more than 30 deep"):
        quantize_matmuls(model)


@pytest.mark.parametrize(("link", "target"), [("data", "secret"), ("data/secret", "")])
def test_a_link_out_of_the_folder_is_not_followed(tmp_path, link, target):
    (tmp_path / "secret").write_bytes(W.tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "data").symlink_to(tmp_path / target)
    with pytest.raises(nqk.CheckpointError, match=f"a link takes {link} out"):
        nqk.quantize_file(external_model(folder, W.shape, link), tmp_path / "out.onnx", "int4")


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/ab"])
def test_the_hub_caches_links_are_followed(tmp_path, store):
    (folder := tmp_path / "models--a--b/snapshots/0/onnx").mkdir(parents=True)
    (tmp_path / store).mkdir(parents=True)
    (tmp_path / store / "data").write_bytes(W.tobytes())
    (folder / "weights").symlink_to(tmp_path / store / "data")
    nqk.quantize_file(external_model(folder, W.shape), out := tmp_path / "out.onnx", "int4")
    assert list(op_types(onnx.load(out).graph)) == ["MatMulNBits"]


def test_a_linked_model_opens_only_its_own_data(tmp_path):
    for name in ("links", "real"):
        (tmp_path / name).mkdir()
    (source := tmp_path / "links/model.onnx").symlink_to(external_model(tmp_path / "real", (32, 8)))
    for name in ("weights", "private"):
        (tmp_path / "real" / name).write_bytes(bytes(1024))
    (data := tmp_path / "links/weights").symlink_to("../real/weights")
    assert len(nqk.quantize_file(source, tmp_path / "a.onnx", "int4").tensors) == 1
    data.unlink()
    data.symlink_to("../real/private")
    with pytest.raises(nqk.CheckpointError, match="a link takes weights out"):
        nqk.quantize_file(source, tmp_path / "b.onnx", "int4")


def test_an_output_that_nothing_defines(tmp_path):
    (model := matmul_model(W)).graph.output[0].name = "lost"
    with pytest.raises(nqk.CheckpointError, match="nothing defines the output 'lost'"):
        nqk.quantize_file(saved(tmp_path, model), tmp_path / "out.onnx", "int4")
