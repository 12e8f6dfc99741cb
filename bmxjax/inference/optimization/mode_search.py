"""Find every region that carries posterior mass, by L-BFGS from many starts."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import Key, Tensor, take
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.engine.evaluation import Points
from bmxjax.inference.engine.marginalization import Collapsed
from bmxjax.inference.engine.reparameterization import Reparameterization
from bmxjax.inference.optimization import starts
from bmxjax.inference.optimization.curvature import measure_curvature, refine_mode
from bmxjax.inference.optimization.lbfgs import Objective, maximize_lbfgs
from bmxjax.inference.optimization.modes import Modes, refine_distinct
from bmxjax.inference.samplers.proposals import Normal, Proposal, decompose
from bmxjax.kernels.resampling import normalize_weights, resample

# The position of the user's `init`, with NaN for the coordinates that it lacks.
Init = Float[Tensor, " d"]

_FEW_PARAMETERS = 16
# Each set of starts has three passes of L-BFGS, of so many steps: in the prior's units, in those
# of a mode, and then only for the promising lanes that are still on their way along a ridge.
# Finite differences skip the third, which a discontinuity would use up in vain.
_PASS_STEPS = np.array([16, 40, 400])
# A rough surface gets at least so many more starts, and a domain with no start so many candidates.
_EXTRA_STARTS, _EXTRA_CANDIDATES = 64, 1024
# More sets of starts follow while one finds this share of new mass, up to so many in all.
_MIN_NEW_MASS, _MAX_START_SETS = 0.02, 12
# The starts, candidates and extra sets for the few scales of many integrated coefficients, where
# each gradient factorises a large matrix.
_COSTLY_SEARCH = 4, 64, 1
# Of every so many starts, one holds the coordinates of a partial `init` during its first pass.
_HELD_START_PERIOD = 4
# No difference in volume is expected to make up for a log density this far below the best.
_MAX_DEFICIT = 40.0
# Where the density is this far above the modes' approximations, in logs, they do not cover it.
_UNCOVERED = 5.0
# Finite differences start with this step, and stay within this distance of the prior's median,
# since a black box may fail far outside its prior. Both are in the prior's sds.
_DIFFERENCE_STEP, _MAX_DISTANCE = 1e-3, 4.0
_MAX_STEP_REDUCTIONS = 4
# Their modes only guide SMC, so they get a looser `Objective`, and few are refined.
_DIFFERENCE_LIMITS, _MAX_DIFFERENCED_MODES = (0.3, 4, 0.25), 4
# A normal approximation whose log density is off by less than the first is left alone. Past the
# second the posterior may reach a bound after all, where reparameterization makes NUTS diverge.
_SLIGHT_MISFIT, _MAX_MISFIT = 0.1, 0.4
_MISFIT_PROBES = 128


class _Search(NamedTuple):
    modes: Modes
    ends: Float[Tensor, "d starts"]
    is_active: Bool[Tensor, " starts"]
    pass_index: Int[Tensor, ""]
    set_count: Int[Tensor, ""]  # How many sets of starts are needed.
    earlier: Modes  # Before the latest set.
    rounds_left: Int[Tensor, ""]


def find_modes(
    driver: Driver, key: Key, init: Init, wide: Normal, max_rounds: Tensor
) -> tuple[Modes, Tensor]:
    """Return the modes that carry mass, and whether work was left after `max_rounds` of refinement.

    The heaviest is first. There are none if no start is finite.
    """
    xp, problem = driver.xp, driver.problem
    is_thorough = problem.plan.is_cheap and problem.is_differentiable
    is_simple = driver.size <= _FEW_PARAMETERS
    start_count = (96 if is_simple else 32) if is_thorough else (16 if is_simple else 8)
    candidate_count = 1024 if is_thorough else 256
    extra_sets, max_refined = math.ceil(_EXTRA_STARTS / start_count), start_count
    if problem.plan.is_sequential and isinstance(problem.log_likelihood, Collapsed):
        start_count, candidate_count, extra_sets = _COSTLY_SEARCH
    objective = choose_objective(driver, wide, init)
    if not problem.is_differentiable:
        extra_sets, max_refined = 0, _MAX_DIFFERENCED_MODES
    is_given = ~xp.isnan(init) & xp.isnan(init).any()
    is_held = is_given[:, None] & (np.arange(start_count) % _HELD_START_PERIOD == 1)

    def run_pass(state: _Search) -> _Search:
        modes, (set_index, phase) = state.modes, xp.divmod(state.pass_index, 3)
        is_first, is_last = phase == 0, phase == 2
        options = driver.fold_in(key, 2 + state.pass_index), wide, candidate_count, start_count
        given, held = driver.select(state.pass_index == 0, (init, is_held), (xp.nan, False))
        positions = driver.cond(
            is_first, lambda: _draw_starts(driver, given, *options), lambda: state.ends
        )

        def compute_gradient(positions: Tensor, active: Tensor) -> Points:
            points = objective.compute_gradient(positions, active)
            return points._replace(gradient=xp.where(held, 0.0, points.gradient))

        # The curvature at one mode takes the other starts the rest of the way in a few steps.
        scale = xp.where(is_first, starts.FIRST_STEP_LENGTH * wide.scale, modes.normal.scale[0])
        ends = objective._replace(compute_gradient=compute_gradient).maximize(
            xp.where(held, init[:, None], positions),
            scale,
            xp.asarray(_PASS_STEPS * [1, 1, problem.is_differentiable])[phase],
            state.is_active | ~is_last,
        )
        limit = xp.where(is_last, max_refined, ~(is_first & modes.is_used.any()))
        limits = limit, _MAX_DEFICIT, state.rounds_left
        modes, rounds_left = add_modes(driver, objective, modes, ends, wide, *limits)
        is_active = ends.log_density > modes.log_density.max() - _MAX_DEFICIT
        is_active &= ~modes.contains(ends.position[None]).any(axis=0)
        is_rough = ((phase == 1) & _is_rough(driver, modes, ends)) | (modes.is_used.sum() > 3)
        is_new = is_last & (set_index > 0) & has_new_mass(state.earlier, modes)
        set_count = xp.maximum((1 + extra_sets) * is_rough, (set_index + 2) * is_new)
        counts = state.pass_index + 1, xp.maximum(state.set_count, set_count)
        earlier = driver.select(is_last, modes, state.earlier)
        return _Search(modes, ends.position, is_active, *counts, earlier, rounds_left)

    def is_open(state: _Search) -> Bool[Tensor, ""]:
        has_candidates = state.pass_index < 3 + 3 * _EXTRA_CANDIDATES // candidate_count
        has_passes = state.pass_index < 3 * xp.minimum(state.set_count, _MAX_START_SETS)
        return (has_passes & (state.rounds_left > 0)) | (
            ~state.modes.is_used.any() & has_candidates
        )

    empty, lanes = Modes.allocate(wide), xp.ones(start_count, bool)
    first = _Search(empty, xp.zeros((driver.size, start_count)), lanes, 0, 1, empty, max_rounds)
    last = driver.while_loop(is_open, run_pass, first)
    modes = last.modes
    if problem.is_differentiable:
        modes = modes.replace_lightest(_find_plateau(driver, driver.fold_in(key, 1), modes, wide))
    modes = modes.prune()
    is_full = modes.is_resolved.all() & (len(modes.log_mass) > 2)
    return modes, (last.set_count > _MAX_START_SETS) | (last.rounds_left <= 0) | is_full


def choose_objective(driver: Driver, wide: Normal, start: Init) -> Objective:
    """Return the gradient; or without one, finite differences that reach as far as `start`."""
    if driver.problem.is_differentiable:
        return Objective(driver.compute_gradient)
    distances = abs(start - wide.center) / driver.xp.diag(wide.scale)
    reach = driver.xp.fmax(_MAX_DISTANCE, 2 * distances[:, None])
    return Objective(partial(_estimate_gradient, driver, wide, reach), *_DIFFERENCE_LIMITS)


def has_new_mass(earlier: Modes, modes: Modes) -> Bool[Tensor, ""]:
    """Return whether the modes that are not among the `earlier` ones carry much of the mass."""
    is_known = (earlier.log_mass[:, None] == modes.log_mass[None]).any(axis=0)
    return (modes.shares * ~is_known).sum() > _MIN_NEW_MASS


def find_conditional_mode(
    driver: Driver, key: Key, init: Init, wide: Normal, held: tuple[bool, ...]
) -> tuple[Modes, Tensor]:
    """Return the best point with the `held` coordinates at the prior's median.

    They are the scales of a process. The joint mode has huge scales and tiny coefficients, and
    lies far from the posterior's bulk.
    """
    xp, mask = driver.xp, np.array(held)
    positions = _draw_starts(driver, init, driver.fold_in(key, 1), wide, 256, 8)
    positions = xp.where(mask[:, None], wide.center[:, None], positions)
    ends = maximize_lbfgs(driver.compute_gradient, positions, xp.diag(wide.scale) * ~mask, 100)
    point = ends.take(ends.log_density.argmax())
    matrix = measure_curvature(driver.compute_gradient, point, wide.scale, 0.01).matrix
    values, vectors = decompose(matrix * (mask[None] == mask[:, None]), 1.0)
    normal = wide.stretch(vectors, values**-0.5)._replace(center=point.position)
    mode = Modes.from_normal(point.position, point.log_density, normal)
    return driver.put(Modes.allocate(wide), 0, mode), xp.asarray(False)


def refine_modes(driver: Driver, key: Key, guesses: Modes) -> Modes:
    """Find the modes again, on a form of the density that differs a little. Some may merge."""

    def add_mode(index: Tensor, modes: Modes) -> Modes:
        guess = take(guesses, index)
        point = objective.compute_gradient(guess.position[:, None], np.ones(1, bool)).take(0)
        return modes.insert(refine_mode(objective, point, guess.normal, modes)[0])

    objective = choose_objective(driver, fit_prior(driver, key), guesses.position[0])
    empty = Modes.allocate(take(guesses.normal, 0), len(guesses.log_mass))
    return driver.fori_loop(guesses.is_used.sum(), add_mode, empty).prune()


def reparameterize(
    driver: Driver, key: Key, modes: Modes
) -> tuple[Reparameterization | None, Modes]:
    """Move to reparameterized coordinates if the posterior is more nearly normal in them."""
    xp, unchanged = driver.xp, (driver.problem.reparameterization, modes)
    mapping = Reparameterization.fit(driver.problem.prior, take(modes.normal, 0))
    normals, slopes = mapping.convert(modes.normal)
    standard = driver.normal(key, (driver.size, _MISFIT_PROBES))

    def measure_misfit(driver: Driver, modes: Modes, active: Tensor) -> Float[Tensor, ""]:
        """Return the sd of the log ratio of the density to its normal approximation."""
        positions, mask = take(modes.normal, 0).transform(standard), xp.full(_MISFIT_PROBES, active)
        ratios = driver.compute_log_density(positions, mask) + (standard**2).sum(axis=0) / 2
        return xp.where(xp.isfinite(ratios).all(), ratios.std(), xp.inf)

    def try_mapping() -> tuple[Reparameterization | None, Modes]:
        mapped = driver.with_problem(
            dataclasses.replace(driver.problem, reparameterization=mapping)
        )
        moved = refine_modes(mapped, key, modes._replace(position=normals.center, normal=normals))
        # A plateau has no mode of its own, and would be lost by optimisation.
        is_kept = (moved.log_mass >= modes.log_mass - 1).all()
        is_better = measure_misfit(mapped, moved, is_kept) < xp.minimum(misfit, _MAX_MISFIT)
        return driver.select(is_kept & is_better, (mapping, moved), unchanged)

    is_usable = mapping.curvature.any() & ((slopes >= 0.5) | ~modes.is_used).all()
    misfit = measure_misfit(driver, modes, is_usable)
    return driver.cond(is_usable & (misfit > _SLIGHT_MISFIT), try_mapping, lambda: unchanged)


def fit_prior(driver: Driver, key: Key, count: int = 128) -> Normal:
    """Return independent normals with the median and the spread of `count` draws of the prior."""
    return Normal.from_sds(*starts.measure_prior(driver.draw_prior(key, count)))


def _draw_starts(
    driver: Driver, init: Init, key: Key, wide: Normal, candidate_count: int, start_count: int
) -> Float[Tensor, "d starts"]:
    xp, spread = driver.xp, driver.xp.diag(wide.scale)
    draws = driver.draw_prior(key, candidate_count)
    is_init = (xp.arange(candidate_count) == 0) & ~xp.isnan(init).all()
    candidates = starts.generate_candidates(draws, wide.center, spread)
    candidates = xp.where(
        is_init[None], xp.where(xp.isnan(init), wide.center, init)[:, None], candidates
    )
    values = xp.where(is_init, xp.inf, driver.compute_log_density(candidates))
    return starts.select_starts(candidates, values, spread, start_count)


def add_modes(
    driver: Driver,
    objective: Objective,
    modes: Modes,
    ends: Points,
    wide: Normal,
    limit: Tensor,
    max_deficit: float,
    max_rounds: Tensor,
) -> tuple[Modes, Tensor]:
    """Refine up to `limit` of the ends that lie in no known mode, the highest first.

    Return the modes, and how many of `max_rounds` of refinement are left.
    """
    xp = driver.xp

    def exclude(index: Tensor, values: Tensor) -> Tensor:
        return xp.where(take(modes, index).contains(ends.position), -xp.inf, values)

    def refine(table: tuple[Modes, Tensor], index: Tensor, _: Tensor) -> tuple[Any, Tensor]:
        mode, rounds = refine_mode(objective, ends.take(index), wide, table[0])
        return (table[0].insert(mode), table[1] - rounds), mode.contains(ends.position)

    def is_promising(table: tuple[Modes, Tensor], value: Tensor, count: Tensor) -> Tensor:
        modes, rounds_left = table
        deficit = modes.log_density.max() - value
        # The best end is followed however low it is, since it may only be slow to converge.
        is_high = (count == 0) | ((deficit < max_deficit) & (rounds_left > 0))
        has_room = ~modes.is_used.all() | (deficit < 0)
        return (value > -xp.inf) & (count < limit) & is_high & has_room

    values = driver.fori_loop(modes.is_used.sum(), exclude, ends.log_density)
    return refine_distinct((modes, max_rounds), values, refine, is_promising)


def _is_rough(driver: Driver, modes: Modes, ends: Points) -> Bool[Tensor, ""]:
    """The share of starts that end alone estimates the chance of an unseen basin (Good, Turing)."""
    xp, values = driver.xp, ends.log_density
    slopes = abs(driver.matmul(modes.normal.scale[0].T, ends.gradient)).max(axis=0)
    is_level = ends.is_finite & (slopes < 1)
    neighbours = ((abs(values[None] - values[:, None]) < 0.5) & is_level[:, None]).sum(axis=0)
    alone = (is_level & (neighbours == 1)).sum()
    is_rare = (values > modes.log_density.max() - 0.5).sum() < 3
    return (alone >= xp.maximum(2, len(values) / 10)) | is_rare


def _find_plateau(driver: Driver, key: Key, modes: Modes, wide: Normal) -> Modes:
    """Return, as one more mode, any mass that draws from `wide` find away from the others.

    Where a model saturates, its likelihood is low but level. Under a vague prior that can hold
    much of the posterior, with no local maximum.
    """
    xp, probe = driver.xp, Proposal.from_normals(wide)
    count = 1024 if driver.problem.plan.is_cheap else 128
    positions = probe.sample(driver.fold_in(key, 0), count)
    values = driver.compute_log_density(positions)
    shares, log_known = normalize_weights(modes.log_mass)
    excess = values - log_known - Proposal(modes.normal, shares).log_density(positions)
    log_weights = xp.where(excess > _UNCOVERED, values - probe.log_density(positions), -xp.inf)
    weights, log_total = normalize_weights(log_weights)
    # A lucky draw in a tail is no plateau.
    is_found = modes.is_used.any() & (1 / (weights**2).sum() >= 4)
    index = resample(weights, 1, 0.5)[0]
    log_mass = xp.where(is_found, log_total - math.log(count), -xp.inf)
    normal = wide.match_moments(positions, weights)
    return Modes(positions[:, index], values[index], normal, log_mass)


def _estimate_gradient(
    driver: Driver, wide: Normal, reach: Tensor, positions: Float[Tensor, "d count"], active: Tensor
) -> Points:
    """Return central differences, for a density that JAX cannot differentiate.

    A step is reduced while it spans more than about one sd, a discontinuity or a support boundary.
    """
    xp, (d, count) = driver.xp, positions.shape
    signs = np.concatenate([np.zeros((d, 1)), np.eye(d), -np.eye(d)], axis=1)[:, :, None]

    def take_differences(state: tuple[Points, Tensor, Tensor, Tensor]) -> tuple[Any, ...]:
        points, steps, active, reductions = state
        probes = (positions[:, None] + signs * steps[:, None]).reshape(d, -1)
        values = driver.compute_log_density(probes, xp.tile(active, 2 * d + 1)).reshape(-1, count)
        ahead, behind = values[1 : d + 1], values[d + 1 :]
        points = driver.select(
            active, Points(positions, values[0], (ahead - behind) / (2 * steps)), points
        )
        is_long = ~(abs(ahead + behind - 2 * values[:1]) < 1)
        active = (
            active
            & is_long.any(axis=0)
            & (values[0] > -xp.inf)
            & (reductions < _MAX_STEP_REDUCTIONS)
        )
        return points, xp.where(is_long, steps / 30, steps), active, reductions + 1

    active = active & (abs(wide.standardize(positions)) < reach).all(axis=0)
    steps = _DIFFERENCE_STEP * xp.diag(wide.scale)[:, None] * xp.ones(count)
    first = Points(positions, xp.full(count, -xp.inf), xp.zeros_like(positions)), steps, active, 0
    return driver.while_loop(lambda state: state[2].any(), take_differences, first)[0]
