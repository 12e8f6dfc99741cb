"""Start NUTS's chains about a mode, adapt their metric and step size, and draw."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bmxjax._runtime.backends import Key, Tensor
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.engine.evaluation import Points
from bmxjax.inference.engine.status import Status
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.samplers.nuts import Phase, Trace, run_chains
from bmxjax.inference.samplers.proposals import Normal, Proposal, decompose
from bmxjax.inference.samplers.runs import Run

# Shares of the warm-up. The metric is refitted after each window but the last.
_WINDOWS = (0.15, 0.25, 0.35, 0.25)
# The current metric counts for this many draws in a refit.
_PRIOR_DRAWS = 5
# Multiples of a typical offset from the mode, which a chain's start tries in turn.
_START_OFFSETS = np.array([1.0, 0.3, 0.01, 0.0])


class Chains(NamedTuple):
    """Where each chain is, and what the chains have learnt."""

    points: Points
    metric: Normal
    step_size: Float[Tensor, ""]
    proposal: Proposal


class Schedule(NamedTuple):
    """The steps of warm-up, the acceptance to aim for, the thinning, and the most gradients."""

    warmup: Int[Tensor, "*sets"]
    target: Float[Tensor, "*sets"]
    thinning: Int[Tensor, "*sets"]
    budget: Int[Tensor, "*sets"]


def start_chains(driver: Driver, key: Key, mode: Modes, chains: int) -> Chains:
    """Start each chain a typical distance from the mode."""
    xp, d, normal = driver.xp, driver.size, mode.normal
    offsets = driver.matmul(normal.scale, driver.normal(key, (d, chains)))
    positions = mode.position[:, None, None] + offsets[:, :, None] * _START_OFFSETS
    tried = driver.compute_gradient(positions.reshape(d, -1))
    is_typical = tried.is_finite & (tried.log_density > mode.log_density - 2 * d - 10)
    indices = xp.arange(chains) * len(_START_OFFSETS) + is_typical.reshape(chains, -1).argmax(
        axis=1
    )
    return Chains(tried.take(indices), normal, d**-0.25, Proposal.from_normals(normal, normal))


def run_nuts(
    driver: Driver, key: Key, chains: Chains, schedule: Schedule, draws: int, max_warmup: int
) -> tuple[Run, Chains]:
    """Warm the chains up, and return their draws and their last state."""
    xp, d, count = driver.xp, driver.size, len(chains.points.log_density)
    capacity, last = max(draws, math.ceil(max(_WINDOWS) * max_warmup)), len(_WINDOWS)
    lengths = xp.append(xp.ceil(np.array(_WINDOWS) * schedule.warmup).astype(int), draws)

    def run_phase(state: tuple[Chains, Trace, Tensor]) -> tuple[Chains, Trace, Tensor]:
        chains, earlier, index = state
        target, thinning = driver.select(
            index < last, (schedule.target, 1), (0.0, schedule.thinning)
        )
        budget = (schedule.budget - earlier.gradient_count) / count
        phase = Phase(chains.metric, chains.step_size, lengths[index], target, thinning, budget)
        trace = run_chains(driver, driver.fold_in(key, index), chains.points, phase, capacity)

        def refit() -> tuple[Normal, Proposal]:
            fitted, moments = _refit(chains.metric, trace.points, lengths[index])
            metric = driver.select(index < last - 1, fitted, chains.metric)
            return metric, Proposal.from_normals(fitted, moments)

        metric, proposal = driver.cond(
            index < last, refit, lambda: (chains.metric, chains.proposal)
        )
        trace = trace._replace(gradient_count=earlier.gradient_count + trace.gradient_count)
        points = trace.points.take(lengths[index] - 1)
        return Chains(points, metric, trace.step_size, proposal), trace, index + 1

    zeros = xp.zeros((d, count, capacity))
    trace = Trace(Points(zeros, zeros[0], zeros), chains.step_size, 0, 0)
    first = chains, trace, xp.where(schedule.warmup > 0, 0, last)
    chains, trace, _ = driver.while_loop(lambda state: state[2] <= last, run_phase, first)
    positions, values, _ = trace.points.take(np.s_[:draws])
    log_proposals = chains.proposal.log_density(positions.reshape(d, -1)).reshape(values.shape)
    divergent_share = trace.divergence_count / (values.size * schedule.thinning)
    status = xp.where(trace.gradient_count > schedule.budget, int(Status.OVER_BUDGET), 0)
    draws_and_ratios = (
        xp.moveaxis(positions, 0, -1),
        values,
        chains.proposal,
        values - log_proposals,
    )
    return Run(*draws_and_ratios, status, divergent_share, trace.gradient_count), chains


def _refit(metric: Normal, points: Points, length: Tensor) -> tuple[Normal, Normal]:
    """Return the normals that match the gradients, and the moments, of the first `length` draws.

    Gradients mislead at a support boundary, and moments in many dimensions. The first covariance
    is the geometric mean of the draws' covariance and the inverse of their gradients'. That
    minimises the Fisher divergence, and is exact for a normal posterior.
    """
    backend, (d, chains, capacity) = metric.backend, points.position.shape
    xp, mask, count = backend.xp, backend.xp.arange(capacity) < length, chains * length
    positions = xp.where(mask, points.position, metric.center[:, None, None]).reshape(d, -1)
    gradients = backend.matmul(metric.scale.T, xp.where(mask, points.gradient, 0.0).reshape(d, -1))

    def compute_covariance(values: Float[Tensor, "d points"]) -> Float[Tensor, "d d"]:
        """Within chains, so that one which has strayed does not stretch the metric."""
        values = values.reshape(d, chains, capacity)
        offsets = ((values - values.sum(axis=2, keepdims=True) / length) * mask).reshape(d, -1)
        return (backend.matmul(offsets, offsets.T) + _PRIOR_DRAWS * xp.eye(d)) / (
            count + _PRIOR_DRAWS
        )

    standard = metric.standardize(positions)
    variances, axes = decompose(compute_covariance(standard))
    root = axes * xp.sqrt(variances)
    values, vectors = decompose(
        backend.matmul(backend.matmul(root.T, compute_covariance(gradients)), root)
    )
    fitted = metric.stretch(axes, xp.sqrt(variances)).stretch(vectors, values**-0.25)
    # The mean gradient corrects the draws' mean, unless a support boundary biases it.
    shift = (
        backend.matmul(backend.matmul(gradients.sum(axis=1) / count, root), vectors) * values**-0.25
    )
    shift = backend.matmul(fitted.scale, shift * ((shift**2).mean() < 25 / count))
    weights = xp.tile(mask, chains) / count
    fitted = fitted._replace(center=(positions * weights).sum(axis=1) + shift)
    return fitted, fitted.match_moments(positions, weights)
