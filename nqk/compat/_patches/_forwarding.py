"""A replacement that hands each call to an adapter."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any


def forwarding(original: Callable[..., Any], adapter: str) -> Callable[..., Any]:
    """Calls `original`'s namesake in `nqk.compat.<adapter>`, which finds it as `__wrapped__`."""

    @functools.wraps(original)
    def replacement(*arguments: Any, **options: Any) -> Any:
        module = import_module(f"nqk.compat.{adapter}")
        return getattr(module, original.__name__)(*arguments, **options)

    return replacement
