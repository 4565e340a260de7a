"""An adapter's files laid over its base's, as the folder that the merged model would have."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, BinaryIO

from nqk._containers.safetensors import names
from nqk._model.folders import Folder
from nqk._model.reading import SourceFile, read_bytes, read_json

_TOKENIZER, _PIECES = "tokenizer.json", "tokenizer.model"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKEN_LISTS = (b'\n  "added_tokens": ', b'\n  "'), (b'\n    "vocab": ', b'\n    "')
"""What comes before and after each, as the tokenizers library lays out its file."""
_WITH_A_VOCABULARY = ("merges.txt", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/")
_FRONT_MATTER = re.compile(r"(?s)\s*---[ \t]*\n(.*?\n)---[ \t]*\n?")
_LICENCE = re.compile(r"(?m)^license\w*:.*\n(?:[ -].*\n)*")
# PEFT's card calls the model an adapter, and may name its base by a path on the trainer's machine.
_OF_AN_ADAPTER = re.compile(
    r"""(?m)^(library_name: peft|- base_model:adapter:.*|base_model: ["']?([/~.\\]|\w:).*)\n"""
)


@dataclass(frozen=True, kw_only=True)
class _Edited(SourceFile):
    """New content for a file, which keeps its path and times."""

    content: bytes

    @classmethod
    def of(cls, file: SourceFile, text: str) -> "_Edited":
        content = text.encode(errors="replace")
        return cls(file.path, len(content), file.location, file.times, content=content)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        yield io.BytesIO(self.content)


class MergedFolder(Folder):
    """The adapter's tokenizer, template and other files win. The weights' files are the base's."""

    def __init__(self, adapter: Folder, base: Folder, config: dict[str, Any]) -> None:
        super().__init__(adapter.path)
        self._adapter, self._base = adapter, base
        self._edits: dict[str, Callable[[], SourceFile]] = {
            names.CONFIG: lambda: _Edited.of(base.fetch(names.CONFIG), json.dumps(config))
        }
        self._owners = {name: base for name in base.entries() if not _is_an_adapters(name, base)}
        if adapter is base:
            return
        own = [n for n in adapter.entries() if not (_is_an_adapters(n, adapter) or _is_model(n))]
        self._hide_tokenizer(own)
        self._owners |= dict.fromkeys(own, adapter)
        cards = [f for f in (adapter, base) if f.has(names.CARD) and not f.stray_link(names.CARD)]
        if cards:
            self._edits[names.CARD] = cache(partial(self._card, cards))

    def _hide_tokenizer(self, own: list[str]) -> None:
        """Hides the base's files that a loader would prefer to the adapter's, or mix with them."""
        hidden: list[str] = []
        inherited = []
        if self._has_the_bases_pieces(own):
            inherited.append("added_tokens_decoder")
        elif any(map(names.is_vocabulary, own)):
            hidden += [*filter(names.is_vocabulary, self._owners), *_WITH_A_VOCABULARY]
        if {*own} & {*_TEMPLATES} or _tokenizer_settings(self._adapter).get("chat_template"):
            hidden += _TEMPLATES
        elif not self._owners.keys() & {*_TEMPLATES}:
            inherited.append("chat_template")
        if _TOKENIZER_CONFIG in own:
            hidden.append("special_tokens_map.json")
            self._inherit(inherited)
        for name in hidden:
            self._owners.pop(name, None)

    def _has_the_bases_pieces(self, own: list[str]) -> bool:
        """transformers 5 saves no SentencePiece model, and llama.cpp's converter may need it."""
        if _TOKENIZER not in own or _PIECES in own or {_TOKENIZER, _PIECES} - self._owners.keys():
            return False
        return all(lists := _token_lists(self._adapter)) and lists == _token_lists(self._base)

    def _inherit(self, keys: list[str]) -> None:
        """The base's tokenizer gives those of these settings that the adapter's lacks."""
        own = _tokenizer_settings(self._adapter)
        bases = _tokenizer_settings(self._base) if keys else {}
        if lacking := {key: bases[key] for key in keys if bases.get(key) and not own.get(key)}:
            file = self._adapter.fetch(_TOKENIZER_CONFIG)
            self._edits[_TOKENIZER_CONFIG] = partial(_Edited.of, file, json.dumps(own | lacking))

    def _card(self, folders: list[Folder]) -> SourceFile:
        """The adapter's card, with the base's licence unless it names one."""
        facts, body = _read_card(self._adapter) if self._adapter in folders else ("", "")
        facts = _OF_AN_ADAPTER.sub("", facts)
        if self._base in folders and not _LICENCE.search(facts):
            facts += "".join(_LICENCE.findall(_read_card(self._base)[0]))
        text = f"---\n{facts}---\n{body}" if facts else body
        return _Edited.of(folders[0].fetch(names.CARD), text)

    def _owner(self, name: str) -> Folder | None:
        return self._owners.get("".join(name.partition("/")[:2]))

    def _place(self, name: str) -> Folder:
        return self._owner(name) or self._adapter

    @property
    def model_name(self) -> str:
        return self._adapter.model_name

    def describe(self, name: str = "") -> str:
        return self._place(name).describe(name)

    def advice(self, name: str) -> str:
        return self._place(name).advice(name)

    def entries(self, inner: str = "") -> list[str]:
        return self._place(inner).entries(inner) if inner else sorted(self._owners)

    def has(self, name: str) -> bool:
        return bool((owner := self._owner(name)) and owner.has(name))

    def stray_link(self, name: str, *, may_leave: bool = True) -> Any:
        return self._place(name).stray_link(name, may_leave=may_leave)

    def file(self, name: str) -> SourceFile:
        return self._edits[name]() if name in self._edits else self._place(name).file(name)

    def fetch(self, name: str) -> SourceFile:
        return self._edits[name]() if name in self._edits else self._place(name).fetch(name)

    def remote_header(self, name: str) -> Any:
        return self._place(name).remote_header(name)

    def download(self, names: Iterable[str], shards: Iterable[str] = ()) -> bool:
        places = {name: self._place(name) for name in names}
        own, bases = ([n for n in places if places[n] is f] for f in (self._adapter, self._base))
        return self._adapter.download(own) | self._base.download(bases, shards)


def _is_an_adapters(name: str, folder: Folder) -> bool:
    is_file = name == names.ADAPTER_CONFIG or name.startswith(names.ADAPTER_STEM)
    return is_file or (name.endswith("/") and folder.has(name + names.ADAPTER_CONFIG))


def _is_model(name: str) -> bool:
    """Trainers leave the base's config, and a stub of its weights, beside an adapter."""
    return name == names.CONFIG or names.is_whole_model(name)


def _tokenizer_settings(folder: Folder) -> dict[str, Any]:
    found = folder.has(_TOKENIZER_CONFIG) and read_json(folder.fetch(_TOKENIZER_CONFIG))
    return found if isinstance(found, dict) else {}


def _token_lists(folder: Folder) -> list[bytes]:
    """As text, since parsing a large vocabulary takes seconds."""
    text = read_bytes(folder.fetch(_TOKENIZER))
    return [text.partition(start)[2].partition(end)[0] for start, end in _TOKEN_LISTS]


def _read_card(folder: Folder) -> tuple[str, str]:
    """Its YAML, and the text below that."""
    content = read_bytes(folder.fetch(names.CARD))
    text = content.decode(json.detect_encoding(content), "replace").replace("\r\n", "\n")
    return (match[1], text[match.end() :]) if (match := _FRONT_MATTER.match(text)) else ("", text)
