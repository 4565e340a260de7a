"""Reads a checkpoint's tokens and merges, and finds the tokenizer in llama.cpp that matches."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

from nqk._containers.gguf.families.vocabularies import GPT2, RULES, rules_for
from nqk._containers.gguf.from_checkpoint.side_files import SideFiles, Values, check_shape
from nqk._errors import FETCH_AGAIN, CheckpointError

SPACE = "\u2581"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
UNMERGED = -1e9
"""The score of a token that no merge gives."""

Json = dict[str, Any]

_TO_SPACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_ONE_SPACE = [
    {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": c} for c in (" ", SPACE)
]
_TOKENS_SAMPLED, _LONGEST_SAMPLED = 2000, 64
_DEEPEST_STEPS = 16

FLAGS = dict.fromkeys(("special?", "normalized?", "lstrip?", "rstrip?", "single_word?"), bool)
_FILE = {
    "added_tokens?": [{"id": int, "content": str, **FLAGS}],
    "model": {
        "vocab": (Values(int), [list]),
        "merges?": list,
        "unk_id?": int,
        **dict.fromkeys(("type?", "unk_token?", "end_of_word_suffix?"), str),
        "continuing_subword_prefix?": str,
        **dict.fromkeys(("byte_fallback?", "ignore_merges?"), bool),
    },
}
_STEP = {
    "type": str,
    "pattern?": Values(str),
    **{f"{texts}?": [Values({"id": str})] for texts in ("single", "pair")},
    "special_tokens?": Values({"ids": [int]}),
    **dict.fromkeys(("behavior?", "prepend_scheme?", "replacement?"), str),
    **dict.fromkeys(("add_prefix_space?", "individual_digits?", "invert?", "split?"), bool),
    **dict.fromkeys(("use_regex?", "lowercase?", "strip_accents?", "clean_text?"), bool),
    "handle_chinese_chars?": bool,
}


class UnmatchedError(Exception):
    """No tokenizer of llama.cpp does this. The message follows the file's name."""


@dataclass
class TokenList:
    ids: dict[str, int]
    keys: Json
    """GGUF's, without their prefix."""
    scores: dict[str, float] | None = None
    added: list[Json] = field(default_factory=list)
    """As tokenizer.json lists them."""
    unknown: str | None = None
    before: list[int] = field(default_factory=list)
    """The ids that are put before every text. `after` is alike."""
    after: list[int] = field(default_factory=list)
    processors: list[Json] = field(default_factory=list)
    """The steps of tokenizer.json's post_processor."""
    notes: list[str] = field(default_factory=list)


def vocabulary_file(files: SideFiles, config: Json) -> str:
    """The file that transformers would take. `config` is tokenizer_config.json."""
    kind = str(config.get("tokenizer_class")).removesuffix("Fast")
    names = ["tokenizer.json", "tokenizer.model"]
    names += ["vocab.txt"] * (kind in ("BertTokenizer", "None"))
    names += ["vocab.json"] * (kind in ("GPT2Tokenizer", "Qwen2Tokenizer"))
    for name in filter(files.has, names):
        return name
    raise CheckpointError(
        f"{files.folder.describe()} has no tokenizer.json, and a GGUF file holds its tokenizer; "
        "save the model's own there"
    )


def read_tokens(files: SideFiles, name: str, config: Json, sentence_pieces: str) -> TokenList:
    """Raises ValueError or LookupError if the file is damaged."""
    if name == "tokenizer.json":
        return _from_json(files.json(name, _FILE), sentence_pieces)
    if name == "tokenizer.model":
        return _from_sentencepiece(files.data(name), config)
    if name == "vocab.txt":
        return _from_word_list(files.text(name), config)
    if config.get("add_prefix_space"):
        raise UnmatchedError("puts a space before the text")
    lines = files.text("merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    model = {"vocab": files.json(name, Values(int)), "merges": merges}
    try:
        _check_merges(model, most_unmerged=0.01)
    except ValueError as error:
        raise files.error(
            "merges.txt", f"is cut off, or is not {name}'s: {error}; {FETCH_AGAIN}"
        ) from None
    rule = "qwen2" if "Qwen" in config["tokenizer_class"] else "gpt-2"
    return TokenList(model["vocab"], {"model": "gpt2", "pre": rule, "merges": merges})


def _from_sentencepiece(data: bytes, config: Json) -> TokenList:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        raise ValueError("SentencePiece cannot read it") from None
    if not (model.HasField("trainer_spec") and model.HasField("normalizer_spec")):
        raise ValueError("it ends before its settings")
    spec, cleaning, kinds = model.trainer_spec, model.normalizer_spec, ModelProto.SentencePiece
    changes_text = cleaning.precompiled_charsmap or cleaning.remove_extra_whitespaces
    if spec.model_type != spec.BPE or changes_text:
        raise UnmatchedError("is not plain BPE, and has no tokenizer.json beside it")
    _check_bytes(ids := {entry.piece: id for id, entry in enumerate(model.pieces)})
    if len(ids) < len(model.pieces):
        raise ValueError("it lists a token twice")
    has_prefix = cleaning.add_dummy_prefix and config.get("add_prefix_space", True)
    scores = {entry.piece: entry.score for entry in model.pieces}
    found = TokenList(ids, {"model": "llama", "add_space_prefix": bool(has_prefix)}, scores)
    found.unknown = model.pieces[spec.unk_id].piece
    found.added = [
        {"id": id, "content": entry.piece, "special": entry.type == kinds.CONTROL}
        for id, entry in enumerate(model.pieces)
        if entry.type in (kinds.CONTROL, kinds.USER_DEFINED)
    ]
    found.before = [spec.bos_id] * (config.get("add_bos_token", True) and spec.bos_id >= 0)
    found.after = [spec.eos_id] * (config.get("add_eos_token", False) and spec.eos_id >= 0)
    return found


def _from_word_list(text: str, config: Json) -> TokenList:
    ids = {word: id for id, word in enumerate(text.removesuffix("\n").split("\n"))}
    normalizer = {"type": "BertNormalizer", "lowercase": config.get("do_lower_case", True)}
    normalizer["strip_accents"] = config.get("strip_accents")
    normalizer["handle_chinese_chars"] = config.get("tokenize_chinese_chars", True)
    found = _word_pieces({"vocab": ids}, [normalizer], [{"type": "BertPreTokenizer"}])
    special = (word for word in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if word in ids)
    found.added = [{"id": ids[word], "content": word, "special": True} for word in special]
    found.before, found.unknown, found.after = [ids["[CLS]"]], "[UNK]", [ids["[SEP]"]]
    found.processors = [{"type": "BertProcessing"}]
    return found


def _steps(step: Any, place: str, depth: int = 0) -> Iterator[Json]:
    if depth > _DEEPEST_STEPS:
        raise ValueError(f"its steps nest deeper than the limit of {_DEEPEST_STEPS}")
    if step is None and not depth:
        return
    check_shape(step, _STEP, place)
    if step["type"] != "Sequence":
        yield {name: value for name, value in step.items() if value is not None}
        return
    lists = {"nor": "normalizers", "pre": "pretokenizers", "pos": "processors"}
    check_shape(step, {(name := lists[place[:3]]): list}, place)
    for number, inner in enumerate(step[name]):
        yield from _steps(inner, f"{place}.{name}[{number}]", depth + 1)


def _from_json(content: Json, sentence_pieces: str) -> TokenList:
    model = content["model"]
    normalizers, splitters, processors = (
        [*_steps(content.get(name), name)]
        for name in ("normalizer", "pre_tokenizer", "post_processor")
    )
    # Old files do not name the model's type.
    kind = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    if (named := model.get("type") or kind) not in ("BPE", "Unigram", "WordPiece"):
        raise UnmatchedError(f"is a {named!r:.80} model")
    shapes = {"BPE": {"vocab": dict, "merges": list}, "Unigram": {"vocab": list, "unk_id": int}}
    check_shape(model, shapes.get(kind := named, {"vocab": dict}), "model")
    if kind == "BPE":
        _check_merges(model, most_unmerged=0.5)  # Some vocabularies were extended without merges.
    if kind == "WordPiece":
        found = _word_pieces(model, normalizers, splitters)
    elif kind == "Unigram":
        found = _unigrams(model, normalizers, splitters)
    elif affix := model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise UnmatchedError(f"marks parts of words with {affix!r}")
    elif any(step["type"] == "ByteLevel" for step in splitters):
        found = _byte_pairs(model, normalizers, splitters)
    else:
        found = _sentence_pieces(model, normalizers, splitters, sentence_pieces)
    found.added, found.processors = content.get("added_tokens") or [], processors
    found.unknown = found.unknown or model.get("unk_token")
    for step in processors:
        if step["type"] == "TemplateProcessing":
            side = found.before
            for item in step["single"]:
                if "Sequence" in item:
                    side = found.after
                else:
                    side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
        elif step["type"] != "ByteLevel":
            found.before, found.after = [step["cls"][1]], [step["sep"][1]]
    check_shape(found.before + found.after, [int], "post_processor's ids")
    return found


def _refuse_steps(steps: list[Json]) -> None:
    for step in steps:
        raise UnmatchedError(f"has the step {step!r:.300}")


def _pairs(model: Json) -> Iterator[tuple[str, str]]:
    for merge in model["merges"]:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        yield left, right


def _check_merges(model: Json, most_unmerged: float) -> None:
    """`most_unmerged` is the share of the tokens that may be of no merge."""
    ids, made = model["vocab"], set(BYTES)
    for merge in model["merges"]:
        match merge.split(" ") if isinstance(merge, str) else merge:
            case [str(left), str(right)] if left in ids and right in ids and left + right in ids:
                made.add(left + right)
            case _:
                raise ValueError(f"the merge {merge!r:.80} does not join two tokens into a third")
    # Special tokens are of no merge, and begin with a bracket.
    unmerged = sum(token[1:] != "" and token[0] not in "<[" for token in ids.keys() - made)
    if unmerged > most_unmerged * len(ids):
        raise ValueError(f"no merge gives {unmerged:,} of the {len(ids):,} tokens")


def _merges(model: Json) -> list[str]:
    if any(" " in left + right for left, right in _pairs(model)):
        raise UnmatchedError("has a merge with a space in it")
    return [" ".join(pair) for pair in _pairs(model)]


def _patterns(splitters: list[Json]) -> Iterator[str]:
    for step in splitters:
        kind, behaviour = step["type"], (step.get("behavior"), step.get("invert", False))
        keeps_matches = behaviour in (("Isolated", False), ("Isolated", True), ("Removed", True))
        if kind == "ByteLevel" and not step.get("add_prefix_space") and step is splitters[-1]:
            yield from [GPT2] if step.get("use_regex", True) else []
        elif kind == "Digits":
            yield r"\p{N}" if step["individual_digits"] else r"\p{N}+"
        elif kind == "Split" and "Regex" in step["pattern"] and keeps_matches:
            yield step["pattern"]["Regex"]
        else:
            _refuse_steps([step])


def _byte_pairs(model: Json, normalizers: list[Json], splitters: list[Json]) -> TokenList:
    _refuse_steps([step for step in normalizers if step["type"] != "NFC"])
    if not (names := rules_for(patterns := [*_patterns(splitters)])):
        raise UnmatchedError(f"splits text by the patterns {' then '.join(patterns) or 'none'}")
    whole_words = bool(model.get("ignore_merges"))
    name = min(names, key=lambda name: RULES[name].whole_words != whole_words)
    if RULES[name].whole_words != whole_words and (word := _unreached_word(model)):
        raise UnmatchedError(f"sets ignore_merges to {whole_words}, which matters for {word!r}")
    found = TokenList(model["vocab"], {"model": "gpt2", "pre": name, "merges": _merges(model)})
    if any("{Lu}" in pattern for pattern in patterns):
        found.notes.append(
            "llama.cpp knows the case of ASCII letters only, so a word in capitals with an accented"
            " letter may get other tokens. Use a current llama.cpp: in older ones, such as b9222,"
            " half or more of Hindi and Thai words do too."
        )
    if normalizers:
        found.notes.append(
            "The tokenizer composes accents (NFC) and llama.cpp does not, so give it composed text."
        )
    return found


def _unreached_word(model: Json) -> str | None:
    """A token that is the end of a merge, but that merging its own letters does not give."""
    ranks = {pair: rank for rank, pair in reversed([*enumerate(_pairs(model))])}
    for word in (word for word in model["vocab"] if word.isalpha() and not word[_LONGEST_SAMPLED:]):
        pieces = list(word)
        while options := [(ranks[p], n) for n, p in enumerate(pairwise(pieces)) if p in ranks]:
            _, n = min(options)
            pieces[n : n + 2] = [pieces[n] + pieces[n + 1]]
        if pieces[1:]:
            return str(word)
    return None


def _check_bytes(ids: dict[str, int]) -> None:
    """llama.cpp stops at a character for which it finds neither a token nor bytes."""
    for byte, token in enumerate(BYTES):
        if token not in ids and not (byte < 0x80 and chr(byte) in ids):
            raise UnmatchedError(f"is SentencePiece's BPE without the byte token {token}")


def _metaspace_prefix(step: Json) -> bool:
    return bool(step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True))


def _sentence_pieces(
    model: Json, normalizers: list[Json], splitters: list[Json], kind: str
) -> TokenList:
    ids, has_prefix, marks_spaces = model["vocab"], False, False
    for step in (*normalizers, *splitters):
        if step == _TO_SPACE:
            marks_spaces = True
        elif step == {"type": "Prepend", "prepend": SPACE}:
            has_prefix = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE:
            marks_spaces, has_prefix = True, has_prefix or _metaspace_prefix(step)
            if step.get("split", True) and any(SPACE in right for _, right in _pairs(model)):
                _refuse_steps([step])
        elif not (marks_spaces and step.get("pattern") == {"String": " "}):  # No space is left.
            _refuse_steps([step])
    if not (marks_spaces and model.get("byte_fallback")) or model.get("ignore_merges"):
        raise UnmatchedError("is BPE, but neither of bytes nor as SentencePiece does it")
    _check_bytes(ids)
    # llama.cpp merges the pair whose result has the best score.
    scores: dict[str, float] = {}
    for left, right in _pairs(model):
        scores.setdefault(left + right, -float(len(scores)))
    found = TokenList(ids, {"model": "llama", "add_space_prefix": has_prefix}, scores)
    if kind != "llama" and not has_prefix:
        found.keys |= {"model": kind, "merges": _merges(model)}
    elif _has_unlisted_pairs(model, {*islice(scores, _TOKENS_SAMPLED)}):
        found.notes.append(
            "llama.cpp joins any two pieces that spell a token, and this tokenizer only some,"
            " so a few words may get other tokens."
        )
    return found


def _has_unlisted_pairs(model: Json, words: set[str]) -> bool:
    ids, words = model["vocab"], {word for word in words if not word[_LONGEST_SAMPLED:]}
    possible = sum(w[:n] in ids and w[n:] in ids for w in words for n in range(1, len(w)))
    return possible > sum(left + right in words for left, right in _pairs(model))


def _word_pieces(model: Json, normalizers: list[Json], splitters: list[Json]) -> TokenList:
    steps = [*normalizers, *splitters]
    if [step["type"] for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
        raise UnmatchedError(f"is WordPiece with the steps {[step['type'] for step in steps]}")
    for name in ("handle_chinese_chars", "clean_text"):
        if steps[0].get(name) is False:
            raise UnmatchedError(f"is WordPiece with {name} turned off")
    if (prefix := model.get("continuing_subword_prefix", "##")) != "##":
        raise UnmatchedError(f"marks parts of words with {prefix!r}")
    lowers, strips = steps[0].get("lowercase", True), steps[0].get("strip_accents")
    keys = {"model": "bert", "normalizer.lowercase": lowers}
    keys["normalizer.strip_accents"] = lowers if strips is None else strips
    found = TokenList(model["vocab"], keys)
    if not (lowers and keys["normalizer.strip_accents"]):
        found.notes.append(
            "The tokenizer keeps case or accents. Use a current llama.cpp: older ones, such as"
            " b9222, drop both."
        )
    return found


def _unigrams(model: Json, normalizers: list[Json], splitters: list[Json]) -> TokenList:
    keys: Json = {"model": "t5", "remove_extra_whitespaces": False}
    for step in (*normalizers, *splitters):
        if step["type"] == "Precompiled":
            keys["precompiled_charsmap"] = table = base64.b64decode(step["precompiled_charsmap"])
            if int.from_bytes(table[:4], "little") + 4 >= len(table):
                raise ValueError("its precompiled_charsmap is cut off")
        elif step["type"] in ("WhitespaceSplit", "Strip") or step in _ONE_SPACE:
            keys["remove_extra_whitespaces"] = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE:
            keys["add_space_prefix"] = _metaspace_prefix(step)
        else:
            _refuse_steps([step])
    if {"type": "WhitespaceSplit"} in splitters and "precompiled_charsmap" not in keys:
        raise UnmatchedError("splits at line ends, with no Precompiled step that makes them spaces")
    check_shape([piece for piece, _ in model["vocab"]], [str], "model.vocab's tokens")
    check_shape([score for _, score in model["vocab"]], [(float, int)], "model.vocab's scores")
    scores = {piece: float(score) for piece, score in model["vocab"]}
    if "add_space_prefix" not in keys or model.get("byte_fallback"):
        raise UnmatchedError("is a unigram model that falls back to bytes, or marks no spaces")
    ids = {piece: id for id, (piece, _) in enumerate(model["vocab"])}
    return TokenList(ids, keys, scores, unknown=model["vocab"][model["unk_id"]][0])
