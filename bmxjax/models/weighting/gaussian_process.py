"""Weights that follow Gaussian processes."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro import distributions as dist

from bmxjax.models.data.dataset import Data
from bmxjax.models.data.validation import require_count
from bmxjax.models.model import Priors
from bmxjax.models.priors.prior import Params
from bmxjax.models.weighting.base import Columns, Constraint, Defaults, Weights, times
from bmxjax.models.weighting.coordinates import Coordinates, spread_out

# A Gaussian process has at most about this many coefficients, unless `knots=` asks for more.
_MAX_COEFFICIENTS = 256


class GaussianProcess(Weights):
    """Weights that vary smoothly over any number of inputs, at a cost linear in n.

    Each free value is an `offset`, plus a broad Gaussian process of sd `amplitude`, plus a finer
    one, whose sd is `detail` times that. One scale alone gives bands that are too
    narrow. A process is a normalised sum of Gaussian bumps on knots, with standard normal
    `coefficients`. `length` holds the bumps' width along each input, in units of that input's sd.

    Args:
        x: The data, or without a correction only their inputs.
        inputs: Columns of x, or a function of one observation's x. They can be left out if x is
            an array.
        constraint: "simplex" gives probabilities, by a softmax. "sum" lets the weights be negative
            but sum to 1, and "none" frees the sum too.
        correction: Whether weights that are free in sign come with one more process, of sd
            `correction`, that is added to the mean. Without it, the band shrinks to nothing
            wherever the models are near 0 or agree, however wrong they are.
        knots: How many fine bumps to use. More can follow finer detail, and take longer.
        prior: Priors in place of the defaults.
    """

    coordinates: Coordinates
    knots: Float[Any, "knots inputs"]
    is_limited: bool = eqx.field(static=True)
    spread: Float[Any, ""] | None  # Of y, if there is a correction.

    def __init__(
        self,
        x: Any,
        inputs: Columns = None,
        *,
        constraint: Constraint = "simplex",
        correction: bool = True,
        knots: int | None = None,
        prior: Priors = None,
    ) -> None:
        super().__init__(constraint, prior)
        self.coordinates, points = Coordinates.of(x, inputs, "inputs")
        self.is_limited = knots is None
        count = (24 if points.shape[1] == 1 else 48) if knots is None else knots
        require_count("knots", count, 2)
        self.knots = spread_out(points, count)
        self.spread = None
        if correction and not self.on_simplex:
            if not isinstance(x, Data):
                raise TypeError(
                    "GaussianProcess takes the scale of its correction from y. Pass the Data in "
                    "place of x, or correction=False."
                )
            self.spread = np.array(np.asarray(x.gathered().y, float).std() or 1.0)

    @property
    def corrects(self) -> bool:
        return self.spread is not None

    @property
    def scales(self) -> tuple[str, ...]:
        return "length", "amplitude", "detail", "correction"

    def __call__(self, x: Any, p: Params) -> list[Array]:
        coefficients, position = p["coefficients"], self.coordinates.standard(x)
        knots, broad = jnp.asarray(self.knots, position.dtype), -(-coefficients.shape[1] // 4)
        # However smooth the data look, the fine process stays about as short as the inputs' sd.
        shorter = 1 / (1 / (0.6 * p["length"]) + 1 / len(position) ** 0.5)
        # Knots past the edge of the data keep a process stationary up to it.
        values = _process(coefficients[:, :broad], 1.2 * knots, p["length"], position)
        values += p["detail"] * _process(coefficients[:, broad:], 1.1 * knots, shorter, position)
        freedom = len(p["offset"])
        weights = self._from_free(p["offset"] + p["amplitude"] * values[:freedom])
        return weights + ([p["correction"] * values[-1]] if self.corrects else [])

    def _defaults(self, models: int) -> Defaults:
        freedom, (count, inputs) = self._freedom(models), self.knots.shape
        count, processes = count + -(-count // 3), freedom + self.corrects
        count = min(count, max(16, _MAX_COEFFICIENTS // processes)) if self.is_limited else count
        scale = 2.0 if self.on_simplex else (2 / models) ** 0.5
        defaults = {
            "length": dist.LogNormal(math.log(inputs) / 2, 0.6).expand([inputs]),
            "amplitude": dist.LogNormal(math.log(scale if self.on_simplex else scale / 2), 0.7),
            "detail": dist.LogNormal(math.log(0.2), 0.5),
            "offset": dist.Normal(0.0, scale / 2).expand([freedom]),
            "coefficients": dist.Normal(0.0, 1.0).expand([processes, count]),
        }
        if self.spread is not None:
            defaults["correction"] = dist.LogNormal(np.log(self.spread / 5), 2.0)
        return defaults


def _process(
    coefficients: Float[Array, "freedom bumps"],
    knots: Float[Array, "knots inputs"],
    length: Float[Array, " inputs"],
    position: Float[Array, " inputs"],
) -> Float[Array, " freedom"]:
    """Return the sum of bumps on the first knots, scaled to a prior variance of 1 everywhere."""
    knots, precisions = knots[: coefficients.shape[1]], length**-2
    # Minus the squared distance, less a part that is the same for every knot.
    exponents = times(2 * knots * precisions[None], position) - times(knots**2, precisions)
    bumps = jnp.exp(exponents - jax.lax.stop_gradient(exponents.max()))
    return jnp.dot(coefficients, bumps, precision="highest") * jax.lax.rsqrt(jnp.sum(bumps**2))
