"""Prior and posterior predictive draws of whole data sets."""

import copy
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray, Real

from bmxjax.calibration.imported import draw_whole
from bmxjax.calibration.responses import draw_responses
from bmxjax.inference.options import seed_entropy
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.imported import WholeLikelihood
from bmxjax.models.combination import Combination
from bmxjax.models.data.dataset import Data, default_sigma
from bmxjax.models.data.inputs import as_inputs, on_device
from bmxjax.models.data.units import get_unit
from bmxjax.models.data.validation import listing, require_count, shown, unknown_name
from bmxjax.models.model import NumPyroModel
from bmxjax.models.priors.prior import Params
from bmxjax.results.metadata import require_model
from bmxjax.results.posterior import Posterior

# For each submodel that was drawn, by its index: its likelihood, and its parameters' values.
Truths = dict[int, tuple[Likelihood, Params]]


@dataclass(frozen=True, eq=False, repr=False)
class Simulations:
    """Simulated data sets, and the truth behind each. `simulations[i]` is a `Data`.

    Attributes:
        y: Shape (draws, n, ...).
        params: Each parameter along a first axis. It is NaN where the true model lacks it.
        model_index: The true model's index in an Average, and otherwise 0.
    """

    y: Real[np.ndarray, "draws n *shape"]
    params: dict[str, Float[np.ndarray, " draws *shape"]]
    model_index: Int[np.ndarray, " draws"]
    _design: Data

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> Data:
        data = copy.copy(self._design)
        data.y = on_device(self.y[operator.index(index)])
        return data

    def __iter__(self) -> Iterator[Data]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Simulations(y: {self.y.shape}; parameters: {listing(self.params)})"


def simulate(
    source: Combination | Posterior,
    x: Any = None,
    *,
    sigma: Any = None,
    covariance: Any = None,
    params: Mapping[str, ArrayLike] | None = None,
    model: str | None = None,
    draws: int = 1000,
    seed: int | PRNGKeyArray = 0,
) -> Simulations:
    """Draw data sets from the likelihood that `fit` uses, each with parameters of its own.

    Args:
        source: An Average, a Fusion or a Mixture, for the prior predictive; or a Posterior.
        x: The inputs, or a `Data` whose inputs and errors to use. By default a Posterior's data.
        sigma: As for `Data`. By default 0, or for a Posterior the data's, if it was constant.
        covariance: As for `Data`.
        params: For a combination, values to use in place of draws from the prior.
        model: For an Average, the true model. By default it is drawn for each data set.
        draws: How many data sets.
        seed: An integer or a JAX key.
    """
    require_count("draws", draws, 1)
    if isinstance(x, Data) and not (sigma is None and covariance is None):
        raise ValueError("x is a Data, which has its own errors; leave out sigma and covariance.")
    rng, errors = np.random.default_rng([*seed_entropy(seed), 3]), (sigma, covariance)
    if isinstance(source, Posterior):
        if params is not None or model is not None:
            raise ValueError(
                "A Posterior draws its own params and model. Pass the combination to fix params, "
                "or post.given(model) to fix the model."
            )
        combination = require_model(source._combination, "simulate")
        design = _posterior_design(source, x, *errors)
        index, truths = _from_posterior(source, x is None, int(draws), rng)
    elif isinstance(source, Combination):
        design = _prior_design(source, x, *errors)
        combination = source.for_data(design)
        index, truths = _from_prior(combination, design, params, model, int(draws), rng)
    else:
        raise TypeError(
            "simulate takes an Average, a Fusion, a Mixture or a Posterior; got "
            f"{type(source).__name__}. For a single model, use Average({{'name': model}}, prior)."
        )
    return _simulations(combination, design, index, truths, rng)


def random_key(rng: np.random.Generator) -> PRNGKeyArray:
    return jax.random.key(rng.integers(2**31))


def _prior_design(combination: Combination, x: Any, sigma: Any, covariance: Any) -> Data:
    if isinstance(x, Data):
        return x.gathered()
    if x is None:
        raise TypeError("x is missing; give the inputs to simulate at, or a Data.")
    for name, model in zip(combination.names, combination.models):
        if isinstance(model, NumPyroModel):
            raise TypeError(
                f"Model {name!r} comes from Model.from_numpyro, and is read against data. Pass "
                "Data(x, y) as x, with any y that the model could give."
            )
    inputs, n = as_inputs(x)
    y = np.zeros((n, *combination.observation_shape(inputs)))
    return Data(x, y, 0.0 if sigma is None else sigma, covariance=covariance)


def _posterior_design(posterior: Posterior, x: Any, sigma: Any, covariance: Any) -> Data:
    fitted = posterior._data.gathered()
    if isinstance(x, Data):
        if x.y.shape[1:] != fitted.y.shape[1:]:
            raise ValueError(
                f"x is a Data whose y has shape {x.y.shape}, but each observation had shape "
                f"{fitted.y.shape[1:]} in the fit. Pass the inputs alone."
            )
        fitted.schema.require_compatible(x.schema, "x", "source")
        return x.gathered()
    fitted.schema.require_like_x(x, "x")
    fitted.schema.require_like_sigma(sigma, "the fitted y")
    fitted.schema.require_variance_unit(get_unit(covariance), "covariance")
    if sigma is None and covariance is None:
        if x is None:
            return fitted
        if fitted.covariance is not None:
            raise ValueError("The data had a covariance, so new x need covariance= or sigma=.")
        sigma = default_sigma([fitted])
    inputs, n = as_inputs(fitted.x if x is None else x)
    y = fitted.y if x is None else np.zeros((n, *fitted.y.shape[1:]), fitted.y.dtype)
    design = Data(
        inputs if x is None else x, y, 0.0 if sigma is None else sigma, covariance=covariance
    )
    design.schema = fitted.schema
    return design


def _from_prior(
    combination: Combination,
    design: Data,
    params: Mapping[str, ArrayLike] | None,
    model: str | None,
    count: int,
    rng: np.random.Generator,
) -> tuple[Int[np.ndarray, " count"], Truths]:
    chances = np.array(combination.probabilities, float)
    if model is not None:
        if not combination.has_candidates:
            raise TypeError(f"model= belongs to an Average; a {type(combination).__name__} mixes.")
        if model not in combination.names:
            raise ValueError(f"In model: {unknown_name(model, 'model', combination.names)}")
        chances = np.eye(len(chances))[combination.names.index(model)]
    model_indices = rng.choice(len(chances), count, p=chances / chances.sum())
    if params is None:
        drawn = jax.device_get(combination.prior.sample(random_key(rng), (count,)))
    else:
        given = combination.prior.accept(params, "params", complete=False)
        drawn = {name: np.repeat([np.array(v, float)], count, axis=0) for name, v in given.items()}
    truths: Truths = {}
    for model_index, likelihood in enumerate(
        combination.likelihoods(design, jnp.result_type(float))
    ):
        visible = combination.visible(likelihood.names[0]).values()
        names = list(visible if combination.has_candidates else combination.prior.names)
        if chances[model_index] and (missing := [name for name in names if name not in drawn]):
            raise ValueError(f"params lacks {missing}; give a value for every parameter.")
        if (chosen := model_indices == model_index).any():
            truths[model_index] = likelihood, {name: drawn[name][chosen] for name in names}
    return model_indices, truths


def _from_posterior(
    posterior: Posterior, at_data: bool, count: int, rng: np.random.Generator
) -> tuple[Int[np.ndarray, " count"], Truths]:
    if posterior.failed:
        raise ValueError(f"This data set could not be fitted. {' '.join(posterior.problems)}")
    components = posterior.weighted_components
    chances = np.array([weight for _, weight in components.values()])
    model_indices = rng.choice(list(components), count, p=chances / chances.sum())
    truths: Truths = {}
    for model_index in np.unique(model_indices).tolist():
        component = components[model_index][0]
        likelihood, size = component.likelihood, int(np.prod(component.shape))
        if isinstance(likelihood, WholeLikelihood) and not at_data:
            (likelihood,) = likelihood.parts("observed")
        chosen = np.resize(rng.permutation(size), np.sum(model_indices == model_index))
        truths[model_index] = likelihood, {k: v[chosen] for k, v in component.flat_draws.items()}
    return model_indices, truths


def _simulations(
    combination: Combination,
    design: Data,
    model_indices: Int[np.ndarray, " count"],
    truths: Truths,
    rng: np.random.Generator,
) -> Simulations:
    y, shapes = np.empty((len(model_indices), *design.y.shape)), combination.prior.shapes
    params = {name: np.full((len(y), *shapes[name]), np.nan) for name in combination.prior.names}
    # Filling each submodel's last block adds at most a quarter to the work.
    block = math.ceil(len(model_indices) / (4 * len(combination.probabilities)))
    for model_index, (likelihood, draws) in truths.items():
        chosen, model = model_indices == model_index, combination.models[model_index]
        key, count = random_key(rng), int(chosen.sum())
        if isinstance(likelihood, WholeLikelihood) and isinstance(model, NumPyroModel):
            y[chosen] = draw_whole(jax.random.split(key, count), model, likelihood, draws, design)
        else:
            y[chosen] = draw_responses(key, likelihood, draws, design, count, block)
        _require_finite(y[chosen], likelihood, draws)
        for name in params.keys() & draws.keys():
            params[name][chosen] = draws[name]
    # A NumPyro model may index by y, so counts keep their type.
    whole = y.astype(design.y.dtype) if np.abs(y).max() < 2**31 else y
    return Simulations(whole if np.array_equal(whole, y) else y, params, model_indices, design)


def _require_finite(
    y: Float[np.ndarray, "count n *shape"], likelihood: Likelihood, draws: Params
) -> None:
    if len(wrong := np.argwhere(~np.isfinite(y))):
        at = shown({name: values[wrong[0, 0]] for name, values in draws.items()})
        raise ValueError(
            f"Under {listing(likelihood.names)}, y has no distribution at row {wrong[0, 1]}"
            f"{at and ' for '}{at}: a mean is not finite, or a variance, kernel, weight or "
            "argument is infinite or invalid. Drop that row, or narrow the priors to where the "
            "models are defined."
        )
