"""Bayesian model mixing with weights that are learned from the data."""

from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from bmxjax._compiler.traced_function import TracedFunction
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.densities import DensityMixture
from bmxjax.likelihoods.normal import GaussianComponent, MeanMixture
from bmxjax.models.assembly import Assembler
from bmxjax.models.combination import Combination
from bmxjax.models.data.validation import listing, require_choice, unknown_name
from bmxjax.models.model import Function, Model, Priors, RowFunction
from bmxjax.models.priors.prior import Prior
from bmxjax.models.tracing import Signature, as_reals, trace
from bmxjax.models.weighting.base import Weights

_PREFIX = "weights."


class Mixture(Combination):
    """At each x the models have weights w_k(x, p), whose parameters are fitted with the models'.

    Of densities, each observation follows the sum of w_k * N(mean_k, sigma^2 + variance_k): it
    comes from one model or another. Of means, it is N(sum of w_k * mean_k, sigma^2 + sum of w_k^2 *
    variance_k): the truth is a blend. A model with weight 0 may be NaN there.

    Args:
        models: The models, by name.
        prior: The parameters that they share, and those of a function given as `weights`.
        weights: One of `bmxjax.weights`, whose parameters are named "weights.name". Or a function
            of (x, p) that gives a weight for each model, in their order or as a dict by name.
        of: "densities" or "means". Weights of densities must be probabilities.
        noise_variance: An unknown noise, as a function of x and the shared parameters.
    """

    _static = ("names", "of", "on_simplex", "exact", "scales", "corrects")

    def __init__(
        self,
        models: Mapping[str, Model],
        prior: Priors = None,
        *,
        weights: Weights | RowFunction,
        of: Literal["densities", "means"],
        noise_variance: RowFunction | ArrayLike = 0.0,
    ) -> None:
        require_choice("of", of, ("densities", "means"))
        self.of, self.weights_prior = of, Prior.of(None)
        super().__init__(models, prior, noise_variance)
        if of == "means":
            self._require_normal("a Mixture of means", "of='densities'")
        elif kernels := [name for name, model in models.items() if model.covariance is not None]:
            raise ValueError(
                f"Model {kernels[0]!r} has a covariance along x, but a Mixture of densities draws "
                "each observation from its own model. Use of='means'."
            )
        self.exact = all(
            model.variance is not None and model.variance.is_zero and model.covariance is None
            for model in self.models
        )
        self.on_simplex, self.corrects = False, False
        self.scales: tuple[str, ...] = ()
        if isinstance(weights, Weights):
            self._adopt(weights)
        elif isinstance(weights, type) or not callable(weights):
            raise TypeError(
                "weights must be a function of (x, p), or an object such as "
                f"bmx.weights.Constant(); got {weights!r}."
            )
        self.weights = Function.of(weights)

    @property
    def _declared_prior(self) -> Prior:
        return Prior.joined([super()._declared_prior, self.weights_prior.prefixed(_PREFIX)])

    def _adopt(self, weights: Weights) -> None:
        if len(self.names) < 2:
            raise ValueError("models has one model, but weights are learned among two or more.")
        if self.of == "densities" and not weights.on_simplex:
            raise ValueError(
                "These weights can be negative, but a Mixture of densities needs probabilities. "
                "Use constraint='simplex', or of='means'."
            )
        self.weights_prior, self.on_simplex = weights.prior_for(len(self.names)), weights.on_simplex
        self.corrects, self.scales = weights.corrects, tuple(_PREFIX + s for s in weights.scales)
        if taken := [name for name in super()._declared_prior.names if name.startswith(_PREFIX)]:
            raise ValueError(f"The name {taken[0]!r} is kept for the weights; rename its model.")

    def _trace(self, assembler: Assembler) -> tuple[list[Likelihood], dict[str, tuple[int, ...]]]:
        signature = assembler.signature
        named, weights = list(zip(self.names, self.models)), self._trace_weights(signature)
        if self.of == "densities":
            members = tuple(assembler.alone(*pair) for pair in named)
            shapes = {name: member.shape for name, member in zip(self.names, members)}
            return [DensityMixture(members, weights, self.on_simplex, scales=self.scales)], shapes
        components = tuple(assembler.component(*pair) for pair in named)
        shapes = {name: component.mean.shape for name, component in zip(self.names, components)}
        if self.corrects:
            # A correction is the weight of one more model, which is exactly 1.
            one, zero = (trace(Function.of_mean(v, ""), "", {}, signature) for v in (1.0, 0.0))
            components += (GaussianComponent(None, one, zero),)
        noise = assembler.noise(components[0].mean.shape)
        return [MeanMixture(components, noise, weights, self.exact, scales=self.scales)], shapes

    def _trace_weights(self, signature: Signature) -> TracedFunction:
        def by_model(result: Any) -> list[Array]:
            if isinstance(result, Mapping):
                if unknown := [name for name in result if name not in self.names]:
                    raise ValueError(f"In weights: {unknown_name(unknown[0], 'model', self.names)}")
                result = [result[name] for name in self.names if name in result]
            if not isinstance(result, list | tuple):
                result = list(jnp.atleast_1d(as_reals(result, "weights", signature.dtype)))
            weights = [as_reals(weight, "weights", signature.dtype) for weight in result]
            if len(weights) != len(self.names) + self.corrects or any(
                weight.ndim for weight in weights
            ):
                shape = (len(weights), *max((weight.shape for weight in weights), default=()))
                raise ValueError(
                    f"weights gives shape {shape} for one observation; it must give one number for "
                    f"each of the {len(self.names)} models: {listing(self.names)}."
                )
            return weights

        full_names = {name: _PREFIX + name for name in self.weights_prior.names}
        return trace(self.weights, "weights", full_names or self.visible(None), signature, by_model)
