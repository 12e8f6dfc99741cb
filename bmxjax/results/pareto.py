"""Pareto smoothing of importance ratios (Vehtari et al. 2024), for many sets of them at once.

ArviZ's takes the sets one by one, and takes as long to import as a small fit does to run.
"""

import math

import numpy as np
from jaxtyping import Float, Int

# A weak prior draws the shape toward 1/2, and counts for this many ratios.
_PRIOR_RATIOS = 10
_MIN_RATIOS = 5
# Ratios within a factor of 2 need no fit to be trusted.
_LEVEL = math.log(2)


def tail_length(draws: int) -> int:
    return int(min(draws / 5, 3 * math.sqrt(draws)))


@np.errstate(all="ignore")
def smoothed_tail(
    log_ratios: Float[np.ndarray, "sets tail+1"],
) -> tuple[Float[np.ndarray, "sets tail"], Float[np.ndarray, " sets"]]:
    """Return the largest log ratios as a fitted Pareto tail has them, and that tail's shape k.

    They come in rising order, after the one that the tail begins at. A tail that cannot be fitted
    stays as it is. Its k is 0 if it is level, and otherwise infinite.
    """
    start, largest, tail = log_ratios[:, :1], log_ratios[:, -1:], log_ratios[:, 1:]
    length, ratios = tail.shape[1], np.exp(log_ratios - largest)
    excesses = ratios[:, 1:] - ratios[:, :1]
    # Ratios that tie with the start are not in the tail, and would make it look light.
    count = np.count_nonzero(excesses > 0, axis=1, keepdims=True)
    shape, scale = _fit(excesses, count)
    chances = np.maximum(np.arange(length) - (length - count) + 0.5, 0) / count
    quantiles = scale * np.expm1(-shape * np.log1p(-chances)) / shape
    smoothed = largest + np.minimum(np.log(ratios[:, :1] + quantiles), 0)
    fitted = np.isfinite(smoothed).all(axis=1, keepdims=True) & (count >= _MIN_RATIOS)
    # A few ties at the top may be copies of one draw, which say nothing of a bound.
    ties = np.count_nonzero(tail == largest, axis=1, keepdims=True)
    is_level = (2 * ties > length) | (~fitted & (largest - start < _LEVEL))
    k = np.where(is_level & np.isfinite(largest), 0.0, np.where(fitted, shape, np.inf))
    return np.where(fitted & ~is_level & (ties < _MIN_RATIOS), smoothed, tail), k[:, 0]


def _fit(
    excesses: Float[np.ndarray, "sets tail"], count: Int[np.ndarray, "sets 1"]
) -> tuple[Float[np.ndarray, "sets 1"], Float[np.ndarray, "sets 1"]]:
    """Return the shape and scale of a generalised Pareto distribution (Zhang and Stephens 2009).

    All but the last `count` excesses are 0, and are left out.
    """
    length = excesses.shape[1]
    points = 30 + math.isqrt(length)
    quartile = np.take_along_axis(excesses, length - count + (count + 2) // 4 - 1, axis=1)
    offsets = np.sqrt(points / (np.arange(points) + 0.5)) - 1
    rates = offsets / (3 * quartile) - 1 / excesses[:, -1:]  # Each is shape / scale.
    shapes = np.column_stack([np.log1p(r[:, None] * excesses).sum(1) for r in rates.T]) / count
    profile = count * (np.log(rates / shapes) - shapes)
    weights = np.exp(profile - profile.max(axis=1, keepdims=True))
    rate = (np.vecdot(weights, rates) / weights.sum(axis=1))[:, None]
    shape = np.log1p(rate * excesses).sum(axis=1, keepdims=True) / count
    return (count * shape + _PRIOR_RATIOS / 2) / (count + _PRIOR_RATIOS), shape / rate
