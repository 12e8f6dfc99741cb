"""What the weights of a `Mixture` have in common: their priors, and their constraints."""

import abc
import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from numpyro import distributions as dist

from bmxjax.models.data.validation import require_choice, unknown_name
from bmxjax.models.model import Priors
from bmxjax.models.priors.prior import Params, Prior

Constraint = Literal["simplex", "sum", "none"]
Columns = Hashable | Sequence[Hashable] | Callable[[Any], Any] | None
Defaults = dict[str, dist.Distribution]


class Weights(eqx.Module):
    """A function of (x, p) that gives one weight for each model, and the priors of p."""

    chosen: Prior
    constraint: Constraint = eqx.field(static=True)

    def __init__(self, constraint: Constraint, prior: Priors) -> None:
        require_choice("constraint", constraint, ("simplex", "sum", "none"))
        self.constraint, self.chosen = constraint, Prior.of(prior)

    @abc.abstractmethod
    def __call__(self, x: Any, p: Params) -> list[Array]: ...

    @abc.abstractmethod
    def _defaults(self, models: int) -> Defaults: ...

    @property
    def on_simplex(self) -> bool:
        return self.constraint == "simplex"

    @property
    def corrects(self) -> bool:
        """Whether a term that is added to the mean follows the weights."""
        return False

    @property
    def scales(self) -> tuple[str, ...]:
        """The parameters that set the size or smoothness of many others."""
        return ()

    def prior_for(self, models: int) -> Prior:
        """Return the prior of its parameters, for this many models."""
        defaults = self._defaults(models)
        for name, chosen in self.chosen.items():
            if name not in defaults:
                raise ValueError(
                    f"In the weights' prior: {unknown_name(name, 'parameter', defaults)}"
                )
            shape = defaults[name].shape()
            defaults[name] = chosen if chosen.shape() else chosen.expand(shape)
            if defaults[name].shape() != shape:
                raise ValueError(
                    f"The weights' prior of {name!r} has shape {chosen.shape()}; for {models} "
                    f"models it must be a scalar or have shape {shape}."
                )
        return Prior.of(defaults)

    def _freedom(self, models: int) -> int:
        return models if self.constraint == "none" else models - 1

    def _from_free(self, free: Float[Array, " freedom"]) -> list[Array]:
        """Return the weights that some free values stand for. Zeros give equal weights."""
        if self.constraint == "none":
            return [1 / len(free) + value for value in free]
        # Orthonormal contrasts treat every model alike, whatever the order.
        values, later = [], jnp.zeros((), free.dtype)
        for k in range(len(free), 0, -1):
            step = free[k - 1] / math.sqrt(k * (k + 1))
            values.append(later - k * step)
            later = later + step
        values = [later, *values[::-1]]
        if self.constraint == "sum":
            return [1 / len(values) + value for value in values]
        if len(values) == 2:
            return [jax.nn.sigmoid(values[0] - values[1]), jax.nn.sigmoid(values[1] - values[0])]
        largest = jax.lax.stop_gradient(reduce(jnp.maximum, values))
        odds = [jnp.exp(value - largest) for value in values]
        share = 1 / reduce(jnp.add, odds)
        return [odd * share for odd in odds]


def times(matrix: Float[Array, "rows columns"], vector: Float[Array, " columns"]) -> Array:
    """A few columns are added one by one, which fuses into the loop over observations."""
    if len(vector) > 4:
        return jnp.dot(matrix, vector, precision="highest")
    return reduce(jnp.add, (matrix[:, index] * value for index, value in enumerate(vector)))
