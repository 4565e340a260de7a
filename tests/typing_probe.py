"""`make lint` has mypy check that a format's name tells it the kind of the result."""

from typing import assert_type

import nqk


def probe(x: list[float], name: str) -> None:
    assert_type(nqk.quantize(x, "int4"), nqk.AffineTensor)
    assert_type(nqk.quantize(x, "uint4:32", symmetric=True), nqk.AffineTensor)
    assert_type(nqk.quantize(x, "nf4", block="row"), nqk.AffineTensor)
    assert_type(nqk.quantize(x, "Q4_K", importance=x), nqk.BlockTensor)
    assert_type(nqk.quantize(x, name), nqk.AffineTensor | nqk.BlockTensor)
    assert_type(nqk.gptq(x, x, "int4", damp=0.1).tensor, nqk.AffineTensor)
    assert_type(nqk.gptq(x, x, name).tensor, nqk.AffineTensor | nqk.BlockTensor)
