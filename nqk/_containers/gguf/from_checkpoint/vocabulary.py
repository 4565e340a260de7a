"""The tokenizer's keys: every token with its type, and the special ones."""

import json
import re
from typing import Any

from gguf import Keys, TokenType

from nqk._containers.gguf.families.parts import Settings
from nqk._containers.gguf.families.vocabularies import END_MARKS, NEEDED_TO_STRIP
from nqk._containers.gguf.from_checkpoint.chat_templates import template_keys
from nqk._containers.gguf.from_checkpoint.pairs import pair_keys
from nqk._containers.gguf.from_checkpoint.side_files import SideFiles, Values
from nqk._containers.gguf.from_checkpoint.token_lists import (
    BYTES,
    FLAGS,
    SPACE,
    UNMERGED,
    Json,
    TokenList,
    UnmatchedError,
    read_tokens,
    vocabulary_file,
)
from nqk._errors import CheckpointError, some_of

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
LONGEST_TOKEN = 10_000
_CONFIG, _OLDER_LIST = "tokenizer_config.json", "added_tokens.json"
_SENTENCE_CONFIG = "sentence_bert_config.json"
_TOKEN = str, {"content": str, **FLAGS}
_SETTINGS = {
    **{f"{role}?": _TOKEN for role in (*_ROLES, "cls_token")},
    "additional_special_tokens?": [_TOKEN],
    "added_tokens_decoder?": Values(_TOKEN[1]),
    "tokenizer_class?": str,
    "model_input_names?": [str],
    **dict.fromkeys(("add_bos_token?", "add_eos_token?", "add_prefix_space?"), bool),
    **dict.fromkeys(("do_lower_case?", "strip_accents?", "tokenize_chinese_chars?"), bool),
}
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")  # llama.cpp ends a token at a NUL.
_LAST_DEFAULT_ID = 2
"""transformers' configs have ids up to this by default, which say nothing of the tokenizer."""
# llama.cpp's chat parser reads these from the output, in which control tokens do not show.
_SHOWN = {'<|"|>'} | {
    mark
    for word in ("channel", "tool_call", "tool_response")
    for mark in (f"<|{word}>", f"<{word}|>")
}


class Vocabulary:
    """`keys` are GGUF's. `strips` says that llama.cpp should drop spaces after special tokens."""

    def __init__(
        self, files: SideFiles, s: Settings, model_configs: list[Json], *, pools: bool
    ) -> None:
        """`model_configs` may each give the ids of special tokens. A model that `pools` embeds."""
        self._files, self._model_configs, self._size = files, model_configs, s.vocab_size
        self._is_decoder = s.family.is_decoder
        self._generates = self._is_decoder and not pools
        older, config = (
            {name: value for name, value in files.json(n, _SETTINGS).items() if value is not None}
            for n in ("special_tokens_map.json", _CONFIG)
        )
        # The order is transformers'.
        self._config = older | config if "added_tokens_decoder" in config else config | older
        if code := config.get("auto_map"):
            cause = f"names the tokenizer's own code in auto_map ({code!r:.80})"
            advice = "if its files alone give the same tokens, delete auto_map"
            raise files.error(_CONFIG, f"{cause}, which llama.cpp would not run; {advice}")
        self._file = vocabulary_file(files, self._config)
        self._templates = template_keys(files)
        try:
            self._list = read_tokens(files, self._file, self._config, s.family.sentence_pieces)
            self.notes, self.strips = self._list.notes, False
            self.keys = self._describe(self._list)
            if s.labels and not self._is_decoder:
                self.keys |= pair_keys(files, self._list, self._config, s)
        except UnmatchedError as error:
            cause = f"{error}, and nqk knows no tokenizer in llama.cpp that does the same"
            raise files.error(self._file, f"{cause}; {WAY_ROUND}") from None
        except CheckpointError:
            raise
        except (LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise files.damaged(self._file, cause[:300]) from None
        keeps_case = not self._list.keys.get("normalizer.lowercase")
        if pools and keeps_case and files.json(_SENTENCE_CONFIG).get("do_lower_case"):
            cause = "sets do_lower_case, and llama.cpp keeps the case with this tokenizer"
            raise files.error(_SENTENCE_CONFIG, f"{cause}; unset it, and lower the text first")
        del self._list

    def _describe(self, found: TokenList) -> Json:
        texts = {id: text for text, id in found.ids.items()}
        if len(texts) < len(found.ids):
            raise ValueError("two tokens have one id")
        if not all(abs(score) < 1e38 for score in (found.scores or {}).values()):
            raise ValueError("a score is not finite")
        added = self._added(texts)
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
        self._note_stripping([token for id, token in added.items() if id < self._size])
        keys |= {Keys.Tokenizer.LIST: tokens, Keys.Tokenizer.TOKEN_TYPE: list(map(int, kinds))}
        return keys | roles | self._templates

    def _added(self, texts: dict[int, str]) -> dict[int, Json]:
        """Trainers list new tokens in any of three files. `texts` has the other tokens."""
        decoder = self._config.get("added_tokens_decoder", {})
        if not all(re.fullmatch("[0-9]{1,10}", id) for id in decoder):
            raise self._files.damaged(_CONFIG, "an added token's id is not a number")
        listed = {int(id): token for id, token in decoder.items()}
        own = {token["id"]: token for token in self._list.added}
        # A tokenizer.model tells less of its tokens than the settings do, and they may rename one.
        added = own | listed if self._file == "tokenizer.model" else listed | own
        for id, token in added.items():
            name = self._file if token is own.get(id) else _CONFIG
            self._check_token(name, id, text := token["content"])
            if self._file != "tokenizer.model" and texts.get(id, text) != text:
                cause = f"adds {text!r:.80} as token {id}, which is {texts[id]!r:.80}"
                raise self._files.error(
                    name,
                    f"{cause} in the vocabulary of {self._file}; use the files of one save",
                )
        for id, text in texts.items():
            self._check_token(self._file, id, text)
        if "added_tokens_decoder" in self._config:  # Then transformers reads no older list.
            return added
        named = [*map(self._config.get, _ROLES), *self._config.get("additional_special_tokens", ())]
        special, stray = {*map(_text_of, named)}, []
        known = texts | {id: token["content"] for id, token in added.items()}
        taken = {*known.values()}
        for text, id in self._files.json(_OLDER_LIST, Values(int)).items():
            self._check_token(_OLDER_LIST, abs(id), text)
            is_free = 0 <= id < self._size and id not in known and text not in taken
            if is_free or known.get(id) == text:
                added.setdefault(id, {"content": text, "special": text in special})
            else:
                stray.append(repr(text))
        if stray:
            self.notes.append(
                f"Left out of {_OLDER_LIST}, as the model has no such tokens: {some_of(stray)}."
            )
        return added

    def _check_token(self, name: str, id: int, text: str) -> None:
        if id < 0:
            raise self._files.damaged(name, f"{text!r:.80} has the id {id}")
        if len(text) > LONGEST_TOKEN:
            cause = f"is over the limit of {LONGEST_TOKEN:,} characters"
            raise self._files.error(name, f"has a token, {id}, that {cause}; shorten it")
        if odd := _UNWRITABLE.search(text):
            what = "a NUL" if odd[0] == "\0" else "half of a surrogate pair"
            cause = (
                f"has {what} in token {id}, {text!r:.80}, which llama.cpp cannot read; respell it"
            )
            raise self._files.error(name, cause)

    def _check_fit(self, texts: dict[int, str], added: dict[int, Json]) -> None:
        """Refuses what looks like another model's tokenizer."""
        rows = f"the embedding has {self._size:,} rows"
        beyond = {id: text for id, text in texts.items() if id >= self._size}
        if plain := [repr(t) for id, t in beyond.items() if not added.get(id, {}).get("special")]:
            cause = f"{rows}, and none for the tokenizer's {some_of(plain)}"
            raise self._foreign(cause, "resize the embedding")
        # Padding takes up to 3% of real models' rows.
        if self._size - len(texts) > max(self._size // 10, 256):
            cause = f"it has only {len(texts):,} tokens, and {rows}"
            raise self._foreign(cause, "add a token for each row")
        if (end := _text_of(self._config.get("eos_token"))) and end not in texts.values():
            cause = f"the eos_token of {_CONFIG}, {end!r:.80}, is not in its vocabulary"
            raise self._foreign(cause, "load it in transformers, which adds that, and save it")
        ends = [id for id in self._configured("eos_token") if id in texts]
        is_marked = {*ends} & {*added, *self._named().values()}
        if self._generates and end and ends and min(ends) > _LAST_DEFAULT_ID and not is_marked:
            cause = f"the model's eos_token_id, {ends[0]}, is its ordinary token {texts[ends[0]]!r}"
            raise self._foreign(cause, f"set eos_token_id to {self._ids.get(end)}")
        if beyond:
            listed = some_of([*beyond.values()])
            self.notes.append(f"Left out, as special tokens that have no embedding: {listed}.")

    def _foreign(self, cause: str, remedy: str) -> CheckpointError:
        advice = f"use the model's own tokenizer, or {remedy}"
        return self._files.error(self._file, f"does not fit the model: {cause}; {advice}")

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
            text = text.lower() if self._list.keys["normalizer.lowercase"] else text
            return text, TokenType.NORMAL if text.isalnum() else TokenType.USER_DEFINED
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
        template = self._templates.get(Keys.Tokenizer.CHAT_TEMPLATE, "")
        start = _text_of(self._config.get("bos_token"))
        if not before and "bos_token" in named and self._asks_for_bos(template, start):
            before = [named["bos_token"]]
        ends = [named["eos_token"]] if "eos_token" in named else []
        ends = ends + after[-1:] if self._generates else after + ends
        if self._generates and after:  # After a prompt, it would make llama.cpp's tools abort.
            after = []
            self.notes.append(
                "The tokenizer puts an end token after every text, as for training. The file adds"
                " none, so that the model continues a prompt."
            )
        if len(before) > 1 or len(after) > 1:
            raise UnmatchedError(f"puts the ids {before} before a text and {after} after it")
        if outside := [id for id in before + ends if not 0 <= id < self._size]:
            cause = f"it puts the id {outside[0]} around a text, and the embedding has no such row"
            raise self._foreign(cause, "mend its post_processor")
        ends = [*dict.fromkeys(ends + self._configured("eos_token") * self._is_decoder)]
        if "bos_token" in template and not before and "bos_token" not in named:
            # llama.cpp always gives the template a BOS token, even where transformers has none.
            setting = f"{{% set bos_token = {json.dumps(start or '', ensure_ascii=False)} %}}"
            self._templates[Keys.Tokenizer.CHAT_TEMPLATE] = setting + template
        if not ends or not (self._is_decoder or after):
            raise UnmatchedError("has no token to end a text with")
        if self._list.keys["model"] == "bert" and not (self._is_decoder or before):
            raise UnmatchedError("is WordPiece with no token to start a text with")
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

    def _asks_for_bos(self, template: str, start: str) -> bool:
        """Whether add_bos_token counts, where tokenizer.json itself adds no BOS.

        DeepSeek-R1-Distill gets its BOS so from transformers 4, whose Llama and Gemma classes obey
        the setting. llama.cpp adds it to chats too, so a chat template must write it as well.
        """
        obeys = self._config.get("tokenizer_class", "").startswith(("Llama", "CodeLlama", "Gemma"))
        chats_agree = not template or "bos_token" in template or start in template
        counts = self._file != "tokenizer.json" or (obeys and chats_agree)
        return bool(self._config.get("add_bos_token") and counts)

    def _note_stripping(self, added: list[Json]) -> None:
        """llama.cpp can strip only as Phi-3 does: after every special token but three."""
        strips = any(token.get("rstrip") for token in added)
        self.strips = strips and self._ids.keys() >= NEEDED_TO_STRIP
        if odd := [token["content"] for token in added if self._spaces_differ(token)]:
            self.notes.append(
                f"The tokenizer treats the spaces around {some_of(odd)} in a way that llama.cpp"
                " does not."
            )

    def _spaces_differ(self, token: Json) -> bool:
        if self._list.keys.get("remove_extra_whitespaces"):  # Then neither keeps such a space.
            return bool(token.get("single_word"))
        is_stripped = self.strips and token["content"] not in NEEDED_TO_STRIP - {"</s>"}
        is_odd = token.get("lstrip") or token.get("single_word")
        return bool(is_odd or is_stripped != bool(token.get("rstrip")))


def _text_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _as_word_piece(token: str, kind: TokenType) -> str:
    """llama.cpp marks the starts of words, where WordPiece marks the other parts."""
    if kind != TokenType.NORMAL:
        return token
    return token[2:] if token.startswith("##") and token[2:] else SPACE + token
