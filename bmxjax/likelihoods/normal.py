"""Normal noise about a weighted sum of models: one model, a fusion, or a mixture of means."""

import abc
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from bmxjax._compiler.graph import Source
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax.kernels.correlated import correlated_fusion_weights, fusion_residuals
from bmxjax.kernels.fusion import fusion_weights, weighted_mean, weighted_variance
from bmxjax.kernels.gaussian import gaussian_log_density, standardised_log_density
from bmxjax.likelihoods.base import ANONYMOUS, Active, Kind, Likelihood, Moments
from bmxjax.models.data.dataset import Row
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.priors.prior import Params


class GaussianComponent(eqx.Module):
    """One source of a normal prediction: a model, or with no name what a combination adds.

    `variance` is the whole of it, with the diagonal of any `kernel`.
    """

    name: str | None = eqx.field(static=True)
    mean: TracedFunction
    variance: TracedFunction
    kernel: TracedFunction | None = None


class NormalLikelihood(Likelihood):
    """Its subclasses say how the components are weighted."""

    components: tuple[GaussianComponent, ...]
    noise: TracedFunction

    @abc.abstractmethod
    def weigh(self, params: Params, x: Inputs, active: Active = True) -> tuple[list[Array], Array]:
        """Return each component's weight, and the variance of their weighted sum."""

    @property
    @abc.abstractmethod
    def weighting(self) -> list[TracedFunction]:
        """The programs that set the weights."""

    @property
    def names(self) -> list[str]:
        return [component.name for component in self.components if component.name is not None]

    @property
    def programs(self) -> list[TracedFunction]:
        return [
            *(component.mean for component in self.components),
            *self.variances,
            *self.weighting,
        ]

    @property
    def kernels(self) -> list[TracedFunction]:
        return [component.kernel for component in self.components if component.kernel is not None]

    @property
    def variances(self) -> list[TracedFunction]:
        return [*(component.variance for component in self.components), self.noise]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.components[0].mean.shape

    @property
    def has_fixed_weights(self) -> bool:
        """Whether the weights and the variances are all free of the parameters."""
        return are_fixed([*self.variances, *self.weighting, *self.kernels])

    @property
    def has_fixed_variances(self) -> bool:
        """Whether the variance of the weighted sum is free of the parameters."""
        return self.has_fixed_weights

    @property
    def is_linear(self) -> bool:
        affine = all(component.mean.is_affine() for component in self.components)
        return affine and self.has_fixed_weights and not self.host_functions

    def log_density(self, params: Params, row: Row, active: Active = True) -> Float[Array, ""]:
        weights, means, variance = self._combine(params, row.x, active)
        y = row.y.astype(variance.dtype)
        variance += self._noise_variance(params, row.x, row.sigma, active)
        if Source.ROW in self.gradient_masks or not self.has_fixed_weights:
            terms = gaussian_log_density(y, weighted_mean(weights, means), variance)
        else:
            # The weights will be stored. Means with no parameters go first, to be stored with y.
            if self.gradient_masks:
                means = [jnp.where(weight == 0, 0.0, mean) for weight, mean in zip(weights, means)]
            moving = [
                bool(component.mean.inputs(Source.PARAMETERS)) for component in self.components
            ]
            order = sorted(range(len(moving)), key=moving.__getitem__)
            weights, means = [weights[k] for k in order], [means[k] for k in order]
            terms = standardised_log_density(y, weights, means, variance)
        return terms.sum() if terms.ndim else terms

    def moments(self, params: Params, x: Inputs, sigma: Array | None, kind: Kind) -> Moments:
        weights, means, variance = self._combine(params, x, True)
        mean, weights, residuals = self._predicted(params, x, weights, means, variance)
        if kind == "mean":
            variance = jnp.zeros_like(variance)
        if kind == "observed":
            variance += self._noise_variance(params, x, sigma, True)
        named = {
            e.name: weight for e, weight in zip(self.components, weights) if e.name is not None
        }
        return Moments(mean, jnp.broadcast_to(variance, mean.shape), named, residuals)

    def split_models(self) -> list[Likelihood]:
        return self._assign_host_functions(
            Fused((e,), self.noise) for e in self.components if e.name is not None
        )

    def residual(self, params: Params, row: Row) -> tuple[Array, Array]:
        """Return y less its mean, and the total variance."""
        mean, variance, *_ = self.moments(params, row.x, row.sigma, "observed")
        return row.y - mean, variance

    def _predicted(
        self, params: Params, x: Inputs, weights: list[Array], means: list[Array], variance: Array
    ) -> tuple[Array, list[Array], Array | None]:
        return weighted_mean(weights, means), weights, None

    def _combine(
        self, params: Params, x: Inputs, active: Active
    ) -> tuple[list[Array], list[Array], Array]:
        weights, variance = self.weigh(params, x, active)
        pairs = zip(self.components, weights)
        return (
            weights,
            [self.call(e.mean, params, x, active & (w != 0)) for e, w in pairs],
            variance,
        )

    def _noise_variance(self, params: Params, x: Inputs, sigma: Any, active: Active) -> Array:
        noise = self.call(self.noise, params, x, active)
        return jnp.asarray(sigma, noise.dtype) ** 2 + jnp.where(noise < 0, jnp.nan, noise)


class Fused(NormalLikelihood):
    """Components weighted by their precisions. One model alone is a fusion of one."""

    correlation: TracedFunction | None = None

    @property
    def weighting(self) -> list[TracedFunction]:
        return [] if self.correlation is None else [self.correlation]

    def _hide_model_name(self) -> Self:
        if len(self.components) > 1:
            return self
        return replace(self, components=(replace(self.components[0], name=ANONYMOUS),))

    def weigh(self, params: Params, x: Inputs, active: Active = True) -> tuple[list[Array], Array]:
        variances = [
            self.call(e.variance, params, x, active & (e.variance(params, x) != jnp.inf))
            for e in self.components
        ]
        if self.correlation is None:
            return fusion_weights(variances)
        return correlated_fusion_weights(variances, self.correlation(params, x))

    def _predicted(
        self, params: Params, x: Inputs, weights: list[Array], means: list[Array], variance: Array
    ) -> tuple[Array, list[Array], Array | None]:
        if len(self.components) == 1:
            return self.components[0].mean(params, x), [jnp.ones((), variance.dtype)], None
        mean = jnp.where(variance == jnp.inf, jnp.nan, weighted_mean(weights, means))
        variances = [component.variance(params, x) for component in self.components]
        # Beside an exact model the others have no weight, but they still count in the conflict.
        means = [
            self.call(e.mean, params, x, v != jnp.inf) for e, v in zip(self.components, variances)
        ]
        correlation = None if self.correlation is None else self.correlation(params, x)
        return mean, weights, fusion_residuals(mean, means, variances, correlation)


class MeanMixture(NormalLikelihood):
    """Components weighted by a function. They are `exact` if their variances are all 0."""

    weights: TracedFunction
    exact: bool = eqx.field(static=True)

    @property
    def weighting(self) -> list[TracedFunction]:
        return [self.weights]

    @property
    def has_fixed_variances(self) -> bool:
        return are_fixed([*self.variances, *self.kernels]) if self.exact else self.has_fixed_weights

    @property
    def is_linear(self) -> bool:
        tabulated = are_fixed([component.mean for component in self.components])
        learned = tabulated and self.has_fixed_variances and self.weights.is_affine()
        return learned or super().is_linear

    def weigh(self, params: Params, x: Inputs, active: Active = True) -> tuple[list[Array], Array]:
        weights = self.weights(params, x)
        if self.exact:
            return weights, jnp.zeros((), weights[0].dtype)
        variances = [
            self.call(e.variance, params, x, w != 0) for e, w in zip(self.components, weights)
        ]
        return weights, weighted_variance(weights, variances)


def are_fixed(programs: list[TracedFunction]) -> bool:
    return not any(program.inputs(Source.PARAMETERS) for program in programs)
