"""One sweep over the indicators and the coefficients, for any slab and any family."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32
from numpyro.infer.hmc_util import IntegratorState

from bmxjax.inference.samplers.nuts import transition
from bmxjax.kernels import gaussian_log_density
from bmxjax.kernels.sweep import least_pivot, sweep_all
from bmxjax.selection.families import INTERCEPT_SD, Family, Observations
from bmxjax.selection.gibbs.indicator_moves import Jumps, Noise, Point
from bmxjax.selection.gibbs.slab_density import Shape, SlabDensity
from bmxjax.selection.gibbs.working_sets import Layout

Scalar = Float[Array, ""]
Slots = Float[Array, " slots"]

INTERCEPT = -2


class Target(eqx.Module):
    """The posterior, and an approximation to its log likelihood in each linear predictor e.

    The approximation is `pull` e - `curvature` e^2 / 2, times the family's precision.
    """

    root: Float[Array, "p+1 rows"]
    observations: Observations
    summary: Any
    slab: SlabDensity
    curvature: Float[Array, " rows"]
    pull: Float[Array, " rows"]
    size_weights: Float[Any, " slots+1"]
    most_columns: float
    family: Family = eqx.field(static=True)


class Chain(NamedTuple):
    """A chain's state, and the random numbers of its next sweep."""

    layout: Layout
    values: Float[Any, " slots"]
    log_dispersion: Float[Any, ""]
    tried: Bool[Any, " slots"]
    jump_noise: Noise
    momentum: Float[Any, " slots"]
    step_size: Float[Any, ""]
    key: UInt32[Any, 2]
    dispersion_noise: Any


class Swept(NamedTuple):
    active: Bool[Array, " slots"]
    values: Slots
    log_dispersion: Scalar
    probabilities: Slots
    acceptance: Scalar
    diverged: Bool[Array, ""]


def sweep_once(target: Target, chain: Chain) -> Swept:
    layout, family = chain.layout, target.family
    is_column = layout.columns >= 0
    columns = jnp.where(is_column[:, None], target.root[layout.columns], 0)
    columns = columns.at[INTERCEPT].set(family.constant)
    intercept = Shape(1.0, 0.0, INTERCEPT_SD, -jnp.inf, jnp.inf)
    shape = Shape(
        *(
            jnp.where(is_column, a, b)
            for a, b in zip(target.slab.shape.take(layout.columns), intercept)
        )
    )

    def linear(values: Slots) -> Array:
        return jnp.dot(values, columns, precision="highest")

    def log_density(values: Slots, active: Array) -> Scalar:
        counted = active & is_column
        # Idle slots take a value that is sure to have a density, or their gradients could be NaN.
        slab = target.slab.log_density(
            jnp.where(counted, values, jnp.nan),
            layout.columns,
            target.slab.shape.take(layout.columns),
        )
        prior = jnp.where(counted, slab, 0).sum()
        prior += gaussian_log_density(values[INTERCEPT], 0.0, INTERCEPT_SD**2)
        return prior + family.log_likelihood(
            target.observations, linear(values), chain.log_dispersion
        )

    precision = family.precision(chain.log_dispersion)
    gram = precision * jnp.dot(columns * target.curvature[None], columns.T, precision="highest")
    ridge = jnp.maximum(shape.spread**-2, least_pivot(gram.dtype) * jnp.diagonal(gram))
    pull = precision * jnp.dot(columns, target.pull, precision="highest") + ridge * shape.centre
    matrix = (gram + jnp.diag(ridge)).at[-1].set(pull).at[:, -1].set(pull)
    active = layout.active.at[INTERCEPT].set(True)
    point = Point(
        chain.values, active, sweep_all(matrix, active), log_density(chain.values, active)
    )

    jumps = Jumps(
        layout,
        target.slab,
        shape,
        ridge,
        target.size_weights,
        target.most_columns,
        log_density,
        chain.jump_noise,
    )
    point, probabilities = jumps.run(point, chain.tried)
    values, tree = _move_coefficients(
        log_density, point, shape if target.slab.bounded else None, chain
    )
    log_dispersion = family.next_dispersion(
        chain.dispersion_noise,
        target.observations,
        target.summary,
        linear(values),
        chain.log_dispersion,
    )
    acceptance = tree.sum_accept_probs / tree.num_proposals
    return Swept(point.active, values, log_dispersion, probabilities, acceptance, tree.diverging)


def _move_coefficients(
    log_density: Callable[[Slots, Array], Scalar], point: Point, bounds: Shape | None, chain: Chain
) -> tuple[Slots, Any]:
    """Take a NUTS transition, with the approximation's covariance in this model as the metric."""
    active = point.active
    covariance = jnp.where(active[:, None] & active[None, :], -point.matrix, jnp.eye(len(active)))
    sds = jnp.sqrt(jnp.diagonal(covariance))
    scale = jnp.linalg.cholesky(covariance / (sds[:, None] * sds[None, :]))
    scale = jnp.where(jnp.isnan(scale).any(), jnp.eye(len(active)), scale)
    origin = point.values / sds
    if bounds is not None:
        low, high = (
            jnp.where(active, bounds.low / sds, -jnp.inf),
            jnp.where(active, bounds.high / sds, jnp.inf),
        )
        origin += jnp.log(-jnp.expm1(low - origin)) - jnp.log(-jnp.expm1(origin - high))

    def constrained(position: Slots) -> tuple[Slots, Scalar | float]:
        """Bend the line near each bound alone, so that the metric holds away from it."""
        free = origin + jnp.dot(scale, position, precision="highest")
        if bounds is None:
            return jnp.where(active, sds * free, 0), 0.0
        below, above = jax.nn.softplus(low - free), jax.nn.softplus(free - high)
        near_low = low + jax.nn.softplus(jnp.where(free < low, free - low, 0))
        value = jnp.where(free < low, near_low, free + below) - above
        return jnp.where(active, sds * value, 0), -jnp.sum(below + above)

    def potential(position: Slots) -> Scalar:
        values, log_jacobian = constrained(position)
        energy = -log_density(values, active) - log_jacobian
        return jnp.where(jnp.isnan(energy), jnp.inf, energy)

    zero, momentum = jnp.zeros_like(origin), jnp.where(active, chain.momentum, 0)
    start = IntegratorState(zero, momentum, *jax.value_and_grad(potential)(zero))
    tree = transition(chain.key, potential, start, chain.step_size)
    return jnp.where(
        jnp.any(tree.z_proposal != 0), constrained(tree.z_proposal)[0], point.values
    ), tree
