"""A Gaussian regression under a slab whose coefficients and noise integrate out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.special import gammainccinv

from bmxjax._runtime.chunking import map_chunks_on_host
from bmxjax.selection import slabs
from bmxjax.selection.conjugate.evidence import Evidence, Moments, evidence_of
from bmxjax.selection.conjugate.g_mixtures import g_quantiles
from bmxjax.selection.conjugate.least_squares import fits_in_parts, scale_by_model
from bmxjax.selection.design.matrix import Design
from bmxjax.selection.estimates import Rows, Sample
from bmxjax.selection.pooling import Part, Pooled, by_column
from bmxjax.selection.space import Models, distinct

_PADDED = 2048
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Conjugate:
    design: Design
    slab: slabs.Slab

    def evidence(self, largest: int = 0) -> Evidence:
        """Return the evidence of models with up to `largest` columns."""
        return evidence_of(self.slab, self.design.n, self.design.floor, largest)

    def assess(self, models: Models) -> Assessment:
        parts = [
            (fits.coefficients, np.sum(fits.scale**2, axis=2), fits.unexplained, fits.log_weights)
            for _, fits in fits_in_parts(self.design.root, self.evidence().ridge, models)
        ]
        coefficients, variances, unexplained, log_weights = map(np.concatenate, zip(*parts))
        log_factors, moments = self.scores(np.sum(models >= 0, axis=1), unexplained)
        return Assessment(coefficients, variances, unexplained, log_weights + log_factors, moments)

    def r_squared(self, models: Models) -> Float[np.ndarray, " models"]:
        """Return the R2 of least squares, also for the singular models that a ridge allows."""
        ridge = self.evidence().ridge and 1e-20
        parts = [fits.unexplained for _, fits in fits_in_parts(self.design.root, ridge, models)]
        return np.clip(1 - np.concatenate(parts), 0, 1)

    def log_bayes_factors(self, sizes: np.ndarray, unexplained: np.ndarray) -> np.ndarray:
        return self.scores(sizes, unexplained)[0]

    def scores(
        self, sizes: Int[np.ndarray, " models"], unexplained: Float[np.ndarray, " models"]
    ) -> tuple[Float[np.ndarray, " models"], Any]:
        """Return the log Bayes factors, less a ridge's part, and the `Moments`."""
        evidence = self.evidence(int(sizes.max()))
        scores = map_chunks_on_host(
            lambda part, _: _scores(evidence, *part), (sizes, unexplained), _PADDED
        )
        return jax.tree.map(lambda values: values.astype(float), scores)


class Assessment(NamedTuple):
    """Each model's least-squares fit, the diagonal of its (X'X)^-1, and its evidence."""

    coefficients: Float[np.ndarray, "models width"]
    variances: Float[np.ndarray, "models width"]
    unexplained: Float[np.ndarray, " models"]
    log_bayes_factors: Float[np.ndarray, " models"]
    moments: Any


class Ensemble:
    """The coefficients' posterior over equally weighted models, each worked out on first use.

    Each model is paired with stratified values of g and the noise, given which it is normal.
    The moments need neither. `pooled` gives them over all models, where that is known, and `rare`
    gives the means and variances of some columns that too few of the models have.
    """

    def __init__(
        self,
        problem: Conjugate,
        models: Callable[[], Models],
        rng: np.random.Generator,
        pooled: Pooled | None = None,
        rare: Callable[[], tuple[np.ndarray, np.ndarray, np.ndarray]] | None = None,
    ) -> None:
        self._problem, self._list_models, self._rng = problem, models, rng
        self._design, self._ridge = problem.design, problem.evidence().ridge
        self._rare = rare
        if pooled is not None:
            self._pooled = pooled

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = self._pooled.mean.copy(), self._pooled.variances
        if self._rare:
            columns, mean[columns], variance[columns] = self._rare()
        return mean, variance

    @property
    def noise(self) -> float:
        return self._pooled.noise

    @cached_property
    def normals(self) -> tuple[Sample, np.ndarray]:
        (models, indices), fits, (kept, noise) = self._models, self._fits, self._scales
        means = kept[:, None] * fits.coefficients[indices]
        sds = np.sqrt((kept * noise)[:, None] * fits.variances[indices])
        return Sample(models[indices], means, np.zeros(len(indices)), np.sqrt(noise)), sds

    @cached_property
    def sample(self) -> Sample:
        (models, indices), (kept, noise), centres = self._models, self._scales, self.normals[0]
        errors = self._rng.standard_normal(centres.values.shape) * np.sqrt(kept * noise)[:, None]
        for part, fits in fits_in_parts(self._design.root, self._ridge, models):
            mine = np.flatnonzero((indices >= part.start) & (indices < part.stop))
            errors[mine] = scale_by_model(fits.scale, indices[mine] - part.start, errors[mine])
        intercepts = self._rng.normal(0, np.sqrt(noise / self._design.weight))
        return centres._replace(values=centres.values + errors, intercepts=intercepts)

    def linear_moments(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        variance = self._pooled.variance_along(rows) + self.noise / self._design.weight
        return rows @ self.moments[0], variance

    def linear_normals(self, rows: Rows) -> tuple[np.ndarray, ...]:
        (models, indices), (kept, noise), centres = self._models, self._scales, self.normals[0]
        leverages = np.empty((len(models), len(rows)))
        for part, fits in fits_in_parts(self._design.root, self._ridge, models):
            leverages[part] = np.sum((fits.scale.mT @ rows.T[models[part]]) ** 2, axis=1)
        means = rows @ by_column(self._design.p, centres.models, centres.values).T
        return means, noise * (kept * leverages[indices].T + 1 / self._design.weight)

    @cached_property
    def _models(self) -> tuple[Models, Int[np.ndarray, " normals"]]:
        return distinct(self._list_models())

    @cached_property
    def _fits(self) -> Assessment:
        return self._problem.assess(self._models[0])

    @cached_property
    def _pooled(self) -> Pooled:
        (models, indices), parts = self._models, []
        weights = np.bincount(indices) / len(indices)
        for part, fits in fits_in_parts(self._design.root, self._ridge, models):
            _, moments = self._problem.scores(np.sum(models[part] >= 0, axis=1), fits.unexplained)
            t, t2, noise, spread = moments
            fit = fits.coefficients
            covariances = spread[:, None, None] * (fits.scale @ fits.scale.mT)
            covariances += (t2 - t**2)[:, None, None] * fit[:, :, None] * fit[:, None, :]
            means = (1 - t)[:, None] * fit
            parts.append(
                Part.of(self._design.p, models[part], weights[part], means, covariances, noise)
            )
        return Pooled.of(parts)

    @cached_property
    def _scales(self) -> tuple[Float[np.ndarray, " normals"], Float[np.ndarray, " normals"]]:
        """Return g / (1 + g) and the noise variance, at the points of a lattice in each model."""
        (models, indices), fits, evidence = self._models, self._fits, self._problem.evidence()
        counts, ranks = np.bincount(indices), np.empty(len(indices))
        ranks[np.argsort(indices, kind="stable")] = np.arange(len(indices))
        ranks -= (counts.cumsum() - counts)[indices]
        # A model's few points are shifted, or those of all rare models would sit at the median.
        shifts = np.where(counts[indices] > 256, 0.5, (indices + 1) * 2**0.5 % 1)
        first, second = (
            (ranks + shifts) / counts[indices],
            ((ranks + shifts) * _GOLDEN + indices * 3**0.5) % 1,
        )
        sizes, unexplained = (
            np.sum(models >= 0, axis=1),
            np.clip(fits.unexplained, evidence.floor, 1),
        )
        slab, t = self._problem.slab, fits.moments.shrinkage[indices]
        if isinstance(slab, slabs.MixtureOverG):
            t = 1 / (1 + g_quantiles(slab, self._design.n, sizes, unexplained, indices, second))
        chi_squared = 2 * gammainccinv(evidence.degrees_of_freedom(sizes[indices]) / 2, first)
        return 1 - t, (t + (1 - t) * unexplained[indices]) / chi_squared


@jax.jit
def _scores(evidence: Evidence, sizes: Any, unexplained: Any) -> tuple[jax.Array, Moments]:
    return evidence.log_bayes_factor(sizes, unexplained), evidence.moments(sizes, unexplained)
