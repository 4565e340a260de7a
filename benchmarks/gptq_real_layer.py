"""GPTQ against round-to-nearest on one layer of a real model, with its real activations.

The first three quarters of the text make the Hessian. The error is that of the layer's output on
the last quarter, which GPTQ never saw.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nqk
from benchmarks.publish.pages import Rows, add_publish_flag, paragraph, settings, table
from devtools import SAMPLE_TEXT

_WINDOW = 512


@dataclass(frozen=True)
class Row:
    method: str
    setting: str
    seen: float
    held_out: float


def _table(rows: Sequence[Row]) -> str:
    heads = "Method", "Error on the Hessian's tokens", "On held-out tokens"
    cells = ((row.method, f"{row.seen:.2%}", f"{row.held_out:.2%}") for row in rows)
    return f"{table(heads, cells)}\n\n{paragraph(f'On {settings(rows)}.')}"


RESULTS = Rows("real_layer", {"errors": _table}, row=Row, key=lambda row: row.method)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--layer", default="model.layers.15.self_attn.q_proj", help="a linear layer's name")
    add("--text", type=Path, default=SAMPLE_TEXT, help="in UTF-8")
    add("--tokens", type=int, default=8192, help="the most tokens to take from the text")
    add("--format", default="uint4", help="an integer or a block format, such as q4_k")
    add("--block", type=int, default=64, help="columns to a group of an integer format")
    add("--damp", type=float, default=0.01, help="GPTQ's damping")
    add_publish_flag(parser)
    return parser.parse_args()


@torch.inference_mode()
def layer_inputs(model, layer: torch.nn.Linear, tokens: torch.Tensor) -> np.ndarray:
    seen = []
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].clone())):
        for window in tokens.split(_WINDOW):
            model(window[None], use_cache=False)
    return torch.cat(seen).numpy()


def methods(
    weight: np.ndarray, calibration: np.ndarray, format: str, block: int | None, damp: float
) -> Iterator[tuple[str, nqk.AffineTensor | nqk.BlockTensor]]:
    hessian = nqk.Hessian(weight.shape[1])
    hessian.add(calibration)
    yield "Round-to-nearest", nqk.quantize(weight, format, block=block)
    importance = hessian.matrix.diagonal() / hessian.samples  # What llama-imatrix measures.
    yield "With `importance`", nqk.quantize(weight, format, block=block, importance=importance)
    for name, act_order in (("GPTQ", False), ("GPTQ with `act_order`", True)):
        result = nqk.gptq(weight, hessian, format, block=block, damp=damp, act_order=act_order)
        yield name, result.tensor


def output_error(weight: np.ndarray, restored: np.ndarray, inputs: np.ndarray) -> float:
    inputs = inputs.astype(np.float64)
    return float(np.linalg.norm(inputs @ (weight - restored).T) / np.linalg.norm(inputs @ weight.T))


def main() -> None:
    arguments = parse_arguments()
    text = arguments.text.read_text(encoding="utf-8-sig")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.tokens)
    tokens = tokens.input_ids[0]
    if len(tokens) < 4:
        raise SystemExit(f"{arguments.text} is too short to split")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    layer = dict(model.named_modules()).get(arguments.layer)
    if not isinstance(layer, torch.nn.Linear):
        raise SystemExit(f"{arguments.model} has no linear layer named {arguments.layer}")

    parts = tokens.tensor_split([3 * len(tokens) // 4])
    calibration, held_out = (layer_inputs(model, layer, part) for part in parts)
    weight = layer.weight.detach().numpy()
    block = arguments.block if "int" in arguments.format else None
    groups = f" in groups of {block}" if block else ""
    setting = (
        f"`{arguments.layer}` of `{arguments.model}`, at {arguments.format}{groups}, with"
        f" {len(calibration):,} tokens in the Hessian and {len(held_out):,} held out"
    )
    rows = []
    for name, tensor in methods(weight, calibration, arguments.format, block, arguments.damp):
        errors = (output_error(weight, nqk.dequantize(tensor), x) for x in (calibration, held_out))
        rows.append(Row(name, setting, *errors))
    RESULTS.report(rows, arguments.publish)
    if len(calibration) < weight.shape[1]:
        print("With fewer tokens than columns GPTQ overfits: give more --text, or more --damp.")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
