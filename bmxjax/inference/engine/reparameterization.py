"""Undo the curvature that a bound's transform adds to a posterior that lies far from the bound.

Parameters that trade off along a straight ridge trade off along a bent one once their logs are
taken. That spoils the normal approximation and slows NUTS.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpyro.distributions import constraints

from bmxjax._runtime.backends import Tensor, get_backend
from bmxjax.inference.samplers.proposals import Normal
from bmxjax.models.priors.distributions import free_shape
from bmxjax.models.priors.prior import Prior

# The map is straight down to about 1 / _SHARPNESS of the way from the bound to the mode.
_SHARPNESS = 8.0
# Only a coordinate whose bound is at least this many sds away is reparameterized.
_MIN_DISTANCE = 5.0


class Reparameterization(NamedTuple):
    """A bijection of unconstrained space that cancels a transform's curvature about `center`.

    Near the center it is log1p(curvature * offset) / curvature; a curvature of 0 changes nothing.
    """

    center: Float[Tensor, " d"]
    curvature: Float[Tensor, " d"]

    @classmethod
    def fit(cls, prior: Prior, normal: Normal) -> Reparameterization:
        """Return the map that suits a posterior with the given normal approximation."""
        xp = get_backend(normal.center).xp
        bounds = count_bounds(prior)
        # The second derivative over the first: of the logistic, of exp, and of the identity.
        curvature = xp.where(bounds == 2, -xp.tanh(normal.center / 2), bounds)
        spread = abs(curvature) * xp.linalg.norm(normal.scale, axis=1)
        is_useful = (spread * _MIN_DISTANCE < 1) & (abs(curvature) > 0.01)
        return cls(normal.center, xp.where(is_useful, curvature, 0.0))

    def convert(self, normals: Normal) -> tuple[Normal, Float[Tensor, " modes"]]:
        """Return normals in the new coordinates, and the least slope of the map at each."""
        xp = get_backend(normals.center).xp
        curvature, offset = self.curvature[None], normals.center - self.center[None]
        slopes = xp.exp(xp.clip(curvature * offset, -50, 50))
        offset = xp.where(curvature != 0, (slopes - 1) / curvature, offset)
        scale, whitener = slopes[:, :, None] * normals.scale, normals.whitener / slopes[:, None]
        log_volume = normals.log_volume + xp.log(slopes).sum(axis=1)
        return Normal(self.center[None] + offset, scale, whitener, log_volume), slopes.min(axis=1)

    def apply(self, position: Float[Array, " d"]) -> tuple[Float[Array, " d"], Float[Array, ""]]:
        """Return the position in the prior's unconstrained space, and the log Jacobian."""
        is_curved = self.curvature != 0
        curvature = jnp.where(is_curved, self.curvature, 1.0)
        stretch = _SHARPNESS * (1 + jnp.where(is_curved, curvature * (position - self.center), 0.0))
        log_ratio = jnp.log(jax.nn.softplus(stretch) / _SHARPNESS)
        log_slopes = jnp.where(is_curved, jax.nn.log_sigmoid(stretch) - log_ratio, 0.0)
        return jnp.where(is_curved, self.center + log_ratio / curvature, position), log_slopes.sum()


def count_bounds(prior: Prior) -> Int[np.ndarray, " d"]:
    """Return how many bounds each unconstrained coordinate's parameter has."""
    counts = []
    for distribution in prior.distributions:
        support = distribution.support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        count = sum(hasattr(support, bound) for bound in ("lower_bound", "upper_bound"))
        counts += [count] * math.prod(free_shape(distribution))
    return np.array(counts)
