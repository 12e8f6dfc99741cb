"""Likelihoods that need not be normal: any distribution, and mixtures of densities."""

import dataclasses
import math
from functools import reduce
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpyro.distributions import Distribution

from bmxjax._compiler.graph import Source
from bmxjax._compiler.traced_function import TracedFunction, gate
from bmxjax.kernels.average import average_log_density
from bmxjax.kernels.fusion import weighted_mean
from bmxjax.likelihoods.base import ANONYMOUS, Active, Kind, Likelihood, Moments
from bmxjax.models.data.dataset import Row
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.priors.distributions import (
    SIMPLEX_TOLERANCE,
    has_valid_arguments,
    supported_log_density,
)
from bmxjax.models.priors.prior import Params


class DistributionLikelihood(Likelihood):
    """A NumPyro distribution for each observation."""

    name: str = eqx.field(static=True)
    program: TracedFunction
    dtype: jnp.dtype = eqx.field(static=True)

    @property
    def names(self) -> list[str]:
        return [self.name]

    @property
    def programs(self) -> list[TracedFunction]:
        return [self.program]

    @property
    def shape(self) -> tuple[int, ...]:
        return jax.tree.unflatten(self.program.structure, self.program.graph.outputs).shape

    def _hide_model_name(self) -> Self:
        return dataclasses.replace(self, name=ANONYMOUS)

    def distribution(self, params: Params, x: Inputs) -> Distribution:
        return self.program(params, x).unpack(masked=False)

    def log_density(self, params: Params, row: Row, active: Active = True) -> Float[Array, ""]:
        distribution = self.call(self.program, params, row.x, active).unpack(masked=False)
        y = row.y.astype(self.dtype).reshape(distribution.shape())
        log_density = supported_log_density(distribution, y)
        return jnp.where(has_valid_arguments(distribution), log_density, jnp.nan).astype(self.dtype)

    def moments(self, params: Params, x: Inputs, sigma: Array | None, kind: Kind) -> Moments:
        distribution = self.distribution(params, x)
        mean, variance = (
            jnp.broadcast_to(moment, distribution.shape()).reshape(self.shape).astype(self.dtype)
            for moment in (distribution.mean, distribution.variance if kind == "observed" else 0)
        )
        return Moments(mean, variance, {self.name: jnp.ones((), self.dtype)})

    def sample(
        self, key: PRNGKeyArray, params: Params, x: Inputs, count: int
    ) -> Float[Array, " count *shape"]:
        distribution = self.program(params, x).unpack(whole_counts=True)
        values = distribution.sample(key, (count,))
        if values.size != count * math.prod(self.shape):
            raise TypeError(
                f"Model {self.name!r} cannot be simulated: its {type(distribution).__name__} draws "
                f"shape {values.shape[1:]}, but an observation has shape {self.shape}."
            )
        return values.reshape(count, *self.shape).astype(self.dtype)


class DensityMixture(Likelihood):
    """Each observation comes from one of the `members`, with chances that depend on x.

    `trusted` weights are on the simplex by construction. Others give NaN where they leave it.
    """

    members: tuple[Likelihood, ...]
    weights: TracedFunction
    trusted: bool = eqx.field(static=True)

    @property
    def names(self) -> list[str]:
        return [name for member in self.members for name in member.names]

    @property
    def programs(self) -> list[TracedFunction]:
        return [*(program for member in self.members for program in member.programs), self.weights]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.members[0].shape

    def split_models(self) -> list[Likelihood]:
        return self._assign_host_functions(self.members)

    def with_gradient_masks(self, gradient_masks: Source) -> Self:
        members = tuple(member.with_gradient_masks(gradient_masks) for member in self.members)
        return dataclasses.replace(self, members=members, gradient_masks=gradient_masks)

    def log_density(self, params: Params, row: Row, active: Active = True) -> Float[Array, ""]:
        weights, values = self.weights(params, row.x), []
        for member, weight in zip(self.members, weights):
            seen = gate(weight != 0, row) if Source.ROW in self.gradient_masks else row
            values.append(member.log_density(params, seen, weight != 0))
        total = average_log_density(values, self.pieces(params, row.x, "observed"))
        return total if self.trusted else jnp.where(leave_simplex(weights), jnp.nan, total)

    def moments(self, params: Params, x: Inputs, sigma: Array | None, kind: Kind) -> Moments:
        """Return the mean curve. Other kinds are predicted part by part."""
        weights = self.pieces(params, x, "observed")
        means = [member.moments(params, x, sigma, "mean").mean for member in self.members]
        mean = weighted_mean(weights, means)
        return Moments(mean, jnp.zeros_like(mean), dict(zip(self.names, weights)))

    def pieces(self, params: Params, x: Inputs, kind: Kind) -> list[Any]:
        if kind == "mean":
            return [1.0]
        weights = self.weights(params, x)
        return weights if self.trusted else [jnp.where(w < 0, 0.0, w) for w in weights]

    def parts(self, kind: Kind) -> list[Likelihood]:
        return [self] if kind == "mean" else list(self.members)


def leave_simplex(weights: list[Array]) -> Bool[Array, ""]:
    negative = reduce(jnp.minimum, weights) < -SIMPLEX_TOLERANCE
    return negative | (jnp.abs(reduce(jnp.add, weights) - 1) > SIMPLEX_TOLERANCE)
