"""What to replace in each host. Each module here defines `HOST`, and imports no host."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import NamedTuple


class MisfitError(ImportError):
    """The host's code is not what its patch was written for."""


class Hook(NamedTuple):
    module: str
    """The host's module that defines what is replaced."""
    signatures: Mapping[str, tuple[str, ...]]
    """For `function` or `Class.method`, each parameter list that fits, such as "a, b=, *, c".

    Annotations and the values of defaults are left out.
    """
    replacements: Callable[[ModuleType], Mapping[str, object]]
    """From the checked module, the new value of each `function` or `Class.method`.

    It changes nothing, and may raise `MisfitError`. Under `nqk run` the rest of the host may be
    only half imported, so the adapter is best imported when a replacement is called.
    """


class Host(NamedTuple):
    distribution: str
    """The name that pip knows."""
    versions: str
    """The releases that are tested, for the message that refuses another."""
    hooks: tuple[Hook, ...]
