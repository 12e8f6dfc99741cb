"""Weights for a `Mixture`, each with its own parameters and default priors.

Those that vary with x take the `Data` or its x, and use them only for their scale, so that the
priors suit any units. `prior=` replaces some of the defaults, by name.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array
from numpyro import distributions as dist

from bmxjax.models.data.validation import require_choice
from bmxjax.models.model import Priors
from bmxjax.models.priors.prior import Params
from bmxjax.models.weighting.base import Columns, Constraint, Defaults, Weights, times
from bmxjax.models.weighting.coordinates import Coordinates
from bmxjax.models.weighting.gaussian_process import GaussianProcess

__all__ = ["Constant", "GaussianProcess", "Softmax", "Switch"]


class Constant(Weights):
    """The same weights at every x.

    Args:
        constraint: "simplex" gives probabilities `w`, with a flat Dirichlet prior. "sum" lets
            them be negative but sum to 1, and "none" frees the sum too. Both of those depart from
            equal weights by `offset`, whose normal prior keeps nearly collinear models in check.
        prior: Priors in place of the defaults.
    """

    def __init__(self, constraint: Constraint = "simplex", *, prior: Priors = None) -> None:
        super().__init__(constraint, prior)

    def __call__(self, x: Any, p: Params) -> list[Array]:
        return list(p["w"]) if self.on_simplex else self._from_free(p["offset"])

    def _defaults(self, models: int) -> Defaults:
        if self.on_simplex:
            return {"w": dist.Dirichlet(np.ones(models))}
        return {"offset": dist.Normal(0.0, (2 / models) ** 0.5).expand([self._freedom(models)])}


class Switch(Weights):
    """The models take over from each other along one input, in the order of their declaration.

    Each handover has a `location`, anywhere in the input's range, and a `width`, which is about a
    tenth of that range.

    Args:
        x: The inputs of the data.
        along: The column of x, or a function of one observation's x. It can be left out if x has
            only one.
        shape: "logistic", "probit", "cosine" (exactly 0 and 1 beyond a width from the location) or
            "step".
        prior: Priors in place of the defaults.
    """

    coordinates: Coordinates
    shape: str = eqx.field(static=True)

    def __init__(
        self,
        x: Any,
        along: Columns = None,
        *,
        shape: Literal["logistic", "probit", "cosine", "step"] = "logistic",
        prior: Priors = None,
    ) -> None:
        super().__init__("simplex", prior)
        require_choice("shape", shape, tuple(_RISES))
        self.coordinates, self.shape = Coordinates.of(x, along, "along")[0], shape
        if self.coordinates.size != 1:
            raise ValueError(
                f"A Switch runs along one input, but got {self.coordinates.size}. Name a column "
                "with along=, or use Softmax or GaussianProcess."
            )

    def __call__(self, x: Any, p: Params) -> list[Array]:
        position, weights = self.coordinates.raw(x)[0], []
        rest = jnp.ones_like(position)
        for index, location in enumerate(p["location"]):
            offset = position - location
            offset = offset if self.shape == "step" else offset * (1 / p["width"])[index]
            before, after = _RISES[self.shape](offset)
            weights.append(rest * before)
            rest = rest * after
        return [*weights, rest]

    def _defaults(self, models: int) -> Defaults:
        low, high = self.coordinates.low[0], self.coordinates.high[0]
        # The j-th of several uniform points has this distribution.
        ranks = np.arange(1.0, models)
        stretch = dist.transforms.AffineTransform(low, high - low, dist.constraints.unit_interval)
        location = dist.TransformedDistribution(dist.Beta(ranks, models - ranks), stretch)
        width = dist.LogNormal(np.log((high - low) / (5 * models)), 1.0).expand([models - 1])
        return {"location": location} | ({} if self.shape == "step" else {"width": width})


def _cosine(offset: Array) -> tuple[Array, Array]:
    rise = jnp.where(jnp.abs(offset) < 1, jnp.sin(math.pi / 2 * offset), jnp.sign(offset))
    return (1 - rise) / 2, (1 + rise) / 2


# The weight before and after a handover. Taking one from 1 would lose the other's tail.
_RISES: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "logistic": lambda offset: (jax.nn.sigmoid(-offset), jax.nn.sigmoid(offset)),
    "probit": lambda offset: (ndtr(-offset), ndtr(offset)),
    "cosine": _cosine,
    "step": lambda offset: (1.0 * (offset <= 0), 1.0 * (offset > 0)),
}


class Softmax(Weights):
    """Probabilities whose logs are linear in some features, with an `intercept` and `slopes`.

    Args:
        x: The inputs of the data.
        features: Columns of x, or a function of one observation's x. They are standardised. They
            can be left out if x is an array.
        prior: Priors in place of the defaults.
    """

    coordinates: Coordinates

    def __init__(self, x: Any, features: Columns = None, *, prior: Priors = None) -> None:
        super().__init__("simplex", prior)
        self.coordinates = Coordinates.of(x, features, "features")[0]

    def __call__(self, x: Any, p: Params) -> list[Array]:
        return self._from_free(p["intercept"] + times(p["slopes"], self.coordinates.standard(x)))

    def _defaults(self, models: int) -> Defaults:
        size = self.coordinates.size
        return {
            "intercept": dist.Normal(0.0, 2.0).expand([models - 1]),
            "slopes": dist.Normal(0.0, 3 / size**0.5).expand([models - 1, size]),
        }
