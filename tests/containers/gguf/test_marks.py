"""Marked tensors find where torch's operations move weights, and nqk reads them from there."""

import numpy as np
import pytest
import torch

from nqk._containers.gguf.converter.marks import Marks, NotMovedError
from nqk._containers.gguf.converter.moved import Moved
from nqk._containers.gguf.from_checkpoint.computed import Literal
from nqk._containers.gguf.tensor_types import TYPES
from nqk._model import tensors

pytestmark = pytest.mark.torch

ORDER = torch.tensor([3, -1, 0, 5, 1, 2])
MOVES = {
    "nothing": lambda a, b: a.float(),
    "rope": lambda a, b: a.reshape(2, 2, 3, 8).swapaxes(1, 2).reshape(a.shape),
    "columns": lambda a, b: a.reshape(12, 2, 4).permute(0, 2, 1).contiguous().view(12, 8),
    "transpose": lambda a, b: a.T,
    "stack": lambda a, b: torch.stack([b, a]),
    "stack of transposes": lambda a, b: torch.stack([a.T, b.T]),
    "interleaved rows": lambda a, b: torch.stack([a, b], 1).flatten(0, 1),
    "joined parts": lambda a, b: torch.cat([a[2:5], b.chunk(2)[1], a[:1]]),
    "every other column": lambda a, b: a[..., 1::2],
    "chosen rows": lambda a, b: a[ORDER],
    "chosen columns": lambda a, b: a.index_select(1, ORDER[2:]),
    "a vector": lambda a, b: torch.cat([a[:, 0], b[3]]),
    "split heads": lambda a, b: a.view(2, 6, 8).split([2, 4], 1)[1].transpose(1, 2),
}
OTHERS = {
    "a sum": lambda a, b: a + 1,
    "rounding": lambda a, b: a.half().float(),
    "a change in place": lambda a, b: a.mul_(2),
    "other bits": lambda a, b: a.view(torch.int32),
    "rows of two sources": lambda a, b: torch.cat([a, b], 1),
    "columns that depend on the row": lambda a, b: torch.cat([a[:, ORDER], b[:, :6]]),
}
VALUES = torch.arange(2 * 12 * 8, dtype=torch.float32).reshape(2, 12, 8)
SOURCES = [Literal("", (12, 8), TYPES["f32"], None, 0, v.numpy().tobytes()) for v in VALUES]


def move_of(operation):
    with Marks() as marks:
        result = operation(*(marks.marked(source, torch.float32) for source in SOURCES))
    return marks.move_of(result)


@pytest.mark.parametrize("slab", [1, 30, 1000])
@pytest.mark.parametrize("kind", ["f32", "bf16"])
@pytest.mark.parametrize("name", MOVES)
def test_a_move_is_read_as_torch_makes_it(name, kind, slab, monkeypatch):
    monkeypatch.setattr(tensors, "SLAB_WEIGHTS", slab)
    expected = MOVES[name](*VALUES).numpy()
    moved = Moved("", expected.shape, TYPES[kind], None, 0, SOURCES, move_of(MOVES[name]))
    found = [moved.type.decode(data).astype(np.float32) for _, data in moved.slabs()]
    assert np.concatenate(found).tolist() == expected.ravel().tolist()


@pytest.mark.parametrize("name", OTHERS)
def test_anything_else_is_left_to_the_converter(name):
    with pytest.raises(NotMovedError):
        move_of(OTHERS[name])
