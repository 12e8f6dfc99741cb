"""The coefficients' posterior as draws."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float
from scipy import sparse

from bmxjax.selection.estimates import Rows, Sample
from bmxjax.selection.pooling import by_column


@dataclass(frozen=True)
class Drawn:
    sample: Sample
    p: int

    @cached_property
    def moments(self) -> tuple[Float[np.ndarray, " p"], Float[np.ndarray, " p"]]:
        models, values = self.sample[:2]
        columns, mean = models[models >= 0], self._matrix.mean(axis=0)
        squares = np.bincount(columns, (values[models >= 0] - mean[columns]) ** 2, self.p)
        zeros = len(models) - np.bincount(columns, minlength=self.p)
        return mean, (squares + zeros * mean**2) / len(models)

    @property
    def normals(self) -> tuple[Sample, np.ndarray]:
        return self.sample, np.zeros_like(self.sample.values)

    @property
    def noise(self) -> float:
        return float(np.mean(self.sample.dispersions**2))

    def linear_moments(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        values = self.linear_normals(rows)[0]
        return values.mean(axis=1), values.var(axis=1)

    def linear_normals(self, rows: Rows) -> tuple[np.ndarray, ...]:
        values = rows @ self._matrix.T + self.sample.intercepts
        return values, np.broadcast_to(0.0, values.shape)

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        return by_column(self.p, *self.sample[:2])
