"""The options of an ONNX output."""

from dataclasses import dataclass

from nqk._model.options import GroupOptions, option


@dataclass(frozen=True, kw_only=True)
class OnnxOptions(GroupOptions):
    title = "ONNX's operators"

    standard_ops: bool = option(
        False, "use none of ONNX Runtime's own operators, for browsers and other runtimes"
    )
    float_activations: bool = option(
        False, "do not round each product's input to 8 bits: less error, and no gain in speed"
    )
