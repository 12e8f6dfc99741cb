"""The mean and covariance of the coefficients over many models, with no dense p-by-p matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from bmxjax.selection.space import Models


class Part(NamedTuple):
    """Some weighted models, their means, and the weighted sums of their covariances and noise."""

    models: Models
    weights: Float[np.ndarray, " models"]
    means: Float[np.ndarray, "models width"]
    within: sparse.csr_array
    noise: float

    @classmethod
    def of(
        cls,
        p: int,
        models: Models,
        weights: Float[np.ndarray, " models"],
        means: Float[np.ndarray, "models width"],
        covariances: Float[np.ndarray, "models width width"],
        noises: Float[np.ndarray, " models"],
    ) -> Part:
        # Padding has zeros, which do no harm in column 0.
        used, indices = np.unique(np.maximum(models, 0), return_inverse=True)
        keys = (indices[:, :, None] * len(used) + indices[:, None, :]).ravel()
        sums = np.bincount(keys, (weights[:, None, None] * covariances).ravel())
        (keys,) = np.nonzero(sums)
        rows, columns = np.divmod(keys, max(len(used), 1))
        within = sparse.csr_array((sums[keys], (used[rows], used[columns])), shape=(p, p))
        return cls(models, weights, means, within, float(weights @ noises))

    def scaled(self, factor: float) -> Part:
        weights, within, noise = self.weights * factor, self.within * factor, self.noise * factor
        return Part(self.models, weights, self.means, within, noise)


class Pooled(NamedTuple):
    """The covariance is `second` less the outer square of `shift`. `noise` is the mean variance.

    The moments are about the heaviest model's mean, so that a sharp posterior does not cancel.
    """

    mean: Float[np.ndarray, " p"]
    second: sparse.csr_array
    shift: Float[np.ndarray, " p"]
    noise: float

    @classmethod
    def of(cls, parts: Sequence[Part]) -> Pooled:
        p, heaviest = parts[0].within.shape[0], max(parts, key=lambda part: part.weights.max())
        index = heaviest.weights.argmax()
        reference = by_column(p, heaviest.models[[index]], heaviest.means[[index]])
        second, shift = sparse.csr_array((p, p)), np.zeros(p)
        for part in parts:
            ones = sparse.csr_array(np.ones((len(part.weights), 1)))
            deviations = by_column(p, part.models, part.means) - ones @ reference
            second += part.within + deviations.T @ (deviations * part.weights[:, None])
            shift += part.weights @ deviations
        return cls(reference.toarray()[0] + shift, second, shift, sum(part.noise for part in parts))

    @property
    def variances(self) -> Float[np.ndarray, " p"]:
        return np.maximum(self.second.diagonal() - self.shift**2, 0)

    def variance_along(self, rows: Float[np.ndarray, "m p"]) -> Float[np.ndarray, " m"]:
        squares = np.sum((rows @ self.second) * rows, axis=1)
        return np.maximum(squares - (rows @ self.shift) ** 2, 0)


def by_column(
    p: int, models: Models, values: Float[np.ndarray, "models width"]
) -> sparse.csr_array:
    """Return a row of length p for each model, with its values in its columns."""
    present = models >= 0
    starts = np.append(0, present.sum(axis=1).cumsum())
    return sparse.csr_array((values[present], models[present], starts), shape=(len(models), p))
