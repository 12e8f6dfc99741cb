"""L-BFGS (Nocedal 1980) from many starts at once.

Each batch of gradients takes every lane one trial further, so none waits for another's line
search. Optax's would compile for longer than a whole small fit takes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Bool, Float, Int, Real

from bmxjax._runtime.backends import Backend, Tensor, get_backend
from bmxjax.inference.engine.evaluation import Points

Vectors = Float[Tensor, "d lanes"]
PerLane = Float[Tensor, " lanes"]
# It returns the points at some positions, of which only those in the mask matter.
GradientFunction = Callable[[Vectors, Bool[Tensor, " lanes"]], Points]
# The columns of a matrix, or the lengths of the axes.
Scale = Float[Tensor, "d d"] | Float[Tensor, " d"]

_MAX_HISTORY = 10
_MAX_TRIALS = 20
# In units that fit the density, a gradient is the distance from the mode in standard deviations.
_TOLERANCE = 0.02
# The weak Wolfe conditions: the least share of the predicted gain, and the most remaining slope.
_MIN_GAIN, _MAX_SLOPE = 1e-4, 0.9


class _History(NamedTuple):
    """Each lane's last steps, the newest first, and how far its gradient fell over each."""

    steps: Float[Tensor, "history d lanes"]
    changes: Float[Tensor, "history d lanes"]
    weights: Float[Tensor, "history lanes"]  # 0 where there is no step yet.


class _LineSearch(NamedTuple):
    """Lengths are multiples of `direction`. `best` is the point at the length `accepted`."""

    direction: Vectors
    initial_slope: PerLane
    best: Points
    accepted: PerLane
    trial: PerLane
    rejected: PerLane
    trial_count: Int[Tensor, " lanes"]


class _State(NamedTuple):
    points: Points
    search: _LineSearch
    history: _History
    steps_left: Real[Tensor, " lanes"]
    is_active: Bool[Tensor, " lanes"]


class Objective(NamedTuple):
    """A gradient, and how much work an optimiser may spend on it.

    The defaults suit an exact gradient. A discontinuity would use up every limit, again and again.
    """

    compute_gradient: GradientFunction
    tolerance: float = _TOLERANCE
    max_trials: int = _MAX_TRIALS
    step_factor: float = 1.0

    def maximize(
        self, starts: Vectors, scale: Scale, max_steps: Tensor, active: Tensor = True
    ) -> Points:
        limits = max_steps * self.step_factor // 1, self.tolerance, active, self.max_trials
        return maximize_lbfgs(self.compute_gradient, starts, scale, *limits)


def maximize_lbfgs(
    compute_gradient: GradientFunction,
    starts: Vectors,
    scale: Scale,
    max_steps: Tensor,
    tolerance: Tensor = _TOLERANCE,
    active: Tensor = True,
    max_trials: int = _MAX_TRIALS,
) -> Points:
    """Return the points reached from the `active` starts, moving in units of `scale`.

    A lane ends when no element of its scaled gradient exceeds `tolerance`. One that is not
    active, or not finite at its start, has a log density of -inf.
    """
    backend, (d, lanes) = get_backend(starts), starts.shape
    xp, rounding = backend.xp, 16 * float(jnp.finfo(jnp.result_type(float)).eps)

    def apply_scale(scale: Scale, vectors: Vectors) -> Vectors:
        return scale[:, None] * vectors if scale.ndim == 1 else backend.matmul(scale, vectors)

    def compute_gain(start: Points, end: Points, mean_slope_gain: PerLane) -> PerLane:
        """The slopes still show a gain that is lost in the rounding of a large value."""
        gain = end.log_density - start.log_density
        return xp.where(abs(gain) < rounding * abs(end.log_density), mean_slope_gain, gain)

    def advance(state: _State) -> _State:
        start, search = state.points, state.search
        move = apply_scale(scale, search.direction)
        tried = compute_gradient(start.position + search.trial[None] * move, state.is_active)
        slope = (tried.gradient * move).sum(axis=0)
        gain = compute_gain(start, tried, search.trial * (search.initial_slope + slope) / 2)
        is_gain = gain >= _MIN_GAIN * search.trial * search.initial_slope
        is_gain &= state.is_active & tried.is_finite
        accepted = xp.where(is_gain, search.trial, search.accepted)
        rejected = xp.where(is_gain, search.rejected, search.trial)
        search = search._replace(
            best=backend.select(is_gain, tried, search.best),
            accepted=accepted,
            trial=xp.where(rejected == xp.inf, 4 * accepted, accepted + (rejected - accepted) / 4),
            rejected=rejected,
            trial_count=search.trial_count + 1,
        )
        is_flat = is_gain & (slope <= _MAX_SLOPE * search.initial_slope)
        has_ended = state.is_active & (is_flat | (search.trial_count >= max_trials))
        return take_step(state._replace(search=search), has_ended)

    def take_step(state: _State, has_ended: Bool[Tensor, " lanes"]) -> _State:
        """Move the lanes whose line search has ended, and begin their next."""
        start, end = state.points, state.search.best
        step = state.search.accepted[None] * state.search.direction
        gradient, before = (apply_scale(scale.T, point.gradient) for point in (end, start))
        history = _extend_history(backend, state.history, step, before - gradient, has_ended)
        direction = _compute_direction(backend, history, gradient)
        gain = compute_gain(start, end, ((before + gradient) * step).sum(axis=0) / 2)
        is_new = start.log_density == -xp.inf
        goes_on = (gain > tolerance**2 / 4000) & (abs(gradient).max(axis=0) > tolerance)
        goes_on &= (state.steps_left > 0) & (is_new | (end.position != start.position).any(axis=0))
        slope = (direction * gradient).sum(axis=0)
        fresh = _LineSearch(direction, slope, end, zeros, zeros + 1, zeros + xp.inf, counts)
        return _State(
            backend.select(has_ended, end, start),
            backend.select(has_ended, fresh, state.search),
            history,
            state.steps_left - has_ended,
            state.is_active & (goes_on | ~has_ended),
        )

    # The first line search has one trial of length 0, so that one call evaluates the starts too.
    zeros, counts, depth = xp.zeros(lanes), xp.zeros(lanes, int), min(_MAX_HISTORY, d + 3)
    points = Points(starts, zeros - xp.inf, xp.zeros_like(starts))
    search = _LineSearch(points.gradient, zeros, points, zeros, zeros, zeros, counts + max_trials)
    empty = xp.zeros((depth, d, lanes))
    history = _History(empty, empty, xp.zeros((depth, lanes)))
    state = _State(points, search, history, counts + max_steps, (counts == 0) & active)
    return backend.while_loop(lambda state: state.is_active.any(), advance, state).points


def _extend_history(
    backend: Backend, history: _History, step: Vectors, change: Vectors, mask: Tensor
) -> _History:
    xp, weight = backend.xp, 1 / (step * change).sum(axis=0)
    pairs = zip((step, change, weight), history)
    extended = _History(*(xp.concatenate([new[None], past[:-1]]) for new, past in pairs))
    return backend.select(mask & xp.isfinite(weight) & (weight > 0), extended, history)


def _compute_direction(backend: Backend, history: _History, gradient: Vectors) -> Vectors:
    """Return the gradient over the remembered curvature. A first step is at most 1 long."""
    xp, (steps, changes, weights) = backend.xp, history
    depth = (weights != 0).any(axis=1).sum()

    def project_out(k: Tensor, carry: tuple[Vectors, Tensor]) -> tuple[Vectors, Tensor]:
        share = weights[k] * (steps[k] * carry[0]).sum(axis=0)
        return carry[0] - share[None] * changes[k], backend.put(carry[1], k, share, True)

    def add_back(index: Tensor, direction: Vectors) -> Vectors:
        k = depth - 1 - index
        excess = shares[k] - weights[k] * (changes[k] * direction).sum(axis=0)
        return direction + excess[None] * steps[k]

    direction, shares = backend.fori_loop(depth, project_out, (gradient, xp.zeros_like(weights)))
    first = xp.maximum(1, xp.sqrt((gradient**2).sum(axis=0)))
    curvature = xp.where(weights[0] > 0, weights[0] * (changes[0] ** 2).sum(axis=0), first)
    direction = backend.fori_loop(depth, add_back, direction / curvature[None])
    # Rounding, or a search that ended at a support boundary, can corrupt the history.
    is_ascent = (direction * gradient).sum(axis=0) > 0
    return backend.select(is_ascent, direction, gradient / abs(gradient).max(axis=0)[None])
