"""Correct an approximation by Pareto-smoothed importance resampling (Vehtari et al. 2024)."""

import math

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from bmxjax._runtime.backends import take
from bmxjax.inference.engine.executor import Executor, Members
from bmxjax.inference.samplers.proposals import Proposal
from bmxjax.inference.samplers.runs import Run, Samples, check_runs, propose
from bmxjax.kernels.resampling import resample
from bmxjax.results.pareto import smoothed_tail, tail_length

_MAX_PARETO_K = 0.7
# Fewer proposals than this say little about the tail of their weights.
_MIN_PROPOSALS = 2000
# Proposals are added, up to this many rounds, until their ESS is this share of the draws.
_MAX_ROUNDS, _MIN_ESS_SHARE = 8, 0.5
# Weights that all stay under this many times their mean have no tail, whatever shape it is given.
_MAX_EVEN_WEIGHT = 3.0


def resample_proposals(executor: Executor, members: Members, proposals: Proposal) -> list[Samples]:
    """Return draws of each member's density, chosen among those of its proposal."""
    settings, results = executor.settings, list[Samples]()
    count, points = math.prod(settings.shape), None
    for round_index in range(_MAX_ROUNDS):
        options = "weighing the approximation", propose, members, (proposals,)
        fresh = executor.run(*options, max(count, _MIN_PROPOSALS))
        points = jax.tree.map(lambda *p: np.concatenate(p, -1), points, fresh) if points else fresh
        weights, ks = map(np.array, zip(*map(smooth_weights, points.log_ratios)))
        is_enough = 1 / np.sum(weights**2, axis=1) > _MIN_ESS_SHARE * count
        is_done = (ks > _MAX_PARETO_K) | is_enough | (round_index == _MAX_ROUNDS - 1)
        if (rows := np.flatnonzero(is_done)).size:
            # Copies stay side by side, so that the diagnostics count them as correlated.
            uniforms = [executor.create_rng(member).random() for member in members[rows]]
            chosen = [*map(resample, weights[rows], [count] * len(rows), uniforms)]
            index, zeros = (
                (rows[:, None, None], np.reshape(chosen, (-1, *settings.shape))),
                0 * rows,
            )
            positions, values, log_ratios = take(
                points._replace(positions=points.positions.mT), index
            )
            totals = zeros, zeros, zeros, zeros + np.nan, zeros
            run = Run(positions, values, take(proposals, rows), log_ratios, *totals)
            results += check_runs(executor, members[rows], run)
            for row in np.flatnonzero(ks[rows] > _MAX_PARETO_K):
                results[-1].add_problem(
                    row,
                    f"The posterior is too far from normal for method={settings.method!r}: Pareto "
                    f"k is {ks[rows[row]]:.2f}, above {_MAX_PARETO_K}. Use method='auto'.",
                )
        if is_done.all():
            break
        members, proposals, points = take((members, proposals, points), ~is_done)
    return results


def smooth_weights(
    log_ratios: Float[np.ndarray, " count"],
) -> tuple[Float[np.ndarray, " count"], float]:
    """Return weights that sum to 1, and the Pareto shape k of their tail."""
    if not np.isfinite(log_ratios).any():
        return np.full(len(log_ratios), 1 / len(log_ratios)), math.inf
    smoothed = np.array(log_ratios, float)
    weights = softmax(smoothed)
    if weights.max() * len(weights) < _MAX_EVEN_WEIGHT:
        return weights, -math.inf
    largest = np.argsort(log_ratios)[-tail_length(len(weights)) - 1 :]
    (smoothed[largest[1:]],), (k,) = smoothed_tail(smoothed[None, largest])
    return softmax(np.where(weights > 0, smoothed, -np.inf)), float(k)
