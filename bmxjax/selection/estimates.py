"""What enumeration and the samplers hand to a `Selection`, in the design's standard units."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from bmxjax.selection.space import Models

Rows = Float[np.ndarray, "m p"]


class Sample(NamedTuple):
    """Equally weighted draws. The intercept is the linear predictor at the columns' means."""

    models: Models
    values: Float[np.ndarray, "draws width"]
    intercepts: Float[np.ndarray, " draws"]
    dispersions: Float[np.ndarray, " draws"]


class Coefficients(Protocol):
    """The coefficients' posterior, as equally weighted normals, whose sds may be 0."""

    @property
    def sample(self) -> Sample: ...

    @property
    def moments(self) -> tuple[Float[np.ndarray, " p"], Float[np.ndarray, " p"]]:
        """The means and variances."""

    @property
    def normals(self) -> tuple[Sample, Float[np.ndarray, "normals width"]]:
        """The normals' means, and the coefficients' sds in each."""

    @property
    def noise(self) -> float:
        """The mean noise variance of a Gaussian fit."""

    def linear_moments(self, rows: Rows) -> tuple[Float[np.ndarray, " m"], Float[np.ndarray, " m"]]:
        """Return the mean and variance of the linear predictor."""

    def linear_normals(self, rows: Rows) -> tuple[Float[np.ndarray, "m normals"], ...]:
        """Return its mean and variance in each of the normals."""


class SelectionEstimates(NamedTuple):
    """`sizes` is by number of optional terms. `top(count)` gives models and their probabilities."""

    method: str
    inclusion: Float[np.ndarray, " terms"]
    errors: Float[np.ndarray, " terms"]
    sizes: Float[np.ndarray, " sizes"]
    top: Callable[[int], tuple[Models, Float[np.ndarray, " models"]]]
    coefficients: Coefficients
    problems: list[str]
    # The log of the sum of Bayes factors times the `Space`'s weights, where that is known.
    log_total: float = np.nan
