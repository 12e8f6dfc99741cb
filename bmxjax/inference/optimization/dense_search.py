"""Search a likelihood that oscillates, as one does in a period, finely enough to hit each peak."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import Key, Tensor
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.optimization import mode_search
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.optimization.survey import MIN_ROUGH_COUNT, count_peaks
from bmxjax.inference.samplers.histogram import Marginals
from bmxjax.inference.samplers.proposals import Normal
from bmxjax.kernels.resampling import normalize_weights

_POINTS_PER_PEAK = 3
_MIN_HIT_RATE, _MAX_LIGHTEST_SHARE = 2e-4, 1e-3
_MIN_ROUNDS, _MAX_ROUNDS = 2, 8
_START_COUNT, _LBFGS_STEPS, _MAX_DEFICIT = 48, 40, 10.0
# A spacing resolves an axis if at most this share of the points on it are peaks, as a third are in
# white noise. Peaks crowd together at short periods, so that must hold in every segment.
_MAX_PEAK_SHARE, _FINEST_SPACING = 0.2, 2.0**-26
_SEGMENT_COUNT, _PROBE_COUNT = 8, 512


class DenseSearch(NamedTuple):
    """The modes, and an estimate of the number of peaks along each axis, at their densest.

    `is_open` says that the budget ended the search, with peaks unresolved or still turning up.
    """

    modes: Modes
    peak_counts: Float[Tensor, " d"]
    is_open: Bool[Tensor, ""]
    evaluation_count: Int[Tensor, ""]


def search_densely(
    driver: Driver, key: Key, known: Modes, peak_counts: Tensor, budget: Tensor, capacity: int
) -> DenseSearch:
    """Run independent rounds, of a scan and then L-BFGS, until one finds no new mass."""
    xp, d = driver.xp, driver.size
    wide = mode_search.fit_prior(driver, driver.fold_in(key, 0), 1024)
    marginals, is_rough = Marginals.from_normal(wide), peak_counts >= MIN_ROUGH_COUNT
    chunk_size, least = (4096, 4) if driver.problem.plan.is_cheap else (512, 2)

    def refine_count(axis: Tensor, counts: Tensor) -> Tensor:
        options = driver.fold_in(key, 3 * axis + 1), marginals, known.position[0], axis
        return driver.put(counts, axis, _estimate_peak_count(driver, *options, is_rough[axis]))

    peak_counts = xp.maximum(driver.fori_loop(d, refine_count, xp.ones(d)), peak_counts)
    affordable = xp.maximum(budget / (16 * _MAX_ROUNDS * chunk_size), least)
    # A point must also fall in the better half of each smooth axis, or of a few of them.
    smooth_count = min(max(d - driver.problem.is_offset.sum() - 1, 0), 3)
    log_cells = xp.minimum(xp.log(peak_counts).sum(), 50) + smooth_count * math.log(2)
    needed = _POINTS_PER_PEAK * xp.exp(log_cells) / chunk_size
    # Resolving the roughest axis comes first, and may take more of the budget.
    essential = xp.minimum(_POINTS_PER_PEAK * peak_counts.max() / chunk_size, 16 * affordable)
    chunk_count = xp.ceil(xp.maximum(xp.clip(needed, least, affordable), essential)).astype(int)
    objective = mode_search.choose_objective(driver, wide, known.position[0])

    def run_round(state: tuple[Modes, Tensor, Tensor]) -> tuple[Modes, Tensor, Tensor]:
        modes, _, index = state
        options = marginals, modes.position[0], is_rough, chunk_count, chunk_size
        starts = _scan(driver, driver.fold_in(key, 3 * index + 2), *options)
        # A longer first step would leap out of the peak.
        scale = xp.diag(wide.scale) * 0.1 / peak_counts
        ends = objective.maximize(starts, scale, _LBFGS_STEPS + 2 * d)
        guess = Normal.from_sds(wide.center, scale)
        limits = capacity, _MAX_DEFICIT + 2 * d, 4 * capacity
        found = mode_search.add_modes(driver, objective, modes, ends, guess, *limits)[0].sort()
        return found, mode_search.has_new_mass(modes, found), index + 1

    modes, is_open, round_count = driver.while_loop(
        lambda state: (state[2] < _MIN_ROUNDS) | (state[1] & (state[2] < _MAX_ROUNDS)),
        run_round,
        (known.enlarge(capacity), True, 0),
    )
    count = round_count * chunk_count * chunk_size
    is_open |= count < _POINTS_PER_PEAK * peak_counts.max()
    # A full table leaves modes out. Importance sampling counts them only if it can hit them.
    log_volumes = modes.normal.log_volume + d / 2 * math.log(2 * math.pi)
    log_volumes += marginals.locate(modes.position.T)[1]
    is_narrow = normalize_weights(log_volumes)[1] < math.log(_MIN_HIT_RATE)
    is_open |= is_narrow & (modes.shares.min() > _MAX_LIGHTEST_SHARE)
    return DenseSearch(modes.prune(), peak_counts, is_open, count)


def _estimate_peak_count(
    driver: Driver, key: Key, marginals: Marginals, center: Tensor, axis: Tensor, active: Tensor
) -> Float[Tensor, ""]:
    """Reduce the spacing of triples of points until few of them have a peak in the middle."""
    xp, is_axis = driver.xp, driver.xp.arange(driver.size)[:, None] == axis
    middles = (xp.arange(_PROBE_COUNT) + driver.uniform(key, (_PROBE_COUNT,)).astype(float))[
        :, None
    ]

    def measure(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        spacing = state[0] / 4
        quantiles = (middles / _PROBE_COUNT + spacing * np.array([-1, 0, 1])).reshape(1, -1)
        positions = xp.where(is_axis, marginals.compute_positions(quantiles), center[:, None])
        values, priors = driver.compute_with_prior(positions)
        is_peak = count_peaks(xp, (values - priors).reshape(_SEGMENT_COUNT, -1, 3))
        return spacing, is_peak.mean(axis=1, dtype=float).max()

    spacing, share = driver.while_loop(
        lambda state: active & (state[1] > _MAX_PEAK_SHARE) & (state[0] > _FINEST_SPACING),
        measure,
        (2.0**-6, 1.0),
    )
    return xp.where(active, xp.maximum(share, _MAX_PEAK_SHARE / 4) / spacing, 1.0)


def _scan(
    driver: Driver,
    key: Key,
    marginals: Marginals,
    center: Float[Tensor, " d"],
    is_rough: Bool[Tensor, " d"],
    chunk_count: Tensor,
    chunk_size: int,
) -> Float[Tensor, "d starts"]:
    """Return the best points of a randomly shifted Kronecker sequence over the prior.

    In many dimensions few of those are near any peak, so as many again move one rough coordinate
    of the best mode, like a periodogram of its residuals.
    """
    xp, d = driver.xp, driver.size
    steps, shift = _list_kronecker_steps(d)[:, None], driver.uniform(key, (d, 1)).astype(float)
    is_offset = driver.problem.is_offset[:, None]
    group_count = 1 if d - is_offset.sum() == 1 else 2
    rank = xp.where(is_rough, is_rough.cumsum() - 1, -1)[:, None]
    count = _START_COUNT // group_count

    def add_chunk(index: Tensor, best: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        numbers = index * chunk_size + xp.arange(chunk_size)
        positions = marginals.compute_positions((shift + steps * numbers) % 1)
        positions = xp.where(is_offset, 0.0, positions)
        is_moved = rank == numbers % xp.maximum(is_rough.sum(), 1)
        groups = xp.stack([positions, xp.where(is_moved, positions, center[:, None])][:group_count])
        values = driver.compute_log_density(xp.concatenate(list(groups), axis=1))
        values = xp.concatenate([best[1], values.reshape(group_count, -1)], axis=1)
        kept = xp.argsort(-values, axis=1)[:, :count]
        groups = xp.take_along_axis(
            xp.concatenate([best[0], groups], axis=2), kept[:, None], axis=2
        )
        return groups, xp.take_along_axis(values, kept, axis=1)

    none = xp.zeros((group_count, d, count)), xp.full((group_count, count), -math.inf)
    return xp.concatenate(list(driver.fori_loop(chunk_count, add_chunk, none)[0]), axis=1)


def _list_kronecker_steps(d: int) -> Float[np.ndarray, " d"]:
    """Return powers of the generalised golden ratio, whose multiples fill a cube evenly."""
    ratio = 2.0
    for _ in range(32):
        ratio = (1 + ratio) ** (1 / (d + 1))
    return ratio ** -np.arange(1.0, d + 1)
