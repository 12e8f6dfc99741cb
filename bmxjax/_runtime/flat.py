"""A pytree that is flattened once, for the many compiled calls that take it."""

import weakref
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat:
    """Walking a model's tree, and matching its structure, takes longer than a small call runs."""

    leaves: list[Any]
    # Tuples compare their items by identity first.
    structure: tuple[PyTreeDef] = field(metadata={"static": True})

    @staticmethod
    def of(tree: PyTree) -> Flat:
        leaves, structure = jax.tree.flatten(tree)
        return Flat(leaves, (_first_equal(structure),))

    @staticmethod
    def kept(tree: PyTree) -> Flat:
        """Return the flat form of an immutable tree, which is kept for as long as the tree is."""
        if id(tree) not in _KEPT:
            _KEPT[id(tree)] = Flat.of(tree)
            weakref.finalize(tree, _KEPT.pop, id(tree), None)
        return _KEPT[id(tree)]

    def tree(self) -> PyTree:
        return jax.tree.unflatten(self.structure[0], self.leaves)


_KEPT: dict[int, Flat] = {}


@lru_cache(maxsize=256)
def _first_equal(structure: PyTreeDef) -> PyTreeDef:
    return structure
