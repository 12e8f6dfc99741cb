"""All 2^m regressions on subsets of m columns, at a constant cost for each.

A node of the tree holds the Gram matrix of the undecided columns and the response, after the
included columns are projected out. Deciding a column doubles the nodes and shrinks the matrix.
The last axis of every array runs over nodes: bit j of a subset's index is set if it has column j.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bmxjax.kernels.sweep import least_pivot

# Fused across levels, the loops repeat work and do not vectorise: they run ten times slower.
_stored = jax.lax.optimization_barrier


class Level(NamedTuple):
    """A column's regression on the later ones, and one over its residual sum of squares."""

    slopes: Float[Array, "later+1 nodes"]
    variance: Float[Array, " nodes"]


class Subsets(NamedTuple):
    residuals: Float[Array, " subsets"]
    log_weights: Float[Array, " subsets"]
    levels: Sequence[Level]


def subset_members(count: int) -> Int[np.ndarray, "subsets count"]:
    """Return 1 where a subset has a column."""
    return (np.arange(2**count)[:, None] >> np.arange(count)) & 1


def regress_subsets(
    gram: Float[Array, "m+1 m+1"], log_odds: Float[Array, " m"], with_determinant: bool
) -> Subsets:
    """Return each subset's residual sum of squares, and the sum of its columns' `log_odds`.

    The columns have unit norm. A singular subset has a log weight of -inf. `with_determinant`
    subtracts half the log determinant of the subset's Gram matrix from it.
    """
    matrix, log_weights, levels = gram[..., None], jnp.zeros(1, gram.dtype), []
    included = jnp.arange(2, dtype=gram.dtype)[:, None]
    for bonus in log_odds:
        pivot, row = matrix[0, 0], matrix[0, 1:]
        regular = pivot > least_pivot(gram.dtype)
        pivot = jnp.where(regular, pivot, 1.0)  # Or a singular subset's gradient is NaN.
        variance = _stored(jnp.where(regular, 1 / pivot, 0.0))
        level = Level(_stored(row * variance[None]), variance)
        projected = row[:, None, None] * (level.slopes[:, None] * included[None])[None]
        matrix = _stored(matrix[1:, 1:, None] - projected).reshape(len(row), len(row), -1)
        bonus -= jnp.log(pivot) / 2 if with_determinant else 0
        within = log_weights + jnp.where(regular, bonus, -jnp.inf)
        log_weights = _stored(jnp.where(included, within[None], log_weights[None])).ravel()
        levels.append(level)
    return Subsets(matrix[0, 0], log_weights, levels)


def sum_moments(
    levels: Sequence[Level], shrinkage: Float[Array, "2 2 subsets"], noise: Float[Array, " subsets"]
) -> tuple[Float[Array, "m+2 m+2"], Float[Array, ""]]:
    """Sum w E[u u'], where u = (coefficients, t, 1), and `noise` over the subsets.

    In a subset of weight w, the coefficients are 1 - t times the least-squares ones, plus an error
    of covariance e (X'X)^-1. `shrinkage` is w E[(t, 1) (t, 1)'] and `noise` is w e. Ascending the
    tree is back-substitution, done on the moments of all the subsets below a node at once.
    """
    moments = shrinkage
    for slopes, variance in reversed(levels):
        nodes = len(variance)
        without, within = moments[..., :nodes], moments[..., nodes:]
        row = _stored(_predicted(within, slopes[:, None]))
        corner = _stored(_predicted(row, slopes) + noise[nodes:] * variance)
        top = jnp.concatenate([corner[None], row])
        rest = jnp.concatenate([row[:, None], without + within], axis=1)
        moments = _stored(jnp.concatenate([top[None], rest]))
        noise = _stored(noise[:nodes] + noise[nodes:])
    return moments[..., 0], noise[0]


def _predicted(
    moments: Float[Array, " later+2 *nodes"], slopes: Float[Array, " later+1 *#nodes"]
) -> Array:
    """Return a coefficient's moments from those of the later ones, t and 1."""
    return moments[-1] * slopes[-1] - sum(moments[i] * slopes[i] for i in range(len(slopes)))
