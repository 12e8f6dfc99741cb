"""A Gaussian regression's Bayes factor and shrinkage, from its size and its 1 - R2.

Columns and response are centred and have unit norm. Given t = 1 / (1 + g) and the noise variance v,
the coefficients are N((1 - t) b, (1 - t) v (X'X)^-1), where b is the least-squares fit. Given t,
v is (t + (1 - t) (1 - R2)) over a chi-squared variable.
"""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bmxjax.models.data.validation import is_traced
from bmxjax.selection import slabs
from bmxjax.selection.conjugate import g_mixtures
from bmxjax.selection.space import rounded_up

Sizes = Int[Array, "*models"]
PerModel = Float[Array, "*models"]


class Moments(NamedTuple):
    """The posterior means of t, t^2, v and (1 - t) v."""

    shrinkage: PerModel
    squared_shrinkage: PerModel
    noise: PerModel
    spread: PerModel


class Evidence(eqx.Module):
    """`floor` is the 1 - R2 of an exact fit. It is rounding error, and must not rank models.

    With a `ridge`, which is added to the diagonal of X'X, the caller adds half the log of the ridge
    over each pivot to the log Bayes factor.
    """

    n: float
    floor: float
    ridge: float | None = None
    # A model may have n less this many columns.
    spare_rows: ClassVar[float] = 1

    @property
    def most_columns(self) -> float:
        return self.n - self.spare_rows

    def log_bayes_factor(self, size: Sizes, unexplained: PerModel) -> PerModel:
        """Return the log evidence, less that of the intercept alone."""
        value = self._log_bayes_factor(size, self.bounded(unexplained))
        return jnp.where(size > self.most_columns, -jnp.inf, value)

    def moments(self, size: Sizes, unexplained: PerModel) -> Moments:
        unexplained = self.bounded(unexplained)
        t, t2 = self._shrinkage(size, unexplained)
        scale = 1 / jnp.maximum(self.degrees_of_freedom(size) - 2, 1)
        spread = t - t2 + (1 - 2 * t + t2) * unexplained
        return Moments(t, t2, (t + (1 - t) * unexplained) * scale, spread * scale)

    def degrees_of_freedom(self, size: Sizes) -> PerModel | float:
        return self.n - 1

    def bounded(self, unexplained: PerModel) -> PerModel:
        # Clipping would halve the derivative at 1, where a column is orthogonal to the response.
        return jnp.where(unexplained > 1, 1, jnp.maximum(unexplained, self.floor))

    def _log_bayes_factor(self, size: Sizes, unexplained: PerModel) -> PerModel:
        raise NotImplementedError

    def _shrinkage(self, size: Sizes, unexplained: PerModel) -> tuple[PerModel, PerModel]:
        return jnp.zeros_like(unexplained), jnp.zeros_like(unexplained)


class _Ridge(Evidence):
    spare_rows: ClassVar[float] = -np.inf

    def _log_bayes_factor(self, size: Sizes, unexplained: PerModel) -> PerModel:
        return -(self.n - 1) / 2 * jnp.log(unexplained)


class _Bic(Evidence):
    spare_rows: ClassVar[float] = 4  # With fewer, the coefficients have no variance.

    def degrees_of_freedom(self, size: Sizes) -> PerModel:
        return self.n - 1 - size

    def _log_bayes_factor(self, size: Sizes, unexplained: PerModel) -> PerModel:
        return -(self.n * jnp.log(unexplained) + size * jnp.log(self.n)) / 2


class _FixedG(Evidence):
    g: float = 1.0

    def _t(self, size: Sizes, unexplained: PerModel) -> PerModel | float:
        return 1 / (1 + self.g)

    def _log_bayes_factor(self, size: Sizes, unexplained: PerModel) -> PerModel:
        t = self._t(size, unexplained)
        return (size * jnp.log(t) - (self.n - 1) * jnp.log(t + (1 - t) * unexplained)) / 2

    def _shrinkage(self, size: Sizes, unexplained: PerModel) -> tuple[PerModel, PerModel]:
        t = jnp.broadcast_to(self._t(size, unexplained), unexplained.shape)
        return t, t**2


class _LocalG(_FixedG):
    spare_rows: ClassVar[float] = 2

    def _t(self, size: Sizes, unexplained: PerModel) -> PerModel:
        residual, explained = size * unexplained, (self.n - 1 - size) * (1 - unexplained)
        shrinks = (size > 0) & (explained > residual)
        return jnp.where(shrinks, residual / jnp.where(shrinks, explained, 1), 1.0)


class _MixedG(Evidence):
    polynomials: Float[Array, "sizes pieces order"] = eqx.field(kw_only=True)

    def _log_integral(self, size: Sizes, unexplained: PerModel) -> PerModel:
        z = (self.n - 1) / 2 * (1 - unexplained) / unexplained
        return g_mixtures.log_integrals(self.polynomials, size, z)

    def _log_bayes_factor(self, size: Sizes, unexplained: PerModel) -> PerModel:
        return self._log_integral(size, unexplained) - (self.n - 1) / 2 * jnp.log(unexplained)

    def _shrinkage(self, size: Sizes, unexplained: PerModel) -> tuple[PerModel, PerModel]:
        base, first, second = (self._log_integral(size + k, unexplained) for k in (0, 2, 4))
        return jnp.exp(first - base), jnp.exp(second - base)


def evidence_of(slab: slabs.Slab, n: int, floor: float, largest: int) -> Evidence:
    """Return the evidence of models with up to `largest` columns."""
    rows = float(n)
    match slab:
        case slabs.GPrior(g):
            return _FixedG(rows, floor, g=rows if isinstance(g, str) else _number(g))
        case slabs.Normal(scale):
            return _Ridge(rows, floor, ridge=1 / (_number(scale) ** 2 * (n - 1)))
        case slabs.MixtureOverG():
            table = g_mixtures.table(slab, n, rounded_up(min(largest, n) + 5) - 1)
            return _MixedG(rows, floor, polynomials=jax.device_put(table))
        case slabs.EmpiricalBayes():
            return _LocalG(rows, floor)
    return _Bic(rows, floor)


def _number(value: Any) -> Any:
    return value if is_traced(value) else float(value)
