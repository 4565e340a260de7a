"""The drop-in for ModelOpt's `qdq_to_dq`, on a model of one weight with a scale for each row."""

import copy

import numpy as np

from benchmarks.case import Arranged, Call, Work
from benchmarks.inputs import weights
from benchmarks.peers.threaded_copy import copy_of


def qdq_to_dq() -> Work:
    def in_nqk(side: int) -> Call:
        from devtools.onnx_models import restoring_model
        from nqk.compat import onnx

        scale, zero = np.linspace(0.11, 0.17, side, dtype=np.float32), np.zeros(side, np.int8)
        original, unfolded = restoring_model(weights(side), scale, zero, axis=0), []

        def reset() -> None:  # A model keeps all the memory that it ever had, so each is new.
            unfolded[:] = [copy.deepcopy(original)]

        return Arranged(lambda: onnx.qdq_to_dq(unfolded[0]), reset=reset)

    return Work({"nqk": in_nqk, "copy": copy_of()})
