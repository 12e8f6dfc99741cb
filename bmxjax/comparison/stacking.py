"""Predict with a mixture of several fits, weighted by how well they predict left-out data."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro import distributions as dist

from bmxjax.comparison.candidates import CandidateModels
from bmxjax.comparison.weights import stacking_weights
from bmxjax.inference.fit import fit
from bmxjax.likelihoods.base import Kind
from bmxjax.models.data.dataset import Data, default_sigma
from bmxjax.models.data.inputs import as_inputs
from bmxjax.models.data.schema import PredictionSchema
from bmxjax.models.data.validation import listing
from bmxjax.models.mixture import Mixture
from bmxjax.models.model import Model, Priors, RowFunction
from bmxjax.models.prediction import Prediction, predict
from bmxjax.models.weighting.base import Weights
from bmxjax.results.posterior import Posterior


class Stack:
    """Several fits to the same data, whose predictive distributions are mixed.

    Attributes:
        fits: The posteriors, by name.
        weights: A dict of constant weights, or the `Posterior` of weights that depend on x.
    """

    def __init__(self, fits: dict[str, Posterior], weights: dict[str, float] | Posterior) -> None:
        self.fits, self.weights = fits, weights

    def predict(self, x: Any, *, kind: Kind = "latent", sigma: Any = None) -> Prediction:
        """Predict as `Posterior.predict` does. The result's `weights` are those of the fits."""
        schemas = (fit._data.schema for fit in self.fits.values())
        schema = PredictionSchema.of(schemas, x, "x", {"sigma": sigma})
        x, n = as_inputs(x)
        weights: OrderedDict[str, Any]
        if isinstance(self.weights, Posterior):
            weights = self.weights.predict(x, kind="mean").weights
        else:
            weights = OrderedDict((name, np.full(n, w)) for name, w in self.weights.items())
        predictives, probabilities = [], []
        for name, posterior in self.fits.items():
            if weights[name].any():
                own, shares = posterior._predictives(x)
                predictives += own
                probabilities.append(np.outer(weights[name], shares))
        if kind == "observed" and sigma is None:
            sigma = default_sigma([posterior._data for posterior in self.fits.values()])
        prediction = predict(
            (), predictives, np.hstack(probabilities), x, kind, sigma, schema, on_host=True
        )
        return dataclasses.replace(prediction, weights=weights, conflict=None)

    def __repr__(self) -> str:
        if isinstance(self.weights, Posterior):
            return f"Stack of {listing(self.fits)}, with weights that depend on x"
        return "Stack: " + ", ".join(f"{name} {w:.3g}" for name, w in self.weights.items())


def stack(
    fits: Mapping[str, Posterior] | Posterior,
    weights: Weights | RowFunction | None = None,
    prior: Priors = None,
    *,
    seed: int | PRNGKeyArray = 0,
    progress: bool | None = None,
) -> Stack:
    """Return the mixture of some fits that best predicts each observation from the others.

    Args:
        fits: Posteriors for the same data, by name; or that of an Average, for its models.
        weights: By default the best constant weights. Otherwise weights that depend on x, as for a
            `Mixture` of densities: this is hierarchical stacking (Yao et al. 2022).
        prior: The parameters of a function given as `weights`.
        seed: For the fit of such weights.
        progress: Whether to show a progress bar for that fit.
    """
    candidates = CandidateModels(fits)
    log_densities = candidates.log_densities
    if weights is None:
        return Stack(
            candidates.fits, dict(zip(candidates.fits, stacking_weights(log_densities).tolist()))
        )
    table = np.maximum(log_densities - log_densities.max(axis=1, keepdims=True), -1e30)
    mixture = mixture_of_fits(list(candidates.fits), weights, prior)
    return Stack(
        candidates.fits, fit(mixture, Data(candidates.x, table), seed=seed, progress=progress)
    )


def mixture_of_fits(
    names: list[str], weights: Weights | RowFunction, prior: Priors = None
) -> Mixture:
    """A table of log densities stands in for y, and each fit reads its own column."""
    models = {
        name: Model.from_distribution(jax.tree_util.Partial(_tabulated, picker))
        for name, picker in zip(names, np.eye(len(names)))
    }
    return Mixture(models, prior, weights=weights, of="densities")


class _Tabulated(dist.Distribution):
    """Its log density is the element of the value that `picker` picks."""

    support = dist.constraints.real_vector

    def __init__(self, picker: Float[Array, " fits"]) -> None:
        self.picker = picker
        super().__init__(event_shape=picker.shape, validate_args=False)

    def log_prob(self, value: Float[Array, " fits"]) -> Float[Array, ""]:
        return (self.picker * value).sum()

    @property
    def mean(self) -> Float[Array, " fits"]:
        return self.picker


def _tabulated(picker: Float[Array, " fits"], x: Any, p: Any) -> _Tabulated:
    return _Tabulated(picker)
