"""Converge on one mode, and measure the curvature there by differences of the gradient.

Differences over one standard deviation see past kinks and flat tops, where the Hessian misleads,
and need no second derivative compiled.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import Tensor, get_backend
from bmxjax.inference.engine.evaluation import Points
from bmxjax.inference.optimization.lbfgs import GradientFunction, Objective
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.samplers.proposals import Normal, decompose

_LBFGS_STEPS = 25
_MAX_REFINEMENTS, _MAX_IDLE_REFINEMENTS = 30, 4
_MAX_SHORTENINGS = 8
# In the last normal's units. It limits how fast the normal grows.
_MIN_CURVATURE = 0.1


class Curvature(NamedTuple):
    """Minus the Hessian and the mean gradient in standard units, from differences over `step`."""

    matrix: Float[Tensor, "d d"]
    mean_gradient: Float[Tensor, " d"]
    step: Float[Tensor, ""]


class _Refinement(NamedTuple):
    point: Points
    normal: Normal
    step: Float[Tensor, ""]
    count: Int[Tensor, ""]
    idle_count: Int[Tensor, ""]
    is_known: Bool[Tensor, ""]
    is_active: Bool[Tensor, ""]


def refine_mode(
    objective: Objective, point: Points, guess: Normal, known: Modes
) -> tuple[Modes, Tensor]:
    """Alternate L-BFGS and measuring the curvature, until the curvature is that of the normal.

    Return the mode and the number of rounds. It is unused if the point is not finite, or
    reaches one of the `known` modes.
    """
    backend, d = guess.backend, len(guess.center)
    xp = backend.xp

    def refine(state: _Refinement) -> _Refinement:
        point, scale = state.point, state.normal.scale
        curvature = measure_curvature(objective.compute_gradient, point, scale, state.step)
        values, vectors = decompose(curvature.matrix, _MIN_CURVATURE)
        is_matched = (curvature.step > 0.01) & ((values > 0.5) & (values < 2)).all()
        normal = state.normal.stretch(vectors, values**-0.5)
        # To second order, the mean lies this far from the mode.
        shift = backend.matmul(curvature.mean_gradient, vectors) * values**-0.5
        shift = xp.where(is_matched, backend.matmul(normal.scale, shift), 0.0)
        distance = xp.linalg.norm(backend.matmul(point.gradient, normal.scale))
        goes_on = ~(is_matched & (distance < 0.1))
        start, steps = point.position[:, None], _LBFGS_STEPS + d // 2
        end = objective.maximize(start, normal.scale, steps, active=goes_on).take(0)
        end = backend.select(end.log_density > -xp.inf, end, point)
        gain = end.log_density - point.log_density
        is_idle = (gain < 0.01) & (values.min() > _MIN_CURVATURE)
        count, idle_count = state.count + 1, state.idle_count + is_idle
        is_known = known.contains(end.position[None, :, None]).any()
        goes_on &= ~is_known & (count < _MAX_REFINEMENTS * objective.step_factor)
        goes_on &= idle_count <= _MAX_IDLE_REFINEMENTS * objective.step_factor
        # Far from the mode, a standard deviation means nothing and the local curvature serves best.
        step = xp.where(gain < d, 1.0, 0.01)
        normal = normal._replace(center=end.position + shift)
        return _Refinement(end, normal, step, count, idle_count, is_known, goes_on)

    step = float(jnp.finfo(jnp.result_type(float)).eps) ** (1 / 3)
    first = _Refinement(point, guess, step, 0, 0, ~point.is_finite, point.is_finite)
    last = backend.while_loop(lambda state: state.is_active, refine, first)
    log_density = xp.where(last.is_known, -xp.inf, last.point.log_density)
    return Modes.from_normal(last.point.position, log_density, last.normal), last.count


def measure_curvature(
    compute_gradient: GradientFunction, point: Points, scale: Float[Tensor, "d d"], longest: Tensor
) -> Curvature:
    """Take differences over the `longest` step that stays within the point's own mode."""
    backend, d = get_backend(scale), len(scale)
    xp, central = backend.xp, backend.matmul(point.gradient, scale)

    def measure(state: tuple[Curvature, Tensor, Tensor]) -> tuple[Curvature, Tensor, Tensor]:
        step = longest * 0.1 ** state[1]
        positions = point.position[:, None] + step * xp.concatenate([scale, -scale], axis=1)
        probes = compute_gradient(positions, xp.ones(2 * d, bool))
        # Beside a support boundary, the difference is one-sided.
        gradients = xp.where(probes.is_finite[None], probes.gradient, point.gradient[:, None])
        slopes = backend.matmul(gradients.T, scale)
        lengths = step * xp.maximum(probes.is_finite.reshape(2, d).sum(axis=0), 1)
        matrix = (slopes[d:] - slopes[:d]) / lengths[:, None]
        # A drop that the curvature cannot explain means that the step cleared a narrow mode.
        drops = point.log_density - probes.log_density.reshape(2, d).max(axis=0)
        is_valid = (drops < 2 + 4 * step**2 * abs(xp.diag(matrix))).all()
        mean_gradient = central + (slopes - central[None]).sum(axis=0) / (2 * step**2)
        curvature = Curvature((matrix + matrix.T) / 2, mean_gradient, step)
        return curvature, state[1] + 1, ~is_valid & (state[1] + 1 < _MAX_SHORTENINGS)

    first = Curvature(xp.eye(d), central, longest), 0, True
    return backend.while_loop(lambda state: state[2], measure, first)[0]
