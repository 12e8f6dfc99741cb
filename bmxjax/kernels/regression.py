"""The exact posterior of a Gaussian model that is affine in standard normal coefficients."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PyTree

from bmxjax._runtime.chunking import chunk_size
from bmxjax._runtime.kahan_sum import KahanSum
from bmxjax._runtime.row_layouts import Chunk, RowLayout, add_up
from bmxjax.kernels.gaussian import standardiser

# Given the coefficients and a row, it returns a residual that is affine in them, and its variance.
Observe = Callable[[Float[Array, " d"], PyTree], tuple[Array, Array]]


class Regression(NamedTuple):
    """A normal posterior with covariance `scale @ scale.T`, and the log evidence.

    Collinearity has multiplied the rounding errors by `condition`.
    """

    mean: Float[Array, " d"]
    scale: Float[Array, "d d"]
    log_evidence: Float[Array, ""]
    condition: Float[Array, ""]


def regress(
    observe: Observe,
    rows: PyTree,
    row_layout: RowLayout,
    size: int,
    guess: Float[Array, " d"] | None = None,
) -> Regression:
    """Condition `size` standard normal coefficients on the rows, in one pass.

    Rounding errors shrink with the residuals at the `guess`.
    """
    origin = jnp.zeros(size) if guess is None else guess
    factor, total = factorize_regression(observe, rows, row_layout, origin, careful=True)
    root = factor[:size, :size]
    scale = solve_triangular(root, jnp.eye(size))
    log_determinant = jnp.log(jnp.abs(jnp.diag(root))).sum()
    return Regression(
        mean=origin + solve_triangular(root, factor[:size, size]),
        scale=scale,
        log_evidence=total - 0.5 * (factor[size, size] ** 2 - 1) - log_determinant,
        condition=jnp.max(jnp.linalg.norm(root, axis=0) * jnp.linalg.norm(scale, axis=1)),
    )


def factorize_regression(
    observe: Observe, rows: PyTree, row_layout: RowLayout, origin: Float[Array, " d"], careful: bool
) -> tuple[Float[Array, "d+1 d+1"], Float[Array, ""]]:
    """Return the triangular factor of the prior, the slopes, and the residuals at `origin`.

    The second result is the part of the log evidence that the factor does not hold. If `careful`,
    the rows update the factor by QR. The normal equations are quicker, but square the condition
    number, and would lose a polynomial in raw units.
    """
    size = len(origin)

    def standardised(chunk: Chunk) -> tuple[Float[Array, "outputs d+1"], Float[Array, ""]]:
        row = chunk.rows
        residual, variance = observe(origin, row)
        jacobian = jax.jacfwd if careful else jax.jacrev
        slopes = jacobian(lambda coefficients: observe(coefficients, row)[0])(origin)
        scale, log_normaliser = standardiser(jnp.broadcast_to(variance, residual.shape))
        augmented = jnp.concatenate([-slopes, residual[..., None]], axis=-1) * scale[..., None]
        return chunk.masked(augmented.reshape(-1, size + 1)), chunk.masked(log_normaliser.sum())

    def update(carry: tuple[Array, KahanSum], chunk: Chunk) -> tuple[Array, KahanSum]:
        augmented, log_normalisers = jax.vmap(standardised)(chunk)
        augmented, gain = augmented.reshape(-1, size + 1), log_normalisers.sum()
        if careful:
            matrix = jnp.linalg.qr(jnp.concatenate([augmented, carry[0]]), mode="r")
            # The squared residuals move to the sum, since each QR would round all of them again.
            gain -= (matrix[size, size] ** 2 - unit**2) / 2
            matrix = matrix.at[size, size].set(unit)
        else:
            matrix = carry[0] + jnp.dot(augmented.T, augmented, precision="highest")
        return matrix, carry[1].plus(gain)

    def merge(carries: tuple[Array, KahanSum]) -> tuple[Array, KahanSum]:
        matrices, stacked = carries[0], carries[0].reshape(-1, size + 1)
        matrix = jnp.linalg.qr(stacked, mode="r") if careful else matrices.sum(0)
        return matrix, add_up(carries[1])

    # The last 1 keeps a perfect fit from being singular, and is taken off again.
    unit = row_layout.pieces**-0.5
    prior = jnp.eye(size + 1).at[:size, size].set(-origin) * unit
    start = prior if careful else jnp.dot(prior.T, prior, precision="highest")
    rows_at_once = max(chunk_size(size + 1), 4 * size)
    zero = KahanSum.starting(jnp.zeros(()))
    matrix, total = row_layout.fold(update, (start, zero), rows, rows_at_once, merge)
    factor = matrix if careful else jnp.linalg.cholesky(matrix, symmetrize_input=False).T
    return factor, total.value
