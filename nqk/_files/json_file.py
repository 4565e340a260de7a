"""Reads the JSON files that describe a checkpoint."""

import json
from pathlib import Path
from typing import Any

from nqk._files.errors import CheckpointError
from nqk._files.signatures import refuse_lookalike

LARGEST_JSON = 100_000_000  # the safetensors library's limit on a header


def read_json(path: Path) -> Any:
    """In UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    if path.stat().st_size > LARGEST_JSON:
        raise CheckpointError(f"{path} is over the limit of {LARGEST_JSON:,} bytes")
    content = path.read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        refuse_lookalike(path, content)
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
