"""The texts to calibrate and to judge on."""

import sysconfig
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics

from nqk._inference.tokens import Tokenizer

_PIECE = 2048


def python_manual() -> str:
    return "".join(topics[key] for key in sorted(topics))


def other_code() -> str:
    """From packages of Python's library, of which `mixed_with_code` takes nothing."""
    names = "asyncio/base_events.py", "email/_header_value_parser.py", "http/client.py"
    files = (Path(sysconfig.get_path("stdlib"), name) for name in names)
    return "".join(path.read_text(encoding="utf-8")[12_000:20_000] for path in files)


def _pieces(text: str) -> list[str]:
    return [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]


def mixed_with_code(prose: str) -> str:
    """Prose in turns with a piece from the middle of each module of Python's library."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    sources = (_pieces(path.read_text(encoding="utf-8")) for path in modules)
    code = [pieces[len(pieces) // 2] for pieces in sources if len(pieces) > 2]
    return "\n".join(chain.from_iterable(zip(_pieces(prose), code, strict=False)))


def cut_to(text: str, tokens: int, tokenizer: Tokenizer) -> str:
    """Barely that many, since llama-imatrix reads from the start and nqk from all over."""
    short, long = 0, len(text)
    while long - short > 1:
        middle = (short + long) // 2
        if len(tokenizer.encode(text[:middle])) > tokens + 8:
            long = middle
        else:
            short = middle
    return text[:long]
