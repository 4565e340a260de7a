"""Typing: what a call in compiled code means."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numba import extending, types
from numba.core import (
    errors,
    typing,
)
from numba.core.typing import templates

# The result's Numba type, and `generate(context, builder, *values)`, which returns its value.
Emitted: TypeAlias = tuple[Any, Callable[..., Any]]
Emitter: TypeAlias = Callable[..., Emitted | None]


_Resolver: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, Any] | None]
_resolvers: dict[Any, _Resolver] = {}


def define_function(function: Any, resolve: _Resolver) -> None:
    """`resolve(arguments, keywords)` gives a call's signature and its `generate`, or None."""
    _resolvers[function] = resolve


def define_instruction(function: Any, emit: Emitter) -> None:
    """Compile calls of `function` by `emit`, which gets their types and may decline with None."""

    def resolve(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any] | None:
        if not keywords:
            for given in (arguments, tuple(map(types.unliteral, arguments))):
                if emitted := emit(*given):
                    return emitted[0](*given), emitted[1]
        return None

    define_function(function, resolve)


class _NoTemplate(templates.AbstractTemplate):  # type: ignore[misc]
    key = None


class Function(types.Function):  # type: ignore[misc]
    """A function as compiled code sees it: nqk's meanings first, then Numba's, each found once."""

    def __init__(self, function: Any, numbas: Any) -> None:
        super().__init__(_NoTemplate)
        self.name = f"Function({getattr(function, '__name__', function)})"
        self.typing_key, self.numbas = function, numbas
        self.generators: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._signatures: dict[tuple[Any, ...], Any] = {}

    @property
    def key(self) -> Any:
        return self.typing_key

    def get_impl_key(self, signature: Any) -> Any:
        return self.numbas.get_impl_key(signature)

    def get_call_type(self, context: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        keywords = dict(keywords)
        key = *arguments, *keywords.items()
        if key not in self._signatures:
            self._signatures[key] = self._resolve(context, tuple(arguments), keywords)
        return self._signatures[key]

    def _resolve(self, context: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        resolve = _resolvers.get(self.typing_key)
        if found := resolve and resolve(arguments, keywords):
            self.generators[found[0].args] = found[1]
            return found[0]
        if self.numbas is None:
            raise errors.TypingError(f"{self} does not take {(*arguments, *keywords.items())}")
        return self.numbas.get_call_type(context, arguments, keywords)


extending.register_model(Function)(extending.models.OpaqueModel)


class TypingContext(typing.Context):  # type: ignore[misc]
    def init(self) -> None:
        self._wrapped: dict[Any, Any] = {}

    def load_additional_registries(self) -> None:
        from numba.core.typing import mathdecl, npydecl

        self.install_registry(mathdecl.registry)
        self.install_registry(npydecl.registry)

    def install_registry(self, given: Any) -> None:
        """Without overloaded attributes: the first of those loads all of Numba's registries."""
        plain, overloaded = templates.Registry(), templates._OverloadAttributeTemplate
        plain.functions, plain.globals = given.functions, given.globals
        plain.attributes = [a for a in given.attributes if not issubclass(a, overloaded)]
        super().install_registry(plain)

    def refresh(self) -> None:
        if not self._registries:
            super().refresh()

    def resolve_value_type(self, value: Any) -> Any:
        if not (inspect.isroutine(value) or type(value) is type):
            return super().resolve_value_type(value)
        if value not in self._wrapped:
            numbas = self._lookup_global(value)
            if value in _resolvers or type(numbas) is types.Function:
                self._wrapped[value] = Function(value, numbas)
            else:
                return super().resolve_value_type(value)
        return self._wrapped[value]

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if inspect.isbuiltin(function):
            function = self.resolve_value_type(function)
        if isinstance(function, Function):
            return function.get_call_type(self, arguments, keywords)
        return super().resolve_function_type(function, arguments, keywords)
