"""Integrals over the prior of g, tabulated so that a model's evidence costs one polynomial.

With r = 1 - R2 and m = (n - 1) / 2, the Bayes factor of k columns is r^-m times

    I(k, z) = E[(1 + g)^(-k/2) (1 + z / (m (1 + g)))^-m],    z = m (1 - r) / r.

log I is smooth in log(1 + z) at any n, and the posterior mean of (1 + g)^-j is I(k + 2j) / I(k).
The trapezoid rule in log g converges geometrically, and no term can overflow.
"""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import softmax

from bmxjax.models.data.validation import Numbers, array_module, is_traced
from bmxjax.selection.slabs import MixtureOverG

_PIECES, _ORDER = 96, 8
# Pieces are even in t / (t + _BEND), where t = log(1 + z): log I is straight at large t.
_BEND, _MAX_T = 8.0, 92.0
_PIECES_PER_UNIT = _PIECES * (_MAX_T + _BEND) / _MAX_T
# So few sizes share a scaling that none underflows.
_BAND = 8
_LOG_G_RANGE = -36.0, _MAX_T + 24
# Fine enough for a size and a hyper-g parameter that sum to about 100.
_TRACED_STEP = 0.1


def table(slab: MixtureOverG, n: int, largest: int) -> Float[Numbers, "sizes pieces order"]:
    """Return the polynomials of log I for every size up to `largest` at least."""
    if is_traced(getattr(slab, "a", None)):
        return _traced_table(slab, n, largest)
    return np.concatenate([_band(slab, n, first) for first in range(0, largest + 1, _BAND)])


def log_integrals(
    polynomials: Float[Array, "sizes pieces order"], size: Int[Array, "*m"], z: Float[Array, "*m"]
) -> Float[Array, "*m"]:
    """Return log I(size, z) from the `table`."""
    t = jnp.minimum(jnp.log(1 + z), _MAX_T)
    coordinate = _PIECES_PER_UNIT * t / (t + _BEND)
    # Without the barrier, each lookup takes the logarithm again.
    coordinate = jax.lax.optimization_barrier(coordinate)
    piece = jnp.clip(coordinate.astype(jnp.int32), 0, _PIECES - 1)
    first, flat = (size.astype(jnp.int32) * _PIECES + piece) * _ORDER, polynomials.ravel()
    value = jnp.zeros_like(t)
    for power in range(_ORDER):
        value = value * (2 * (coordinate - piece) - 1) + flat.take(first + power, mode="clip")
    return jax.lax.optimization_barrier(value)


def g_quantiles(
    slab: MixtureOverG,
    n: int,
    sizes: Int[np.ndarray, " models"],
    unexplained: Float[np.ndarray, " models"],
    model: Int[np.ndarray, " draws"],
    probabilities: Float[np.ndarray, " draws"],
) -> Float[np.ndarray, " draws"]:
    """Return quantiles of g, each under a `model`. A size of 0 and R2 of 0 give the prior."""
    log_g, log_weights = _nodes(slab, n, int(sizes.max()))
    odds, result = (1 - unexplained) / unexplained, np.empty(len(model))
    for first in range(0, len(sizes), 256):
        part, mine = slice(first, first + 256), np.flatnonzero(model // 256 == first // 256)
        posterior = softmax(_log_integrand(n, sizes[part], odds[part], log_g) + log_weights, axis=1)
        # One running sum over all rows puts the CDF of row i between i and i + 1.
        targets = model[mine] - first + np.clip(probabilities[mine], 1e-9, 1 - 1e-9)
        result[mine] = log_g[np.searchsorted(posterior.cumsum(), targets) % len(log_g)]
    return np.exp(result)


@lru_cache(maxsize=256)
def _band(slab: MixtureOverG, n: int, first: int) -> Float[np.ndarray, "sizes pieces order"]:
    within, odds = _knots(n)
    log_g, log_weights = _nodes(slab, n, first + _BAND)
    terms = _log_integrand(n, np.array([first]), odds, log_g) + log_weights
    maximum = terms.max(axis=1, keepdims=True)
    further = np.exp(-np.logaddexp(0, log_g)[:, None] * np.arange(_BAND) / 2)
    values = np.log(np.exp(np.maximum(terms - maximum, -300)) @ further) + maximum
    if first == 0:
        values[:, 0] = -(n - 1) / 2 * np.log1p(odds)  # The null model's Bayes factor is 1.
    by_piece = values.T.reshape(-1, _ORDER)
    return np.linalg.solve(np.vander(within), by_piece.T).T.reshape(_BAND, _PIECES, _ORDER)


def _traced_table(slab: MixtureOverG, n: int, largest: int) -> Float[Array, "sizes pieces order"]:
    """The same in JAX, for derivatives in the prior's parameter, on which no node can depend."""
    (within, odds), log_g = _knots(n), np.arange(*_LOG_G_RANGE, _TRACED_STEP)
    log_weights = slab.log_density(log_g, n) + np.log(_TRACED_STEP)

    @jax.checkpoint
    def of_size(size: Array) -> Array:
        terms = _log_integrand(n, size[None], jnp.asarray(odds), log_g)
        return jax.nn.logsumexp(terms + log_weights[None], axis=1)

    values = jax.lax.map(of_size, jnp.arange(1.0, largest + 1))
    values = jnp.vstack([-(n - 1) / 2 * np.log1p(odds), values]).reshape(-1, _PIECES, _ORDER)
    # Taking out each piece's level keeps the digits that float32 would lose in the product.
    levels = values[..., :1]
    inverse = np.linalg.inv(np.vander(within))
    return jnp.dot(values - levels, inverse.T, precision="highest").at[..., -1:].add(levels)


def _knots(n: int) -> tuple[Float[np.ndarray, " order"], Float[np.ndarray, " pieces*order"]]:
    """Return the points of interpolation within a piece, and R2 / (1 - R2) at all of them."""
    within = np.polynomial.chebyshev.chebpts1(_ORDER)
    bent = (np.arange(_PIECES)[:, None] + (within + 1) / 2).ravel() / _PIECES_PER_UNIT
    return within, np.expm1(_BEND * bent / (1 - bent)) * 2 / (n - 1)


def _nodes(slab: MixtureOverG, n: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return values of log g and their log weights. The integrand narrows as 1 / sqrt(size)."""
    step = min(0.3, (size + getattr(slab, "a", 3)) ** -0.5)
    log_g = np.arange(*_LOG_G_RANGE, step)
    log_weights = slab.log_density(log_g, n) + np.log(step)
    kept = (log_weights > -1e4) | (log_g > 0)
    return log_g[kept], log_weights[kept]


def _log_integrand(
    n: int, sizes: Numbers, odds: Numbers, log_g: np.ndarray
) -> Float[Any, "models nodes"]:
    shift, xp = np.logaddexp(0, log_g)[None], array_module(sizes)
    return -(n - 1) / 2 * xp.log1p(odds[:, None] * np.exp(-shift)) - sizes[:, None] / 2 * shift
