"""NumPyro distributions as pytrees that lose nothing.

NumPyro's own flattening turns support masks off, drops the attributes of users' subclasses, and
makes a multinomial's count static, even one that comes from x.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree
from numpyro import distributions as dist
from numpyro.distributions.transforms import Transform
from numpyro.distributions.util import lazy_property

from bmxjax._compiler.fingerprints import ArrayContent
from bmxjax.models.priors.closures import Opened, open_object
from bmxjax.models.priors.distributions import WRAPPERS, is_builtin, is_component


class Packed(eqx.Module):
    """A distribution, or a user's transform or constraint, whose arrays are leaves."""

    kind: Any = eqx.field(static=True)
    arrays: PyTree
    rest: PyTree = eqx.field(static=True)

    @classmethod
    def of(cls, node: Any, floats: bool = False) -> Packed:
        """With `floats`, Python numbers are leaves too, so that other values compile nothing."""
        return cls._pack(node, floats, frozenset())

    @classmethod
    def _pack(cls, node: Any, floats: bool, ancestors: frozenset[int]) -> Packed:
        kind, attributes = type(node), {}
        constrained = getattr(node, "arg_constraints", {})
        declared = kind.gather_pytree_data_fields() if isinstance(node, dist.Distribution) else ()
        for name, value in vars(node).items():
            is_lazy = is_builtin(node) and isinstance(getattr(kind, name, None), lazy_property)
            is_default = name == "_validate_args" and value is not False
            if is_default or name == "_inv" or (is_lazy and name not in (*constrained, *declared)):
                continue
            value = _pack_tree(value, floats, ancestors | {id(node)})
            if name not in declared and not is_builtin(node):
                # NumPyro never traces such an attribute, so the user's code may need its value.
                value = _map_nodes(_is_numpy_array, _StaticArray, value)
            elif floats and name in declared and not _is_count(constrained.get(name)):
                value = _convert_to_floats(value, name in constrained)
            attributes[name] = value
        return cls(kind, *eqx.partition(attributes, eqx.is_array))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rest["_batch_shape"] + self.rest["_event_shape"]

    def unpack(self, whole_counts: bool = False, masked: bool | None = None) -> Any:
        """Return the distribution. Its components, such as a mixture's, mask their supports.

        Args:
            whole_counts: Whether to make a `total_count` an integer, as samplers need. One that
                comes from x was traced as a float.
            masked: Whether its own `log_prob` masks the support; by default as it did before.
        """
        node: Any = object.__new__(self.kind)
        attributes = eqx.combine(self.arrays, self.rest)
        if whole_counts and eqx.is_array(attributes.get("total_count")):
            attributes["total_count"] = attributes["total_count"].astype(int)
        if masked is not None and isinstance(node, dist.Distribution):
            attributes["_validate_args"] = masked
        for name, value in attributes.items():
            is_masked = masked if self.kind in WRAPPERS else is_component(self.kind, name)
            vars(node)[name] = unpack_all(value, whole_counts, is_masked)
        return node


def pack_all(tree: PyTree) -> PyTree:
    """Return `tree` with every distribution inside it packed."""
    return _map_nodes(_needs_packing, Packed.of, tree)


def unpack_all(tree: PyTree, whole_counts: bool = False, masked: bool | None = None) -> PyTree:
    """Return `tree` with every `Packed` inside it unpacked."""

    def restore(node: Packed | Opened | _StaticArray) -> Any:
        if isinstance(node, _StaticArray):
            return node.content.to_numpy()[()]
        if isinstance(node, Opened):
            return node.build(*node.arguments, unpack_all(node.contents))
        return node.unpack(whole_counts, masked)

    return _map_nodes(lambda node: isinstance(node, Packed | Opened | _StaticArray), restore, tree)


class _StaticArray:
    """A NumPy array that compares by value, and is no pytree leaf of array type."""

    def __init__(self, array: np.ndarray) -> None:
        self.content = ArrayContent.of(array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticArray) and self.content == other.content

    def __hash__(self) -> int:
        return hash(self.content)


def _pack_tree(tree: PyTree, floats: bool, ancestors: frozenset[int]) -> PyTree:
    """Pack the distributions in an attribute, and open the objects in it that hold tracers."""

    def is_object(node: Any) -> bool:
        is_leaf = jax.tree_util.all_leaves([node]) and not eqx.is_array_like(node)
        return _needs_packing(node) or is_leaf

    def pack(node: Any) -> Any:
        if id(node) in ancestors:  # As when a method of the distribution is among its attributes.
            return node
        if _needs_packing(node):
            return Packed._pack(node, floats, ancestors)
        return open_object(
            node, partial(_pack_tree, floats=floats, ancestors=ancestors | {id(node)})
        )

    return _map_nodes(is_object, pack, tree)


def _is_count(constraint: Any) -> bool:
    is_known = constraint is not None and not dist.constraints.is_dependent(constraint)
    return is_known and constraint.is_discrete


def _needs_packing(node: Any) -> bool:
    is_custom = isinstance(node, Transform | dist.constraints.Constraint) and not is_builtin(node)
    return is_custom or isinstance(node, dist.Distribution)


def _is_numpy_array(node: Any) -> bool:
    return isinstance(node, np.ndarray | np.generic) and node.dtype != object


def _map_nodes(predicate: Callable[[Any], bool], function: Callable[..., Any], tree: Any) -> Any:
    """Map over the nodes that satisfy `predicate`, outside any `Packed`."""

    def is_leaf(node: Any) -> bool:
        return predicate(node) or isinstance(node, Packed)

    if not any(map(predicate, jax.tree.leaves(tree, is_leaf))):
        return tree
    return jax.tree.map(lambda n: function(n) if predicate(n) else n, tree, is_leaf=is_leaf)


def _convert_to_floats(value: PyTree, is_argument: bool) -> PyTree:
    """Integer and weakly typed numbers would each compile anew. Other integers may be indices."""

    def is_number(leaf: Any) -> bool:
        if isinstance(leaf, jax.core.Tracer) or not eqx.is_array_like(leaf):
            return False
        kind = np.asarray(leaf).dtype.kind
        return kind == "f" or (kind in "iu" and (is_argument or np.ndim(leaf) == 0))

    return _map_nodes(is_number, lambda leaf: np.array(leaf, float), value)
