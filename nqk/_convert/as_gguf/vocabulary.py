"""The tokenizer's keys: every token with its type, the special ones, and the chat templates."""

import re
from collections.abc import Iterator
from typing import Any

from gguf import Keys, TokenType

from nqk._architectures.parts import Settings
from nqk._architectures.vocabularies import END_MARKS
from nqk._convert.as_gguf.side_files import SideFiles
from nqk._convert.as_gguf.token_lists import (
    BYTES,
    SPACE,
    UNMERGED,
    Json,
    TokenList,
    UnmatchedError,
    read_tokens,
)
from nqk._files.errors import CheckpointError, some_of

WAY_ROUND = (
    "llama.cpp's converter may take it: `nqk run convert_hf_to_gguf.py FOLDER`, then"
    " `nqk quantize` the file that it writes"
)
_ROLES = {
    "bos_token": Keys.Tokenizer.BOS_ID,
    "eos_token": Keys.Tokenizer.EOS_ID,
    "unk_token": Keys.Tokenizer.UNK_ID,
    "sep_token": Keys.Tokenizer.SEP_ID,
    "pad_token": Keys.Tokenizer.PAD_ID,
    "mask_token": Keys.Tokenizer.MASK_ID,
}
_FURTHER_ENDS = Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID
_TEMPLATES = "additional_chat_templates/"
# llama.cpp's chat parser reads these from the output, in which control tokens do not show.
_SHOWN = {'<|"|>'} | {
    mark
    for word in ("channel", "tool_call", "tool_response")
    for mark in (f"<|{word}>", f"<{word}|>")
}
_NEEDED_TO_STRIP = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


class Vocabulary:
    """`keys` are GGUF's. `strips` says that llama.cpp should drop spaces after special tokens."""

    def __init__(self, files: SideFiles, s: Settings, model_configs: list[Json]) -> None:
        """`model_configs` may each give the ids of special tokens."""
        self._files, self._model_configs, self._size = files, model_configs, s.vocab_size
        self._is_decoder = s.family.constants.get("attention.causal", True)
        place, config = files.folder.describe(), files.json("tokenizer_config.json")
        self._config = files.json("special_tokens_map.json") | {
            name: value for name, value in config.items() if value is not None
        }
        try:
            self._list = read_tokens(files, self._config, s.family.sentence_pieces)
            self.notes, self.strips = self._list.notes, False
            self.keys = self._describe(self._list)
            for text in (self.keys[key] for key in self.keys if "template" in key):
                "".join(text).encode()
        except UnmatchedError as error:
            raise CheckpointError(
                f"{place}: its tokenizer {error}, and nqk knows none in llama.cpp that does the"
                f" same; {WAY_ROUND}"
            ) from None
        except CheckpointError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, StopIteration) as error:
            cause = f"{type(error).__name__}: {error}"
            raise CheckpointError(f"{place} has a damaged tokenizer ({cause:.200})") from None
        del self._list

    def _describe(self, found: TokenList) -> Json:
        added = self._added()
        texts = {id: text for text, id in found.ids.items()}
        if len(texts) < len(found.ids):
            raise ValueError("two tokens have one id")
        texts |= {id: token["content"] for id, token in added.items()}
        self._ids = {text: id for id, text in texts.items() if 0 <= id < self._size}
        self._check_fit(texts, added)
        roles = self._roles()
        tokens = [texts.get(id) or f"[PAD{id}]" for id in range(self._size)]
        kinds = [
            TokenType.NORMAL if texts.get(id) else TokenType.UNUSED for id in range(self._size)
        ]
        keys = {f"tokenizer.ggml.{name}": value for name, value in found.keys.items()}
        keys.setdefault(Keys.Tokenizer.PRE, "default")
        if found.scores is not None:
            keys[Keys.Tokenizer.SCORES] = [found.scores.get(token, UNMERGED) for token in tokens]
            for id in (self._ids[byte] for byte in BYTES if byte in self._ids):
                kinds[id] = TokenType.BYTE
        for id in (id for id in added if id < self._size):
            tokens[id], kinds[id] = self._as_added(added[id])
        for role, id in self._named().items():
            kinds[id] = TokenType.UNKNOWN if role == "unk_token" else TokenType.CONTROL
        if found.scores is None and (unknown := roles.get(Keys.Tokenizer.UNK_ID)) is not None:
            # Without scores, llama.cpp gives the type no meaning of its own.
            is_named = kinds[unknown] == TokenType.UNKNOWN
            kinds[unknown] = TokenType.CONTROL if is_named else kinds[unknown]
        if found.keys["model"] == "bert":
            tokens = list(map(_as_word_piece, tokens, kinds))
        if len(set(tokens)) < len(tokens):
            last = {token: id for id, token in enumerate(tokens)}
            id, token = next((id, token) for id, token in enumerate(tokens) if last[token] != id)
            raise UnmatchedError(f"has {token!r} as both {id} and {last[token]}")
        "".join(tokens).encode()  # Raises for half of a surrogate pair.
        self._note_stripping([token for id, token in added.items() if id < self._size])
        keys |= {Keys.Tokenizer.LIST: tokens, Keys.Tokenizer.TOKEN_TYPE: list(map(int, kinds))}
        return keys | roles | dict(self._templates())

    def _added(self) -> dict[int, Json]:
        """Trainers list new tokens in any of three files."""
        older = self._files.json("added_tokens.json")
        named = [*map(self._config.get, _ROLES), *self._config.get("additional_special_tokens", ())]
        special = {*map(_text_of, named)}
        added = {id: {"content": text, "special": text in special} for text, id in older.items()}
        listed = {int(id): t for id, t in self._config.get("added_tokens_decoder", {}).items()}
        own = {token["id"]: token for token in self._list.added}
        # A tokenizer.model tells less of its tokens than the settings do.
        return added | (listed | own if self._files.has("tokenizer.json") else own | listed)

    def _check_fit(self, texts: dict[int, str], added: dict[int, Json]) -> None:
        beyond = {id: text for id, text in texts.items() if not 0 <= id < self._size}
        if plain := [repr(t) for id, t in beyond.items() if not added.get(id, {}).get("special")]:
            raise CheckpointError(
                f"{self._files.folder.describe()}: the embedding has {self._size:,} rows, and none"
                f" for the tokenizer's {some_of(plain)}; resize it, or use the right tokenizer"
            )
        if (end := _text_of(self._config.get("eos_token"))) and end not in texts.values():
            raise CheckpointError(
                f"{self._files.folder.describe()}: its eos_token {end!r} is not in its vocabulary;"
                " load the tokenizer in transformers, which adds it, and save it again"
            )
        if beyond:
            listed = some_of([*beyond.values()])
            self.notes.append(f"Left out, as special tokens that have no embedding: {listed}.")

    def _as_added(self, token: Json) -> tuple[str, TokenType]:
        text, scores = token["content"], self._list.scores
        if token.get("special"):
            is_shown = self._list.keys["model"] == "gemma4" and text in _SHOWN
            return text, TokenType.USER_DEFINED if is_shown else TokenType.CONTROL
        if scores is not None and SPACE in text and text in scores:
            return text, TokenType.NORMAL  # Spaces reach it by merging.
        if scores is not None and token.get("normalized"):
            text = text.replace(SPACE, " ")
        if self._list.keys["model"] == "bert" and token.get("normalized"):
            # llama.cpp lowers the text only for ordinary words.
            return text.lower(), TokenType.NORMAL if text.isalnum() else TokenType.USER_DEFINED
        return text, TokenType.USER_DEFINED

    def _named(self) -> dict[str, int]:
        """The ids of the tokens that the tokenizer's settings give a role."""
        named = {"unk_token": self._list.unknown} | self._config
        tokens = {role: named.get(role) for role in (*reversed(_ROLES), "cls_token")}
        texts = {role: _text_of(token) for role, token in tokens.items()}
        found = {role: self._ids[text] for role, text in texts.items() if text in self._ids}
        # A word that only pads, or a token that has two roles, keeps its own type.
        if found.get("pad_token") not in (token["id"] for token in self._list.added):
            found.pop("pad_token", None)
        return dict(sorted(found.items(), key=lambda item: item[0] != "unk_token"))

    def _configured(self, role: str) -> list[int]:
        given = (config.get(f"{role}_id") for config in self._model_configs)
        ids = (id for value in given for id in (value if isinstance(value, list) else [value]))
        return [id for id in ids if type(id) is int and 0 <= id < self._size]

    def _roles(self) -> Json:
        before, after, named = self._list.before, self._list.after, self._named()
        if self._config.get("add_bos_token") and not self._files.has("tokenizer.json"):
            before = before or [named["bos_token"]]
        if len(before) > 1 or len(after) > 1 or max([0, *before, *after]) >= self._size:
            raise UnmatchedError(f"puts the ids {before} before a text and {after} after it")
        ends = [*after, *([named["eos_token"]] if "eos_token" in named else [])]
        ends = [*dict.fromkeys(ends + self._configured("eos_token") * self._is_decoder)]
        if not ends or not (self._is_decoder or (before and after)):
            raise UnmatchedError("has no token to end a text with")
        # llama.cpp's defaults for these would make a comma, say, end the text.
        starts = [*before, named.get("bos_token"), *self._configured("bos_token"), ends[0]]
        named |= {"bos_token": next(id for id in starts if id is not None), "eos_token": ends[0]}
        named |= {} if self._is_decoder else {"sep_token": after[0]}
        keys: Json = {key: named[role] for role, key in _ROLES.items() if role in named}
        keys |= {Keys.Tokenizer.ADD_BOS: bool(before), Keys.Tokenizer.ADD_EOS: bool(after)}
        known = {self._ids.get(mark) for mark in END_MARKS}
        others = [id for id in ends[1:] if id not in known]
        if lost := others[len(_FURTHER_ENDS) :]:
            self.notes.append(
                f"GGUF holds {1 + len(_FURTHER_ENDS)} end tokens, so llama.cpp will not stop at"
                f" the ids {lost}; pass them to it as stop words."
            )
        return keys | dict(zip(_FURTHER_ENDS, others, strict=False))

    def _note_stripping(self, added: list[Json]) -> None:
        """llama.cpp can strip only as Phi-3 does: after every special token but three."""
        strips = any(token.get("rstrip") for token in added)
        self.strips = strips and self._ids.keys() >= _NEEDED_TO_STRIP
        if odd := [token["content"] for token in added if self._spaces_differ(token)]:
            self.notes.append(
                f"The tokenizer treats the spaces around {some_of(odd)} in a way that llama.cpp"
                " does not."
            )

    def _spaces_differ(self, token: Json) -> bool:
        is_stripped = self.strips and token["content"] not in _NEEDED_TO_STRIP - {"</s>"}
        is_odd = token.get("lstrip") or token.get("single_word")
        return bool(is_odd or is_stripped != bool(token.get("rstrip")))

    def _templates(self) -> Iterator[tuple[str, Any]]:
        """As in transformers, templates in files of their own come before those in the settings."""
        files, named = self._files, {}
        if files.has("chat_template.jinja"):
            named["default"] = files.text("chat_template.jinja")
        for name in (
            files.folder.entries(_TEMPLATES) if _TEMPLATES in files.folder.entries() else ()
        ):
            if match := re.fullmatch(rf"{_TEMPLATES}([^.].*)\.jinja", name):
                named[match[1]] = files.text(name)
        given = self._config.get("chat_template")
        given = (
            {} if named else given or files.json("chat_template.json").get("chat_template") or {}
        )
        if isinstance(given, list):
            given = {entry["name"]: entry["template"] for entry in given}
        named |= {"default": given} if isinstance(given, str) else given
        if default := named.pop("default", None):
            yield Keys.Tokenizer.CHAT_TEMPLATE, default
        named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in sorted(named.items())}
        yield from ((Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=n), t) for n, t in named.items())
        yield from [(Keys.Tokenizer.CHAT_TEMPLATES, list(named))] if named else []


def _text_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _as_word_piece(token: str, kind: TokenType) -> str:
    """llama.cpp marks the starts of words, where WordPiece marks the other parts."""
    if kind != TokenType.NORMAL:
        return token
    return token[2:] if token.startswith("##") and token[2:] else SPACE + token
