"""What each type would cost each tensor, as a file that a run for another size can use."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from nqk._errors import CheckpointError
from nqk._model.reading import LARGEST_JSON, SourceFile, check_json_size, read_bytes
from nqk._model.tensors import StoredTensor

_KIND, _VERSION = "nqk measurements", 1
_WEIGHTS_IN_A_FINGERPRINT = 4096
WAYS = ("weights", "imatrix", "calibration")


def fingerprint(tensors: Iterable[StoredTensor]) -> str:
    """Of each tensor's first weights, so that it holds for a copy, but not for a fine-tune."""
    digest = hashlib.sha256()
    for tensor in (tensor for tensor in tensors if tensor.size):
        count = min(-(-_WEIGHTS_IN_A_FINGERPRINT // tensor.grain) * tensor.grain, tensor.size)
        with tensor.reader() as read:
            read(0, start := np.empty(tensor.type.nbytes(count), np.uint8))
        digest.update(ascii((tensor.name, tensor.size)).encode() + start.tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Measurements:
    model: str
    """Its fingerprint."""
    way: str
    costs: dict[str, dict[str, float]]
    """By tensor and then by type: the KL divergence that it would add."""

    def as_json(self) -> str:
        costs = {
            name: {kind: cost if math.isfinite(cost) else None for kind, cost in by_type.items()}
            for name, by_type in self.costs.items()
        }
        return json.dumps(
            {"kind": _KIND, "version": _VERSION, **vars(self), "costs": costs}, indent=1
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        check_json_size(content := read_bytes(SourceFile.at(path), LARGEST_JSON), path)
        return cls.parse(content, path)

    @classmethod
    def parse(cls, text: str | bytes, path: Path) -> Self:
        damaged = CheckpointError(f"{path} is not a file of nqk's measurements, or is damaged")
        try:
            found = json.loads(text)
            is_ours, is_newer = found["kind"] == _KIND, found["version"] > _VERSION
            if is_ours and not is_newer:
                costs = {
                    name: {kind: math.inf if c is None else float(c) for kind, c in by_type.items()}
                    for name, by_type in found["costs"].items()
                }
                is_sound = all(c >= 0 for by_type in costs.values() for c in by_type.values())
                if is_sound and found["way"] in WAYS:
                    return cls(found["model"], found["way"], costs)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise damaged from None
        if is_ours and is_newer:
            raise CheckpointError(
                f"{path} is of version {found['version']}, which needs a newer nqk"
            )
        raise damaged
