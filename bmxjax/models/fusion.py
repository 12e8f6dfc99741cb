"""Bayesian model mixing by Gaussian fusion."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.normal import Fused, GaussianComponent
from bmxjax.models.assembly import Assembler
from bmxjax.models.combination import Combination
from bmxjax.models.data.matrices import as_correlation
from bmxjax.models.model import Function, Model, Priors, RowFunction
from bmxjax.models.tracing import as_reals, trace


class Fusion(Combination):
    """At each x the models are weighted by their precisions (BMM).

    With 1 / v = 1 / prior_variance + sum of 1 / variance_k, and
    f = v * (prior_mean / prior_variance + sum of mean_k / variance_k), each observation is
    N(f, sigma^2 + noise_variance + v). A model of variance 0 takes all the weight, and one of
    infinite variance takes none, even where its mean is NaN.

    Args:
        models: The models, by name.
        prior: The parameters that they share.
        prior_mean: The mean of a normal prior on the truth: a number, or a function of (x, p).
        prior_variance: Its variance, likewise. By default the prior is flat.
        model_correlation: The correlation between the models' errors, so that near-copies do not
            count twice: a matrix in the models' order, a data frame, a dict such as
            {("f1", "f2"): 0.9}, one number for all pairs, or a function of (x, p) that gives the
            matrix. The weights are then those of generalised least squares.
        noise_variance: An unknown noise, as a function of x and the shared parameters.
    """

    def __init__(
        self,
        models: Mapping[str, Model],
        prior: Priors = None,
        *,
        prior_mean: RowFunction | ArrayLike = 0.0,
        prior_variance: RowFunction | ArrayLike = math.inf,
        model_correlation: Any = None,
        noise_variance: RowFunction | ArrayLike = 0.0,
    ) -> None:
        super().__init__(models, prior, noise_variance)
        self._require_normal("a Fusion", "an Average")
        truth = (
            Function.of_mean(prior_mean, "prior_mean"),
            Function.of_variance(prior_variance, "prior_variance"),
        )
        is_flat = isinstance(prior_variance, float) and prior_variance == math.inf
        self.truth = None if is_flat else truth
        self.model_correlation = None
        if model_correlation is not None:
            if kernels := [name for name, model in models.items() if model.covariance is not None]:
                raise ValueError(
                    f"Model {kernels[0]!r} has a covariance along x, and model_correlation does "
                    "not say how it meets another model's at a different x. Give one or the other."
                )
            if not callable(model_correlation):
                model_correlation = as_correlation(model_correlation, self.names)
            self.model_correlation = Function.of_mean(model_correlation, "model_correlation")

    def _trace(self, assembler: Assembler) -> tuple[list[Likelihood], dict[str, tuple[int, ...]]]:
        components = [assembler.component(*named) for named in zip(self.names, self.models)]
        shapes = {name: component.mean.shape for name, component in zip(self.names, components)}
        shape, signature = components[0].mean.shape, assembler.signature
        if self.truth is not None:
            mean, variance = (
                assembler.elementwise(function, label, None, shape)
                for function, label in zip(self.truth, ["prior_mean", "prior_variance"])
            )
            components.append(GaussianComponent(None, mean, variance))

        def padded(result: Any) -> Float[Array, "components components"]:
            """The prior on the truth is independent of the models."""
            matrix, count = as_reals(result, "model_correlation", signature.dtype), len(self.names)
            if matrix.shape != (count, count):
                raise ValueError(
                    f"model_correlation gives shape {matrix.shape}; it must be {(count, count)}."
                )
            return jnp.eye(len(components), dtype=matrix.dtype).at[:count, :count].set(matrix)

        correlation = None
        if (function := self.model_correlation) is not None:
            correlation = trace(
                function, "model_correlation", self.visible(None), signature, padded
            )
        return [Fused(tuple(components), assembler.noise(shape), correlation)], shapes
