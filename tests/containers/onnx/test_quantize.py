"""ONNX in, ONNX out, and ONNX Runtime runs it."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import nqk
from devtools.gguf_models import weights
from devtools.onnx_models import matmul_model
from nqk.compat.onnx import quantize_matmuls
from tests import ROOT
from tests.cli.support import run_here

W = weights((200, 70), np.float32)


def outputs(model, x, **more):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    onnx.checker.check_model(model)
    return onnxruntime.InferenceSession(source).run(None, {"x": x, **more})


def restored(weight, format="uint4:32", **options):
    q = nqk.quantize(weight.T, format, scale_dtype=weight.dtype, **options)
    return nqk.dequantize(q, dtype=weight.dtype).T


@pytest.fixture(params=["inline", "external"])
def save(request, tmp_path):
    def write(model):
        (copy := onnx.ModelProto()).CopyFrom(model)
        options = {"location": "weights", "size_threshold": 100, "convert_attribute": True}
        path = tmp_path / "model.onnx"
        onnx.save(copy, path, save_as_external_data=request.param == "external", **options)
        return path

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "elsewhere" / "out.onnx"


@pytest.mark.parametrize(
    ("dtype", "format"),
    [("f4", "int4:32"), ("f4", "uint4:16:symmetric"), ("f4", "int8:128"), ("f2", "int4:32")],
)
def test_the_runtime_computes_with_our_weights(save, out, monkeypatch, dtype, format):
    monkeypatch.setattr("nqk._model.tensors.SLAB_WEIGHTS", 2000)
    monkeypatch.setattr("nqk._containers.onnx.model._STRIP_WEIGHTS", 5000)
    weight, x = W.astype(dtype), np.eye(200, dtype=dtype)
    source = save(model := matmul_model(weight))
    result = nqk.quantize_file(source, out, format, float_activations=True)
    expected = restored(weight, "u" + format.removeprefix("u"))
    np.testing.assert_allclose(outputs(out, x)[0], expected, atol=1e-7 if dtype == "f4" else 1e-4)
    assert result.file_bytes == sum(path.stat().st_size for path in out.parent.iterdir())
    loaded = quantize_matmuls(model, format, float_activations=True)
    assert np.array_equal(outputs(loaded, x), outputs(out, x))


def branch(weight):
    """It has its own weight, under a name that the other branch uses too."""
    nodes = [
        helper.make_node("Constant", [], ["own"], value=numpy_helper.from_array(weight)),
        helper.make_node("MatMul", ["x", "own"], ["a"]),
        helper.make_node("MatMul", ["x", "w"], ["b"]),
        helper.make_node("Add", ["a", "b"], ["c"]),
    ]
    return helper.make_graph(nodes, "branch", [], [helper.make_tensor_value_info("c", 1, None)])


def test_subgraphs_and_shared_weights(save, out):
    model = matmul_model(
        W,
        helper.make_node("Identity", ["w"], ["alias"]),
        helper.make_node("MatMul", ["x", "alias"], ["w_scales"]),
        helper.make_node("If", ["is"], ["z"], then_branch=branch(W[::-1]), else_branch=branch(-W)),
        helper.make_node("MatMul", ["x", "table"], ["tied"]),
        helper.make_node("Neg", ["table"], ["negated"]),
        outputs=["y", "w_scales", "z", "tied", "negated"],
        initializers=[numpy_helper.from_array(2 * W, "table")],
    )
    model.graph.input.append(helper.make_tensor_value_info("is", TensorProto.BOOL, []))
    with ThreadPoolExecutor(2) as executor:
        result = nqk.quantize_file(save(model), out, "int4", executor=executor)
    assert sum(tensor.quantized for tensor in result.tensors) == 3
    assert any("read by Neg" in (tensor.reason or "") for tensor in result.tensors)
    for flag, own in ((True, W[::-1]), (False, -W)):
        expected = restored(W), restored(W), restored(W) + restored(own), 2 * W, -2 * W
        for ours in (out, quantize_matmuls(onnx.ModelProto.FromString(model.SerializeToString()))):
            found = outputs(ours, np.eye(200, dtype="f"), **{"is": np.array(flag)})
            np.testing.assert_allclose(found, expected, atol=1e-6)


def test_searched_scales_and_the_report(save, out, capsys):
    source = save(matmul_model(W))
    plain = nqk.quantize_file(source, out, "int4")
    options = "--format=uint4:32", "--search-scales", "--force", "--json"
    searched = run_here(capsys, "quantize", source, out, *options).json()
    assert searched["relative_error"] < 0.97 * plain.relative_error
    options = "--format=uint4", "--scale-dtype=fp32", "--json"
    [row] = run_here(capsys, "report", source, *options).json()["formats"]
    assert row["relative_error"] == pytest.approx(plain.relative_error)
    [stored] = run_here(capsys, "report", out, *options).json()["stored"]
    assert (stored["stored_as"], stored["weights"]) == ("uint4", W.size)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "q4_k"}, "choose int4, int8 or float16"),
        ({"block": "row"}, "blocks of 16"),
        ({"format": "float16", "block": 32}, "float16 has no scales"),
        ({"calibrate": True}, "does not apply to ONNX"),
        ({"exclude": "product"}, "1 x matches `exclude`"),
        ({"pure": True}, "only to GGUF"),
        ({"destination": "out.gguf"}, "end the name in .onnx"),
    ],
)
def test_refusals(save, out, options, cause):
    with pytest.raises(ValueError, match=cause):
        nqk.quantize_file(save(matmul_model(W)), **{"destination": out, "format": "int4"} | options)


def test_a_nan_loses_nothing(save, out):
    (weight := W.copy())[150, 3] = np.nan
    with pytest.raises(nqk.QuantizationError, match=r"w holds NaN at \[150, 3\]"):
        nqk.quantize_file(save(model := matmul_model(weight)), out, "int4")
    with pytest.raises(nqk.QuantizationError):
        quantize_matmuls(model)
    assert (list(out.parent.iterdir()), model) == ([], matmul_model(weight))


@pytest.mark.parametrize("pattern", ["w", "pro*", "/layers.0/", "/layers.0/product[1]"])
def test_a_loaded_model_takes_the_commands_patterns(save, out, pattern):
    (model := matmul_model(W)).graph.node[0].name = "/layers.0/product[1]"
    with pytest.raises(ValueError, match="1 x matches `exclude`"):
        nqk.quantize_file(save(model), out, "int4", exclude=pattern)
    with pytest.raises(ValueError, match="w: matches `exclude`"):
        quantize_matmuls(model, exclude=pattern)
    for wrong in ("duct", ""):
        with pytest.raises(ValueError, match=f"'{wrong}' matches no tensor"):
            quantize_matmuls(model, exclude=[pattern, wrong])


def test_a_cut_file_is_named(save, out, tmp_path):
    source = save(matmul_model(W))
    largest = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-99])
    with pytest.raises(nqk.CheckpointError, match=f"{largest.name} is .*truncated"):
        nqk.quantize_file(source, out, "int4")


def external_model(folder, shape, location="weights"):
    model = matmul_model(np.zeros((shape[0], 0), np.float32))
    (weight := model.graph.initializer[0]).ClearField("raw_data")
    weight.dims[:], weight.data_location = shape, TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def test_data_outside_the_folder_is_not_read(tmp_path, out):
    with pytest.raises(nqk.CheckpointError, match="not within the model's folder"):
        nqk.quantize_file(external_model(tmp_path, (32, 8), "../weights"), out, "int4")


def test_the_weights_of_one_file_are_not_held(tmp_path, out):
    onnx.save(matmul_model(np.ones((2048, 4096), "f")), source := tmp_path / "model.onnx")
    tracemalloc.start()
    nqk.quantize_file(source, out, "int8", dry_run=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.stat().st_size / 4


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_over_2_gb_in_bounded_memory(tmp_path, out, format):
    source = external_model(tmp_path, (4096, 140_000))
    with (tmp_path / "weights").open("wb") as file:
        file.seek(4 * 4096 * 140_000 - 4)
        file.write(np.float32(2).tobytes())
    code = "import sys, devtools.memory as m; print(m.peak_bytes(*sys.argv[1:]))"
    command = [sys.executable, "-c", code, source, out, f"--format={format}"]
    assert int(subprocess.check_output(command, cwd=ROOT)) < 500e6
    assert outputs(out, np.ones((1, 4096), np.float32))[0][0, -2:].tolist() == [0, pytest.approx(2)]


@pytest.mark.parametrize("format", ["int4:32", "uint2:64", "int8:row:symmetric"])
def test_pack_for_the_runtime(format):
    arrays = nqk.pack(q := nqk.quantize(W.T, format), "matmul_nbits")
    bits = nqk.FORMATS[q.format].bits
    sizes = {"K": 200, "N": 70, "bits": bits, "block_size": arrays["B"].shape[2] * 8 // bits}
    model = matmul_model(W, initializers=[numpy_helper.from_array(a, n) for n, a in arrays.items()])
    node = helper.make_node("MatMulNBits", ["x", *arrays], ["y"], domain="com.microsoft", **sizes)
    model.graph.node[0].CopyFrom(node)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    np.testing.assert_allclose(
        outputs(model, np.eye(200, dtype="f"))[0], nqk.dequantize(q).T, atol=1e-7
    )


def test_a_scalar_may_be_nan(save, out):
    nan = numpy_helper.from_array(np.array(np.nan, "f"), "fill")
    node = helper.make_node("Add", ["y", "fill"], ["z"])
    nqk.quantize_file(save(matmul_model(W, node, outputs=["z"], initializers=[nan])), out, "int4")
    assert np.isnan(outputs(out, np.ones((1, 200), "f"))).all()
