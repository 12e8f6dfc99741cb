"""Enumeration for many responses. Each listed model is factorised once for all of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import sparse

from bmxjax._runtime.checkpoints.store import CheckpointStore
from bmxjax.selection.conjugate.least_squares import Fits
from bmxjax.selection.enumeration.blocks import Blocks
from bmxjax.selection.space import Models

Coordinates = Float[np.ndarray, "responses rows"]

_ELEMENT_CHUNK_SIZE = 2**21
_LISTED_CHUNK_SIZE = 64
# The residuals here are good to rounding times the condition of the columns.
_MIN_UNEXPLAINED = 1e-14


class Sums(NamedTuple):
    """Each response's posterior over some models, in standard units.

    `least` is the smallest 1 - R2 among them, or 0 if rounding could have swayed the sums.
    """

    log_total: Float[np.ndarray, " responses"]
    inclusion: Float[np.ndarray, "responses p"]
    noise: Float[np.ndarray, " responses"]
    mean: Float[np.ndarray, "responses p"]
    covariance: Float[np.ndarray, "responses p p"]
    least: Float[np.ndarray, " responses"]

    def joined(self, other: Sums) -> Sums:
        log_total = np.logaddexp(self.log_total, other.log_total)
        share, gap = np.exp(other.log_total - _finite(log_total)), other.mean - self.mean
        own_share = np.exp(self.log_total - _finite(log_total))
        inclusion, noise, mean, within = (
            (own_share * a.T + share * b.T).T for a, b in zip(self[1:5], other[1:5])
        )
        between = (own_share * share)[:, None, None] * gap[:, :, None] * gap[:, None, :]
        least = np.minimum(self.least, other.least)
        return Sums(log_total, inclusion, noise, mean, within + between, least)


def sum_models(
    blocks: Blocks,
    coordinates: Coordinates,
    advance: Callable[[float], Any],
    checkpoint_store: CheckpointStore,
) -> Sums:
    """Sum over every model, and tell `advance` of progress, in responses."""
    listed, (p, rows) = blocks.listed, blocks.design.root[:-1].shape
    step, total = min(len(listed), blocks.batch, _LISTED_CHUNK_SIZE), None
    width = max(rows, p, (listed.shape[1] + len(blocks.branched) + 2) ** 2)
    size = max(1, min(blocks.capacity // step, _ELEMENT_CHUNK_SIZE // (step * width + p * p)))

    def recalled(models: Models, shared: Fits, own: Coordinates) -> Sums:
        compute = partial(_sum_blocks, blocks, models, shared, own)
        return checkpoint_store.load_or_compute(
            (models, blocks.branched, own), compute, Sums._make(range(6))
        )

    for models in np.split(listed, range(step, len(listed), step)):
        work, parts = partial(recalled, models, blocks.fit(models)), []
        for part in blocks.map(work, coordinates, size):
            parts.append(part)
            advance(len(part.noise) * len(models) / len(listed))
        sums = Sums(*map(np.concatenate, zip(*parts)))
        total = sums if total is None else total.joined(sums)
    assert total is not None
    return total


def _sum_blocks(blocks: Blocks, listed: Models, shared: Fits, coordinates: Coordinates) -> Sums:
    fits = _refitted(blocks, listed, shared, coordinates)
    each, p = blocks.posteriors(listed, fits), blocks.design.p
    max_log_weight = each.max_log_weights.max(axis=1)
    scales = np.exp(each.max_log_weights - _finite(max_log_weight)[:, None])
    total = np.maximum(np.sum(scales * each.masses, axis=1), 1)
    scales /= total[:, None]
    weights = scales * each.masses

    # Padding has zeros, which do no harm in column 0.
    columns = np.maximum(blocks.columns(listed), 0)
    means = _gathered(each.means, columns + p * np.arange(len(listed))[:, None], len(listed) * p)
    means = means.reshape(len(coordinates), len(listed), p)
    mean = np.einsum("rb,rbp->rp", weights, means)
    deviations = (means - mean[:, None]) * np.sqrt(weights)[..., None]
    pairs = p * columns[:, :, None] + columns[:, None, :]
    within = _gathered(weights[..., None, None] * each.covariances, pairs, p * p)
    return Sums(
        max_log_weight + np.log(total),
        _gathered(scales[..., None] * each.shares, columns, p),
        np.sum(weights * each.noises, axis=1),
        mean,
        within.reshape(-1, p, p) + deviations.mT @ deviations,
        _least_unexplained(shared, fits),
    )


def _refitted(blocks: Blocks, listed: Models, shared: Fits, coordinates: Coordinates) -> Fits:
    """Return the fits with each response in place of the shared design's."""
    root, ridge = blocks.design.root, blocks.evidence.ridge or 0.0
    columns = root[listed] * (listed >= 0)[..., None]
    slopes = coordinates @ columns.mT @ shared.scale @ shared.scale.mT
    # An error in the slopes enters the residuals' squares only at second order.
    residuals = coordinates - slopes @ columns
    squares = np.sum(residuals**2, axis=-1) + ridge * np.sum(slopes**2, axis=-1)
    products = np.concatenate([residuals @ root[blocks.branched].T, squares[..., None]], axis=-1)
    repeated_slopes, remainder = (
        np.repeat(array[None], len(coordinates), axis=0) for array in shared[1:3]
    )
    repeated_slopes[..., -1] = slopes.swapaxes(0, 1)
    remainder[..., -1] = remainder[..., -1, :] = products.swapaxes(0, 1)
    return shared._replace(slopes=repeated_slopes, remainder=remainder)


def _least_unexplained(shared: Fits, fits: Fits) -> Float[np.ndarray, " responses"]:
    """The tree subtracts what columns explain, which loses digits where they explain nearly all."""
    regular = shared.log_weights > -np.inf
    remainder, gram = fits.remainder[:, regular], shared.remainder[regular, :-1, :-1]
    products, start = remainder[..., :-1, -1].swapaxes(0, 1), remainder[..., -1, -1]
    least = start - np.sum(products @ np.linalg.inv(gram) * products, axis=-1).T
    rounding = float(jnp.finfo(jnp.result_type(float)).eps) ** 0.4
    accurate = least > np.maximum(rounding * start, _MIN_UNEXPLAINED)
    return np.where(accurate, least, 0).min(axis=1, initial=1)


def _gathered(values: np.ndarray, indices: np.ndarray, length: int) -> np.ndarray:
    """Return `np.bincount(indices, each, length)` for each response's values."""
    count = indices.size
    entries = np.ones(count), indices.ravel(), np.arange(count + 1)
    return values.reshape(len(values), count) @ sparse.csr_array(entries, shape=(count, length))


def _finite(log_weights: np.ndarray) -> np.ndarray:
    return np.where(log_weights > -np.inf, log_weights, 0)
