"""A NumPyro distribution as the prior of coefficients in the design's standard units."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpyro import distributions as dist

from bmxjax.models.priors.distributions import bijection, find_declaration_error
from bmxjax.models.priors.packed import Packed

_SAMPLES = 512


class Shape(NamedTuple):
    """For each column: our unit on the slab's scale, and its middle, spread and bounds on ours."""

    unit: Float[Any, " columns"]
    centre: Float[Any, " columns"]
    spread: Float[Any, " columns"]
    low: Float[Any, " columns"]
    high: Float[Any, " columns"]

    def take(self, index: Any) -> Shape:
        return Shape(*(values[index] for values in self))


class SlabDensity(eqx.Module):
    distribution: Packed
    shape: Shape
    bounded: bool = eqx.field(static=True)

    @classmethod
    def of(cls, slab: dist.Distribution, units: Float[np.ndarray, " p"]) -> SlabDensity:
        """A coefficient times its `units` has the distribution `slab`."""
        slab = slab.base_dist if isinstance(slab, dist.Independent) else slab
        name = type(slab).__name__
        if slab.event_shape or slab.batch_shape not in [(), (1,), units.shape]:
            raise ValueError(
                f"The slab, a {name}, has shape {slab.shape()}; it must be the distribution of one "
                f"coefficient, or a batch with one for each of the {len(units)} columns."
            )
        if isinstance(slab, dist.ImproperUniform | dist.Delta) or slab.support.is_discrete:
            raise ValueError(f"The slab, a {name}, must be a proper, continuous distribution.")
        if problem := find_declaration_error(slab):
            raise ValueError(f"The slab, a {name}, {problem}")
        packed = Packed.of(slab, floats=True)
        low, centre, high, *ends = (np.asarray(a, float) / units for a in _landmarks(packed))
        if not np.all(np.isfinite(high - low) & (high > low)):
            raise ValueError(f"The slab, a {name}, must have a finite, positive spread.")
        shape = Shape(units, centre, (high - low) / 2, np.fmin(*ends), np.fmax(*ends))
        return cls(packed, shape, bool(np.isfinite(ends).any()))

    def stretched(
        self, columns: Int[np.ndarray, " m"], values: Float[np.ndarray, " m"]
    ) -> SlabDensity:
        """Widen some columns' spreads, until a normal falls as far as the slab does at `values`."""
        points, spread = np.tile(self.shape.centre, (2, 1)), self.shape.spread.copy()
        points[1, columns] = values
        mode_density, density = np.asarray(_log_densities(self, points), float)[:, columns]
        distances, falls = (
            np.abs(values - points[0, columns]),
            np.maximum(mode_density - density, 0.5),
        )
        spread[columns] = np.fmax(spread[columns], distances / np.sqrt(2 * falls))
        return SlabDensity(self.distribution, self.shape._replace(spread=spread), self.bounded)

    def log_density(
        self, values: Float[Array, " m"], columns: Int[Array, " m"], shape: Shape
    ) -> Float[Array, " m"]:
        """Return the log densities of different columns' values, given those columns' `shape`."""
        inside = (values > shape.low) & (values < shape.high)
        scaled, slab = (
            jnp.where(inside, values, shape.centre) * shape.unit,
            self.distribution.unpack(masked=False),
        )
        if slab.batch_shape in [(), (1,)]:
            densities = slab.log_prob(scaled)
        else:
            every = jnp.append(self.shape.centre * self.shape.unit, 0).at[columns].set(scaled)
            densities = slab.log_prob(every[:-1])[columns]
        return jnp.where(inside, densities + jnp.log(shape.unit), -jnp.inf)


@jax.jit
def _log_densities(slab: SlabDensity, points: Float[Array, "m p"]) -> Float[Array, "m p"]:
    return jax.vmap(lambda row: slab.log_density(row, jnp.arange(len(row)), slab.shape))(points)


@jax.jit
def _landmarks(packed: Packed) -> tuple[Any, ...]:
    """Return the 16th, 50th and 84th percentiles, and the ends of the support."""
    slab = packed.unpack()
    if type(slab) is dist.Normal:  # The default, spared the compiling of a random generator.
        return slab.loc - slab.scale, slab.loc, slab.loc + slab.scale, -jnp.inf, jnp.inf
    percentiles = jnp.quantile(
        slab.sample(jax.random.key(0), (_SAMPLES,)), jnp.array([0.16, 0.5, 0.84]), axis=0
    )
    return *percentiles, *(
        bijection(slab)(jnp.full(slab.shape(), end)) for end in (-jnp.inf, jnp.inf)
    )
