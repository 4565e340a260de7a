"""Metadata that the gguf package wrote decodes to the values that it was given."""

import gguf
import pytest

from devtools.gguf_models import save
from nqk._containers.gguf.metadata import decoded
from nqk._containers.gguf.model import GgufModel

Kind = gguf.GGUFValueType
VALUES = {
    Kind.UINT8: 255,
    Kind.INT8: -128,
    Kind.UINT16: 65_535,
    Kind.INT16: -2,
    Kind.UINT32: 2**32 - 1,
    Kind.INT32: -3,
    Kind.UINT64: 2**64 - 1,
    Kind.INT64: -(2**63),
    Kind.FLOAT32: 0.375,
    Kind.FLOAT64: 0.1,
    Kind.BOOL: True,
    Kind.STRING: "naïve \u2581語",
}


@pytest.mark.parametrize(("kind", "value"), VALUES.items())
def test_values_and_arrays_of_each_type(tmp_path, kind, value):
    several = [value, type(value)(), value]

    def describe(writer):
        writer.add_key_value("one", value, kind)
        writer.add_key_value("several", several, Kind.ARRAY, kind)

    metadata = GgufModel(save(tmp_path / "model.gguf", {}, describe)).metadata
    assert repr(decoded(metadata, "one")) == repr(value)
    assert repr(decoded(metadata, "several")) == repr(several)
    assert decoded(metadata, "absent") is None
