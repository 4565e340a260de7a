"""Patches each host at the moment when a program imports it, from wherever that may be."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nqk._errors import printable
from nqk.compat._hosts import Hook, Host, MisfitError
from nqk.compat._patching import HOST_NAMES, declaration, swap_in


def _patch_or_warn(host: Host, hook: Hook, module: ModuleType) -> None:
    try:
        swap_in([(host, hook, module)])
    except MisfitError as error:
        # Raising would make the host look absent to a script that guards its imports.
        reason = printable(str(error))
        print(f"nqk: warning: {reason}, so this one runs unpatched", file=sys.stderr)


class _PatchingLoader(Loader):
    def __init__(self, loader: Loader, host: Host, hook: Hook) -> None:
        self._loader, self._host, self._hook = loader, host, hook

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
        _patch_or_warn(self._host, self._hook, module)


class _HostFinder(MetaPathFinder):
    def __init__(self) -> None:
        hosts = map(declaration, HOST_NAMES)
        self.hooks = {hook.module: (host, hook) for host in hosts for hook in host.hooks}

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
    for name, (host, hook) in finder.hooks.items():
        if name in sys.modules:  # by a sitecustomize, say
            _patch_or_warn(host, hook, sys.modules[name])
