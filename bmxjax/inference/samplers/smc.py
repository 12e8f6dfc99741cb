"""Tempered sequential Monte Carlo, for posteriors with several modes or no useful gradient.

Each round raises the inverse temperature, resamples, refits a proposal and moves the particles. In
the last rounds the proposal is frozen and the particles are recorded.

Each chain of the result is two independent populations, one in each of two groups. A group moves
by a proposal that was fitted to the other: its own would thin its tails. Resampling keeps the
particles in order of ancestor, so the usual ESS counts relatives as correlated.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import Key, Tensor, take
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.engine.status import Status
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.optimization.starts import measure_prior
from bmxjax.inference.samplers.clustering import initialize_mixture, refit_mixture
from bmxjax.inference.samplers.moves import MoveState, Particles, has_drifted, move_particles
from bmxjax.inference.samplers.proposals import Normal, Proposal
from bmxjax.inference.samplers.runs import Run
from bmxjax.kernels.resampling import normalize_weights, resample

_MIN_PARTICLES, _MAX_PARTICLES, _MIN_POPULATION = 1024, 2**13, 32
# Starts near the modes alone would miss the heavy tails of a prior that the data leave as it is.
_PRIOR_SHARE = 0.25
# A start as narrow as the modes would lose the far end of a ridge.
_REFERENCE_WIDENING = 6.0
_MAX_PRIOR_ROUNDS = 64
_KEPT_ESS, _BISECTIONS, _MAX_STAGES = 0.5, 14, 400
# Moves go on until the particles keep this correlation with where they were, or this many times.
_STAGE_LIMITS, _FINAL_LIMITS = (0.45, 24), (0.25, 48)
# Rounds at the posterior before records are kept, and how often that restarts after a drift.
_EQUILIBRATION_ROUNDS, _MAX_EQUILIBRATIONS = 4, 3
# A strict run is rejected past so many moves: in each round at the posterior, and in all before.
_MAX_STRICT_AVERAGE, _MAX_STRICT_MOVES = 8, 256
_CONTINUATION_LIMITS = 0.1, 64
# Draws that the proposal seldom reaches mark a region that the particles may have missed.
_LARGE_WEIGHT, _MAX_OUTLYING = 30.0, 0.01


class SmcOptions(NamedTuple):
    """Static options.

    Attributes:
        particle_multiplier: A multiple of the particles.
        from_modes: Whether most particles start at the modes. From the prior is several times as
            far, but only that way fills a long, bent tail.
        is_strict: Whether to reject a run whose proposal is poor, as a larger run will follow.
    """

    chains: int
    draws: int
    particle_multiplier: int = 1
    from_modes: bool = False
    is_strict: bool = False


class _State(NamedTuple):
    latest: MoveState
    mixture: Proposal
    inverse_temperature: Float[Tensor, ""]
    round_index: Int[Tensor, ""]
    record_index: Int[Tensor, ""]  # Of the next record; negative while the particles equilibrate.
    records: tuple[Tensor, Tensor, Tensor]  # Positions, log densities, and ratios to the proposal.
    snapshot: Particles
    move_counts: Int[Tensor, " 2"]  # In all, and since the particles last began to equilibrate.


def run_smc(driver: Driver, key: Key, modes: Modes, budget: Tensor, options: SmcOptions) -> Run:
    """Return draws from the posterior. `modes` may be empty, unless the run starts from them.

    Past a `budget` of evaluations, it goes straight to the posterior with one move a round.
    """
    xp, d, chains = driver.xp, driver.size, options.chains
    total = options.particle_multiplier * min(max(_MIN_PARTICLES, 8 * d**2), _MAX_PARTICLES)
    population = max(_MIN_POPULATION, -(-total // (2 * chains)))
    record_count = -(-options.draws // (2 * population))
    reference = (
        modes.to_proposal().widen(1 + _REFERENCE_WIDENING * d**-0.5) if options.from_modes else None
    )
    evaluate = partial(_evaluate, driver, reference)
    particles = _draw_particles(driver, driver.fold_in(key, 0), reference, chains * population)
    has_start = (particles.temper(1.0) > -xp.inf).all()

    def is_over_budget(state: _State) -> Bool[Tensor, ""]:
        return state.move_counts[0] * particles.log_density.size > budget

    def run_round(state: _State) -> _State:
        keys = [driver.fold_in(key, 1 + 2 * state.round_index + index) for index in range(2)]
        adapt = partial(_adapt, driver, keys[0], state, population, is_over_budget(state))
        state = driver.cond(state.record_index < 0, adapt, lambda: state)
        beta, is_recording = state.inverse_temperature, state.record_index >= 0
        limits = tuple(map(partial(xp.where, is_recording), _FINAL_LIMITS, _STAGE_LIMITS))
        limits = limits[0], xp.where(is_over_budget(state), 1, limits[1])
        proposal = _add_modes(driver, state.mixture, modes, 1 if reference else beta)
        start, step_size = state.latest.particles, state.latest.step_size
        latest = move_particles(evaluate, keys[1], start, beta, proposal, step_size, limits)
        end = latest.particles
        record = end.positions, end.log_density, end.log_density - latest.log_proposal
        return state._replace(
            latest=latest,
            round_index=state.round_index + 1,
            record_index=state.record_index + (beta == 1),
            records=driver.put(state.records, xp.maximum(state.record_index, 0), record, True),
            snapshot=driver.select(
                state.record_index <= -_EQUILIBRATION_ROUNDS, end, state.snapshot
            ),
            move_counts=state.move_counts + latest.count * xp.stack([True, beta == 1]),
        )

    def is_abandoned(state: _State) -> Bool[Tensor, ""]:
        limit = _MAX_STRICT_AVERAGE * (_EQUILIBRATION_ROUNDS + record_count)
        total, final = state.move_counts
        return ((total - final > _MAX_STRICT_MOVES) | (final > limit)) & options.is_strict

    def equilibrate(carry: tuple[_State, Tensor, Tensor]) -> tuple[_State, Tensor, Tensor]:
        """Move at the posterior itself, and test whether the distribution has stopped changing."""
        counts = carry[0].move_counts * np.array([1, 0])
        state = carry[0]._replace(record_index=-_EQUILIBRATION_ROUNDS, move_counts=counts)
        state = driver.while_loop(
            lambda s: has_start & (s.record_index < record_count) & ~is_abandoned(s),
            run_round,
            state,
        )
        return state, has_drifted(state.snapshot, state.latest.particles), carry[2] + 1

    base = take(modes.normal, modes.shares.argmax())
    if reference is None:
        base = Normal.from_sds(*measure_prior(particles.positions[0, :, :128]))
    mixture, zeros = initialize_mixture(particles.positions[::-1], base), particles.log_density * 0
    records = tuple(xp.zeros((record_count, *part.shape)) for part in particles)
    latest = MoveState(particles, zeros, zeros, 0.5, 1.0, 1.0, 0)
    carry = _State(latest, mixture, 0.0, 0, 0, records, particles, xp.zeros(2, int)), has_start, 0
    state, is_drifting, _ = driver.while_loop(
        lambda carry: carry[1] & (carry[2] < (1 if options.is_strict else _MAX_EQUILIBRATIONS)),
        equilibrate,
        carry,
    )
    positions, values, log_ratios = (_arrange(xp, part, options) for part in state.records)
    status = xp.where(is_drifting, int(Status.DRIFTING), 0)
    if options.is_strict:
        is_poor = is_drifting | is_abandoned(state) | _has_outliers(state.latest, log_ratios)
        status = xp.where(is_poor, int(Status.REJECTED), 0)
    status = xp.where(is_over_budget(state), int(Status.OVER_BUDGET), status)
    status = xp.where(has_start, status, int(Status.REJECTED | Status.NO_FINITE_START))
    proposal = _add_modes(driver, state.mixture, modes, 1.0)
    return Run(
        positions, values, proposal, log_ratios, status, 0.0, state.move_counts[0] * zeros.size
    )


def continue_smc(driver: Driver, key: Key, run: Run) -> Run:
    """Return further draws, by moving those of a run until they are uncorrelated with it."""
    xp, (chains, draws) = driver.xp, run.log_densities.shape

    def split(values: Tensor) -> Tensor:
        return xp.stack([values[:, : draws // 2], values[:, -(draws // 2) :]]).reshape(
            2, -1, *values.shape[2:]
        )

    def join(values: Tensor) -> Tensor:
        return xp.concatenate(list(values.reshape(2, chains, -1, *values.shape[2:])), axis=1)

    values, evaluate = split(run.log_densities), partial(_evaluate, driver, None)
    start = Particles(split(run.positions).mT, values, values)
    latest = move_particles(evaluate, key, start, 1.0, run.proposal, 0.5, _CONTINUATION_LIMITS)
    positions, values, _ = latest.particles
    log_ratios = join(values - latest.log_proposal)
    status = xp.where(latest.correlation > _FINAL_LIMITS[0], int(Status.REJECTED), 0)
    return run._replace(
        positions=join(positions.mT),
        log_densities=join(values),
        log_ratios=log_ratios,
        status=status,
        evaluation_count=latest.count * values.size,
    )


def _evaluate(
    driver: Driver, reference: Proposal | None, positions: Tensor, active: Tensor = None
) -> Particles:
    xp, (groups, d, count) = driver.xp, positions.shape
    flat = xp.moveaxis(positions, 1, 0).reshape(d, -1)
    values, priors = driver.compute_with_prior(flat, None if active is None else active.ravel())
    if reference is not None:
        near = reference.log_density(flat) + math.log1p(-_PRIOR_SHARE)
        wide = xp.where(xp.isnan(priors), -xp.inf, priors) + math.log(_PRIOR_SHARE)
        priors = xp.logaddexp(near, wide)
    return Particles(positions, values.reshape(groups, count), priors.reshape(groups, count))


def _draw_particles(driver: Driver, key: Key, reference: Proposal | None, count: int) -> Particles:
    """Return two groups of `count` draws at which the density is positive, if there are any."""
    xp, d = driver.xp, driver.size

    def redraw(state: tuple[Particles, Tensor]) -> tuple[Particles, Tensor]:
        keys = [driver.fold_in(key, 3 * state[1] + index) for index in range(3)]
        positions = driver.draw_prior(keys[0], 2 * count)
        if reference is not None:
            is_near = driver.uniform(keys[1], (1, 2 * count)) > _PRIOR_SHARE
            positions = xp.where(is_near, reference.sample(keys[2], 2 * count), positions)
        positions = xp.moveaxis(positions.reshape(d, 2, count), 0, 1)
        is_tried = (state[0].temper(1.0) == -xp.inf) & xp.isfinite(positions).all(axis=1)
        tried = _evaluate(driver, reference, xp.where(is_tried[:, None], positions, 0.0), is_tried)
        return state[0].replace_where(is_tried, tried), state[1] + 1

    def is_open(state: tuple[Particles, Tensor]) -> Bool[Tensor, ""]:
        return ((state[0].temper(1.0) > -xp.inf).mean() < 0.5) & (state[1] < _MAX_PRIOR_ROUNDS)

    none = xp.full((2, count), -xp.inf)
    particles = driver.while_loop(
        is_open, redraw, (Particles(xp.zeros((2, d, count)), none, none), 0)
    )[0]
    return particles.take(resample((particles.temper(1.0) > -xp.inf).ravel() * 1.0, 2 * count, 0.5))


def _adapt(driver: Driver, key: Key, state: _State, population: int, is_last: Tensor) -> _State:
    """Raise the inverse temperature, resample within each population, and refit the mixture."""
    xp, particles, beta = driver.xp, state.latest.particles, state.inverse_temperature

    def advance() -> tuple[Particles, Tensor]:
        log_ratios = particles.log_density - particles.log_reference
        log_ratios = xp.maximum(log_ratios - log_ratios.max(), -1e30)
        step = xp.where(
            is_last | (state.round_index >= _MAX_STAGES), 1.0, _find_step(driver, log_ratios)
        )
        weights = normalize_weights(xp.minimum(step, 1 - beta) * log_ratios.reshape(-1, population))
        ancestors = resample(weights[0].ravel(), log_ratios.size, driver.uniform(key, ()))
        return particles.take(ancestors), xp.minimum(beta + step, 1.0)

    particles, beta = driver.cond(beta < 1, advance, lambda: (particles, beta))
    mixture = refit_mixture(state.mixture, particles.positions[::-1], particles.temper(beta)[::-1])
    latest = state.latest._replace(particles=particles)
    return state._replace(latest=latest, mixture=mixture, inverse_temperature=beta)


def _find_step(driver: Driver, log_ratios: Float[Tensor, "groups count"]) -> Float[Tensor, ""]:
    """Return the longest step in the inverse temperature that keeps enough effective particles."""
    xp, log_ratios = driver.xp, log_ratios.astype(np.float32)

    def bisect(_: Tensor, bracket: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        low, width = bracket
        weights = xp.exp(xp.maximum(xp.exp(low + width / 2) * log_ratios, -40))
        is_kept = weights.sum() ** 2 > _KEPT_ESS * weights.size * (weights**2).sum()
        return xp.where(is_kept, low + width / 2, low), width / 2

    # A step this short leaves every weight near 1.
    low = -xp.log(1 - 4 * log_ratios.min())
    return xp.exp(driver.fori_loop(_BISECTIONS, bisect, (low, 1 - low))[0]).astype(float)


def _add_modes(driver: Driver, mixture: Proposal, modes: Modes, beta: Tensor) -> Proposal:
    """Return the mixture with the modes in it, since particles from the prior could miss one."""
    xp, count = driver.xp, modes.is_used.sum()
    is_counted = modes.is_used & (modes.shares > 0)
    shares = (modes.shares + is_counted / xp.maximum(is_counted.sum(), 1)) / 2
    known = jax.tree.map(lambda part: xp.stack([part] * 2, axis=1), (modes.normal, shares))
    share = xp.where(count > 1, 0.3, 0.1 * count)
    return mixture.join(Proposal(*known).widen(beta**-0.5), share)


def _has_outliers(latest: MoveState, log_ratios: Tensor) -> Bool[Tensor, ""]:
    log_weights = latest.log_weights.ravel()
    log_evidence = normalize_weights(log_weights)[1] - math.log(len(log_weights))
    outlying = (log_ratios > log_evidence + math.log(_LARGE_WEIGHT)).mean()
    return ~(outlying < _MAX_OUTLYING)


def _arrange(xp: Tensor, records: Tensor, options: SmcOptions) -> Float[Tensor, "chains draws *d"]:
    """Give each chain its two populations, with each particle's records side by side."""
    record_count, groups, *rest, _ = records.shape
    records = records.reshape(record_count, groups, *rest, options.chains, -1)
    records = xp.moveaxis(records, (-2, 1, -1, 0), (0, 1, 2, 3)).reshape(options.chains, -1, *rest)
    return records[:, np.arange(options.draws) * records.shape[1] // options.draws]
