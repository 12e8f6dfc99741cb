"""Quantiles of a mixture of normal distributions and point masses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, ArrayLike, Float

_NEWTON_STEPS = 8
_MAX_STEPS = 200


class _Search(NamedTuple):
    low: Array
    high: Array
    guess: Array
    steps: Array


def normal_mixture_quantile(
    probability: Float[ArrayLike, ""],
    means: Float[Array, " components"],
    sds: Float[Array, " components"],
    weights: Float[Array, " components"],
) -> Float[Array, ""]:
    """Return the smallest value at which the mixture's CDF reaches `probability`.

    An sd of 0 is a point mass, so equal weights on draws give their empirical quantile. An
    infinite sd puts half its weight at each infinity. The weights must sum to 1.

    Derivatives of any order are implicit. A quantile on a point mass moves with that mass, and an
    infinite one does not move.
    """
    dtype = jnp.result_type(probability, means, sds, weights, float)
    return _quantile(*(jnp.asarray(array, dtype) for array in (probability, means, sds, weights)))


@jax.custom_jvp
def _quantile(probability: Array, means: Array, sds: Array, weights: Array) -> Array:
    # Shifting the target keeps the bracket finite when some components are infinitely wide.
    infinite_variance = jnp.sum(jnp.where(sds == jnp.inf, weights, 0.0))
    present = (weights > 0) & (sds != jnp.inf)
    target = (probability - infinite_variance / 2) / (1 - infinite_variance)
    weights = jnp.where(present, weights / (1 - infinite_variance), 0.0)
    means, sds = jnp.where(present, means, 0.0), jnp.where(present, sds, 0.0)
    atoms, only_atoms = sds == 0, jnp.all(sds == 0)
    precisions = 1 / jnp.where(atoms, 1.0, sds)
    rounding = _rounding(means)

    def refine(search: _Search) -> _Search:
        z = (search.guess - means) * precisions
        below = jnp.where(atoms, z >= 0, 0.5 * jax.lax.erfc(-z * 0.5**0.5))
        density = jnp.where(atoms, 0.0, _standard_density(z) * precisions)
        excess = jnp.sum(weights * below) - target
        # Between point masses the CDF is flat, so the bracket can jump to the nearest one.
        previous = jnp.max(jnp.where(present & (z >= 0), means, search.low))
        following = jnp.min(jnp.where(present & (z < 0), means, search.high))
        reached = excess >= -rounding
        low = jnp.where(reached, search.low, jnp.where(only_atoms, following, search.guess))
        high = jnp.where(reached, jnp.where(only_atoms, previous, search.guess), search.high)
        low = jnp.where(~only_atoms & (jnp.abs(excess) <= rounding), high, low)
        newton = search.guess - excess / jnp.sum(weights * density)
        trusted = (low < newton) & (newton < high) & (search.steps < _NEWTON_STEPS)
        return _Search(low, high, jnp.where(trusted, newton, (low + high) / 2), search.steps + 1)

    def is_open(search: _Search) -> Array:
        wide = search.high - search.low > rounding * jnp.abs(search.high)
        return wide & (search.steps < _MAX_STEPS)

    # The mixture's quantile lies between those of its components.
    z = ndtri(target)
    low = jnp.min(jnp.where(present, means + z * sds, jnp.inf))
    high = jnp.max(jnp.where(present, means + z * sds, -jnp.inf))
    mean = jnp.sum(weights * means)
    guess = mean + z * jnp.sqrt(jnp.sum(weights * (sds**2 + (means - mean) ** 2)))
    start = _Search(low, high, jnp.clip(guess, low, high), jnp.asarray(0))
    quantile = jax.lax.while_loop(is_open, refine, start).high
    beyond = jnp.where(jnp.less(probability, 0.5), -jnp.inf, jnp.inf)
    quantile = jnp.where((target > 0) & (target < 1), quantile, beyond)
    return jnp.where(jnp.isnan(means + sds).any(), jnp.nan, quantile)


@_quantile.defjvp
def _quantile_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    quantile, (_, means, sds, weights) = _quantile(*primals), primals
    probability_change, mean_changes, sd_changes, weight_changes = tangents
    finite = jnp.isfinite(quantile)
    usable = finite & jnp.isfinite(means)
    smooth, atoms = usable & (sds > 0) & (sds < jnp.inf), usable & (sds == 0)
    offsets, spreads = jnp.where(usable, quantile - means, 0.0), jnp.where(smooth, sds, 1.0)
    z = offsets / spreads
    below = jnp.where(smooth, ndtr(z), jnp.where(atoms, offsets >= 0, 0.5))
    densities = jnp.where(smooth, weights * _standard_density(z) / spreads, 0.0)
    # The CDF at the quantile stays at the probability.
    shifts = jnp.where(smooth, mean_changes, 0.0) + z * jnp.where(smooth, sd_changes, 0.0)
    excess = probability_change + jnp.sum(densities * shifts - below * weight_changes)
    hit = atoms & (jnp.abs(offsets) <= 2 * _rounding(means) * jnp.abs(quantile))
    masses = jnp.where(hit, weights, 0.0)
    on_atom = masses.sum() > 0
    change = jnp.where(on_atom, jnp.sum(masses * jnp.where(hit, mean_changes, 0.0)), excess)
    rate = jnp.where(on_atom, masses.sum(), densities.sum())
    return quantile, jnp.where(rate > 0, change / jnp.where(rate > 0, rate, 1.0), 0.0)


def _rounding(values: Array) -> float:
    return 32 * float(jnp.finfo(values.dtype).eps)


def _standard_density(z: Array) -> Array:
    return jnp.exp(-0.5 * z**2) / (2 * jnp.pi) ** 0.5
