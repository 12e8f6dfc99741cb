"""Weights for several fits, from their leave-one-out log densities (Yao et al. 2018)."""

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

LogDensities = Float[np.ndarray, "n fits"]

_REPLICATES = 1000
_ROW_CHUNK_SIZE = 4096
_MAX_NEWTON_STEPS = 100


def stacking_weights(log_densities: LogDensities) -> Float[np.ndarray, " fits"]:
    """Return the point of the simplex at which the mixture has the best log score."""
    from scipy.optimize import nnls  # Slow to import, and only needed here.

    # A row's common factor does not move the optimum, and would underflow.
    densities = np.exp(log_densities - log_densities.max(axis=1, keepdims=True))
    n, count = densities.shape

    def loss(weights: np.ndarray) -> float:
        """Its minimum over weights that are not negative sums to 1."""
        return weights.sum() - np.log(np.maximum(densities @ weights, 1e-300)).mean()

    weights = np.full(count, 1 / count)
    for _ in range(_MAX_NEWTON_STEPS):
        shares = densities / (densities @ weights)[:, None]
        slopes = 1 - shares.mean(axis=0)
        # The ridge shares a weight equally among copies of one fit.
        root = np.linalg.cholesky(shares.T @ shares / n + 1e-10 * np.eye(count)).T
        aim = nnls(root, root @ weights - np.linalg.solve(root.T, slopes), maxiter=30 * count)[0]
        move = aim - weights
        if -slopes @ move < 1e-14:
            break
        lengths = (t for t in 0.5 ** np.arange(40) if loss(weights + t * move) < loss(weights))
        if not (length := next(lengths, 0.0)):
            break
        weights = weights + length * move
    return weights / weights.sum()


def pseudo_bma_weights(
    log_densities: LogDensities, rng: np.random.Generator
) -> Float[np.ndarray, " fits"]:
    """Return the softmax of the total scores, averaged over a Bayesian bootstrap of the rows."""
    centred = np.maximum(log_densities - log_densities.max(axis=1, keepdims=True), -1e100)
    totals, masses = np.zeros((_REPLICATES, centred.shape[1])), np.zeros((_REPLICATES, 1))
    for start in range(0, len(centred), _ROW_CHUNK_SIZE):
        block = centred[start : start + _ROW_CHUNK_SIZE]
        draws = rng.standard_exponential((_REPLICATES, len(block)))
        totals, masses = totals + draws @ block, masses + draws.sum(axis=1, keepdims=True)
    return softmax(len(centred) * totals / masses, axis=1).mean(axis=0)
