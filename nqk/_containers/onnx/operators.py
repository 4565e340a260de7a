"""Rewrites a graph to read quantized weights. It keeps its opset, its inputs and its outputs.

ONNX Runtime computes the nodes of constants once, as it loads the model. It never does that for
DequantizeLinear, so floats are restored by Cast and Mul.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from nqk._containers.onnx.forms import (
    FIRST_OPSET_WITH_DYNAMIC_QUANTIZE,
    FLOAT,
    FLOAT16,
    Form,
    Scheme,
)
from nqk._containers.onnx.graph import CONTRIB, FIRST_IR_WITH_CONSTANTS, Scope, attributes_of
from nqk._containers.onnx.rewrite import delete, remove_values
from nqk._containers.onnx.weights import Use, Weight

_CONTRIB_OPERATORS = "MatMulNBits", "GatherBlockQuantized", "DynamicQuantizeMatMul"
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level
_LEAST_PEAK = 1e-30  # A token of zeros is divided by this.
_FIRST_OPSET_WITH_INPUTS = {"Slice": 10, "ReduceMax": 18, "ReduceMin": 18}
"""Before it, the operator's axes and bounds are attributes."""


class Target(NamedTuple):
    weights: Sequence[Weight]
    """They hold the same matrix, which is stored once."""
    form: Form


def use_quantized(
    model: ModelProto, root: Scope, targets: Sequence[Target], scheme: Scheme
) -> list[list[TensorProto]]:
    """Replaces the weights. The caller fills each one's parts and adds them to the main graph."""
    builder, graph = _Builder(model, root, scheme), model.graph
    added = [target.form.parts(target.weights[0].name) for target in targets]
    for part in (part for parts in added for part in parts):
        part.name = builder.fresh(part.name)
    gone, replaced = set(), dict[int, tuple[Use, Form, list[str]]]()
    for target, parts in zip(targets, added, strict=True):
        names = [part.name for part in parts]
        for weight in target.weights:
            uses = [use for use in weight.uses if _reads_codes(target, weight, use)]
            replaced |= {id(use.node): (use, target.form, names) for use in uses}
            if uses and len(uses) == len(weight.uses):
                gone.update(weight.values)
                continue
            gone.add(own := weight.values[0])
            restored = builder.restored(target, weight, names)
            for node in (node for _, node in own.readers if node is not None):
                node.input[:] = [restored if name == own.name else name for name in node.input]
    for scope in root.walk():
        places = (place for place, node in enumerate(scope.nodes) if id(node) in replaced)
        chains = [(at, builder.in_place_of(*replaced[id(scope.nodes[at])])) for at in places]
        for place, (*before, last) in reversed(chains):
            node = scope.nodes[place]
            last.name, last.output[0] = node.name, node.output[0]
            node.CopyFrom(last)
            for other in reversed(before):
                scope.graph.node.insert(place, other)
    for place, node in enumerate(builder.at_load):
        graph.node.insert(place, node)
    fixed = {value.name for value in gone if value.scope is root}
    if model.ir_version < FIRST_IR_WITH_CONSTANTS:  # These would become inputs in earnest.
        fixed |= {tensor.name for tensor in graph.initializer}
        model.ir_version = FIRST_IR_WITH_CONSTANTS
    delete(graph.input, lambda given: given.name in fixed)
    remove_values(root, gone)
    if builder.uses_contrib and all(entry.domain != CONTRIB for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
    return added


def _reads_codes(target: Target, weight: Weight, use: Use) -> bool:
    """Whether the node is replaced. The others read the weight restored to floats."""
    if (form := target.form).layout not in ("plain", "float16"):
        return True
    if form.layout == "float16":
        has_rows = not target.weights[0].is_transposed and len(form.shape) == 2
    else:
        has_rows = form.shape[1] % form.block == 0
    return weight.is_direct and use.role == "table" and has_rows


class _Builder:
    def __init__(self, model: ModelProto, root: Scope, scheme: Scheme) -> None:
        self._graph, self._scheme = model.graph, scheme
        self._taken = {name for scope in root.walk() for name in scope.values}
        self._taken |= {own.name for scope in root.walk() for own in scope.graph.value_info}
        self._numbers: dict[str, Iterator[int]] = defaultdict(count)
        self._made: dict[object, Any] = {}
        self.at_load: list[NodeProto] = []
        """The nodes that read only constants. They go first in the main graph."""
        self._nodes, self.uses_contrib = self.at_load, False

    def fresh(self, stem: str) -> str:
        names = (f"{stem}_{n}" if n else stem for n in self._numbers[stem])
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    def _constant(self, value: Any, dtype: Any = np.float32) -> str:
        array = np.array(value, dtype)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._made:
            self._made[key] = name = self.fresh("nqk_constant")
            self._graph.initializer.append(numpy_helper.from_array(array, name))
        return str(self._made[key])

    def _add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        if self._scheme.opset >= _FIRST_OPSET_WITH_INPUTS.get(kind, float("inf")):
            inputs += tuple(self._constant(value, np.int64) for value in attributes.values())
            attributes = {}
        domain = CONTRIB if kind in _CONTRIB_OPERATORS else None
        self.uses_contrib |= bool(domain)
        output = self.fresh(f"nqk_{kind}")
        self._nodes.append(helper.make_node(kind, inputs, [output], domain=domain, **attributes))
        return output

    def _once(self, kind: str, *inputs: str) -> str:
        """A node of constants, which every use of a weight shares."""
        if (key := (kind, inputs)) not in self._made:
            nodes, self._nodes = self._nodes, self.at_load
            self._made[key], self._nodes = self._add(kind, *inputs), nodes
        return str(self._made[key])

    def _cast(self, x: str, source: int, target: int) -> str:
        return x if source == target else self._add("Cast", x, to=target)

    def _shape(self, *dims: int) -> str:
        return self._constant(dims, np.int64)

    def _dequantized(self, form: Form, codes: str, scale: str, zero: str = "") -> str:
        """Float32, with an axis for the groups unless a row is one."""
        x = self._add("Cast", codes, to=FLOAT)
        if form.bits == 4:
            high = self._add("Floor", self._add("Mul", x, self._constant(1 / 16)))
            low = self._add("Sub", x, self._add("Mul", high, self._constant(16)))
            # Below opset 11, a negative axis keeps the runtime from computing this as it loads.
            x = self._add("Concat", low, high, axis=2 if self._nodes is self.at_load else -1)
        if zero:
            x = self._add("Sub", x, self._add("Cast", zero, to=FLOAT))
        elif form.layout == "plain":
            x = self._add("Sub", x, self._constant(1 << form.bits - 1))
        return self._add("Mul", x, scale)

    def restored(self, target: Target, weight: Weight, parts: list[str]) -> str:
        """The weight in its own type and shape."""
        form, dims = target.form, tuple(weight.tensor.dims)
        if form.layout == "float16":
            x, shape = self._add("Cast", parts[0], to=FLOAT), form.shape
            is_transposed = weight.is_transposed != target.weights[0].is_transposed
        else:
            x, shape = self._dequantized(form, *parts), form.shape
            is_transposed, padded = weight.is_transposed, form.groups * form.block
            if form.storage.block == form.block:
                x = self._add("Reshape", x, self._shape(shape[0], padded))
            if padded > shape[1]:
                x = self._add("Slice", x, starts=[0], ends=[shape[1]], axes=[1])
        if is_transposed:
            x, shape = self._add("Transpose", x, perm=[1, 0]), shape[::-1]
        if shape != dims:
            x = self._add("Reshape", x, self._shape(*dims))
        return self._cast(x, FLOAT, weight.tensor.data_type)

    def in_place_of(self, use: Use, form: Form, parts: list[str]) -> list[NodeProto]:
        """The nodes that do the use's work. The last one gives its result."""
        self._nodes = []
        (self._look_up if use.role == "table" else self._multiply)(use, form, parts)
        return self._nodes

    def _look_up(self, use: Use, form: Form, parts: list[str]) -> None:
        (codes, *others), indices, kind = parts, use.node.input[1], form.scale_type
        if form.layout == "float16":
            x, kind = self._add("Gather", codes, indices), FLOAT16
        elif form.layout in ("MatMulNBits", "GatherBlockQuantized"):
            if form.layout == "MatMulNBits":
                codes = self._once("Reshape", codes, self._shape(form.shape[0], -1))
            sizes = {"bits": form.bits, "block_size": form.block, "quantize_axis": 1}
            x = self._add("GatherBlockQuantized", codes, indices, *others, **sizes)
        else:
            if form.layout == "MatMulInteger":
                others = [self._once("Reshape", others[0], self._shape(-1, 1))]
            x = self._dequantized(
                form, *(self._add("Gather", p, indices) for p in (codes, *others))
            )
            if form.storage.block == form.block:
                lengths = self._add("Shape", indices), self._shape(form.shape[1])
                x = self._add("Reshape", x, self._add("Concat", *lengths, axis=0))
        self._cast(x, kind, use.type)

    def _multiply(self, use: Use, form: Form, parts: list[str]) -> None:
        """MatMul, or Gemm: `alpha * A @ B + beta * C`."""
        (x, _, *bias), settings = use.node.input, attributes_of(use.node)
        if settings.get("transA"):
            x = self._add("Transpose", x, perm=[1, 0])
        if form.layout == "MatMulNBits":
            sizes = dict(zip("NK", form.shape, strict=True), bits=form.bits, block_size=form.block)
            if not self._scheme.options.float_activations:
                sizes["accuracy_level"] = _INT8_ACTIVATIONS
            y = self._add("MatMulNBits", self._cast(x, use.type, form.scale_type), *parts, **sizes)
        else:
            y = self._integer_product(use, x, *parts)
        y = self._cast(
            self._scaled(y, settings.get("alpha", 1), form.scale_type), form.scale_type, use.type
        )
        if any(bias) and (beta := settings.get("beta", 1)):
            self._add("Add", y, self._scaled(bias[0], beta, use.type))

    def _scaled(self, x: str, factor: float, kind: int) -> str:
        dtype = helper.tensor_dtype_to_np_dtype(kind)
        return x if factor == 1 else self._add("Mul", x, self._constant(factor, dtype))

    def _quantized(self, x: str, ends: str) -> list[str]:
        """Codes, scale and zero point. `ends` has each token's range, of which NaN is left out."""
        ends = self._add("Where", self._add("IsNaN", ends), self._constant(0), ends)
        self._add("DynamicQuantizeLinear", ends)
        grid = [*map(self.fresh, ("nqk_scale", "nqk_zero_point"))]
        self._nodes[-1].output.extend(grid)
        return [self._add("QuantizeLinear", x, *grid), *grid]

    def _integer_product(self, use: Use, x: str, codes: str, scale: str) -> str:
        """Each token is divided by its largest magnitude, so that it gets a scale of its own."""
        is_standard = self._scheme.opset >= FIRST_OPSET_WITH_DYNAMIC_QUANTIZE
        if (key := (use.scope, x)) not in self._made:  # Products of one input share this.
            x = self._cast(x, use.type, FLOAT)
            ends = x
            if is_standard:
                pair = (self._add(kind, x, axes=[-1]) for kind in ("ReduceMin", "ReduceMax"))
                ends = self._add("Concat", *pair, axis=-1)
            peak = self._add("ReduceMax", self._add("Abs", ends), axes=[-1])
            peak = self._add("Add", peak, self._constant(_LEAST_PEAK))
            x = self._add("Div", x, peak)
            inputs = self._quantized(x, self._add("Div", ends, peak)) if is_standard else [x]
            self._made[key] = peak, inputs
        (peak, inputs), columns = self._made[key], self._once("Transpose", codes)
        if is_standard:  # ONNX Runtime fuses these into one kernel.
            sums = self._add("MatMulInteger", inputs[0], columns, inputs[2])
            y = self._add(
                "Mul", self._add("Cast", sums, to=FLOAT), self._add("Mul", inputs[1], scale)
            )
        else:
            y = self._add("DynamicQuantizeMatMul", *inputs, columns, scale)
        return self._add("Mul", y, peak)
