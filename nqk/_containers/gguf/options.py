"""The options of a GGUF output. Most are llama-quantize's."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nqk._containers.gguf.edits import Override
from nqk._containers.gguf.type_rules import Rule, compiled, read_rules, split_rule
from nqk._errors import OptionError, keyword, whole_number
from nqk._model.options import Options, as_names, as_path, as_size, option
from nqk._model.request import Request

CHECKOUT_VARIABLE = "NQK_LLAMA_CPP"
CONVERTER_SCRIPT = "convert_hf_to_gguf.py"
GET_A_CHECKOUT = "`git clone https://github.com/ggml-org/llama.cpp`"


def _override(text: str) -> tuple[str, Override]:
    key, _, rest = text.partition("=")
    kind, colon, value = rest.partition(":")
    truths = {"true": True, "false": False}
    parsers: dict[str, Any] = {"int": int, "float": float, "bool": truths.__getitem__, "str": str}
    try:
        return key, parsers[kind if colon else ""](value)
    except (KeyError, ValueError):
        raise ValueError(
            f"{text!r} is not KEY=TYPE:VALUE, such as general.name=str:Mine or a.b=bool:true"
        ) from None


def _as_pairs(value: Any, name: str) -> tuple[Any, ...]:
    if isinstance(value, str):
        raise OptionError(f"{keyword(name)} must be a mapping, not the text {value!r}")
    return tuple(value.items() if isinstance(value, Mapping) else value)


def _as_list(value: Any, name: str) -> tuple[str, ...]:
    return tuple(item.strip() for text in as_names(value, name) for item in text.split(","))


def _layer_numbers(text: str) -> list[int]:
    for number in (numbers := [number.strip() for number in text.split(",")]):
        if not number.isdecimal():
            raise ValueError(f"{number!r} is not a whole number of 0 or more")
    return list(map(int, numbers))


def _as_layers(value: Any, name: str) -> tuple[int, ...]:
    return tuple(sorted({whole_number(layer, name) for layer in value}))


def _entries(which: str) -> Any:
    help = f"use {which} the matrix's entries with this in their name"
    return option((), help, "TEXT", convert=as_names, repeats=True)


@dataclass(frozen=True, kw_only=True)
class GgufOptions(Options):
    title = "GGUF"

    types: tuple[str, ...] = option(
        (), "for a chosen size: only these, as q4_k,q6_k", "LIST", convert=_as_list, repeats=True
    )
    pure: bool = option(False, "give every matrix the format's main type")
    imatrix: Path | None = option(
        None, "an importance matrix from llama-imatrix", "FILE", convert=as_path
    )
    tensor_types: tuple[Rule | Path, ...] = option(
        (),
        "the type of the tensors that match, as in attn_v=q8_0",
        "REGEX=TYPE",
        convert=_as_pairs,
        parse=split_rule,
        repeats=True,
    )
    tensor_type_file: Path | None = option(
        None,
        "a file of such rules",
        "FILE",
        convert=as_path,
        parse=Path,
        repeats=True,
        joins="tensor_types",
    )
    token_embedding_type: str | None = option(None, "the token embedding's type", "TYPE")
    output_tensor_type: str | None = option(None, "the output head's type", "TYPE")
    allow_requantize: bool = option(False, "take tensors that are quantized already")
    leave_output_tensor: bool = option(False, "copy the output head as it is")
    include_weights: tuple[str, ...] = _entries("only")
    exclude_weights: tuple[str, ...] = _entries("all but")
    override_kv: tuple[tuple[str, Override], ...] = option(
        (),
        "set metadata; TYPE is int, float, bool or str",
        "KEY=TYPE:VALUE",
        convert=_as_pairs,
        parse=_override,
        repeats=True,
    )
    prune_layers: tuple[int, ...] = option(
        (),
        "leave out these layers, counted from 0",
        "N,N",
        convert=_as_layers,
        parse=_layer_numbers,
        repeats=True,
    )
    keep_split: bool = option(False, "write the shards that the source has")
    split_max_size: int | None = option(
        None, "write shards of at most this size, such as 48GB", "SIZE", convert=as_size
    )
    llama_cpp: Path | None = option(
        None,
        "a checkout of llama.cpp, whose converter serves other families and mmproj files"
        f" (default: {CHECKOUT_VARIABLE})",
        "DIR",
        convert=as_path,
    )
    mmproj: bool | None = option(
        None, "write the image or audio encoder beside the model (default: with a checkout)"
    )

    def checkout(self) -> Path | None:
        """The checkout of llama.cpp that the option or the environment names, if any."""
        if not (named := self.llama_cpp or os.environ.get(CHECKOUT_VARIABLE)):
            return None
        folder = Path(os.path.expanduser(named))  # noqa: PTH111 (Path's raises for an unknown user)
        where = f"{keyword('llama_cpp') if self.llama_cpp else CHECKOUT_VARIABLE}: {named}"
        if not (folder / CONVERTER_SCRIPT).is_file():
            raise OptionError(
                f"{where} is not a checkout of llama.cpp, as it lacks {CONVERTER_SCRIPT};"
                f" {GET_A_CHECKOUT} makes one"
            )
        return folder.resolve()

    def inputs(self) -> list[Path]:
        named = *self.tensor_types, self.tensor_type_file, self.imatrix
        return [path for path in named if isinstance(path, Path)]

    @cached_property
    def rules(self) -> list[Rule]:
        """The patterns with their types, in order. A file is read once, since it may be a pipe."""
        given = filter(None, (*self.tensor_types, self.tensor_type_file))
        return [
            r for item in given for r in (read_rules(item) if isinstance(item, Path) else [item])
        ]

    def check(self, request: Request) -> None:
        """Refuses options that contradict each other, and malformed rules."""
        for pattern, _ in self.rules:
            compiled(pattern)
        if self.llama_cpp:
            self.checkout()
        given = {*self.given(), *["calibrate"] * request.is_calibrated}
        for pair in (
            ("calibrate", "imatrix"),
            ("include_weights", "exclude_weights"),
            ("keep_split", "split_max_size"),
        ):
            if given.issuperset(pair):
                raise OptionError(f"pass {keyword(pair[0])} or {keyword(pair[1])}, not both")
        for name in given & {"include_weights", "exclude_weights"} if not self.imatrix else ():
            raise OptionError(f"{keyword(name)} applies only with {keyword('imatrix')}")
        if request.is_calibrated and self.prune_layers:
            raise OptionError(
                f"{keyword('prune_layers')} first, with {keyword('format', 'COPY')}, and calibrate"
                " the result"
            )
        budget = f"{keyword('size')} or {keyword('bits')}"
        if request.budget and self.pure:
            raise OptionError(
                f"{keyword('pure')} needs a format; with {budget}, use {keyword('types')}"
            )
        if self.types and not request.budget:
            raise OptionError(f"{keyword('types')} applies only with {budget}")
