"""The files that a model's loaders and its card need, besides its weights."""

import ast
import html
import posixpath
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from nqk._containers.safetensors import names
from nqk._containers.safetensors.names import base_of
from nqk._errors import FETCH_AGAIN, CheckpointError, limit_error
from nqk._model.folders import Folder, is_within_folder
from nqk._model.reading import read_bytes, read_json

_LARGEST_CODE, _LARGEST_CARD = 1_000_000, 20_000_000  # bytes
_MOST_CODE_FILES, _LONGEST_PATH = 1000, 1024
_USUAL_PART = re.compile(r"\d_[A-Z]\w+/|\w*tokenizer/")
_NAMES_CODE = re.compile(r"((tokenizer|\w*processor)_)?config\.json")
_DATA_OF_CODE = re.compile(
    r"(?!(?i:.*(\btrain|secret|credential|password|(api|hf|access|auth).?(key|token)\b)))"
    r"\w[\w./-]{0,200}\.(json|txt|model|tiktoken|jinja|np[yz]|cuh?|cpp|h)"
)
_NOT_SHOWN = re.compile(r"(?ms)<!--.*?(?:-->|\Z)|^```.*?(?:^```|\Z)")
_PICTURE = re.compile(
    r"""(?ix) (?: !\[ (?:[^][]|\[[^][]{0,99}\]){0,999} \]\( | \b(?:src|srcset|poster)[ ]?= | \]:
    | \b(?:url|thumbnail|src): ) [ ]{0,9} ["'<]?
    ( [^]["'<>\n:=]{1,300}? \.(?:png|jpe?g|gif|svg|webp|avif|bmp|mp4|webm) ) (?![\w.])"""
)


def model_folders(folder: Folder, parts: Iterable[str]) -> set[str]:
    """The folders that loaders open: top, components, sentence modules, adapters, tokenizers."""
    found = {"", *parts, *_json(folder, names.PIPELINE_INDEX, dict)}
    modules = _json(folder, names.SENTENCE_MODULES, list)
    found |= {str(module.get("path", "")) for module in modules if isinstance(module, dict)}
    found = {name for name in map(_within, found) if name is not None}
    for inner in list(found):
        routes = _json(folder, posixpath.join(inner, "router_config.json"), dict).get("types")
        if isinstance(routes, dict):
            found |= {_within(inner, route) or "" for route in routes}
    for inner in (name for name in folder.entries() if names.may_be_part(name)):
        is_component = folder.has(names.PIPELINE_INDEX) and any(
            folder.has(inner + config) for config in (names.CONFIG, "scheduler_config.json")
        )
        if is_component or folder.has(inner + names.ADAPTER_CONFIG) or _USUAL_PART.fullmatch(inner):
            found.add(inner)
    return {posixpath.join(inner, "") for inner in found}


def code_files(folder: Folder, found: Collection[str]) -> set[str]:
    """The code that the configs among `found` name, all that it imports, and the data it names."""
    waiting = {name for name in found if names.USUAL_CODE.fullmatch(base_of(name))}
    waiting -= {name for name in waiting if "processing" in name}  # It may be a trainer's.
    waiting |= {"custom_generate/generate.py"}
    for name in found:
        for module in _modules_named_by(folder, name):
            waiting |= set(_paths_of(posixpath.dirname(name), module))
    needed: set[str] = set()
    while waiting:
        name = waiting.pop()
        if name in needed or not folder.has(name):
            continue
        needed.add(name)
        if len(needed) > _MOST_CODE_FILES:
            raise limit_error(
                f"{folder.describe()}: its code has over {_MOST_CODE_FILES:,} files, the limit"
            )
        if name.endswith(".py") and not folder.stray_link(name):
            waiting.update(_used_by(folder, name))
    return needed


def pictures(folder: Folder) -> set[str]:
    """The images in the model's folder that its card shows."""
    if not folder.has(names.CARD) or folder.stray_link(names.CARD, may_leave=False):
        return set()
    text = read_bytes(folder.fetch(names.CARD), _LARGEST_CARD).decode(errors="replace")
    shown = (unquote(html.unescape(path)) for path in _PICTURE.findall(_NOT_SHOWN.sub("", text)))
    return {name for name in map(_within, shown) if name and folder.has(name)}


def _within(*parts: str) -> str | None:
    """The path in its plain spelling, or None if it leaves the folder."""
    name = posixpath.normpath(posixpath.join(*parts))
    is_within = len(name) <= _LONGEST_PATH and is_within_folder(name)
    return ("" if name == "." else name) if is_within else None


def _json(folder: Folder, name: str, kind: type) -> Any:
    value = read_json(folder.fetch(name)) if folder.has(name) else None
    return value if isinstance(value, kind) else kind()


def _modules_named_by(folder: Folder, name: str) -> Iterator[str]:
    if name == names.PIPELINE_INDEX:  # Each entry is a module and a class.
        for part, entry in _json(folder, name, dict).items():
            for module in list(_strings(entry))[:1]:
                yield from (module, f"{part}.{module}")
        return
    if name == names.SENTENCE_MODULES:
        classes = _strings(_json(folder, name, list), "type")
    elif _NAMES_CODE.fullmatch(base_of(name)) and _has_code(folder, name):
        classes = _strings(_json(folder, name, dict), "auto_map", "impl")
    else:
        return
    yield from (spelled.rpartition("--")[2].rpartition(".")[0] for spelled in classes)


def _has_code(folder: Folder, config: str) -> bool:
    """Without any, the config need not be fetched."""
    return any(
        n.endswith((".py", "/")) for n in folder.entries(config.removesuffix(base_of(config)))
    )


def _strings(value: Any, *keys: str) -> Iterator[str]:
    """Yields the strings under one of the `keys`, at any depth. With no key, yields all."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _strings(inner, *(() if key in keys else keys))
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner, *keys)
    elif isinstance(value, str) and not keys:
        yield value


def _paths_of(base: str, module: str) -> Iterator[str]:
    """The files that importing the module from the folder `base` could run."""
    for part in filter(None, module.split(".")[:32]):
        base = posixpath.join(base, part)
        yield from filter(None, (_within(f"{base}.py"), _within(base, "__init__.py")))


def _used_by(folder: Folder, name: str) -> Iterator[str]:
    code, here = read_bytes(folder.fetch(name), _LARGEST_CODE), posixpath.dirname(name)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise CheckpointError(
            f"{folder.describe(name)} is the model's code, and is not valid Python: {error}; mend"
            f" it, or {FETCH_AGAIN}"
        ) from None
    tree.body = [statement for statement in tree.body if not _is_main_block(statement)]
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    yield from (*_paths_of(here, alias.name), *_paths_of("", alias.name))
            case ast.ImportFrom(module=module, names=aliases, level=level):
                bases = [posixpath.join(here, *[".."] * (level - 1))] if level else [here, ""]
                for base, alias in ((base, alias) for base in bases for alias in aliases):
                    yield from _paths_of(base, f"{module or ''}.{alias.name}")
                    yield from _paths_of(base, "__init__") if level else ()
            case ast.Constant(value=str(text)) if len(text) < 256:
                if _DATA_OF_CODE.fullmatch(text) or names.is_weights(text):
                    yield _within(here, text) or ""


def _is_main_block(statement: ast.stmt) -> bool:
    """A loader never runs it."""
    match statement:
        case ast.If(test=ast.Compare(ast.Name("__name__"), [ast.Eq()]), orelse=[]):
            return True
    return False
