"""Make the traced values inside a closure, a partial or a plain object into pytree leaves.

A distribution may hold such an object, as `dist.EulerMaruyama` holds its drift function. Left
static, it would hide that the distribution depends on the parameters.
"""

from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree


class Opened(eqx.Module):
    """An object as its `contents`, from which `build(*arguments, contents)` makes it again."""

    build: Callable[..., Any] = eqx.field(static=True)
    arguments: tuple[Any, ...] = eqx.field(static=True)
    contents: PyTree


def open_object(value: Any, pack: Callable[[PyTree], PyTree]) -> Any:
    """Return `value` as an `Opened` if it holds a tracer. `pack` converts its contents."""
    if (parts := _split(value)) is None or not _holds_tracer(value, set()):
        return value
    return Opened(parts[0], parts[1], pack(parts[2]))


def _split(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...], PyTree] | None:
    if isinstance(value, FunctionType):
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # A variable that has no value yet.
            return None
        namespace = _Identity(value.__globals__)
        return (
            _build_function,
            (value.__code__, namespace),
            (cells, value.__defaults__, value.__kwdefaults__),
        )
    if isinstance(value, partial):
        return _build_partial, (), (value.func, value.args, value.keywords)
    if isinstance(value, MethodType):
        return _build_method, (value.__func__,), value.__self__
    if hasattr(value, "__dict__") and not isinstance(value, type | ModuleType | jax.Array):
        return _build_object, (type(value),), dict(vars(value))
    return None


def _holds_tracer(value: Any, seen: set[int]) -> bool:
    if isinstance(value, jax.core.Tracer):
        return True
    if id(value) in seen or (parts := _split(value)) is None:
        return False
    seen.add(id(value))
    return any(_holds_tracer(leaf, seen) for leaf in jax.tree.leaves(parts[2]))


class _Identity:
    """Compares by the identity of a dict, which has no hash."""

    def __init__(self, value: dict[str, Any]) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _build_function(code: Any, namespace: _Identity, contents: Any) -> FunctionType:
    cells, defaults, keyword_defaults = contents
    function = FunctionType(code, namespace.value, None, defaults, tuple(map(CellType, cells)))
    function.__kwdefaults__ = keyword_defaults
    return function


def _build_partial(contents: Any) -> partial[Any]:
    return partial(contents[0], *contents[1], **contents[2])


def _build_method(function: Callable[..., Any], owner: Any) -> MethodType:
    return MethodType(function, owner)


def _build_object(kind: type, attributes: dict[str, Any]) -> Any:
    value: Any = object.__new__(kind)
    vars(value).update(attributes)
    return value
