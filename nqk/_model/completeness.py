"""Finds the blocks and layers that a model lacks, from its tensors' names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from nqk._errors import FETCH_AGAIN, CheckpointError, some_of

EMBEDDING = re.compile(r"(embed\w*|wte|wpe|shared|relative_attention_bias)\.weight$")
_MOST_BLOCKS = 100_000

Stack = dict[int, set[str]]
"""What follows the number in the names of each block's weights and biases."""


def stacks_of(names: Iterable[str], pattern: re.Pattern[str]) -> dict[str, Stack]:
    """Groups tensors into stacks of blocks, by the prefix of the number: `model.layers.`."""
    stacks: dict[str, Stack] = {}
    for name in names:
        if (match := pattern.search(name)) and len(match[1]) < 10:
            block = stacks.setdefault(name[: match.start(1)], {}).setdefault(int(match[1]), set())
            if name.endswith((".weight", ".bias")) and not EMBEDDING.search(name):
                block.add(name[match.end() :])
    return stacks


def absent_blocks(stem: str, stack: Stack, count: int) -> list[str]:
    return [f"{stem}{number}" for number in range(min(count, _MOST_BLOCKS)) if number not in stack]


def absent_layers(stacks: Mapping[str, Stack], *, of_any: bool) -> Iterator[str]:
    """What a block lacks `of_any` other, or of the commonest kind, and has nothing in place of."""
    for stem, stack in stacks.items():
        counts = Counter(map(frozenset, stack.values()))
        kinds = sorted(counts, key=lambda kind: (counts[kind], len(kind)), reverse=True)
        for number, block in sorted(stack.items()):
            fuller = next((kind for kind in kinds[: None if of_any else 1] if block < kind), block)
            # In some encoders, the embedding's norm serves the first block.
            excused = {"attn_norm.weight", "attn_norm.bias"} if number == 0 else set()
            yield from (f"{stem}{number}.{name}" for name in sorted(fuller - block - excused))


def refuse_missing(place: object, missing: Sequence[str]) -> None:
    if missing:
        raise CheckpointError(
            f"{place} is not a whole model: its settings or its other blocks call for"
            f" {some_of(list(dict.fromkeys(missing)))}, which it lacks; {FETCH_AGAIN}, or mend its"
            " settings"
        )
