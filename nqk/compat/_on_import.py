"""Patches each library at the moment when a program imports it, from wherever that may be."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nqk._errors import printable
from nqk.compat._libraries import Hook, IncompatibleError, Library
from nqk.compat._patching import LIBRARY_NAMES, declaration, swap_in


def _patch_or_warn(library: Library, hook: Hook, module: ModuleType) -> None:
    try:
        swap_in([(library, hook, module)])
    except IncompatibleError as error:
        # Raising would make the library look absent to a script that guards its imports.
        reason = printable(str(error))
        print(f"nqk: warning: {reason}, so this one runs unpatched", file=sys.stderr)


class _PatchingLoader(Loader):
    def __init__(self, loader: Loader, library: Library, hook: Hook) -> None:
        self._loader, self._library, self._hook = loader, library, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        # The module keeps its own loader, for tools that copy it or look at its type.
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch_or_warn(self._library, self._hook, module)


class _HostFinder(MetaPathFinder):
    def __init__(self) -> None:
        libraries = map(declaration, LIBRARY_NAMES)
        self.hooks = {
            hook.module: (library, hook) for library in libraries for hook in library.hooks
        }

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.hooks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            # Old packages still install finders that have only `find_module`.
            find = getattr(finder, "find_spec", None)
            spec: ModuleSpec | None = find(fullname, path, target) if find else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _PatchingLoader(spec.loader, *self.hooks[fullname])
                return spec
        return None


def patch_on_import() -> None:
    finder = _HostFinder()
    sys.meta_path.insert(0, finder)
    for name, (library, hook) in finder.hooks.items():
        if name in sys.modules:  # by a sitecustomize, say
            _patch_or_warn(library, hook, sys.modules[name])
