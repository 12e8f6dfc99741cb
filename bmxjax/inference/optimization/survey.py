"""Search for modes, then probe the likelihood for oscillation, angles and symmetry."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import Key, Tensor
from bmxjax.inference.engine.drivers import Driver, hold_coordinates
from bmxjax.inference.engine.reparameterization import count_bounds
from bmxjax.inference.optimization import mode_search
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.samplers.histogram import Marginals

# A line with this many local maxima probably has more than it shows.
MIN_ROUGH_COUNT = 6
# A logit this large is at the end of its interval.
_END = 18.0
_MIN_CHANGE = 1e-4


class Axes(NamedTuple):
    """Static lists of coordinates.

    Attributes:
        nonlinear: Those along which the likelihood may oscillate.
        comparable: Those that may belong to exchangeable components.
        held: A mask of the scales that the search holds at their prior medians, if it holds any.
    """

    nonlinear: tuple[int, ...]
    comparable: tuple[int, ...]
    held: tuple[bool, ...] = ()


class Survey(NamedTuple):
    """What a search has found.

    Attributes:
        is_open: Whether the search reached a limit with work left.
        peak_counts: The local maxima on a line along each nonlinear axis, through the best mode.
        is_periodic: Whether each such axis is an interval whose two ends join.
        responses: The log likelihood at two symmetric points, then with each comparable
            coordinate moved in turn. Exchangeable coordinates have equal responses.
    """

    modes: Modes
    is_open: Bool[Tensor, "*sets"]
    peak_counts: Int[Tensor, "*sets nonlinear"]
    is_periodic: Bool[Tensor, "*sets nonlinear"]
    responses: Float[Tensor, "*sets 2 1+comparable"]

    @property
    def is_rough(self) -> Bool[Tensor, "*sets"]:
        return (self.peak_counts >= MIN_ROUGH_COUNT).any(axis=-1)


def survey_posterior(
    driver: Driver,
    key: Key,
    init: mode_search.Init,
    labels: Int[Tensor, "2 d"],
    max_rounds: Tensor,
    axes: Axes,
) -> Survey:
    """Coordinates with one label share a value at a symmetric point; 0 if the label is negative."""
    xp, d, keys = driver.xp, driver.size, [driver.fold_in(key, index) for index in range(3)]
    wide = mode_search.fit_prior(driver, keys[0])
    if any(axes.held) and driver.problem.prior.is_noncentered:
        held = hold_coordinates(driver, np.array(axes.held), wide.center, xp.diag(wide.scale) / 2)
        modes, is_open = mode_search.find_modes(held, keys[1], init, wide, max_rounds)
    elif any(axes.held):
        modes, is_open = mode_search.find_conditional_mode(driver, keys[1], init, wide, axes.held)
    else:
        modes, is_open = mode_search.find_modes(driver, keys[1], init, wide, max_rounds)
    count = 256 if driver.problem.plan.is_cheap else 64
    quantiles = (xp.arange(count) + 0.1 + 0.8 * driver.uniform(keys[2], (count,))) / count
    lines = Marginals.from_normal(wide).compute_positions(xp.broadcast_to(quantiles, (d, count)))
    is_interval = count_bounds(driver.problem.prior)[:, None] == 2
    ends = xp.where(is_interval, np.array([-_END, _END]), lines[:, :1])
    lines = xp.concatenate([lines, ends], axis=1)
    is_scanned = np.arange(d)[:, None, None] == np.array(axes.nonlinear, int)[:, None]
    lines = xp.where(is_scanned, lines[:, None], modes.position[0][:, None, None]).reshape(d, -1)

    # Each coordinate takes the first of those that share its label.
    first = (labels[:, :, None] == labels[:, None]).argmax(axis=2)
    spread = xp.diag(wide.scale)[first]
    center = xp.where(labels < 0, 0.0, wide.center[first] + 0.1 * spread)
    is_moved = np.arange(d)[:, None, None] == np.array([-1, *axes.comparable])
    probes = (center.T[:, :, None] + 0.3 * spread.T[:, :, None] * is_moved).reshape(d, -1)

    values, priors = driver.compute_with_prior(xp.concatenate([lines, probes], axis=1))
    on_lines, responses = xp.split(values - priors, [lines.shape[1]])
    on_lines, (low, high) = (on_lines := on_lines.reshape(-1, count + 2))[:, :-2], on_lines.T[-2:]
    change = xp.maximum(abs(on_lines[:, 0] - low), abs(on_lines[:, -1] - high))
    is_periodic = change > 100 * abs(high - low) + _MIN_CHANGE
    is_periodic &= is_interval[list(axes.nonlinear), 0]
    peak_counts = count_peaks(xp, on_lines) * modes.is_used.any()
    return Survey(modes, is_open, peak_counts, is_periodic, responses.reshape(2, -1))


def count_peaks(xp: Tensor, values: Float[Tensor, "*lines count"]) -> Int[Tensor, "*lines"]:
    """Return how many of the inner values exceed both neighbours by more than rounding."""
    inner, precision = values[..., 1:-1], 256 * xp.finfo(xp.result_type(float)).eps
    excess = inner - xp.maximum(values[..., :-2], values[..., 2:])
    return (excess > _MIN_CHANGE + precision * abs(inner)).sum(axis=-1)
