"""The process in which the converter runs, since its `gguf` package is not the published one.

The converter's own script is run. It is given the checkpoint's tensors in place of a file's, and is
stopped when it starts to write.
"""

import logging
import os
import pickle
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from nqk._containers.gguf.converter.job import (
    WEIGHTS,
    Entry,
    Job,
    NeedsWeights,
    UnsupportedError,
)
from nqk._containers.gguf.metadata import Metadata, Value
from nqk._containers.gguf.options import CONVERTER_SCRIPT
from nqk._errors import (
    WRITE_SAFETENSORS,
    CheckpointError,
    MissingExtraError,
    how_to_install,
    printable,
)
from nqk._model.tensors import Bytes

_OWN_CODE = "it needs the model's own code, which nqk never runs"


class _Described(BaseException):
    """Carries the converter's writer out of it."""


class _LastError(logging.Handler):
    message = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.message = record.getMessage()


def _forbid_own_code() -> None:
    """The converter passes `trust_remote_code=True` for some tokenizers."""
    from transformers import AutoTokenizer, dynamic_module_utils

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(_OWN_CODE)

    load = AutoTokenizer.from_pretrained
    AutoTokenizer.from_pretrained = lambda *a, **k: load(*a, **k | {"trust_remote_code": False})
    dynamic_module_utils.get_cached_module_file = dynamic_module_utils.get_class_in_module = refuse


def _keep_old_setting() -> None:
    """The converter is written for transformers 4, whose GPT-NeoX config has `rotary_pct`."""
    from transformers import AutoConfig

    def load(*arguments: Any, **options: Any) -> Any:
        config = their_load(*arguments, **options)
        if config.model_type == "gpt_neox":
            config.rotary_pct = config.rope_parameters["partial_rotary_factor"]
        return config

    their_load, AutoConfig.from_pretrained = AutoConfig.from_pretrained, load


class _Server:
    """Its public methods are the requests."""

    def __init__(self, checkout: Path) -> None:
        import gguf.quants

        from nqk._containers.gguf.converter.graphs import FLOATS

        def quantize(data: Any, kind: Any) -> Any:
            if kind.name not in FLOATS:
                return their_quantize(data, kind)
            result = data.astype(FLOATS[kind.name], copy=False)
            if isinstance(data, gguf.LazyNumpyTensor):
                self._before_cast[id(result)] = data, result
            return result

        their_quantize, gguf.quants.quantize = gguf.quants.quantize, quantize  # type: ignore[assignment]
        _forbid_own_code()
        _keep_old_setting()
        logging.basicConfig(level=logging.ERROR, handlers=[log := _LastError()])
        self._checkout, self._log = checkout, log
        self._before_cast: dict[int, tuple[Any, Any]] = {}
        self._computed: dict[tuple[str, str], Any] = {}
        self._readers: dict[str, tuple[Iterator[Bytes], int, Bytes | bytes]] = {}

    def describe(self, job: Job, folder: Path) -> tuple[Metadata, list[Entry]]:
        from nqk._containers.gguf.converter.graphs import Describer

        writer = self._run(job, folder)
        is_remote = any(tensor.file.location is None for tensor in job.tensors)
        describer, entries = Describer(is_remote=is_remote, checks_all=job.checks_all), []
        for name, info in writer.tensors[0].items():
            floats, _ = self._before_cast.get(id(info.tensor), (None, None))
            entries.append(entry := describer.entry(name, info, floats))
            if entry.move is None and entry.data is None:
                self._computed[job.key, name] = info.tensor
        self._before_cast.clear()
        metadata = {
            key: Value(int(v.type), writer._pack_val(v.value, v.type, False, sub_type=v.sub_type))
            for key, v in writer.kv_data[0].items()
        }
        return metadata, entries

    def _run(self, job: Job, folder: Path) -> Any:
        import gguf.utility

        from nqk._containers.gguf.converter.graphs import Leaf

        def stop(writer: Any, *_: Any, **__: Any) -> NoReturn:
            raise _Described(writer)

        def open_tensors(reader: Any, path: Path) -> None:
            if Path(path) != folder / WEIGHTS:
                return open_file(reader, Path(path).resolve())
            reader.tensors = {t.name: Leaf(t) for t in sorted(job.tensors, key=lambda t: t.name)}

        # Its classes keep what they learn of one model.
        for name in [name for name in sys.modules if name.partition(".")[0] == "conversion"]:
            del sys.modules[name]
        script, self._log.message = str(self._checkout / CONVERTER_SCRIPT), ""
        open_file = gguf.utility.SafetensorsLocal.__init__
        with (
            patch.object(gguf.utility.SafetensorsLocal, "__init__", open_tensors),
            patch.object(gguf.GGUFWriter, "write_header_to_file", stop),
        ):
            # It exits at once if the model's class has no such option.
            for more in (["--no-mtp"], []) if job.lacks_mtp else ([],):
                sys.argv = [script, str(folder), *job.flags, *more]
                try:
                    runpy.run_path(script, run_name="__main__")
                except _Described as described:
                    return described.args[0]
                except SystemExit:
                    pass
        if self._log.message.endswith("is not supported"):
            raise UnsupportedError(
                f"{job.place}: the converter in {self._checkout} says"
                f' "{printable(self._log.message):.200}"; a newer llama.cpp may know it'
            )
        raise RuntimeError(self._log.message or "it wrote nothing")

    def misfits(self, *arguments: Any) -> list[str] | None:
        from nqk._containers.gguf.converter.skeleton import misfits

        return misfits(*arguments)

    def read(self, reader: str, key: str, name: str, start: int, count: int) -> bytes:
        """Some bytes of a computed tensor, which stays in memory until the reader is closed."""
        from nqk._containers.gguf.converter.graphs import pieces

        if reader not in self._readers or start < self._readers[reader][1]:
            self._readers[reader] = pieces(self._computed[key, name]), 0, b""
        (rest, first, piece), found = self._readers[reader], bytearray()
        while True:
            found += memoryview(piece[start + len(found) - first :][: count - len(found)])  # type: ignore[arg-type]
            if len(found) == count:
                self._readers[reader] = rest, first, piece
                return found  # type: ignore[return-value]
            first, piece = first + len(piece), next(rest)

    def close(self, reader: str) -> None:
        self._readers.pop(reader, None)


def _explained(error: Exception, place: str, checkout: Path) -> Exception:
    """An error that the parent can unpickle, and show in one line."""
    if isinstance(error, CheckpointError) or (isinstance(error, OSError) and error.errno == 28):
        return error
    if isinstance(error, ModuleNotFoundError):
        package = str(error.name).partition(".")[0]
        extra = package in ("torch", "transformers")
        advice = how_to_install("calibrate") if extra else "install it"
        return MissingExtraError(
            f"the converter in {checkout} needs the package {package}; {advice}"
        )
    # Most of the converter's assertions have no message, so their code stands for it.
    message = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
    cause = printable(" ".join(f"{type(error).__name__}: {message}".split()))
    cause = _OWN_CODE if "trust_remote_code" in cause or _OWN_CODE in cause else cause
    advice = f"check the model's files, update the checkout, or {WRITE_SAFETENSORS}"
    if cause == _OWN_CODE:
        advice = "nqk can still cast it to 16-bit safetensors"
    return CheckpointError(f"{place}: the converter in {checkout} failed: {cause:.500}; {advice}")


def serve(checkout: Path) -> NoReturn:
    """Answers each request with a value or an error, until the parent closes the pipe."""
    try:
        requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        sys.path[:0] = str(checkout), str(checkout / "gguf-py")
        server = None
        while True:
            place, method, arguments = pickle.load(requests)
            try:
                server = server or _Server(checkout)
                reply = getattr(server, method)(*arguments)
            except NeedsWeights as error:
                reply = error
            except Exception as error:
                reply = _explained(error, place, checkout)
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
            del reply, arguments
    finally:
        os._exit(0)
