"""Each coefficient's posterior: a point mass at 0, and a slab."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from bmxjax.results.summary import mixture_quantiles
from bmxjax.selection.estimates import Coefficients

_COLUMN_CHUNK_SIZE = 64


class Marginals:
    """The columns' posteriors in standard units. `inclusion` sets the point masses."""

    def __init__(self, coefficients: Coefficients, inclusion: Float[np.ndarray, " p"]) -> None:
        self._coefficients, self._inclusion = coefficients, inclusion

    def quantiles(self, levels: Sequence[float]) -> Float[np.ndarray, "p levels"]:
        result = np.zeros((len(self._inclusion), len(levels)))
        (columns,) = np.nonzero(self._inclusion > min(*levels, *(1 - level for level in levels)))
        for start in range(0, len(columns), _COLUMN_CHUNK_SIZE):
            part = columns[start : start + _COLUMN_CHUNK_SIZE]
            result[part] = mixture_quantiles(
                levels, *np.stack([*map(self._mixture, part.tolist())], axis=1)
            )
        # The search stops within rounding of a point mass.
        return np.where(
            np.abs(result) < 1e-12 * np.sqrt(self._coefficients.moments[1])[:, None], 0, result
        )

    def cdf(self, column: int, values: Float[np.ndarray, " m"]) -> Float[np.ndarray, " m"]:
        mixture = self._mixture(column)
        return mixture_cdf(values, *mixture[:, mixture[2] > 0])

    def _mixture(self, column: int) -> Float[np.ndarray, "3 normals+1"]:
        """Return the means, sds and weights of normals, of which the last is the point mass."""
        (sample, sds), (order, starts) = self._coefficients.normals, self._by_column
        mine, mixture = order[starts[column] : starts[column + 1]], np.zeros((3, len(sds) + 1))
        mixture[:2, : len(mine)] = sample.values.flat[mine], sds.flat[mine]
        mixture[2, : len(mine)] = self._inclusion[column] / max(len(mine), 1)
        mixture[2, -1] = 1 - self._inclusion[column] * (len(mine) > 0)
        return mixture

    @cached_property
    def _by_column(self) -> tuple[np.ndarray, np.ndarray]:
        columns = self._coefficients.normals[0].models.ravel()
        order = np.argsort(columns, kind="stable")
        return order, np.searchsorted(columns[order], np.arange(len(self._inclusion) + 1))


def mixture_cdf(
    values: np.ndarray, means: np.ndarray, sds: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    def at(value: float) -> float:
        return weights @ np.where(
            sds > 0, ndtr((value - means) / np.where(sds > 0, sds, 1)), value >= means
        )

    return np.minimum([at(value) for value in values], 1)
