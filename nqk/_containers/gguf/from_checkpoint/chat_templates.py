"""Finds a checkpoint's chat templates, checks that each is whole, and gives GGUF's keys."""

import re
from collections.abc import Iterator
from typing import Any

from gguf import Keys

from nqk._containers.gguf.from_checkpoint.side_files import SideFiles, Values

LONGEST_TEMPLATES = 500_000
"""In characters, for all of a model's together. The longest known has 156,000."""

_FILE, _FOLDER = "chat_template.jinja", "additional_chat_templates/"
_SETTING = {"chat_template?": (str, Values(str), [{"name": str, "template": str}])}
# transformers' own tag parses as Jinja's `with` does.
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")
# llama.cpp's Jinja lacks these, and its programs abort at one.
_OTHER_TAGS = "with", "include", "import", "from", "extends", "block", "print", "autoescape"
_BUILT_IN = re.compile(r"[\w.-]+")  # Such as chatml, which llama.cpp has under that name.


def template_keys(files: SideFiles) -> dict[str, Any]:
    named, length = {}, 0
    for file, name, text in _templates(files):
        if (length := length + len(text)) > LONGEST_TEMPLATES:
            limit = f"{LONGEST_TEMPLATES:,} characters"
            raise files.error(
                file, f"takes the chat templates over the limit of {limit}; shorten them"
            )
        if fault := template_fault(text, is_default=name == "default"):
            raise files.error(
                file, f"has a chat template that is cut off or damaged: {fault}; mend it"
            )
        named[re.sub(r"[^A-Za-z0-9]", "_", name)] = text
    keys = {Keys.Tokenizer.CHAT_TEMPLATE: named.pop("default")} if "default" in named else {}
    keys |= {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=n): named[n] for n in sorted(named)}
    return keys | ({Keys.Tokenizer.CHAT_TEMPLATES: sorted(named)} if named else {})


def _templates(files: SideFiles) -> Iterator[tuple[str, str, str]]:
    """Yields each template's file, name and text. Jinja files win, as in transformers."""
    own = {"default": _FILE} if files.has(_FILE) else {}
    for file in files.folder.entries(_FOLDER) if _FOLDER in files.folder.entries() else ():
        if match := re.fullmatch(rf"{_FOLDER}([^.].*)\.jinja", file):
            own[match[1]] = file
    yield from ((file, name, files.text(file)) for name, file in own.items())
    for file in () if own else ("tokenizer_config.json", "chat_template.json"):
        if given := files.json(file, _SETTING).get("chat_template"):
            if isinstance(given, list):
                given = {entry["name"]: entry["template"] for entry in given}
            named = {"default": given} if isinstance(given, str) else given
            yield from ((file, name, text) for name, text in named.items())
            return


def template_fault(text: str, *, is_default: bool) -> str | None:
    """Why the template is unusable, or None. The template is parsed, and never run."""
    import jinja2

    if odd := re.search("[\0\ud800-\udfff]", text):
        return f"it holds the character {odd[0]!r}"
    try:
        parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        parser.parse(_GENERATION.sub(r"\1with", text))
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message!s:.200}"
    except (RecursionError, ValueError):
        return "it nests too deeply, or has a number too long, for Jinja to parse"
    last = ""
    for line, kind, piece in parser.lex(text):
        if kind == "whitespace" and not piece.isascii():
            return f"line {line}: llama.cpp cannot read the space {piece!r:.20} in a tag"
        if is_default and (kind == "raw_begin" or (last == "block_begin" and piece in _OTHER_TAGS)):
            return f"line {line}: llama.cpp has no {piece.strip('{%+- }')!r} tag"
        last = last if kind == "whitespace" else kind
    if not text.strip():
        return "it is empty"
    if text.rstrip().endswith(("{", "{#", "{#-")):
        return "it ends at the start of a tag"
    is_whole = _BUILT_IN.fullmatch(text.strip()) or ("{" in text and "messages" in text)
    return "it never reads the messages" if is_default and not is_whole else None
