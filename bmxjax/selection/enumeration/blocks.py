"""The models of an enumeration, in blocks that fit the cache.

A block is one listed model, which NumPy projects out by QR, with every subset of the branched
columns, which XLA works through.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.special import logsumexp

from bmxjax._runtime.cores import get_core_count
from bmxjax._runtime.threads import Threads
from bmxjax.kernels.subsets import subset_members
from bmxjax.selection.conjugate.least_squares import Fits, fit_models, models_at_once
from bmxjax.selection.conjugate.posterior import Conjugate
from bmxjax.selection.enumeration import block_sums
from bmxjax.selection.enumeration.block_sums import Block, split_features
from bmxjax.selection.enumeration.planning import Plan
from bmxjax.selection.pooling import Part
from bmxjax.selection.space import Models, Space, packed

_MODEL_CHUNK_SIZE = 2**20


class Posteriors(NamedTuple):
    """The posterior within each block, over its listed columns and then its branched ones.

    The `masses`, and their `shares` by column and `by_size`, are relative to the heaviest model's
    weight, whose log is in `peaks`.
    """

    max_log_weights: Float[np.ndarray, "*responses blocks"]
    masses: Float[np.ndarray, "*responses blocks"]
    shares: Float[np.ndarray, "*responses blocks columns"]
    by_size: Float[np.ndarray, "*responses blocks branched+1"]
    means: Float[np.ndarray, "*responses blocks columns"]
    covariances: Float[np.ndarray, "*responses blocks columns columns"]
    noises: Float[np.ndarray, "*responses blocks"]


class BlockAccumulator(NamedTuple):
    """Some blocks' sums, relative to the weight whose log is `scale`."""

    scale: float
    max_log_weights: Float[np.ndarray, " blocks"]
    log_masses: Float[np.ndarray, " blocks"]
    columns: Float[np.ndarray, " p"]
    sizes: Float[np.ndarray, " sizes"]
    part: Part


class Blocks:
    """The blocks of a plan. `capacity` of them fit in one compiled call."""

    def __init__(self, problem: Conjugate, space: Space, plan: Plan) -> None:
        self.design, self.space = problem.design, space
        self.listed, self.branched = plan
        width = self.listed.shape[1] + len(self.branched)
        self.evidence = problem.evidence(width)
        self.capacity = min(1024, _MODEL_CHUNK_SIZE >> len(self.branched))
        self.batch = min(self.capacity, models_at_once(self.design.root, width + 1))

    def map(
        self, function: Callable[[np.ndarray], Any], items: np.ndarray, size: int = 0
    ) -> Iterator[Any]:
        """Apply a function to batches of items, by default listed models, on every core."""
        size = size or self.batch
        with Threads(get_core_count()) as pool:
            yield from pool.map(function, np.split(items, range(size, len(items), size)))

    def fit(self, listed: Models) -> Fits:
        return fit_models(self.design.root, self.evidence.ridge, listed, self.branched)

    def columns(self, listed: Models) -> Models:
        return np.hstack([listed, np.tile(self.branched, (len(listed), 1))])

    def posteriors(self, listed: Models, fits: Fits) -> Posteriors:
        """Sum each block. The fits' slopes and remainders may have a first axis of responses."""
        totals, count, width = (
            self._run(block_sums.totals_of, listed, fits),
            len(self.branched),
            listed.shape[1],
        )
        inclusion, by_size = split_features(totals.features, count)
        masses = np.maximum(by_size.sum(axis=-1), 1)

        # A listed column's coefficient is linear in u = (branched coefficients, t, 1).
        second = totals.moments / np.maximum(totals.moments[..., -1:, -1:], 1)
        mean = second[..., -1:]
        identity = np.broadcast_to(np.eye(count, count + 2), (*masses.shape, count, count + 2))
        linear = np.concatenate([-fits.slopes, fits.slopes[..., -1:]], axis=-1)
        linear = np.concatenate([linear, identity], axis=-2)
        covariances = linear @ (second - mean * mean.mT) @ linear.mT
        spreads = (totals.spread / masses)[..., None, None]
        covariances[..., :width, :width] += spreads * (fits.scale @ fits.scale.mT)
        shares = np.concatenate([(listed >= 0) * masses[..., None], inclusion], axis=-1)
        means, noises = (linear @ mean)[..., 0], totals.noise / masses
        return Posteriors(
            totals.max_log_weight, masses, shares, by_size, means, covariances, noises
        )

    def accumulate(self, indices: np.ndarray) -> BlockAccumulator:
        listed, count = self.listed[indices], len(self.branched)
        fits = self.fit(listed)
        max_log_weights, masses, shares, by_size, means, covariances, noises = self.posteriors(
            listed, fits
        )
        scale = float(max_log_weights.max())
        weights = np.exp(max_log_weights - (scale if scale > -np.inf else 0))
        models, shares, p = self.columns(listed), shares * weights[:, None], self.design.p
        sizes = self.space.count(listed)[:, None] + np.arange(count + 1)
        length = self.space.largest + 1
        return BlockAccumulator(
            scale,
            max_log_weights,
            max_log_weights + np.log(masses),
            np.bincount(np.maximum(models, 0).ravel(), shares.ravel(), p),
            np.bincount(sizes.ravel(), (by_size * weights[:, None]).ravel(), length)[:length],
            Part.of(p, models, weights * masses, means, covariances, noises),
        )

    def best(self, indices: np.ndarray, count: int) -> tuple[Models, np.ndarray]:
        """Return the heaviest models in some blocks, and their log weights."""

        def heaviest(log_weights: np.ndarray) -> np.ndarray:
            top_indices = np.argpartition(-log_weights, min(count, len(log_weights)) - 1)[:count]
            top_indices = top_indices[np.lexsort((top_indices, -log_weights[top_indices]))]
            return top_indices[log_weights[top_indices] > -np.inf]

        def of_batch(batch: np.ndarray) -> tuple[np.ndarray, ...]:
            log_weights = self._log_weights(batch)
            blocks, subsets = np.divmod(heaviest(log_weights.ravel()), log_weights.shape[1])
            return batch[blocks], subsets, log_weights[blocks, subsets]

        blocks, subsets, log_weights = map(np.concatenate, zip(*self.map(of_batch, indices)))
        order = heaviest(log_weights)
        return self._models(blocks[order], subsets[order]), log_weights[order]

    def stratified(self, log_masses: np.ndarray, count: int) -> Models:
        """Return the models at evenly spaced points of the posterior's cumulative distribution."""
        masses = np.exp(log_masses - logsumexp(log_masses))
        ends = masses.cumsum()
        points = (np.arange(count) + 0.5) / count * ends[-1]
        blocks = np.searchsorted(ends, points)
        within = np.clip(1 - (ends[blocks] - points) / masses[blocks], 1e-12, 1 - 1e-12)

        def of_batch(batch: np.ndarray) -> np.ndarray:
            subsets = []
            for block, log_weights in zip(batch, self._log_weights(batch)):
                sums = np.exp(log_weights - log_weights.max()).cumsum()
                mine = within[slice(*np.searchsorted(blocks, [block, block + 1]))]
                subsets.append(np.searchsorted(sums, mine * sums[-1]))
            return np.concatenate(subsets)

        return self._models(blocks, np.concatenate([*self.map(of_batch, np.unique(blocks))]))

    def _models(self, blocks: np.ndarray, subsets: np.ndarray) -> Models:
        chosen = np.where(subset_members(len(self.branched))[subsets], self.branched, -1)
        return packed(np.hstack([self.listed[blocks], chosen]))

    def _log_weights(self, indices: np.ndarray) -> Float[np.ndarray, "blocks subsets"]:
        listed = self.listed[indices]
        return self._run(block_sums.log_weights_of, listed, self.fit(listed))

    def _run(self, kernel: Callable[..., Any], listed: Models, fits: Fits) -> Any:
        space, ridge = self.space, self.evidence.ridge
        sizes = space.count(listed)[:, None] + np.arange(len(self.branched) + 1)
        size_weights = space.size_weights(sizes.max() + 1)[sizes]
        size_weights += (fits.log_weights + space.sum_of_log_odds(listed))[:, None]
        terms = space.terms.of_column[self.branched]
        log_odds = np.tile(space.log_odds[terms] + np.log(ridge or 1) / 2, (len(listed), 1))
        for child, parent in space.terms.needs[np.isin(space.terms.needs[:, 0], terms)]:
            absent = ~np.any(listed == space.terms.starts[parent], axis=1)
            log_odds[absent, np.searchsorted(terms, child)] = -np.inf
        blocks = Block(fits.remainder, np.sum(listed >= 0, axis=1), log_odds, size_weights)
        shape = fits.remainder.shape[:-2]
        count = math.prod(shape)

        def padded(gram: np.ndarray, *rest: np.ndarray) -> Iterator[np.ndarray]:
            # Resizing repeats the listed models' parts for each response.
            for array in gram.reshape(count, *gram.shape[-2:]), *rest:
                yield np.resize(array, (self.capacity, *array.shape[1:]))

        def trimmed(result: Array) -> np.ndarray:
            return np.asarray(result)[:count].astype(float).reshape(*shape, *result.shape[1:])

        return jax.tree.map(trimmed, kernel(self.evidence, Block(*padded(*blocks)), count))
