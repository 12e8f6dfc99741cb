"""Bayesian model averaging."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bmxjax.kernels.average import average_log_density
from bmxjax.likelihoods import totals
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.centering import compute_log_ratios, needs_precision_correction
from bmxjax.models.assembly import Assembler
from bmxjax.models.combination import Combination
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.validation import Numbers, as_numbers, is_traced, refuse, unknown_name
from bmxjax.models.model import Model, Priors, RowFunction
from bmxjax.models.priors.prior import Params


class Average(Combination):
    """One of the models is right everywhere (BMA).

    The likelihood is the sum over models k of probability_k times the product over observations
    of N(y; mean_k, sigma^2 + noise_variance + variance_k), or of the model's own distribution.
    A model with infinite variance at any observation has probability 0.

    Args:
        models: The models, by name.
        prior: The parameters that they share.
        probabilities: Each model's prior probability, up to a common factor. Equal by default.
        noise_variance: An unknown noise, as a function of x and the shared parameters.
    """

    has_candidates = True

    def __init__(
        self,
        models: Mapping[str, Model],
        prior: Priors = None,
        *,
        probabilities: Mapping[str, ArrayLike] | None = None,
        noise_variance: RowFunction | ArrayLike = 0.0,
    ) -> None:
        super().__init__(models, prior, noise_variance)
        equal = dict.fromkeys(self.names, 1.0)
        self.odds = _as_odds(equal if probabilities is None else probabilities, self.names)

    @property
    def probabilities(self) -> Float[Numbers, " models"]:
        return self.odds / self.odds.sum()

    def _combine(
        self, likelihoods: list[Likelihood], params: Params, data: Data
    ) -> Float[Array, ""]:
        values = totals.each(likelihoods, params, data)
        probabilities = jnp.asarray(self.probabilities, values.dtype)
        if not all(
            needs_precision_correction(likelihood, data, dtype=values.dtype)
            for likelihood in likelihoods
        ):
            return average_log_density(values, probabilities)
        # The totals are too rounded to weight the models by, though their derivatives are accurate.
        rounded = jax.lax.stop_gradient(values)
        best = jnp.where(probabilities > 0, rounded, -jnp.inf).argmax()
        precise = compute_log_ratios(*jax.lax.stop_gradient((likelihoods, params, data)), best)
        is_finite = jnp.isfinite(rounded) & jnp.isfinite(rounded[best])
        level = jnp.where(is_finite[best], rounded[best], 0)
        relative = jnp.where(is_finite, precise + (values - rounded), rounded)
        return level + average_log_density(relative, probabilities)

    def _trace(self, assembler: Assembler) -> tuple[list[Likelihood], dict[str, tuple[int, ...]]]:
        likelihoods = [assembler.alone(*named) for named in zip(self.names, self.models)]
        return likelihoods, {
            name: likelihood.shape for name, likelihood in zip(self.names, likelihoods)
        }


def _as_odds(
    probabilities: Mapping[str, ArrayLike], names: tuple[str, ...]
) -> Float[Numbers, " models"]:
    if not hasattr(probabilities, "keys"):
        raise TypeError(
            f"probabilities must be a dict by model; got {type(probabilities).__name__}."
        )
    given = dict(probabilities)
    for name in given:
        if name not in names:
            raise ValueError(f"In probabilities: {unknown_name(name, 'model', names)}")
    odds = []
    for name in names:
        label = f"probabilities[{name!r}]"
        if name not in given:
            raise ValueError(f"{label} is missing; give one for every model.")
        odds.append(as_numbers(given[name], label))
        if odds[-1].ndim:
            raise ValueError(f"{label} has shape {odds[-1].shape}; it must be one number.")
        refuse(
            lambda p: ~((p >= 0) & (p < np.inf)),
            odds[-1],
            label,
            "it must be finite and not negative",
        )
    if any(map(is_traced, odds)):
        return jnp.array(odds, dtype=float)
    if not any(odds):
        raise ValueError("probabilities are all 0; at least one must be positive.")
    return np.array(odds, dtype=float)
