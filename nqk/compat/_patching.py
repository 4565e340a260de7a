"""`nqk.patch`: checks each library against its declaration, and swaps attributes in and out."""

import inspect
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Self

from nqk._errors import unknown_name
from nqk.compat._libraries import Hook, IncompatibleError, Library, import_library

LIBRARY_NAMES = ("gguf", "coremltools", "keras", "bitsandbytes", "modelopt")
_INHERITED = object()


def declaration(name: str) -> Library:
    library: Library = import_module(f"nqk.compat._patches.{name}").LIBRARY
    return library


def _parameters(function: Any) -> str:
    """Spelt as in `Hook.signatures`."""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "")


def _checked_replacements(hook: Hook, module: ModuleType) -> Mapping[str, object]:
    for path, accepted in hook.signatures.items():
        try:
            found = _parameters(reduce(getattr, path.split("."), module))
        except (AttributeError, TypeError, ValueError):
            raise IncompatibleError(f"{hook.module} has no function {path}") from None
        if found not in accepted:
            raise IncompatibleError(
                f"{hook.module}.{path} takes ({found}), not ({') or ('.join(accepted)})"
            )
    return hook.replacements(module)


def _refusal(library: Library, package: str, reason: object) -> IncompatibleError:
    # Asked of the module, because a script may bring a copy that pip knows nothing of.
    module = sys.modules.get(package)
    place = getattr(module, "__path__", None)
    found = f"{package} {getattr(module, '__version__', '')}".strip()
    where = f" in {next(iter(place))}" if place else ""
    served = f"{library.distribution} {library.versions}"
    return IncompatibleError(f"cannot patch the {found}{where}: {reason}. nqk fits {served}")


class Swap:
    """The changes to one module of a library. The constructor only checks; `apply` patches."""

    def __init__(self, library: Library, hook: Hook, module: ModuleType) -> None:
        self.module, self._package = module, hook.module.partition(".")[0]
        try:
            replacements = _checked_replacements(hook, module)
        except IncompatibleError as error:
            raise _refusal(library, self._package, error) from None
        self._changes: list[tuple[object, str, object, object]] = []
        for path, new in replacements.items():
            *owners, name = path.split(".")
            owner = reduce(getattr, owners, module)
            self._changes.append((owner, name, vars(owner).get(name, _INHERITED), new))

    @property
    def is_in_place(self) -> bool:
        """False again after `undo`, or once the module has been reloaded."""
        return any(
            vars(owner).get(name) is new and self._is_current(owner)
            for owner, name, _, new in self._changes
        )

    def _is_current(self, owner: Any) -> bool:
        return owner is self.module or vars(self.module).get(owner.__name__) is owner

    def _rebind_copies(self, current: object, wanted: object) -> None:
        """Covers the library's own `from module import function`."""
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] == self._package and isinstance(module, ModuleType):
                names = vars(module)
                names.update({name: wanted for name, v in list(names.items()) if v is current})

    def apply(self) -> None:
        for owner, name, old, new in self._changes:
            setattr(owner, name, new)
            if owner is self.module:
                self._rebind_copies(old, new)
        _LATEST[self.module] = self

    def undo(self) -> None:
        for owner, name, old, new in self._changes:
            if vars(owner).get(name) is new:
                if old is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, old)
            if owner is self.module and old is not _INHERITED:
                self._rebind_copies(new, old)


_LATEST: dict[ModuleType, Swap] = {}
_LOCK = threading.RLock()


def swap_in(targets: Sequence[tuple[Library, Hook, ModuleType]]) -> list[Swap]:
    """Patch every module that is not patched yet, or none if one of them does not fit."""
    with _LOCK:
        swaps = [
            Swap(library, hook, module)
            for library, hook, module in targets
            if module not in _LATEST or not _LATEST[module].is_in_place
        ]
        for swap in swaps:
            swap.apply()
        return swaps


def _targets(name: str) -> Iterator[tuple[Library, Hook, ModuleType]]:
    library = declaration(name)
    for hook in library.hooks:
        try:
            yield library, hook, import_library(hook.module, library.distribution)
        except ModuleNotFoundError as error:
            if error.name != name and f"{hook.module}.".startswith(f"{error.name}."):
                raise _refusal(library, name, f"it has no module {hook.module}") from None
            raise


def _is_installed(name: str) -> bool:
    with suppress(ValueError):  # Raised for a module that was made by hand.
        spec = find_spec(name)
        # Any folder of that name counts as a namespace package, which has no origin.
        return spec is not None and spec.origin is not None
    return True


class Patch:
    """What `nqk.patch` returns. As a context manager, it undoes what its own call changed."""

    def __init__(self, targets: Sequence[tuple[Library, Hook, ModuleType]]) -> None:
        self._targets = targets
        self._swaps = swap_in(targets)

    def __enter__(self) -> Self:
        self._swaps += swap_in(self._targets)
        return self

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            while self._swaps:
                self._swaps.pop().undo()

    def __repr__(self) -> str:
        return (
            f"<nqk.patch of {', '.join(hook.module for _, hook, _ in self._targets) or 'nothing'}>"
        )


def patch(*libraries: str) -> Patch:
    """Make gguf, bitsandbytes, coremltools, keras or modelopt use nqk's kernels.

    The default is all that are installed. It takes effect at once, and a `with` block undoes it at
    its end. A library that is patched already is left as it is. A missing one, or a version that
    does not fit, raises `ImportError` and changes nothing.

    >>> import gguf
    >>> with nqk.patch("gguf"):
    ...     gguf.quantize(np.ones((2, 256), np.float32), gguf.GGMLQuantizationType.Q4_K).shape
    (2, 144)
    """
    for name in libraries:
        if name not in LIBRARY_NAMES:
            raise unknown_name("library", name, LIBRARY_NAMES)
    targets = []
    for name in dict.fromkeys(libraries or filter(_is_installed, LIBRARY_NAMES)):
        try:
            targets += list(_targets(name))
        except ImportError as error:
            # Keras without a backend, or ModelOpt without its ONNX tools, must not stop the rest.
            if libraries or isinstance(error, IncompatibleError):
                raise
            warnings.warn(f"{name} is not patched: {error}", stacklevel=2)
    return Patch(targets)
