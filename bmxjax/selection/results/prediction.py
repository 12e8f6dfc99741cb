"""A selection's predictions at new rows."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from bmxjax._runtime.pytree import HostOnly
from bmxjax.kernels.scores import Outcome, normal_mixture_scores
from bmxjax.models.data.schema import PredictionSchema
from bmxjax.models.data.validation import refuse, require_choice
from bmxjax.models.prediction import Prediction
from bmxjax.models.predictive_distribution import SIMULATIONS
from bmxjax.results.summary import mixture_quantiles
from bmxjax.selection.estimates import Coefficients
from bmxjax.selection.families import FAMILIES, Binomial, Counts
from bmxjax.selection.regression import Regression

Column = Float[np.ndarray, " m"]

_ELEMENT_CHUNK_SIZE = 2**22
# A count's quantiles average the exact CDFs of this many draws.
_COUNT_DRAWS = 1024
# NumPy cannot draw counts of any mean, so larger ones are scaled up from this.
_MAX_SIMULATED = 1e12


def predict(
    regression: Regression, coefficients: Coefficients, X: Any, kind: str, **given: Any
) -> Prediction:
    schema = PredictionSchema.of([regression.table.schema], X, "X", given)
    rows, *extras = read_rows(regression, X, kind, given)
    return SelectionPredictive(regression, coefficients, rows, kind, *extras).prediction(schema)


def read_rows(
    regression: Regression, X: Any, kind: str, given: dict[str, Any]
) -> tuple[Float[np.ndarray, "m p"], Column, Column, Column]:
    """Return new rows as columns of the design, and their weights, offsets and trials."""
    from bmxjax.selection.design.predictors import require_finite  # These need pandas.
    from bmxjax.selection.design.response import Extras
    from bmxjax.selection.design.tables import as_frame, is_table

    require_choice("kind", kind, ("mean", "latent", "observed", "link"))
    table = regression.table
    rows = np.array(table.encode(X))  # A copy, since intervals come later.
    require_finite(rows, table.terms.columns)
    noisy = kind == "observed" and regression.is_gaussian
    if given["weights"] is not None and not noisy:
        raise ValueError("weights= enters only a Gaussian fit's kind='observed'; leave it out.")
    needed = {"weights": noisy, "offset": True, "trials": kind == "observed"}
    for name, fitted in table.extras._asdict().items():
        if given[name] is None and needed[name] and fitted is not None:
            known = isinstance(fitted, str) and is_table(X) and fitted in as_frame(X, "X").columns
            given[name] = fitted if known or not isinstance(fitted, bool | str) else None
            if given[name] is None and name != "weights":
                raise ValueError(f"The fit has {name}, so predict needs {name}= for the new rows.")
    extras = Extras(**given).read(X, len(rows), table.family, table.schema)
    weights, offset, trials = (
        np.full(len(rows), default) if value is None else value.copy()
        for value, default in zip(extras, (1.0, 0.0, 1.0))
    )
    refuse(lambda w: w == 0, weights, "weights", "a new observation needs a positive weight")
    return rows, weights, offset, trials


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class SelectionPredictive:
    regression: Regression
    coefficients: Coefficients
    rows: Float[np.ndarray, "m p"]
    kind: str
    weights: Column
    offset: Column
    trials: Column

    def prediction(self, schema: PredictionSchema | None = None) -> Prediction:
        # The exact moments of a conjugate fit need no array of normals.
        width = 1 if self.regression.conjugate else len(self.coefficients.sample.models)
        mean, variance = self._in_parts(self._moments, width).T
        return Prediction(
            mean, np.sqrt(variance), OrderedDict(), self.kind, self, None, HostOnly(schema)
        )

    def quantiles(self, levels: tuple[float, ...]) -> Float[np.ndarray, "m levels"]:
        def of_part(part: slice) -> np.ndarray:
            means, variances = self._normals(part)
            if self._counts and self.kind == "observed":
                return np.column_stack(
                    [self._count_quantiles(part, means, level) for level in levels]
                )
            if not variances.any():
                return np.quantile(means, levels, axis=1, method="inverted_cdf").T
            centre, unit, means, sds = _centred(means, variances)
            weights = np.full((1, means.shape[1]), 1 / means.shape[1])
            return centre + unit * mixture_quantiles(levels, means, sds, weights)

        return self._in_parts(of_part, len(self.coefficients.normals[1]))

    def outcomes(self, y: Float[Any, " m"]) -> Outcome:
        if self._counts and self.kind == "observed":
            from bmxjax.selection.design.response import as_counts  # It needs pandas.

            y = as_counts(y, "y")
            if isinstance(self._counts, Binomial):
                refuse(lambda y: y > self.trials, y, "y", "successes cannot outnumber trials")
            scores = partial(self._count_scores, y, np.random.default_rng(0))
        else:
            scores = partial(self._normal_scores, y)
        width = max(2 * SIMULATIONS, len(self.coefficients.normals[1]))
        return Outcome(*self._in_parts(scores, width).T)

    def _normal_scores(self, y: Column, part: slice) -> Float[np.ndarray, "m 4"]:
        centre, unit, means, sds = _centred(*self._normals(part))
        scores = np.array(_scores(((y[part, None] - centre) / unit)[:, 0], means, sds), float)
        return np.column_stack(
            [scores[0] - np.log(unit[:, 0]), scores[1] * unit[:, 0], *scores[2:]]
        )

    def _count_scores(
        self, y: Column, rng: np.random.Generator, part: slice
    ) -> Float[np.ndarray, "m 4"]:
        family, means, dispersions = (
            self._counts,
            self._normals(part)[0],
            self.coefficients.sample.dispersions,
        )
        assert family is not None
        y, trials = y[part, None], self.trials[part, None]
        log_masses = family.distribution(means, trials, dispersions).logpmf(y)
        # The same draws as for the quantiles, so that coverage agrees with the intervals.
        few = _thinned(means), trials, _thinned(dispersions)
        below = np.where(y > 0, family.cdf(np.maximum(y - 1, 0), *few), 0)

        factors = np.maximum(means / _MAX_SIMULATED, 1)
        shape = math.ceil(SIMULATIONS / means.shape[1]), *means.shape
        counts = family.distribution(means / factors, trials, dispersions).rvs(shape, rng)
        errors = np.sort(np.hstack(counts * factors), axis=1) - y
        # The CRPS is twice the mean pinball loss of the quantiles.
        levels = (np.arange(errors.shape[1]) + 0.5) / errors.shape[1]
        return np.column_stack(
            [
                logsumexp(log_masses, axis=1) - np.log(means.shape[1]),
                2 * np.mean(errors * ((errors > 0) - levels), axis=1),
                below.mean(axis=1),
                family.cdf(y, *few).mean(axis=1),
            ]
        )

    @property
    def _counts(self) -> Counts | None:
        family = FAMILIES[self.regression.table.family]
        return family if isinstance(family, Counts) and self.kind != "link" else None

    def _moments(self, part: slice) -> Float[np.ndarray, "m 2"]:
        if family := self._counts:
            means = self._normals(part)[0]
            variance = means.var(axis=1)
            if self.kind == "observed":
                dispersions = self.coefficients.sample.dispersions
                variance += family.variance(means, self.trials[part, None], dispersions).mean(
                    axis=1
                )
            return np.column_stack([means.mean(axis=1), variance])
        mean, variance = self.coefficients.linear_moments(self._standardised(part))
        return np.hstack(
            self._in_units(part, mean[:, None], variance[:, None], self.coefficients.noise)
        )

    def _normals(self, part: slice) -> tuple[np.ndarray, np.ndarray]:
        noises = self.coefficients.normals[0].dispersions ** 2
        linear = self.coefficients.linear_normals(self._standardised(part))
        means, variances = self._in_units(part, *linear, noises)
        return self._counts.mean(
            means, self.trials[part, None]
        ) if self._counts else means, variances

    def _in_units(self, part: slice, *moments: Any) -> tuple[np.ndarray, np.ndarray]:
        (mean, variance, noise), (origin, unit) = moments, self.regression.response_scale
        if self.kind == "observed" and self.regression.is_gaussian:
            variance = (
                variance + noise * self.regression.table.mean_weight / self.weights[part, None]
            )
        return origin + self.offset[part, None] + unit * mean, unit**2 * variance

    def _count_quantiles(self, part: slice, means: np.ndarray, level: float) -> Column:
        """Bisect for the smallest count whose CDF reaches the level, inside Cantelli's bounds."""
        family = self._counts
        assert family is not None
        means, dispersions = _thinned(means), _thinned(self.coefficients.sample.dispersions)
        trials, mean = self.trials[part, None], means.mean(axis=1)
        sd = np.sqrt(means.var(axis=1) + family.variance(means, trials, dispersions).mean(axis=1))
        low = np.maximum(np.floor(mean - sd * (1 / level - 1) ** 0.5), 0)
        high = np.ceil(np.minimum(mean + sd * (level / (1 - level)) ** 0.5, 2.0**52))
        while len(rows := np.flatnonzero(low < high)):
            middle = (low[rows] + high[rows]) // 2
            cdf = family.cdf(middle[:, None], means[rows], trials[rows], dispersions).mean(axis=1)
            low[rows] = np.where(cdf < level, middle + 1, low[rows])
            high[rows] = np.where(cdf < level, high[rows], middle)
        return high

    def _standardised(self, part: slice) -> Float[np.ndarray, "m p"]:
        return self.regression.table.design.standardised(self.rows[part])

    def _in_parts(self, function: Callable[[slice], np.ndarray], width: int) -> np.ndarray:
        size = max(1, _ELEMENT_CHUNK_SIZE // max(width, self.rows.shape[1]))
        starts = range(0, max(len(self.rows), 1), size)
        return np.concatenate([function(slice(start, start + size)) for start in starts])


def _thinned(draws: Float[np.ndarray, "*m draws"]) -> Float[np.ndarray, "*m fewer"]:
    return draws[..., :: max(1, draws.shape[-1] // _COUNT_DRAWS)]


def _centred(means: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each mixture's centre and unit, and its means and sds in those, which fit float32."""
    centre = means.mean(axis=1, keepdims=True)
    unit = np.sqrt(np.mean((means - centre) ** 2 + variances, axis=1, keepdims=True))
    unit = np.where(unit > 0, unit, 1)
    return centre, unit, (means - centre) / unit, np.sqrt(variances) / unit


@jax.jit
def _scores(y: Column, means: Float[Any, "m normals"], sds: Float[Any, "m normals"]) -> Outcome:
    weights = jnp.full(means.shape[1], 1 / means.shape[1])
    return jax.vmap(normal_mixture_scores, (0, 0, 0, None))(y, means, sds, weights)
