"""Independence Metropolis-Hastings, for a posterior that is nearly normal about each mode.

A draw costs one value of the density where NUTS takes several gradients, and the values are
computed in batches. The accept step keeps the target exact.
"""

import math

from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import Backend, Key, Tensor
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.engine.status import Status
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.samplers.missing_mass import estimate_missing_mass
from bmxjax.inference.samplers.runs import Run, propose
from bmxjax.kernels.resampling import normalize_weights, resample

_PILOT_COUNT = 256
# The importance weights must keep this share of the sample, and none may be far above the mean:
# large weights are the edge of a region that the proposal covers too thinly.
_MIN_EFFICIENCY, _MAX_WEIGHT = 0.7, 8.0
# Proposals seldom land in such a region, so wider ones measure it. It may hold this much of the
# posterior, which is well under the error of the evidence.
_MAX_UNCOVERED = 0.001


def run_metropolis(driver: Driver, key: Key, modes: Modes, chains: int, draws: int) -> Run:
    """Return draws, or a rejected run if the posterior is too far from its approximations."""
    xp, proposal = driver.xp, modes.to_proposal()
    pilot = propose(driver, driver.fold_in(key, 0), proposal, _PILOT_COUNT)
    weights, log_total = normalize_weights(pilot.log_ratios)

    def is_covered() -> Bool[Tensor, ""]:
        log_evidence = log_total - math.log(_PILOT_COUNT)
        limits = log_evidence + math.log(_MAX_WEIGHT), log_evidence
        missing = estimate_missing_mass(driver, driver.fold_in(key, 1), proposal, *limits)
        return missing.ratio < _MAX_UNCOVERED

    def sample() -> Run:
        fresh = propose(driver, driver.fold_in(key, 2), proposal, chains * draws)
        starts = resample(weights, chains, driver.uniform(driver.fold_in(key, 3), ()))
        positions, values, log_ratios = (
            xp.concatenate([first[..., starts], rest], axis=-1) for first, rest in zip(pilot, fresh)
        )
        visited = accept_in_order(driver, driver.fold_in(key, 4), log_ratios.reshape(-1, chains))
        status = xp.where(_has_even_weights(fresh.log_ratios), 0, int(Status.REJECTED))
        return Run(positions.T[visited], values[visited], proposal, log_ratios[visited], status)

    def reject() -> Run:
        zeros, status = xp.zeros((chains, draws)), xp.asarray(int(Status.REJECTED))
        return Run(xp.zeros((chains, draws, driver.size)), zeros, proposal, zeros, status)

    is_close = driver.cond(_has_even_weights(pilot.log_ratios), is_covered, lambda: False)
    return driver.cond(is_close, sample, reject)


def accept_in_order(
    backend: Backend, key: Key, log_weights: Float[Tensor, "draws+1 chains"]
) -> Int[Tensor, "chains draws"]:
    """Return the flat index of each chain's state after each proposal; row 0 holds the starts.

    Every step is updated at once until none changes. That takes about as many sweeps as the
    longest run of rejections, and gives exactly what a sequential loop would.
    """
    xp, flat = backend.xp, log_weights.ravel()
    thresholds = log_weights[1:] - xp.log(backend.uniform(key, log_weights[1:].shape))
    indices = xp.arange(flat.size).reshape(log_weights.shape)

    def sweep(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        previous = xp.concatenate([indices[:1], state[0][:-1]])
        visited = xp.where(thresholds > flat[previous], indices[1:], previous)
        return visited, (visited != state[0]).any()

    return backend.while_loop(lambda state: state[1], sweep, (indices[1:], True))[0].T


def _has_even_weights(log_weights: Float[Tensor, " count"]) -> Bool[Tensor, ""]:
    weights, log_total = normalize_weights(log_weights)
    weights = weights * len(weights)
    is_efficient = 1 / (weights**2).mean() > _MIN_EFFICIENCY
    return (log_total > -math.inf) & is_efficient & (weights.max() < _MAX_WEIGHT)
