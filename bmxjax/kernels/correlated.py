"""Normal errors that are correlated: between models at one input, or between observations."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from bmxjax.kernels.fusion import PerModel, fusion_weights
from bmxjax.kernels.gaussian import is_degenerate

Correlation = Float[Array, "models models"]

# A few steps fuse into the loop over observations. Many would only be slow to compile.
_MAX_UNROLLED = 5


def correlated_fusion_weights(
    variances: PerModel, correlation: Correlation
) -> tuple[list[Float[Array, "*shape"]], Float[Array, "*shape"]]:
    """Return the generalised least-squares weights, which can be negative, and the fused variance.

    With C the covariance of the models' errors, the weights are proportional to the row sums of
    its inverse. The limits are those of `fusion_weights`: a model of infinite variance drops out
    with its correlations. An indefinite matrix gives NaN.
    """
    shares, independent = fusion_weights(variances)
    # The square root of a share is proportional to 1 / sd, and cannot overflow.
    roots = [jnp.where(s == 0, 0.0, jnp.sqrt(jnp.where(s == 0, 1.0, s))) for s in shares]
    present = [jnp.not_equal(variance, jnp.inf) & (independent != 0) for variance in variances]
    whitener, roots_ = _whitener(correlation, _stacked(present)), _stacked(roots)
    whitened = _times(whitener, roots_)
    total = jnp.where(is_degenerate(independent), 1.0, jnp.sum(whitened**2, axis=0))
    weights = roots_ * _times(jnp.swapaxes(whitener, 0, 1), whitened) / total[None]
    return list(weights), independent / total


def fusion_residuals(
    mean: Float[Array, "*shape"],
    means: PerModel,
    variances: PerModel,
    correlation: Correlation | None = None,
) -> Float[Array, " models *shape"]:
    """Return the models' distances from their fused `mean`, as independent standard errors.

    They are scaled so that their squares sum to chi-squared over its degrees of freedom.
    """
    counted = _stacked([jnp.broadcast_to(~is_degenerate(v), mean.shape) for v in variances])
    offsets = jnp.where(
        counted, _stacked([jnp.subtract(model_mean, mean) for model_mean in means]), 0.0
    )
    spreads = _stacked([jnp.broadcast_to(variance, mean.shape) for variance in variances])
    residuals = offsets * jax.lax.rsqrt(jnp.where(counted, spreads, 1.0))
    if correlation is not None:
        residuals = _times(_whitener(correlation, counted), residuals)
    freedom = reduce(jnp.add, spreads != jnp.inf, -jnp.ones_like(mean))
    return residuals * jax.lax.rsqrt(jnp.maximum(freedom, 1))[None]


def _whitener(
    correlation: Correlation, present: Bool[Array, " models *shape"]
) -> Float[Array, "models models *shape"]:
    """Return the inverse Cholesky factor among the `present` models, and the identity elsewhere.

    Elimination is written out, since LAPACK would be called once for each observation.
    """
    count, spare = len(present), (1,) * (present.ndim - 1)
    identity = jnp.eye(count, dtype=correlation.dtype).reshape(count, count, *spare)
    both = present[:, None] & present[None, :]
    matrix = jnp.where(both, correlation.reshape(identity.shape), identity)
    start = jnp.concatenate([matrix, jnp.broadcast_to(identity, matrix.shape)], axis=1)

    def eliminate(remaining: Array, pivot: Array | int) -> tuple[Array, Array]:
        row = remaining[pivot] * jax.lax.rsqrt(remaining[pivot, pivot])[None]
        return remaining - row[:count, None] * row[None], row[count:]

    if count > _MAX_UNROLLED:
        return jax.lax.scan(eliminate, start, jnp.arange(count))[1]
    rows = []
    for pivot in range(count):
        start, row = eliminate(start, pivot)
        rows.append(row)
    return jnp.stack(rows)


def _stacked(values: list[Array]) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*values))


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector[None], axis=1)


@jax.custom_jvp
def joint_log_density(residuals: Float[Array, " n"], covariance: Float[Array, "n n"]) -> Array:
    """Return log N(residuals; 0, covariance); NaN unless the covariance is positive definite."""
    factor = jnp.linalg.cholesky(covariance, symmetrize_input=False)
    standard = solve_triangular(factor, residuals, lower=True)
    return log_normaliser(factor) - 0.5 * jnp.sum(standard**2)


@joint_log_density.defjvp
def _joint_log_density_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # One inverse costs a third of differentiating through the factorisation.
    (residuals, covariance), (residual_change, covariance_change) = primals, tangents
    precision = _inverse(covariance)
    pulls = jnp.dot(precision, residuals, precision="highest")
    slope = (jnp.outer(pulls, pulls) - precision) / 2
    change = jnp.sum(slope * covariance_change) - jnp.sum(pulls * residual_change)
    return joint_log_density(*primals), change


def conditional_log_densities(
    residuals: Float[Array, "n d"], precision: Float[Array, "n*d n*d"]
) -> Float[Array, " n"]:
    """Return the log density of each observation given all the others, from the joint precision."""
    n, d = residuals.shape
    pulls = jnp.dot(precision, residuals.ravel(), precision="highest").reshape(n, d)
    blocks = precision.reshape(n, d, n, d)[jnp.arange(n), :, jnp.arange(n)]
    # A pull is normal, with its own block of the precision as its covariance.
    return jax.vmap(joint_log_density)(pulls, blocks) + jnp.linalg.slogdet(blocks)[1]


def log_normaliser(factor: Float[Array, "n n"]) -> Float[Array, ""]:
    """Return the log density at the mean of a normal with this Cholesky factor."""
    return -jnp.log(jnp.diag(factor)).sum() - len(factor) / 2 * math.log(2 * math.pi)


def _inverse(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    factor = jnp.linalg.cholesky(covariance, symmetrize_input=False)
    return cho_solve((factor, True), jnp.eye(len(factor), dtype=factor.dtype))
