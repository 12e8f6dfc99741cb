"""The base of the declarations."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax


class Pytree:
    """An object whose attributes are its children, but for those named in `_static`.

    It hashes by identity. The methods of an Equinox module that holds arrays cannot be hashed,
    so `jax.jit(fusion.log_density)` would fail.
    """

    _static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        def flatten(node: Pytree) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            names = tuple(name for name in sorted(vars(node)) if name not in cls._static)
            children = [(jax.tree_util.GetAttrKey(name), vars(node)[name]) for name in names]
            return children, (names, tuple(vars(node)[name] for name in cls._static))

        def unflatten(fixed: tuple[Any, ...], children: Any) -> Pytree:
            node = object.__new__(cls)
            vars(node).update(zip((*fixed[0], *cls._static), (*children, *fixed[1])))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


@dataclass(frozen=True, eq=False)
class HostOnly[Value]:
    """Holds a value that compiled code never sees. After a JAX transformation it holds None."""

    value: Value | None = None


jax.tree_util.register_pytree_node(HostOnly, lambda _: ((), None), lambda *_: HostOnly())
