"""Importing a host, with an error that says what to install."""

from importlib import import_module
from types import ModuleType


def import_host(module: str, distribution: str) -> ModuleType:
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
