"""SentencePiece's BPE, which GGUF calls "llama".

Of neighbours that join into a token, the best score goes first, and the leftmost of equal scores.
The tokenizers library ranks merges strictly, so it would cut a run of spaces elsewhere.
"""

import heapq
import re
from collections.abc import Callable, Iterator
from functools import cache

_SPACE = "\u2581"


def sentence_piece_encoder(
    ids: dict[str, int], scores: list[float], space_prefix: bool
) -> Callable[[str], list[int]]:
    """The encoder raises ValueError for a character that has neither a token nor byte tokens."""
    # Where no token spans the start of a space, the words on each side can be merged apart.
    joined = {c for token in ids for c in re.findall(f"(?s)(.)(?={_SPACE})", token)} | {_SPACE}
    word_start = re.compile(f"(?<![{re.escape(''.join(joined))}])(?={_SPACE})")

    def byte_ids(character: str) -> Iterator[int]:
        for byte in character.encode():
            id = ids.get(f"<0x{byte:02X}>", ids.get(chr(byte)) if byte < 0x80 else None)
            if id is None:
                raise ValueError(f"it has no token for {character!r}, nor for its bytes")
            yield id

    def encode(text: str) -> list[int]:
        @cache
        def word_ids(word: str) -> list[int]:
            pieces = _merged(word, ids, scores)
            return [id for p in pieces for id in ([ids[p]] if p in ids else byte_ids(p))]

        spelled = (_SPACE if space_prefix else "") + text.replace(" ", _SPACE)
        return [id for word in word_start.split(spelled) for id in word_ids(word)]

    return encode


def _merged(word: str, ids: dict[str, int], scores: list[float]) -> list[str]:
    # The pieces that are left, as the end of each by its start, and the reverse.
    ends = {start: start + 1 for start in range(len(word))}
    starts = {end: start for start, end in ends.items()}
    queue: list[tuple[float, int, int, int]] = []

    def offer(middle: int) -> None:
        if middle in starts and middle in ends:
            start, end = starts[middle], ends[middle]
            if (id := ids.get(word[start:end])) is not None:
                heapq.heappush(queue, (-scores[id], start, middle, end))

    for middle in range(1, len(word)):
        offer(middle)
    while queue:
        _, start, middle, end = heapq.heappop(queue)
        if ends.get(start) == middle and ends.get(middle) == end:
            del starts[middle], ends[middle]
            ends[start], starts[end] = end, start
            offer(start)
            offer(end)
    return [word[start:end] for start, end in ends.items()]
