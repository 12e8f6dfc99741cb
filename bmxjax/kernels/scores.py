"""How well a mixture of normal distributions and point masses predicted one value."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf, ndtr
from jaxtyping import Array, ArrayLike, Float, Int

from bmxjax.kernels.gaussian import gaussian_log_density, is_degenerate, root

# Up to this many pairs of components are all summed. Past it, about as many are sampled.
_PAIRS = 2**15
_GOLDEN = (5**0.5 - 1) / 2


class Outcome(NamedTuple):
    """`below` and `up_to` are the chances of less than the value, and of at most the value."""

    log_density: Array
    crps: Array
    below: Array
    up_to: Array


def normal_mixture_scores(
    y: Float[ArrayLike, ""],
    means: Float[Array, " components"],
    sds: Float[Array, " components"],
    weights: Float[Array, " components"],
) -> Outcome:
    """Score `y`. The weights must sum to 1. A mixture of point masses alone has a NaN density."""
    means, sds = (jnp.where(weights > 0, array, 0.0) for array in (means, sds))
    # Degenerate sds are replaced before any arithmetic, or the gradient is NaN.
    infinite_variance = sds == jnp.inf
    finite, spreads = (
        jnp.where(infinite_variance, 0.0, sds),
        jnp.where(is_degenerate(sds), 1.0, sds),
    )
    terms = gaussian_log_density(y, means, finite**2) + jnp.log(jnp.where(weights > 0, weights, 1))
    smooth = jnp.where(infinite_variance, 0.5, ndtr((y - means) / spreads))
    below, up_to = (
        jnp.sum(weights * jnp.where(sds == 0, side, smooth)) for side in (means < y, means <= y)
    )
    distance = jnp.sum(weights * _mean_distance(jnp.subtract(y, means), finite))
    none = jnp.all(terms == -jnp.inf)
    log_density = jnp.where(none, -jnp.inf, jax.nn.logsumexp(jnp.where(none, 0.0, terms)))
    return Outcome(
        jnp.where(jnp.all(sds == 0), jnp.nan, log_density),
        jnp.where(infinite_variance.any(), jnp.inf, distance - _spread(means, finite, weights) / 2),
        below,
        up_to,
    )


def point_mass_scores(
    y: Float[ArrayLike, ""],
    values: Float[Array, " components"],
    weights: Float[Array, " components"],
) -> Outcome:
    """Return `normal_mixture_scores` for sds of 0, which needs no special function."""
    values = jnp.where(weights > 0, values, 0.0)
    partners, shares = _pairs(weights)
    spread = jnp.sum(shares * jnp.abs(values[None] - values[partners]))
    crps = jnp.sum(weights * jnp.abs(values - y)) - spread / 2
    return Outcome(jnp.nan * crps, crps, *(jnp.sum(weights * s) for s in (values < y, values <= y)))


def _spread(means: Array, sds: Array, weights: Array) -> Array:
    """Return the mean distance between two independent values from the mixture."""
    partners, shares = _pairs(weights)
    joint = root(sds[None] ** 2 + sds[partners] ** 2)
    return jnp.sum(shares * _mean_distance(means[None] - means[partners], joint))


def _pairs(weights: Array) -> tuple[Int[Array, "each count"], Float[Array, "each count"]]:
    """Return some partners for each component, and the weight of each such pair."""
    count = len(weights)
    if count**2 <= _PAIRS:
        return jnp.arange(count)[:, None], jnp.outer(weights, weights)
    # Each meets evenly spaced members of one stratified resample.
    each = math.ceil(_PAIRS / count)
    ends = jnp.round(count * jnp.cumsum(weights)[:-1]).astype(jnp.int32)
    resample = jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop"))
    levels = (np.arange(each)[:, None] / each + np.arange(count) * _GOLDEN) % 1
    return resample[(levels * count).astype(np.int32)], weights[None] / each


def _mean_distance(mean: Array, sd: Array) -> Array:
    """Return the mean absolute value of a normal."""
    z = mean / jnp.where(sd == 0, 1.0, sd)
    smooth = sd * math.sqrt(2 / math.pi) * jnp.exp(-0.5 * z**2) + mean * erf(z * 0.5**0.5)
    return jnp.where(sd == 0, jnp.abs(mean), smooth)
