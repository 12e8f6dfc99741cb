"""The sweep operator, which moves one column into or out of a regression by a rank-one update.

Start from the Gram matrix of the columns and, last, the response. With the columns A swept in,
the matrix holds -(X_A'X_A)^-1 among them, their coefficients in the last column, and the products
of the other columns' residuals elsewhere. Its last entry is the residual sum of squares.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int


def sweep(matrix: Float[Array, "m m"], column: Int[Array, ""] | int) -> Float[Array, "m m"]:
    """Sweep a column in if it is out, and out if it is in."""
    row = jax.lax.dynamic_index_in_dim(matrix, column, keepdims=False)
    pivot = jax.lax.dynamic_index_in_dim(row, column, keepdims=False)
    others = jnp.arange(len(matrix)) != column
    vector = jnp.where(others, row, -jnp.sign(pivot))
    kept = jnp.where(others[:, None] & others[None, :], matrix, 0.0)
    return kept - vector[:, None] * (vector / pivot)[None, :]


def sweep_all(matrix: Float[Array, "m m"], chosen: Bool[Array, " columns"]) -> Float[Array, "m m"]:
    """Sweep each chosen column."""
    (columns,) = jnp.nonzero(chosen, size=len(chosen))
    return jax.lax.fori_loop(0, chosen.sum(), lambda i, m: sweep(m, columns[i]), matrix)


def joint_sweep(
    block: Float[Array, "d d"], products: Float[Array, " d"]
) -> tuple[Float[Array, ""], Float[Array, " d"]]:
    """Return what sweeping several columns in would explain, and their pivots, without doing it.

    `block` is their positive definite part of the matrix, and `products` their part of its last
    column. The results are NaN if the block is singular.
    """
    factor = jnp.linalg.cholesky(block)
    return jnp.sum(solve_triangular(factor, products, lower=True) ** 2), jnp.diag(factor) ** 2


def least_pivot(dtype: jnp.dtype) -> float:
    """Return the share of a column's variance below which other columns count as containing it."""
    return float(jnp.finfo(dtype).eps) ** 0.7
