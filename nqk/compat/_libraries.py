"""What all drop-ins need: importing a library, and declaring what a patch replaces in it.

Each module of `_patches` defines `LIBRARY`, and does not import that library.
"""

import functools
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple


def import_library(module: str, distribution: str) -> ModuleType:
    """`module`, which the package named `distribution` provides."""
    package = module.partition(".")[0]
    try:
        import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"{package} is not installed; install it with `pip install {distribution}`",
            name=package,
        ) from None
    return import_module(module)


class IncompatibleError(ImportError):
    """The library's code is not what its patch was written for."""


class Hook(NamedTuple):
    module: str
    """The library's module that defines what is replaced."""
    signatures: Mapping[str, tuple[str, ...]]
    """For `function` or `Class.method`, each parameter list that fits, such as "a, b=, *, c".

    Annotations and the values of defaults are left out.
    """
    replacements: Callable[[ModuleType], Mapping[str, object]]
    """From the checked module, the new value of each `function` or `Class.method`.

    It changes nothing, and may raise `IncompatibleError`. Under `nqk run` the library may be
    only half imported, so the adapter is best imported when a replacement is called.
    """


class Library(NamedTuple):
    distribution: str
    """The name that pip knows."""
    versions: str
    """The releases that are tested, for the message that refuses another."""
    hooks: tuple[Hook, ...]


def forwarding(original: Callable[..., Any], adapter: str) -> Callable[..., Any]:
    """Calls `original`'s namesake in `nqk.compat.<adapter>`, which finds it as `__wrapped__`."""

    @functools.wraps(original)
    def replacement(*arguments: Any, **options: Any) -> Any:
        module = import_module(f"nqk.compat.{adapter}")
        return getattr(module, original.__name__)(*arguments, **options)

    return replacement
