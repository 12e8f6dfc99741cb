"""The tests of calibration. Each gives a p-value that is valid at any number of simulations."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int
from scipy.special import chdtr, chdtrc, ndtr, ndtri

BIN_EDGES = (0.0, 0.05, 0.3, 0.7, 0.95, 1.0)
# An error is itself an estimate, so the real one may be from this share to this multiple of it.
ERROR_RATIOS = (0.5, 1.5)


class Check(NamedTuple):
    """`bias` is 0 and `spread` is 1 for a calibrated sampler, up to chance."""

    size: int
    bias: float
    spread: float
    p_value: float


def rank(truth: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return how many draws, along their first axis, lie below the truth. Ties split at random."""
    return (draws < truth).sum(axis=0) + rng.integers((draws == truth).sum(axis=0) + 1)


def ranked_draws(chains: int, draws: int) -> int:
    """Return how many draws are nearly independent, in a run with an ESS of 100 for each chain."""
    return max(1, min(99, 25 * chains - 1, chains * draws // 5))


def thinning(shape: tuple[int, ...], rng: np.random.Generator) -> Int[np.ndarray, " ranked"]:
    """Return evenly spaced indices among flattened (chain, draw) draws."""
    count, size = ranked_draws(*shape), shape[0] * shape[1]
    return (np.arange(count) * size + rng.integers(size)) // count


def check_ranks(ranks: Int[np.ndarray, " size"], draws: int, rng: np.random.Generator) -> Check:
    """Test the mean, the variance and the whole distribution of the ranks' normal scores."""
    # Spread over its own unit interval, a uniform rank is exactly a continuous uniform.
    uniform = (ranks + rng.random(len(ranks))) / (draws + 1)
    scores, size = ndtri(uniform), len(ranks)
    squares = scores @ scores
    p_values = [
        2 * ndtr(-abs(scores.sum()) / size**0.5),
        2 * min(chdtr(size, squares), chdtrc(size, squares)),
        scipy.stats.kstest(uniform, "uniform").pvalue,
    ]
    return Check(size, scores.mean(), np.sqrt(squares / size), _least(p_values))


def check_probabilities(
    probabilities: Float[np.ndarray, " size"], happened: Bool[np.ndarray, " size"]
) -> Check:
    """Test the count of events in all and in each bin, and the count of lost favourites."""
    chances, bins = np.clip(probabilities, 0, 1), bin_of(probabilities)
    upsets, risks = happened != (chances > 0.5), np.minimum(chances, 1 - chances)
    p_values = [_count_p_value(chances, happened), _count_p_value(risks, upsets)]
    p_values += [_count_p_value(chances[bins == b], happened[bins == b]) for b in np.unique(bins)]
    misses, expected = happened - chances, np.sum(chances * (1 - chances))
    spread = np.sqrt(misses @ misses / expected) if expected else np.nan
    return Check(len(chances), misses.mean(), spread, _least(p_values))


def check_errors(scores: Float[np.ndarray, " size"]) -> Check:
    """Test differences over their reported errors: the sum of their squares, and the largest."""
    (low, high), size = ERROR_RATIOS, len(scores)
    squares = np.nan_to_num(scores @ scores, nan=np.inf, posinf=np.inf)
    p_values = [
        chdtrc(size, squares / high**2),
        chdtr(size, squares / low**2),
        2 * size * ndtr(-np.abs(np.nan_to_num(scores)).max() / high),
    ]
    with np.errstate(invalid="ignore"):
        return Check(size, scores.mean(), np.sqrt(squares / size), _least(p_values))


def bin_of(probabilities: np.ndarray) -> np.ndarray:
    return np.digitize(probabilities, BIN_EDGES[1:-1])


def _count_p_value(chances: Float[np.ndarray, " size"], happened: np.ndarray) -> float:
    """Return the two-sided tail of a sum of independent Bernoulli variables."""
    masses, count = np.ones(1), happened.sum()
    for chance in chances:
        masses = np.convolve(masses, [1 - chance, chance])
    return 2 * min(masses[: count + 1].sum(), masses[count:].sum())


def _least(p_values: list[float]) -> float:
    """Bonferroni's bound holds however the tests depend on each other."""
    return float(min(1.0, len(p_values) * min(p_values)))
