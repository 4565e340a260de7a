"""A tiny text encoder in ONNX, in a folder as Optimum exports one."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from devtools.onnx_models import graph_of, info, normal

WORDS, WIDTH = 64, 64
IDS = np.array([[2, 7, 30, 3]])


def encoder(seed=0, *, reranks=False):
    """Its vectors depend on the tokens and their types. A reranker's score is of all tokens."""
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["words"]),
        helper.make_node("Gather", ["types", "token_type_ids"], ["sides"]),
        helper.make_node("Add", ["words", "sides"], ["x"]),
        helper.make_node("MatMul", ["x", "w"], ["sums"], "product"),
        helper.make_node("Tanh", ["sums"], ["last_hidden_state"]),
    ]
    output, axes = info("last_hidden_state", ["batch", "length", WIDTH]), ["batch", "length"]
    constants = {"table": normal((WORDS, WIDTH), 1), "types": normal((2, WIDTH), 2) / 4}
    constants["w"] = normal((WIDTH, WIDTH), 3 + seed) / 8
    if reranks:
        mean = helper.make_node("ReduceMean", [output.name], ["mean"], axes=[1], keepdims=0)
        nodes += [mean, helper.make_node("MatMul", ["mean", "head"], ["logits"])]
        output, constants["head"] = info("logits", ["batch", 1]), normal((WIDTH, 1), 4)
    names = "input_ids", "attention_mask", "token_type_ids"
    graph = graph_of(nodes, [info(name, axes, "int64") for name in names], [output], **constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])


def save_export(folder, *names, external=False, config=None, **options):
    """Each file's weights differ from the others'."""
    for seed, name in enumerate(names or ["onnx/model.onnx"]):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = {"save_as_external_data": external, "location": f"{path.stem}.weights"}
        onnx.save(encoder(seed, **options), path, **data)
    settings = {"model_type": "bert", "hidden_size": WIDTH, "num_attention_heads": 4}
    (folder / "config.json").write_text(json.dumps(settings | (config or {})))
    return folder


def output_of(path, ids=IDS, types=None):
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    inputs["token_type_ids"] = np.zeros_like(ids) if types is None else types
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]
