"""Gaussian fusion of several models' predictions at one input."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float

from bmxjax._compiler.rewrites import reciprocal
from bmxjax.kernels.gaussian import gaussian_log_density, is_degenerate

# One entry for each model. They are combined one by one, with no array axis over models, so that
# XLA can fuse the whole observation into one loop.
PerModel = Sequence[Float[ArrayLike, "*shape"]] | Float[Array, "models *shape"]


def fusion_weights(
    variances: PerModel,
) -> tuple[list[Float[Array, "*shape"]], Float[Array, "*shape"]]:
    """Return the weights, proportional to 1 / variance, and the fused variance.

    Models of variance 0 share all the weight equally, and one of infinite variance takes none.
    If all are infinite the weights are 0 and the variance is infinite. A negative one gives NaN.
    """
    return _fusion_weights(list(jnp.broadcast_arrays(*(jnp.multiply(v, 1.0) for v in variances))))


@jax.custom_jvp
def _fusion_weights(variances: list[Array]) -> tuple[list[Array], Array]:
    # Precisions relative to the largest lie in [0, 1], so none overflows.
    smallest = reduce(jnp.minimum, variances)
    relative = [jnp.where(variance == smallest, 1.0, smallest / variance) for variance in variances]
    largest = jnp.where(smallest < 0, jnp.nan, 1 / reduce(jnp.add, relative))
    weights = [jnp.where(smallest == jnp.inf, 0.0, share * largest) for share in relative]
    return weights, smallest * largest


@_fusion_weights.defjvp
def _fusion_weights_jvp(
    primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[Any, Any]:
    (variances,), (changes,) = primals, tangents
    weights, fused = _fusion_weights(variances)
    changes = [
        jnp.where(variance == jnp.inf, 0.0, change) for variance, change in zip(variances, changes)
    ]
    fused_change = sum(weight**2 * change for weight, change in zip(weights, changes))
    # Each weight is fused / variance. For the heaviest that is 0 / 0 or nearly so, and it takes up
    # whatever the others lose instead.
    smallest, found = reduce(jnp.minimum, variances), jnp.zeros_like(fused, bool)
    heaviest, moves = [], []
    for variance, weight, change in zip(variances, weights, changes):
        heaviest.append((variance == smallest) & ~found)
        found |= heaviest[-1]
        known = heaviest[-1] | is_degenerate(variance)
        move = (fused_change - weight * change) * reciprocal(jnp.where(known, 1.0, variance))
        moves.append(jnp.where(known, 0.0, move))
    rest = reduce(jnp.add, moves)
    moves = [jnp.where(flag, -rest, move) for flag, move in zip(heaviest, moves)]
    return (weights, fused), (moves, fused_change)


def fuse(
    means: PerModel, variances: PerModel
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """Return the mean f and variance v of independent predictions fused at one input.

    1 / v = sum of 1 / v_k, and f = v * sum of f_k / v_k, with the limits of `fusion_weights`.
    A model with no weight may have a NaN mean. A normal prior on the truth is one more model.
    """
    weights, variance = fusion_weights(variances)
    return weighted_mean(weights, means), variance


def fusion_log_density(
    y: Float[ArrayLike, "*shape"],
    means: PerModel,
    variances: PerModel,
    noise_variance: Float[ArrayLike, "*shape"] = 0.0,
) -> Float[Array, "*shape"]:
    """Return log N(y; f, noise_variance + v), where f and v are those of `fuse`."""
    mean, variance = fuse(means, variances)
    return gaussian_log_density(y, mean, noise_variance + variance)


def mix_means(
    weights: Sequence[Array], means: PerModel, variances: PerModel
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """Return the mean and variance of a weighted sum of independent predictions."""
    return weighted_mean(weights, means), weighted_variance(weights, variances)


def weighted_variance(weights: Sequence[Array], variances: PerModel) -> Float[Array, "*shape"]:
    """Return the sum of weights^2 * variances, or NaN if a variance is negative."""
    valid = [jnp.where(jnp.less(variance, 0), jnp.nan, variance) for variance in variances]
    return weighted_mean([jnp.square(weight) for weight in weights], valid)


def weighted_mean(weights: Sequence[Array], means: PerModel) -> Float[Array, "*shape"]:
    """Return the sum of weights * means, in which a zero weight silences a NaN."""
    pairs = zip(weights, means, strict=True)
    return reduce(
        jnp.add, (_weigh(*jnp.broadcast_arrays(w, jnp.multiply(mean, 1.0))) for w, mean in pairs)
    )


@jax.custom_jvp
def _weigh(weight: Array, mean: Array) -> Array:
    return jnp.where(weight == 0, 0.0, weight * mean)


@partial(_weigh.defjvp, symbolic_zeros=True)
def _weigh_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (weight, mean), (weight_change, mean_change) = primals, tangents
    changes = []
    if not isinstance(mean_change, SymbolicZero):
        changes.append(weight * jnp.where(weight == 0, 0.0, mean_change))
    if not isinstance(weight_change, SymbolicZero):
        # A zero weight can have a derivative, so a finite mean still counts there.
        changes.append(weight_change * jnp.where((weight == 0) & ~jnp.isfinite(mean), 0.0, mean))
    return _weigh(weight, mean), reduce(jnp.add, changes)
