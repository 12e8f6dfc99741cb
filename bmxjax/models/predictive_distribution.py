"""One likelihood's prediction at one input, over draws of its parameters."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bmxjax._runtime.chunking import row_count
from bmxjax.kernels.gaussian import root
from bmxjax.likelihoods.base import Kind, Likelihood, Moments
from bmxjax.likelihoods.densities import DistributionLikelihood
from bmxjax.models.data.dataset import Row
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.data.validation import Numbers
from bmxjax.models.priors.prior import Params

# Few distributions have a CDF, so their quantiles come from about this many simulated values.
SIMULATIONS = 16_000


class PredictiveDistribution(eqx.Module):
    """One likelihood, with parameter values along a first axis of length `count`.

    They have equal `masses` by default. An exact posterior is one value, its mean, and the
    `directions` whose outer products sum to its covariance. If `plain` is set, that many values
    come first that are equally weighted draws by themselves.
    """

    likelihood: Likelihood
    draws: Params
    count: int = eqx.field(static=True)
    directions: Params | None = None
    masses: Float[Numbers, " count"] | None = None
    plain: int | None = eqx.field(static=True, default=None)

    def without_tails(self) -> PredictiveDistribution:
        """Return the plain draws alone, which are enough for all but the moments."""
        if self.plain is None:
            return self
        draws = {name: values[: self.plain] for name, values in self.draws.items()}
        return PredictiveDistribution(self.likelihood, draws, self.plain)

    def width(self, kind: Kind) -> int:
        """Return the size of the largest array that one input needs."""
        parts = self.likelihood.parts(kind)
        simulates = any(isinstance(part, DistributionLikelihood) for part in parts)
        count = max(self.count, SIMULATIONS if simulates else 1) * len(parts)
        directions = row_count(self.directions) if self.directions else 1
        return count * directions * max(math.prod(self.likelihood.shape), self.likelihood.row_width)

    def split(self, row: Row, kind: Kind, probability: Array) -> list[PredictiveDistribution]:
        """Return predictives for one row, with masses that sum to `probability` among them."""
        likelihood = self.likelihood
        draws = self.draws | {
            host_function.label: self.draws[host_function.label][:, row.number]
            for host_function in likelihood.host_functions
        }
        masses = probability * (1 / self.count if self.masses is None else self.masses)
        shares = jax.vmap(lambda p: likelihood.pieces(p, row.x, kind), axis_size=self.count)(draws)
        return [
            dataclasses.replace(self, likelihood=part, draws=draws, masses=masses * share)
            for part, share in zip(likelihood.parts(kind), shares)
        ]

    def total(self, values: Float[Array, " count *shape"]) -> Float[Array, "*shape"]:
        """Return the sum of the values times the masses. A mass of 0 silences a NaN."""
        masses = self._masses(len(values)).astype(values.dtype)
        masses = masses.reshape(-1, *[1] * (values.ndim - 1))
        return jnp.sum(masses * jnp.where(masses == 0, 0, values), axis=0)

    def moments(self, x: Inputs, sigma: Array | None, kind: Kind) -> Moments:
        """Return the prediction for each draw, with the residuals squared and summed."""

        def of_draw(params: Params) -> Moments:
            moments = self.likelihood.moments(params, x, sigma, kind)
            residuals = moments.residuals
            conflict = None if residuals is None else jnp.sum(residuals**2, axis=0)
            if not self.directions:
                return moments._replace(residuals=conflict)

            def affine(params: Params) -> tuple[Array, Array | None]:
                return self.likelihood.moments(params, x, sigma, "mean")[::3]

            slopes = jax.vmap(lambda way: jax.jvp(affine, (params,), (way,))[1])(self.directions)
            if conflict is not None:
                conflict += jnp.sum(slopes[1] ** 2, axis=(0, 1))
            variance = moments.variance + jnp.sum(slopes[0] ** 2, axis=0)
            return moments._replace(variance=variance, residuals=conflict)

        try:
            return jax.vmap(of_draw, axis_size=self.count)(self.draws)
        except NotImplementedError as error:
            if kind != "observed":
                raise TypeError(
                    f"NumPyro gives no mean for the distribution of model "
                    f"{self.likelihood.names[0]!r}. Use kind='observed', which simulates from it."
                ) from error
            values = self._simulate(x)
            weights = {self.likelihood.names[0]: jnp.ones(len(values), values.dtype)}
            return Moments(values, jnp.zeros_like(values), weights)

    def simulates(self, kind: Kind) -> bool:
        return isinstance(self.likelihood, DistributionLikelihood) and kind == "observed"

    def components(self, x: Inputs, sigma: Array | None, kind: Kind) -> tuple[Array, Array, Array]:
        """Return the means, sds and masses of normals that make up the prediction."""
        if self.simulates(kind):
            means = self._simulate(x)
            sds = jnp.zeros_like(means)
        else:
            means, variances, *_ = self.moments(x, sigma, kind)
            sds = root(variances)
        return means, sds, self._masses(len(means)).astype(means.dtype)

    def log_densities(self, row: Row) -> Float[Array, " count"]:
        """Return the log of each draw's mass times its density of the row."""
        values = jax.vmap(lambda p: self.likelihood.log_density(p, row), axis_size=self.count)
        masses = self._masses(self.count)
        return jnp.where(masses > 0, values(self.draws) + jnp.log(masses), -jnp.inf)

    def _masses(self, length: int) -> Array:
        """Each draw's mass is shared among the values that were simulated from it."""
        assert self.masses is not None
        return jnp.repeat(self.masses * (self.count / length), length // self.count)

    def _simulate(self, x: Inputs) -> Float[Array, " values *shape"]:
        likelihood, repeats = self.likelihood, math.ceil(SIMULATIONS / self.count)
        assert isinstance(likelihood, DistributionLikelihood)
        keys = jax.random.split(jax.random.key(0), self.count)
        values = jax.vmap(lambda p, key: likelihood.sample(key, p, x, repeats))(self.draws, keys)
        return values.reshape(-1, *likelihood.shape)
