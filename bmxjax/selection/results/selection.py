"""The result of `select`."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from bmxjax._runtime.pickling import register_pickling
from bmxjax.models.data.validation import as_numbers, listing, require_count, unknown_name
from bmxjax.models.prediction import Prediction, tail_probabilities
from bmxjax.results.diagnostics import ConvergenceWarning
from bmxjax.results.expectation import mean_over_draws
from bmxjax.results.export import Export, wants_log_likelihood
from bmxjax.results.notebook import as_html
from bmxjax.results.summary import shortened
from bmxjax.selection.estimates import Sample, SelectionEstimates
from bmxjax.selection.families import FAMILIES
from bmxjax.selection.gibbs.chains import Settings
from bmxjax.selection.pooling import by_column
from bmxjax.selection.regression import Regression
from bmxjax.selection.results import pointwise, prediction
from bmxjax.selection.results.marginals import Marginals
from bmxjax.selection.results.prior_marginals import log_normaliser, prior_inclusion, slab_cdf
from bmxjax.selection.space import Space

if TYPE_CHECKING:
    import pandas as pd

# ArviZ holds draws densely, zeros and all.
_MAX_EXPORTED_COLUMNS = 2000


@register_pickling
class Selection:
    """The posterior over a regression's models and coefficients, in the data's units."""

    def __init__(
        self,
        regression: Regression,
        space: Space,
        method: str,
        settings: Settings,
        rng: np.random.Generator,
    ) -> None:
        entropy = rng.integers(2**32, size=2).tolist()
        estimates = regression.solve(space, method, settings, rng)
        self._hold(regression, space, settings, entropy, estimates)
        if not self.converged:
            warnings.warn(" ".join(self.problems), ConvergenceWarning, stacklevel=3)

    def _hold(
        self,
        regression: Regression,
        space: Space,
        settings: Settings,
        entropy: list[int],
        estimates: SelectionEstimates,
    ) -> None:
        self._regression, self._space, self._settings = regression, space, settings
        self._terms, self._design = space.terms, regression.table.design
        self._entropy, self._estimates = entropy, estimates
        self._coefficients = estimates.coefficients

    @property
    def method(self) -> str:
        """How the posterior was found: "enumerate" or "gibbs"."""
        return self._estimates.method

    @property
    def converged(self) -> bool:
        """Whether the models were enumerated, or the sampler passed its checks."""
        return not self.problems

    @property
    def problems(self) -> list[str]:
        """What keeps a sampler from having converged, and what to do about it."""
        return list(self._estimates.problems)

    @property
    def inclusion_probabilities(self) -> "pd.Series":
        """The posterior probability that each term is in the model."""
        return _series(self._estimates.inclusion, self._terms.names, "probability")

    @property
    def inclusion_error(self) -> "pd.Series":
        """The Monte Carlo standard errors of `inclusion_probabilities`; 0 where they are exact."""
        return _series(self._estimates.errors, self._terms.names, "error")

    @property
    def log_evidence(self) -> float:
        """The log evidence over that of the intercept alone, for an enumerated Gaussian fit.

        It is NaN for any other.
        """
        total = self._estimates.log_total
        return total if np.isnan(total) else float(total - log_normaliser(self._space))

    @property
    def model_sizes(self) -> "pd.Series":
        """The posterior probability of each number of terms, counting those in `always`."""
        sizes = np.arange(len(self._estimates.sizes)) + self._space.always.sum()
        return _series(self._estimates.sizes, sizes, "probability").rename_axis("size")

    @property
    def coefficients(self) -> "pd.DataFrame":
        """Each column's posterior mean and sd, zeros included, and its term's probability."""
        import pandas as pd

        (mean, variance), units = self._coefficients.moments, self._regression.units
        columns = {
            "mean": mean * units,
            "sd": np.sqrt(variance) * units,
            "probability": self._inclusion,
        }
        return pd.DataFrame(columns, index=self._terms.columns)

    @property
    def intercept(self) -> float:
        """The posterior mean of the linear predictor where every column is 0."""
        return float(self._at_origin.mean[0])

    @cached_property
    def draws(self) -> dict[str, Float[np.ndarray, "chain draw *p"]]:
        """Equally weighted draws of "beta", with exact zeros, "intercept", and any dispersion."""
        return self._draws(np.arange(self._design.p))

    def expect(self, function: Callable[[dict[str, Any]], Any]) -> Any:
        """Return the posterior mean of `function(p)`, where `p` is one of the `draws`."""
        draws = {name: values.reshape(-1, *values.shape[2:]) for name, values in self.draws.items()}
        return mean_over_draws(function, draws, len(draws["beta"]))

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Return `coefficients` with central intervals, then the intercept and any dispersion."""
        import pandas as pd

        levels, table, origin = tail_probabilities(level), self.coefficients, self._at_origin
        low, high = self._marginals.quantiles(levels).T * self._regression.units
        table.insert(2, "low", low)
        table.insert(3, "high", high)
        table["error"] = self._estimates.errors[self._terms.of_column]
        rest = {"(Intercept)": [*np.ravel([origin.mean, origin.sd, *origin.interval(level)]), 1, 0]}
        if name := FAMILIES[self._regression.table.family].dispersion_name:
            values = self._dispersions(self._coefficients.normals[0])
            rest[f"({name})"] = [values.mean(), values.std(), *np.quantile(values, levels), 1, 0]
        return pd.concat([table, pd.DataFrame.from_dict(rest, "index", float, table.columns)])

    def top_models(self, count: int = 10) -> "pd.DataFrame":
        """Return the most probable models, or for a sampler the most probable that it kept."""
        import pandas as pd

        require_count("count", count, 1)
        models, probabilities = self._estimates.top(int(count))
        members = [np.unique(self._terms.of_column[model[model >= 0]]) for model in models]
        columns = {
            "terms": [tuple(self._terms.names[term] for term in terms) for terms in members],
            "size": [len(terms) for terms in members],
            "probability": probabilities,
        }
        if problem := self._regression.conjugate:
            columns["log_bayes_factor"] = problem.assess(models).log_bayes_factors
            columns["r_squared"] = problem.r_squared(models)
        return pd.DataFrame(columns)

    def given(self, model: str | Iterable[Hashable]) -> Selection:
        """Return the posterior if one model is right, which is select-then-infer.

        `model` is "best", "median" (the terms whose probability is above 1/2), or a list of terms.
        """
        terms, space = self._terms, self._space
        if not isinstance(model, str):
            included = terms.mask(model, "given") | space.always
            if (lacking := terms.with_parents(included) & ~included).any():
                names = listing(terms.named(lacking))
                raise ValueError(f"The model has an interaction without {names}; add them.")
        elif model == "best":
            included = terms.included(self._estimates.top(1)[0])[0]
        elif model == "median":
            included = terms.with_parents(self._estimates.inclusion > 0.5)
        else:
            raise ValueError(f"model is {model!r}; it must be 'best', 'median' or a list of terms.")
        rng = np.random.default_rng(self._entropy)
        return Selection(self._regression, space.given(included), "auto", self._settings, rng)

    def predict(
        self,
        X: Any,
        *,
        kind: str = "mean",
        offset: Any = None,
        trials: Any = None,
        weights: Any = None,
    ) -> Prediction:
        """Predict at new rows. A data frame's columns are matched by name.

        Args:
            X: Rows like those of the fit.
            kind: "mean" is the expected response, "observed" is a new observation, and "link" is
                the linear predictor. "latent" is "mean", since a regression has no discrepancy.
            offset: Needed if the fit had one, unless it named a column that X has too.
            trials: Likewise, for a binomial "observed". Without them, "mean" is a probability.
            weights: The precisions of new Gaussian observations; by default 1.
        """
        return prediction.predict(
            self._regression,
            self._coefficients,
            X,
            kind,
            weights=weights,
            offset=offset,
            trials=trials,
        )

    def posterior_cdf(self, column: Hashable, values: ArrayLike) -> Any:
        """Return the posterior probability that a column's coefficient is at most each value."""
        return self._cdf(self._marginals.cdf, column, values)

    def prior_cdf(self, column: Hashable, values: ArrayLike) -> Any:
        """Return the prior probability that a column's coefficient is at most each value.

        A slab that scales with the noise takes its posterior mean variance, and a g-prior is that
        of the column alone in its model.
        """

        def cdf(index: int, values: np.ndarray) -> np.ndarray:
            slab = slab_cdf(self._regression, self._coefficients, index, values)
            inclusion = prior_inclusion(self._space, int(self._terms.of_column[index]))
            return (1 - inclusion) * (values >= 0) + inclusion * slab

        return self._cdf(cdf, column, values)

    def to_arviz(self, *, log_likelihood: bool | None = None) -> Any:
        """Return `draws` for ArviZ, as `Posterior.to_arviz` does.

        Of more than 2,000 columns, "beta" has the most probable 2,000.
        """
        return self._export(log_likelihood).to_arviz()

    def __repr__(self) -> str:
        inclusion = self._estimates.inclusion
        order = np.argsort(-inclusion, kind="stable")
        lines = [f"  P({self._terms.names[term]}) = {inclusion[term]:.4g}" for term in order]
        return "\n".join([*self._heading, *shortened(lines)])

    def _repr_html_(self) -> str:
        table = self.coefficients.sort_values("probability", ascending=False, kind="stable")
        return as_html(self._heading + self.problems, table)

    @property
    def _heading(self) -> list[str]:
        table, inclusion = self._regression.table, self._estimates.inclusion
        state = (
            f"errors up to {self._estimates.errors.max():.2g}"
            if self.method == "gibbs"
            else "exact"
        )
        title = f"Selection: {len(inclusion)} terms, {table.design.n} rows, family {table.family!r}"
        method = f"  {self.method}, {state}" + ("" if self.converged else ", NOT converged")
        return [title, method]

    @property
    def _sample(self) -> Sample:
        """The part of the coefficients' sample that makes up `draws`."""
        count, sample = self._settings.chains * self._settings.draws, self._coefficients.sample
        return Sample(*(part[np.arange(count) * len(part) // count] for part in sample))

    def _draws(self, columns: Int[np.ndarray, " columns"]) -> dict[str, np.ndarray]:
        shape, sample = (self._settings.chains, self._settings.draws), self._sample
        origin, unit = self._regression.response_scale
        beta = by_column(self._design.p, sample.models, sample.values) * self._regression.units
        draws = {
            "beta": beta.tocsr()[:, columns].toarray().reshape(*shape, -1),
            "intercept": (
                origin + unit * sample.intercepts - beta @ self._design.means[:-1]
            ).reshape(shape),
        }
        name = FAMILIES[self._regression.table.family].dispersion_name
        return draws | ({name: self._dispersions(sample).reshape(shape)} if name else {})

    def _export(self, log_likelihood: bool | None) -> Export:
        columns = np.sort(np.argsort(-self._inclusion, kind="stable")[:_MAX_EXPORTED_COLUMNS])
        draws, fitted = self._draws(columns), pointwise.fitted_rows(self._regression)
        y, values = None if fitted is None else fitted[1].y, None
        size = None if y is None else draws["intercept"].size * len(y)
        if wants_log_likelihood(log_likelihood, size):
            values = pointwise.log_likelihoods(self._regression, self._sample)
            values = values.reshape(*draws["intercept"].shape, -1)
        return Export(draws, y, values, labels={"beta": [self._terms.columns[c] for c in columns]})

    @property
    def _inclusion(self) -> Float[np.ndarray, " p"]:
        return self._estimates.inclusion[self._terms.of_column]

    @cached_property
    def _marginals(self) -> Marginals:
        return Marginals(self._coefficients, self._inclusion)

    @cached_property
    def _at_origin(self) -> Prediction:
        zero, one, rows = np.zeros(1), np.ones(1), np.zeros((1, self._design.p))
        return prediction.SelectionPredictive(
            self._regression, self._coefficients, rows, "link", one, zero, one
        ).prediction()

    def _dispersions(self, sample: Sample) -> Float[np.ndarray, " draws"]:
        unit = self._regression.response_scale[1] * self._regression.table.mean_weight**0.5
        return unit * sample.dispersions

    def _cdf(
        self, cdf: Callable[[int, np.ndarray], np.ndarray], column: Hashable, values: Any
    ) -> Any:
        if column not in self._terms.columns:
            raise ValueError(unknown_name(column, "column", self._terms.columns))
        index, values = (
            self._terms.columns.index(column),
            np.asarray(as_numbers(values, "values"), float),
        )
        result = cdf(index, values.ravel() / self._regression.units[index]).reshape(values.shape)
        return np.where(np.isnan(values), np.nan, result)[()]


def _series(values: np.ndarray, index: Any, name: str) -> "pd.Series":
    import pandas as pd  # Slow to import.

    return pd.Series(values, index=index, name=name, copy=True)
