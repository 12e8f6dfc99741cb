"""The result of `select` for many responses to the same predictors."""

import numbers
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Bool, Float
from numpyro import distributions as dist

from bmxjax._runtime.pickling import register_pickling
from bmxjax._runtime.pytree import HostOnly
from bmxjax.inference.options import progress_bar
from bmxjax.kernels.scores import Outcome
from bmxjax.models.data.schema import PredictionSchema
from bmxjax.models.data.validation import listing, unknown_name
from bmxjax.models.prediction import Prediction
from bmxjax.results.diagnostics import ConvergenceWarning, warn_of_members
from bmxjax.selection import slabs
from bmxjax.selection.design.projections import Projections
from bmxjax.selection.enumeration.multi_response import MultiResponseEnumeration
from bmxjax.selection.gibbs.chains import Settings
from bmxjax.selection.regression import Regression
from bmxjax.selection.results.prediction import SelectionPredictive, read_rows
from bmxjax.selection.results.prior_marginals import log_normaliser
from bmxjax.selection.results.selection import Selection
from bmxjax.selection.space import Space

if TYPE_CHECKING:
    import pandas as pd

    from bmxjax.selection.design.reading import Setting, Table


@register_pickling
class Selections:
    """The posteriors of many responses, each as if `select` had been given it alone.

    Tables have a row for each response, which is NaN if it could not be fitted. `result[name]` or
    `result[index]` is one response's `Selection`.
    """

    def __init__(
        self,
        setting: "Setting",
        responses: "pd.DataFrame",
        slab: slabs.Slab | dist.Distribution,
        space: Space,
        method: str,
        settings: Settings,
        entropy: list[int],
    ) -> None:
        self._slab, self._space, self._method, self._schema = slab, space, method, setting.schema
        self._settings, self._entropy = settings._replace(progress=False), entropy
        self._names, count, terms = responses.columns, responses.shape[1], space.terms
        self._inclusion, self._errors = np.full((2, count, len(terms.names)), np.nan)
        self._means, self._sds = np.full((2, count, len(terms.columns)), np.nan)
        self._intercepts, self._log_evidences = np.full((2, count), np.nan)
        self._faults: dict[int, str] = {}
        self._individual_fits: dict[int, Selection] = {}
        self._batched = np.zeros(count, bool)
        with progress_bar("responses", settings.progress) as bar:
            bar.total, bar.unit_scale = count, True
            if setting.family == "gaussian":
                self._share(setting, responses, bar.update)
            for index in map(int, np.flatnonzero(~self._batched)):
                if index not in self._faults:
                    self._solve_individually(index, setting, responses)
                    bar.update(min(1, count - bar.n))
        if len(self._faults) == count:
            raise ValueError(
                f"No response can be fitted. For {self._names[0]!r}: {self._faults[0]}"
            )
        warn_of_members(self.problems, count, "responses", stacklevel=3)

    @property
    def converged(self) -> Bool[np.ndarray, " responses"]:
        """Whether each response was fitted, and its sampler, if any, has converged."""
        return ~self._names.isin(list(self.problems))

    @property
    def problems(self) -> dict[Hashable, list[str]]:
        """What is wrong with each response that has not converged."""
        found = {index: [reason] for index, reason in self._faults.items()}
        found |= {
            index: selection.problems
            for index, selection in self._individual_fits.items()
            if selection.problems
        }
        return dict(zip(self._names[sorted(found)].tolist(), map(found.__getitem__, sorted(found))))

    @property
    def inclusion_probabilities(self) -> "pd.DataFrame":
        """The posterior probability of each term."""
        return self._frame(self._inclusion, self._space.terms.names)

    @property
    def inclusion_error(self) -> "pd.DataFrame":
        """The Monte Carlo standard errors of `inclusion_probabilities`; 0 where they are exact."""
        return self._frame(self._errors, self._space.terms.names)

    @property
    def coefficients(self) -> "pd.DataFrame":
        """`coefficients["mean"]`, `["sd"]` and `["probability"]` are by response and column."""
        import pandas as pd

        terms = self._space.terms
        parts = self._means, self._sds, self._inclusion[:, terms.of_column]
        frames = [self._frame(part, terms.columns) for part in parts]
        return pd.concat(frames, axis=1, keys=["mean", "sd", "probability"])

    @property
    def intercept(self) -> "pd.Series":
        """The posterior mean of the linear predictor where every column is 0."""
        return self._frame(self._intercepts[:, None], ["intercept"])["intercept"]

    @property
    def log_evidence(self) -> "pd.Series":
        """Each response's `Selection.log_evidence`."""
        return self._frame(self._log_evidences[:, None], ["log_evidence"])["log_evidence"]

    def predict(
        self,
        X: Any,
        *,
        kind: str = "mean",
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
    ) -> Prediction:
        """Predict every response, in arrays of shape (rows, responses). See `Selection.predict`.

        Intervals and scores take the responses one at a time, so they are far slower.
        """
        given = {"weights": weights, "offset": offset, "trials": trials}
        first = next(iter(self._individual_fits.values()), None)
        regression = self._enumeration.regression if first is None else first._regression
        schema = HostOnly(PredictionSchema.of([self._schema], X, "X", given))
        new = read_rows(regression, X, kind, given)

        def forecast(index: int) -> SelectionPredictive:
            selection = self._at(index)
            return SelectionPredictive(
                selection._regression, selection._coefficients, new[0], kind, *new[1:]
            )

        mean, sd = np.full((2, len(new[0]), len(self)), np.nan)
        if self._batched.any():
            for indices, sums in self._enumeration.recalled(np.flatnonzero(self._batched)):
                moments = self._enumeration.predictive_moments(indices, sums, kind, *new[:3])
                mean[:, indices], sd[:, indices] = moments
        for index in self._individual_fits:
            each = forecast(index).prediction()
            mean[:, index], sd[:, index] = each.mean, each.sd
        fitted = [index for index in range(len(self)) if index not in self._faults]
        forecasts = _ResponsePredictives(forecast, fitted, len(self))
        return Prediction(mean, sd, OrderedDict(), kind, forecasts, None, schema)

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Selection]:
        return map(self._at, range(len(self)))

    def __getitem__(self, response: Hashable) -> Selection:
        """Return a response's `Selection`. An integer that names no response is a position."""
        with suppress(TypeError):
            if response in self._names:
                return self._at(self._names.get_loc(response))
        if not (isinstance(response, numbers.Integral) and -len(self) <= int(response) < len(self)):
            raise ValueError(unknown_name(response, "response", self._names))
        return self._at(int(response) % len(self))

    def __repr__(self) -> str:
        title = f"Selections: {len(self)} responses, {len(self._space.terms.names)} terms"
        return title + (f"; NOT converged: {listing(self.problems)}" if self.problems else "")

    def _share(
        self, setting: "Setting", responses: "pd.DataFrame", advance: Callable[[float], Any]
    ) -> None:
        """Reduce Gaussian responses together, and enumerate for those that allow it."""
        projections, space = Projections.of(setting, responses), self._space
        self._faults |= projections.faults
        design = projections.shared
        shared = Regression(setting.with_design(design), self._slab)
        self._enumeration = MultiResponseEnumeration(
            shared, projections, space, self._method, self._settings.checkpoint_store
        )
        for indices, sums in self._enumeration.enumerate(advance):
            units = projections.norms[indices, None] / design.norms[:-1]
            inclusion = np.minimum(sums.inclusion[:, space.terms.starts], 1)
            self._inclusion[indices], self._errors[indices] = (
                np.where(space.always, 1, inclusion),
                0,
            )
            self._means[indices] = means = sums.mean * units
            self._sds[indices] = np.sqrt(np.maximum(sums.covariance.diagonal(0, 1, 2), 0)) * units
            self._intercepts[indices] = projections.means[indices] - means @ design.means[:-1]
            self._log_evidences[indices], self._batched[indices] = sums.log_total, True
        if self._batched.any():
            self._log_evidences[self._batched] -= log_normaliser(space)

    def _solve_individually(
        self, index: int, setting: "Setting", responses: "pd.DataFrame"
    ) -> None:
        try:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                if setting.family == "gaussian":
                    selection = self._at(index)
                else:
                    selection = self._select(index, setting.table(responses.iloc[:, index]))
        except (TypeError, ValueError) as error:
            self._faults[index] = str(error)
            return
        self._individual_fits[index] = selection
        self._inclusion[index] = selection.inclusion_probabilities
        self._errors[index] = selection.inclusion_error
        self._means[index], self._sds[index] = selection.coefficients[["mean", "sd"]].to_numpy().T
        self._intercepts[index], self._log_evidences[index] = (
            selection.intercept,
            selection.log_evidence,
        )

    def _at(self, index: int) -> Selection:
        if index in self._faults:
            raise ValueError(f"Response {self._names[index]!r} has no fit. {self._faults[index]}")
        if index in self._individual_fits:
            return self._individual_fits[index]
        return self._select(index, self._enumeration.table(index))

    def _select(self, index: int, table: "Table") -> Selection:
        table = table._replace(schema=replace(self._schema, y_labels=(self._names[index],)))
        # Every response has the call's own seed, so its draws depend on no other response.
        rng = np.random.default_rng(self._entropy)
        regression = Regression(table, self._slab, is_validated=bool(self._batched[index]))
        settings = self._settings._replace(
            checkpoint_store=self._settings.checkpoint_store.within(index)
        )
        return Selection(regression, self._space, self._method, settings, rng)

    def _frame(self, values: np.ndarray, columns: list[Any]) -> "pd.DataFrame":
        import pandas as pd  # Slow to import.

        return pd.DataFrame(values, self._names, columns, copy=True)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _ResponsePredictives:
    """The responses' own predictive distributions, each made when it is needed."""

    forecast: Callable[[int], SelectionPredictive]
    indices: list[int]
    count: int

    def quantiles(self, levels: tuple[float, ...]) -> Float[np.ndarray, "m levels responses"]:
        return self._stacked([self.forecast(index).quantiles(levels) for index in self.indices])

    def outcomes(self, y: Float[Any, "m responses"]) -> Outcome:
        return Outcome(*self._stacked([self.forecast(k).outcomes(y[:, k]) for k in self.indices]))

    def _stacked(self, results: list[Any]) -> np.ndarray:
        stacked = np.full((*np.shape(results[0]), self.count), np.nan)
        stacked[..., self.indices] = np.stack(results, axis=-1)
        return stacked
