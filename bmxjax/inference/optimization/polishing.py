"""Converge on a maximum to near rounding error, in code that can be traced.

`optimize` reports the maximum itself, so it takes the exact Hessian there. A sampler wants the
curvature over one standard deviation, which `curvature.py` measures.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Float

from bmxjax._runtime.chunking import map_in_chunks
from bmxjax.inference.engine.evaluation import Points
from bmxjax.inference.optimization.curvature import measure_curvature
from bmxjax.inference.optimization.lbfgs import Scale, maximize_lbfgs

Vector = Float[Array, " d"]
Objective = Callable[[Vector], Float[Array, ""]]

# Past this size no Hessian is stored, and conjugate gradients stand in for its inverse.
MAX_DENSE = 500
_COLUMN_CHUNK_SIZE = 16
_MAX_ROUNDS = 30
_STEPS_PER_ROUND = 50


class Maximum(NamedTuple):
    """A point, and its `distance` from a maximum in standard deviations: infinite at a saddle."""

    position: Vector
    value: Float[Array, ""]
    distance: Float[Array, ""]
    scale: Scale

    @property
    def log_volume(self) -> Float[Array, "*maxima"]:
        """The log of the normal approximation's integral over its height."""
        return jnp.linalg.slogdet(math.sqrt(2 * math.pi) * self.scale)[1]

    def separation(self, offsets: Float[Array, "points d"]) -> Float[Array, " points"]:
        """Return the length of each offset in standard deviations."""
        dense = self.scale.ndim == 2
        standard = jnp.linalg.solve(self.scale, offsets.T).T if dense else offsets / self.scale
        return jnp.linalg.norm(standard, axis=1)


def polish_maximum(
    objective: Objective,
    smooth: Objective,
    start: Vector,
    spread: Vector,
    moves: bool,
    trusted: int | None,
) -> Maximum:
    """Alternate measuring the Hessian and L-BFGS in its units, which undoes any bad scaling.

    `smooth` is the objective in a form that suits second derivatives. If it is only an estimate,
    it is `trusted` for that many rounds. `spread` is the unit where there is no curvature. Unless
    it `moves`, it only measures.
    """
    d, (aim, tolerance) = len(start), (1e-5, 1e-7) if start.dtype == jnp.float64 else (1e-2, 1e-3)
    tolerance = tolerance if d <= MAX_DENSE else 0.0  # Gradients are then not in standard units.

    def repeat(carry: tuple[Maximum, Array, Array]) -> tuple[Maximum, Array, Array]:
        old, count, _ = carry
        # The first round takes no step, so that the measurement is compiled only once.
        end = old.position
        if moves:
            options = old.scale, _STEPS_PER_ROUND + d, tolerance, count > 0
            end = maximize_lbfgs(partial(_evaluate, objective), end[:, None], *options).position[
                :, 0
            ]
        refining = None if trusted is None else count >= trusted
        new = _measure(objective, smooth, end, spread, old.scale, refining)
        gains = (new.value - old.value > _estimate_rounding(new.value)) | (
            new.distance < 0.9 * old.distance
        )
        is_active = moves & (gains | (count <= (trusted or 0))) & (new.distance > aim)
        is_active |= (count == 0) & (trusted is not None)
        return new, count + 1, is_active & jnp.isfinite(new.value) & (count < _MAX_ROUNDS)

    unknown = jnp.full((), jnp.inf, start.dtype)
    first = Maximum(start, -unknown, unknown, spread if d > MAX_DENSE else jnp.diag(spread))
    carry = first, jnp.asarray(0), jnp.asarray(True)
    return jax.lax.while_loop(lambda carry: carry[2], repeat, carry)[0]


def _measure(
    objective: Objective,
    smooth: Objective,
    position: Vector,
    spread: Vector,
    units: Scale,
    refining: Bool[Array, ""] | None,
) -> Maximum:
    """Take the curvature from `smooth`, or if `refining` correct the `units` by differences."""
    value, gradient = jax.value_and_grad(objective)(position)

    def measure_exactly() -> tuple[Array, Array]:
        return _find_standard_units(compute_precision(smooth, position), spread)

    def measure_by_differences() -> tuple[Array, Array]:
        # Toward a bound, a unit grows far past the range in which the curvature is steady.
        step = 1e-3 if position.dtype == jnp.float64 else 0.05
        steps = step / jnp.maximum(1, jnp.max(jnp.abs(units) / spread[:, None], axis=0))
        point, scale = Points(position, value, gradient), units * steps[None]
        with jax.numpy_rank_promotion("allow"):
            curvature = measure_curvature(partial(_evaluate, objective), point, scale, jnp.ones(()))
        matrix = curvature.matrix / jnp.outer(steps, steps)
        change, concave = _find_standard_units(matrix, jnp.ones_like(spread))
        return _apply_scale(units, change), concave

    if len(position) > MAX_DENSE:
        step = solve_by_cg(jax.linearize(jax.grad(smooth), position)[1], gradient, spread)
        scale, distance = spread, jnp.sqrt(-jnp.sum(gradient * step))
    else:
        scale, concave = (
            measure_exactly()
            if refining is None
            else jax.lax.cond(refining, measure_by_differences, measure_exactly)
        )
        distance = jnp.where(concave, jnp.linalg.norm(_apply_scale(scale.T, gradient)), jnp.inf)
    is_valid = jnp.isfinite(value) & ~jnp.isnan(distance)
    return Maximum(position, value, jnp.where(is_valid, distance, jnp.inf), scale)


def _evaluate(objective: Objective, positions: Float[Array, "d count"], _: Array) -> Points:
    values, gradients = jax.lax.map(jax.value_and_grad(objective), positions.T)
    return Points(positions, values, gradients.T)


def compute_precision(objective: Objective, position: Vector) -> Float[Array, "d d"]:
    """Return minus the Hessian."""
    return -build_matrix(
        lambda direction: jax.jvp(jax.grad(objective), (position,), (direction,))[1], position
    )


def build_matrix(product: Callable[[Vector], Vector], like: Vector) -> Float[Array, "d d"]:
    if not len(like):
        return jnp.zeros((0, 0), like.dtype)
    return map_in_chunks(product, jnp.eye(len(like), dtype=like.dtype), _COLUMN_CHUNK_SIZE)


def _find_standard_units(
    matrix: Float[Array, "d d"], spread: Vector
) -> tuple[Float[Array, "d d"], Bool[Array, ""]]:
    """Return the units in which a curvature is 1 or -1, and whether none of it is negative."""
    is_valid, eps = jnp.isfinite(matrix).all(), jnp.finfo(matrix.dtype).eps
    # Eigenvalues are only as precise as the largest, so the diagonal is levelled first.
    diagonal = jnp.abs(jnp.diag(matrix))
    axes = jnp.where(is_valid & (diagonal > 0), jax.lax.rsqrt(diagonal), spread)
    levelled = jnp.where(is_valid, axes[:, None] * matrix * axes[None, :], jnp.eye(len(axes)))
    values, vectors = jnp.linalg.eigh(levelled)
    lengths = jax.lax.rsqrt(jnp.maximum(jnp.abs(values), 8 * eps))
    return axes[:, None] * vectors * lengths[None, :], is_valid & (values[0] > -jnp.sqrt(eps))


def solve_by_cg(product: Callable[[Vector], Vector], target: Vector, spread: Vector) -> Vector:
    """Solve a negative definite system that is known by its products."""
    tolerance = float(jnp.finfo(target.dtype).eps) ** 0.5
    solution, _ = cg(
        lambda direction: -spread * product(spread * direction), spread * target, tol=tolerance
    )
    return -spread * solution


def _apply_scale(scale: Scale, vector: Array) -> Array:
    return scale * vector if scale.ndim == 1 else jnp.dot(scale, vector, precision="highest")


def _estimate_rounding(value: Array) -> Array:
    return 16 * jnp.finfo(value.dtype).eps * (1 + jnp.abs(value))
