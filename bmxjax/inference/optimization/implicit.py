"""Derivatives of a maximum, by the implicit function theorem."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from bmxjax.inference.optimization.polishing import (
    MAX_DENSE,
    Objective,
    Vector,
    build_matrix,
    solve_by_cg,
)


def differentiate_implicitly(
    found: Callable[..., PyTree], smooth: Callable[..., PyTree], *inputs: PyTree
) -> Any:
    """Return `found(*inputs)`, with the derivatives of `smooth`, which is traced only for them."""
    function = eqx.filter_custom_jvp(lambda inputs: found(*inputs))

    @function.def_jvp
    def compute_jvp(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        # Under vmap the rule must put the batch axis where the function does, and `smooth` may not.
        value = function(*primals)
        if not (eqx.is_array(value) and value.ndim == 0):
            return value, eqx.filter_jvp(smooth, *primals, *tangents)[1]
        # JAX cannot transpose a tangent that has passed through a vmapped `cond`.
        is_perturbed = jax.tree.map(lambda t: t is not None, tangents, is_leaf=lambda t: t is None)
        perturbed, fixed = eqx.partition(primals, is_perturbed)
        gradient = jax.grad(lambda perturbed: smooth(*eqx.combine(perturbed, fixed)[0]))(perturbed)
        products = jax.tree.map(lambda left, right: jnp.sum(left * right), gradient, tangents)
        return value, sum(jax.tree.leaves(products), jnp.zeros_like(value))

    return function(inputs)


def attach_derivatives(objective: Objective, position: Vector) -> Vector:
    """Return `position`, with the derivatives that a maximum has in what `objective` closes over.

    They come from the implicit function theorem, and hold to any order.
    """

    def solve(product: Callable[[Vector], Vector], target: Vector) -> Vector:
        if len(target) > MAX_DENSE:
            return solve_by_cg(product, target, jnp.ones_like(position))
        matrix = build_matrix(product, position)
        # A parameter that nothing depends on stays where it is.
        return jnp.linalg.solve(matrix - jnp.diag(jnp.all(matrix == 0, axis=0) * 1.0), target)

    if not position.size:
        return position
    return jax.lax.custom_root(jax.grad(objective), position, lambda _, found: found, solve)
