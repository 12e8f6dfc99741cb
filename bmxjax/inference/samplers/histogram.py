"""A proposal for many narrow modes: a histogram on each axis, as in VEGAS (Lepage 1978)."""

import math
from typing import NamedTuple

from jaxtyping import Float

from bmxjax._runtime.backends import Tensor, get_backend
from bmxjax.inference.samplers.proposals import Normal

Points = Float[Tensor, "d count"]

CELL_COUNT = 1024
# This share of each histogram is spread evenly over its cells.
_EVEN_SHARE = 0.15
# The logit of 5/6, the quantile at which a prior's spread is measured.
_LOGIT_OF_SPREAD = math.log(5)
_MIN_QUANTILE = 1e-7


class Marginals(NamedTuple):
    """Independent logistic distributions that resemble the prior, and equal a uniform one."""

    center: Float[Tensor, "d 1"]
    scale: Float[Tensor, "d 1"]

    @classmethod
    def from_normal(cls, wide: Normal) -> Marginals:
        spread = wide.backend.xp.diag(wide.scale)
        return cls(wide.center[:, None], spread[:, None] / _LOGIT_OF_SPREAD)

    def compute_positions(self, quantiles: Points) -> Points:
        xp = get_backend(self.center).xp
        quantiles = xp.clip(quantiles, _MIN_QUANTILE, 1 - _MIN_QUANTILE)
        return self.center + self.scale * xp.log(quantiles / (1 - quantiles))

    def locate(self, positions: Points) -> tuple[Points, Float[Tensor, " count"]]:
        """Return the quantiles of some positions, and their log density."""
        xp, standard = get_backend(positions).xp, (positions - self.center) / self.scale
        tail = xp.exp(-xp.minimum(abs(standard), 60))
        log_densities = -abs(standard) - 2 * xp.log(1 + tail) - xp.log(self.scale)
        return xp.where(standard < 0, tail, 1.0) / (1 + tail), log_densities.sum(axis=0)


class Histogram(NamedTuple):
    """A distribution of quantiles, with the probability of each cell on each axis."""

    probabilities: Float[Tensor, "d cells"]

    @classmethod
    def fit(cls, masses: Float[Tensor, "d cells"], radii: Float[Tensor, " d"]) -> Histogram:
        """Return the one that follows `masses`, averaged over `radii` cells to either side."""
        xp, cells = get_backend(masses).xp, get_backend(masses).xp.arange(CELL_COUNT)
        totals = xp.concatenate([masses[:, :1] * 0, masses.cumsum(axis=1)], axis=1)
        low = xp.maximum(cells - radii.astype(int)[:, None], 0)
        high = xp.minimum(cells + radii.astype(int)[:, None] + 1, CELL_COUNT)
        sums = xp.take_along_axis(totals, high, axis=1) - xp.take_along_axis(totals, low, axis=1)
        means = xp.maximum(sums / (high - low), 1e-30)
        shares = means / means.sum(axis=1, keepdims=True)
        return cls((1 - _EVEN_SHARE) * shares + _EVEN_SHARE / CELL_COUNT)

    def compute_quantiles(self, uniforms: Float[Tensor, "2 d count"]) -> Points:
        xp, edges = get_backend(uniforms).xp, self.probabilities.cumsum(axis=1)[:, :-1]
        cells = xp.stack([*map(xp.searchsorted, edges, uniforms[0])])
        return (cells + uniforms[1]) / CELL_COUNT

    def compute_log_density(self, quantiles: Points) -> Float[Tensor, " count"]:
        xp = get_backend(quantiles).xp
        log_heights = xp.log(self.probabilities * CELL_COUNT)
        return xp.take_along_axis(log_heights, _find_cells(quantiles), axis=1).sum(axis=0)


def sum_by_cell(quantiles: Points, weights: Float[Tensor, " count"]) -> Float[Tensor, "d cells"]:
    backend, d = get_backend(quantiles), len(quantiles)
    cells = _find_cells(quantiles) + CELL_COUNT * backend.xp.arange(d)[:, None]
    return backend.bincount(cells.ravel(), backend.xp.tile(weights, d), d * CELL_COUNT).reshape(
        d, -1
    )


def _find_cells(quantiles: Points) -> Tensor:
    return get_backend(quantiles).xp.clip((quantiles * CELL_COUNT).astype(int), 0, CELL_COUNT - 1)
