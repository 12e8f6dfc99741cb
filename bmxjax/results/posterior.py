"""The result of a fit."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.special import logsumexp

from bmxjax._runtime.pickling import register_pickling
from bmxjax.likelihoods.base import Kind
from bmxjax.models.combination import Combination
from bmxjax.models.data.dataset import Data, default_sigma
from bmxjax.models.data.inputs import Inputs, as_inputs
from bmxjax.models.data.schema import PredictionSchema
from bmxjax.models.data.validation import listing, unknown_name
from bmxjax.models.prediction import Prediction, predict, tail_probabilities
from bmxjax.models.predictive_distribution import PredictiveDistribution
from bmxjax.results.diagnostics import ConvergenceWarning
from bmxjax.results.expectation import mean_over_draws
from bmxjax.results.export import Export, wants_log_likelihood
from bmxjax.results.leave_one_out import LeftOut, leave_one_out, log_likelihoods
from bmxjax.results.metadata import ModelMetadata, require_model
from bmxjax.results.model_probabilities import UNCERTAIN, ModelProbabilities
from bmxjax.results.notebook import as_html
from bmxjax.results.submodel import SubmodelPosterior
from bmxjax.results.summary import Marginal, element_names, shortened

if TYPE_CHECKING:
    import pandas as pd

_MAX_EVIDENCE_ERROR = 0.1


@register_pickling
class Posterior:
    """The posterior of a `Fusion`, a `Mixture`, an `Average`, or of one model of an Average.

    For an Average, `expect`, `summary` and `predict` are sums over the models' own posteriors,
    weighted by `model_probabilities`.
    """

    def __init__(
        self,
        combination: Combination | ModelMetadata,
        fits: Sequence[SubmodelPosterior | str | None],
        data: Data,
        rng: np.random.Generator,
        given: str | None = None,
        metadata: ModelMetadata | None = None,
    ) -> None:
        """`fits` has each submodel's component, or the reason why the data rule it out.

        One that was loaded may have only `ModelMetadata`, and None for an unsaved model.
        The combination's `metadata`, if it is known, need not be read again.
        """
        self._combination, self._fits, self._data, self._rng = combination, fits, data, rng
        self._given, self._metadata = given, metadata or ModelMetadata.of(combination)
        self._loaded_log_likelihood: Float[np.ndarray, "chain draw n"] | None = None
        names = combination.names
        self._indices = [
            index
            for index, fit in enumerate(fits)
            if isinstance(fit, SubmodelPosterior) and given in (None, names[index])
        ]
        self._components = [
            fit for i in self._indices if isinstance(fit := fits[i], SubmodelPosterior)
        ]
        self._shares = ModelProbabilities(
            self._components, np.array(self._metadata.probabilities)[self._indices]
        )
        self._shapes = self._metadata.shapes
        if given is not None:
            self._shapes = {name: self._shapes[name] for name in self._components[0].draws}

    @cached_property
    def draws(self) -> dict[str, Float[np.ndarray, "chain draw *shape"]]:
        """Equally weighted draws of each parameter.

        For an Average each draw comes from the model in `model_index`, and is NaN in the
        parameters that this model lacks. Diagnose them with `summary`, not from these arrays.
        """
        draws = {}
        for name, shape in self._shapes.items():
            draws[name] = np.full((*self._choices.shape, *shape), np.nan)
            for choice, component in enumerate(self._components):
                if name in component.draws:
                    draws[name][self._choices == choice] = component.draws[name][
                        self._choices == choice
                    ]
        return draws

    @property
    def model_index(self) -> Int[np.ndarray, "chain draw"]:
        """For each of an Average's `draws`, its model's index in the declaration."""
        self._require_average("model_index")
        return np.array(self._indices)[self._choices]

    @property
    def converged(self) -> bool:
        """Whether the diagnostics pass, for every model that carries weight."""
        return not self.problems

    @cached_property
    def problems(self) -> list[str]:
        """What keeps the fit from having converged, and what to do about it."""
        if self.failed:
            return self._components[0].problems
        return self._shares.problems()

    @property
    def failed(self) -> bool:
        """Whether this is a data set of a batch that could not be fitted. Its numbers are NaN."""
        return self._components[0].method == "failed"

    @property
    def weighted_components(self) -> dict[int, tuple[SubmodelPosterior, float]]:
        """Each submodel that has a posterior, and its probability, by its index."""
        return dict(zip(self._indices, zip(self._components, self._shares.weights)))

    @property
    def methods(self) -> dict[str, str]:
        """How each model was fitted: "exact", "metropolis", "nuts" or "smc"."""
        return {
            name: component.method
            for component in self._components
            for name in component.likelihood.names
        }

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood. Outside an Average it is computed on first use."""
        if not (self.failed or self.log_evidence_error < _MAX_EVIDENCE_ERROR):
            warnings.warn(
                UNCERTAIN.format("this fit", self.log_evidence_error), ConvergenceWarning, 2
            )
        if self._given is not None:
            return self._components[0].evidence().log
        return float(logsumexp(self._shares.log_masses))

    @property
    def log_evidence_error(self) -> float:
        """The Monte Carlo standard error of `log_evidence`; 0 where it is exact."""
        return float(np.linalg.norm(self._shares.weighted_errors))

    @property
    def model_probabilities(self) -> dict[str, float]:
        """The posterior probability of each model of an Average."""
        self._require_average("model_probabilities")
        return self._by_model(self._shares.weights)

    @property
    def model_probability_errors(self) -> dict[str, float]:
        """The Monte Carlo standard errors of `model_probabilities`."""
        self._require_average("model_probability_errors")
        return self._by_model(self._shares.weight_errors)

    @property
    def best_model(self) -> str:
        """The name of an Average's most probable model."""
        self._require_average("best_model")
        return self._metadata.names[self._indices[self._shares.weights.argmax()]]

    def given(self, model: str) -> Posterior:
        """Return the posterior if `model` is right. `given(best_model)` is select-then-infer."""
        self._require_average("given")
        names = self._metadata.names
        if model not in names:
            raise ValueError(unknown_name(model, "model", names))
        if isinstance(reason := self._fits[names.index(model)], str):
            raise ValueError(f"Model {model!r} has probability 0, and so no posterior. {reason}")
        if reason is None:
            raise ValueError(
                f"This posterior was saved given {self._given!r}, without model {model!r}. Save "
                "the whole Average's posterior to keep every model."
            )
        posterior = Posterior(
            self._combination, self._fits, self._data, self._rng, model, self._metadata
        )
        if not posterior.converged:
            warnings.warn(" ".join(posterior.problems), ConvergenceWarning, stacklevel=2)
        return posterior

    def expect(self, function: Callable[[dict[str, Any]], Any]) -> Any:
        """Return the posterior mean of `function(p)`, where `p` is one draw of the parameters.

        In an Average, a parameter is NaN under the models that lack it. So `p["f1.b"] > 0` gives
        the probability that it exists and is positive.
        """
        terms = []
        for component, weight in zip(self._components, self._shares.weights):
            if weight == 0:
                continue
            count, draws = math.prod(component.shape), component.flat_draws
            absent = {
                n: np.full((count, *s), np.nan) for n, s in self._shapes.items() if n not in draws
            }
            mean = mean_over_draws(function, draws | absent, count)
            if absent and any(np.isnan(leaf).any() for leaf in jax.tree.leaves(mean)):
                raise ValueError(
                    f"The function is NaN under model {listing(component.likelihood.names)}, which "
                    f"lacks {listing(absent)}. Use given(model).expect(...), or jnp.nan_to_num."
                )
            terms.append(jax.tree.map(lambda value, weight=weight: weight * value, mean))
        return jax.tree.map(lambda *values: sum(values), *terms)

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Return each parameter's mean, sd, central interval (low, high) and diagnostics.

        For an Average, `probability` is the chance that the parameter exists, and the other
        columns are conditional on that.
        """
        import pandas as pd  # Slow to import, and only needed here.

        names = [
            element
            for name, shape in self._shapes.items()
            for element in element_names(name, shape)
        ]
        return pd.DataFrame(self.summary_table(level), names, self._columns)

    def summary_table(self, level: float) -> Float[np.ndarray, "elements columns"]:
        """Return the numbers of `summary`."""
        tails, columns = tail_probabilities(level), self._columns
        blocks = [np.empty((0, len(columns)))]
        for name, shape in self._shapes.items():
            values: dict[str, Any] = dict.fromkeys(columns, np.nan)
            if not self.failed and (marginal := self._marginal(name)):
                values["mean"], values["sd"] = marginal.moments()
                values["low"], values["high"] = marginal.quantiles(tails).T
                values |= marginal.diagnostics()
            values["probability"] = sum(
                w for c, w in zip(self._components, self._shares.weights) if name in c.draws
            )
            blocks.append(np.empty((math.prod(shape), len(columns))))
            for index, column in enumerate(columns):
                blocks[-1][:, index] = values[column]
        return np.concatenate(blocks)

    def predict(self, x: Any, *, kind: Kind = "latent", sigma: Any = None) -> Prediction:
        """Predict at new inputs. A model's discrepancy is not conditioned on the data.

        Args:
            x: Inputs like those of the data.
            kind: "mean" is the curve, "latent" adds the models' discrepancy, and "observed" adds
                the noise too.
            sigma: The measurement sd for "observed". By default the data's, if it was constant.
        """
        require_model(self._combination, "predict")
        schema = PredictionSchema.of([self._data.schema], x, "x", {"sigma": sigma})
        x, _ = as_inputs(x)
        sigma = default_sigma([self._data]) if kind == "observed" and sigma is None else sigma
        predictives = self._predictives(x)
        return predict(self._metadata.names, *predictives, x, kind, sigma, schema, on_host=True)

    def to_arviz(self, *, log_likelihood: bool | None = None) -> Any:
        """Return the draws as the `xarray.DataTree` that ArviZ takes.

        For an Average, `sample_stats` has `model_index`. A model's own parameters have that model's
        draws throughout, as in `summary`, since ArviZ cannot work with the NaN of `draws`.

        Args:
            log_likelihood: Whether to add the pointwise log likelihood, which `arviz.loo` needs.
                By default it is added if it takes at most 64 MiB.
        """
        return self._export(log_likelihood).to_arviz()

    def __repr__(self) -> str:
        lines = self._heading
        if self._is_average:
            lines += [f"  P({name}) = {p:.4g}" for name, p in self.model_probabilities.items()]
        elements = [
            f"  {element} = {mean:.5g} +- {sd:.2g}"
            for name, shape in self._shapes.items()
            if (marginal := self._marginal(name))
            for element, mean, sd in zip(element_names(name, shape), *marginal.moments())
        ]
        return "\n".join(lines + shortened(elements))

    def _repr_html_(self) -> str:
        import pandas as pd

        models = {"probability": self.model_probabilities} if self._is_average else {}
        return as_html(self._heading + self.problems, pd.DataFrame(models), self.summary())

    @property
    def _heading(self) -> list[str]:
        title = f"{self._metadata.kind} of {listing(self._metadata.names)}"
        title += f", given {self._given!r}" if self._given is not None else ""
        chains, draws = self._components[0].shape
        methods = ", ".join(dict.fromkeys(self.methods.values()))
        state = "converged" if self.converged else "NOT converged"
        return [f"Posterior: {title}", f"  {chains} chains of {draws} draws ({methods}), {state}"]

    @property
    def _columns(self) -> list[str]:
        columns = ["mean", "sd", "low", "high", "mcse", "ess_bulk", "ess_tail", "r_hat"]
        return columns + ["probability"] * self._is_average

    @property
    def _is_average(self) -> bool:
        return self._metadata.has_candidates and self._given is None

    @cached_property
    def _choices(self) -> Int[np.ndarray, "chain draw"]:
        return self._shares.resample(self._rng)

    @cached_property
    def _left_out(self) -> LeftOut:
        require_model(self._combination, "Leave-one-out")
        return leave_one_out(self._components, self._shares.log_weights, self._data)

    def _export(self, log_likelihood: bool | None) -> Export:
        model_draws = {
            name: values
            for component in self._components
            for name, values in component.draws.items()
        }
        draws = {
            name: np.where(np.isnan(values), model_draws[name], values)
            for name, values in self.draws.items()
            if name in model_draws
        }
        known = self._loaded_log_likelihood is not None or self._has_model
        size = self._choices.size * len(self._data) if known else None
        requested = wants_log_likelihood(log_likelihood, size)
        index = self.model_index if self._is_average else None
        pointwise = self._log_likelihood() if requested else None
        return Export(draws, self._data.gathered().y, pointwise, index, self._metadata.names)

    def _log_likelihood(self) -> Float[np.ndarray, "chain draw n"]:
        """Return the pointwise log likelihood of each of `draws`, under its own model."""
        if self._loaded_log_likelihood is not None:
            return self._loaded_log_likelihood.copy()
        require_model(self._combination, "The pointwise log likelihood")
        values = np.empty((*self._choices.shape, len(self._data)))
        for choice in np.unique(self._choices):
            chosen = self._choices == choice
            values[chosen] = log_likelihoods(self._components[choice].take(chosen), self._data)[0]
        return values

    def _predictives(
        self, x: Inputs
    ) -> tuple[list[PredictiveDistribution], Float[np.ndarray, " predictives"]]:
        require_model(self._combination, "predict")
        weighty = np.flatnonzero(self._shares.weights)
        return [self._components[index].predictive(x) for index in weighty], self._shares.weights[
            weighty
        ]

    def _marginal(self, name: str) -> Marginal | None:
        return Marginal.of(name, self._components, self._shares.log_weights)

    def _by_model(self, values: np.ndarray) -> dict[str, float]:
        known = dict(zip(self._indices, values.tolist()))
        return {name: known.get(index, 0.0) for index, name in enumerate(self._metadata.names)}

    @property
    def _has_model(self) -> bool:
        return isinstance(self._combination, Combination)

    def _require_average(self, name: str) -> None:
        if not self._metadata.has_candidates:
            raise TypeError(
                f"{name} belongs to an Average. A {self._metadata.kind}'s weights "
                "are in predict(x).weights."
            )
