"""The evidence, by bridge sampling (Meng and Wong 1996), with its error."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from bmxjax._runtime.backends import Key, Tensor, take
from bmxjax._runtime.chunking import map_chunks_on_host
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.engine.executor import Executor
from bmxjax.inference.samplers.proposals import Proposal
from bmxjax.inference.samplers.runs import HOST_CHUNK_SIZE, Samples, propose
from bmxjax.results.diagnostics import effective_size
from bmxjax.results.submodel import Evidence

# Two models this precise have probabilities good to 0.002.
_TARGET_ERROR, _TOLERABLE_ERROR = 0.005, 0.008
_MAX_RUNS = 8
# The proposals in each round. Compiled stages have one size.
_EAGER_ROUNDS, _TRACED_ROUNDS = (1024, 1024, 2048, 4096), (4096, 4096)
_TAIL_PROPOSALS = 2**16
_MAX_NEWTON_STEPS = 50


def estimate_evidence(executor: Executor, samples: Samples) -> Evidence:
    """Return the log of each density's integral, drawing proposals until it is precise."""
    rows, run = np.arange(len(samples.members)), samples.run
    evidence, at_proposals = Evidence(*np.empty((2, len(rows)))), np.empty((len(rows), 0))

    def solve(chunk: tuple[np.ndarray, np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
        return bridge(run.log_ratios[chunk[0][:count]].astype(float), chunk[1][:count])

    for count in _TRACED_ROUNDS if executor.is_traced else _EAGER_ROUNDS:
        inputs = (take(run.proposal, rows),)
        fresh = executor.run("evidence", _draw_ratios, samples.members[rows], inputs, count)
        at_proposals = np.hstack([at_proposals, fresh])
        estimates = map_chunks_on_host(solve, (rows, at_proposals), HOST_CHUNK_SIZE, True)
        evidence.log[rows], evidence.error[rows] = estimates
        rows, at_proposals = take((rows, at_proposals), ~(estimates[1] < _TARGET_ERROR))
        if not rows.size:
            break
    return evidence


def refine_evidence(
    executor: Executor, samples: Samples, replicate: Callable[[Samples], list[Samples]]
) -> Evidence:
    """Return the evidence, pooled over more runs from `replicate` where one is not precise."""
    logs, errors = np.zeros((2, _MAX_RUNS, len(executor.indices)))
    members, errors, first = samples.members, errors + np.inf, samples.run
    if not np.isnan(first.log_evidence).any():
        return Evidence(first.log_evidence.astype(float), first.evidence_error.astype(float))
    logs[0, members], errors[0, members] = evidence = estimate_evidence(executor, samples)
    latest = samples.select(samples.is_converged)
    for count in range(1, _MAX_RUNS):
        is_affordable = executor.get_remaining(members) > 4 * first.evaluation_count
        pending = members[(evidence.error > _TOLERABLE_ERROR) & is_affordable]
        parts = [
            part for replica in latest for part in replica.select(np.isin(replica.members, pending))
        ]
        if not (latest := [replica for part in parts for replica in replicate(part)]):
            break
        for fresh in latest:
            logs[count, fresh.members], errors[count, fresh.members] = estimate_evidence(
                executor, fresh
            )
        evidence = _pool(logs[:, members], errors[:, members])
    return evidence._replace(error=np.hypot(evidence.error, first.evidence_error))


def cover_tails(
    executor: Executor, samples: Samples, row: int
) -> tuple[Float[np.ndarray, "count d"], Float[np.ndarray, " count"]]:
    """Return the draws and many overdispersed proposals, with masses that make them the posterior.

    In a mixture of densities, a weight that is rarely large can belong to a model whose variance
    is huge. The predictive sd then rests on a region that few draws visit.
    """
    run, wide = take(samples.run, row), take(samples.run.first_proposal, row).widen(2.0, 4.0)
    positions = np.concatenate(run.positions)
    inputs = (take(wide, None),)
    fresh = take(executor.run("tails", propose, samples.members[[row]], inputs, _TAIL_PROPOSALS), 0)
    at_draws = run.log_densities - wide.log_density(positions.T).reshape(run.log_densities.shape)
    log_odds = math.log(at_draws.size / _TAIL_PROPOSALS) - bridge(at_draws, fresh.log_ratios)[0]
    masses = expit(np.append(at_draws, fresh.log_ratios) + log_odds)
    return np.concatenate([positions, fresh.positions.T]), masses / masses.sum()


def bridge(
    at_draws: Float[np.ndarray, "*sets chains draws"],
    at_proposals: Float[np.ndarray, "*sets proposals"],
) -> tuple[Float[Any, "*sets"], Float[Any, "*sets"]]:
    """Return the log evidence and its error, from log(density / proposal) at posterior draws and
    at proposals. The error is that of Fruehwirth-Schnatter (2004), with the draws' autocorrelation.
    """
    chained, count = at_draws.shape, at_proposals.shape[-1]
    log_odds = np.log(_usable_size(at_draws) / count)
    at_draws = at_draws.reshape(*chained[:-2], -1)
    shift = at_draws.mean(axis=-1, keepdims=True)
    ratios = [np.exp(np.clip(logs - shift, -300, 300)) for logs in (at_draws, at_proposals)]
    # The optimal bridge solves an equation that is monotonic, and nearly linear, in the log.
    log_evidence, step = np.zeros(chained[:-2]), np.inf
    for _ in range(_MAX_NEWTON_STEPS):
        scale = np.exp(np.clip(log_evidence - log_odds, -300, 300))[..., None]
        terms = scale / (scale + ratios[0]), ratios[1] / (scale + ratios[1])
        means = [term.mean(axis=-1) for term in terms]
        relative = [term / mean[..., None] for term, mean in zip(terms, means)]
        spreads = [np.vecdot(term, term) / term.shape[-1] for term in relative]
        if np.all(np.abs(step) < 1e-7):
            break
        slope = 2 - means[0] * spreads[0] - means[1] * spreads[1]
        step = (np.log(means[1] / means[0]) - log_odds) / np.maximum(slope, 0.5)
        log_evidence = log_evidence + step
    variance = (spreads[1] - 1) / count + (spreads[0] - 1) / _usable_size(
        relative[0].reshape(chained)
    )
    overlaps = (np.minimum(*means) > 1e-100) & (np.abs(step) < 0.01)
    return log_evidence + shift[..., 0], np.where(overlaps, np.sqrt(np.abs(variance)), np.inf)


def _usable_size(values: Float[np.ndarray, "*sets chains draws"]) -> Float[np.ndarray, "*sets"]:
    most = values.shape[-2] * values.shape[-1]
    size = effective_size(np.moveaxis(values, (-2, -1), (0, 1)))
    return np.clip(np.nan_to_num(size, nan=most), 1, most)


def _draw_ratios(driver: Driver, key: Key, proposal: Proposal, count: int) -> Tensor:
    return propose(driver, key, proposal, count).log_ratios


def _pool(logs: Float[np.ndarray, "runs sets"], errors: Float[np.ndarray, "runs sets"]) -> Evidence:
    """Weight independent estimates by their precision. Disagreement raises the error."""
    precisions = np.maximum(errors, 1e-12) ** -2.0
    precisions[0] += 1e-300  # The first run stands if no error is finite.
    total, logs = precisions.sum(axis=0), np.where(precisions > 0, logs, 0.0)
    mean = np.sum(precisions * logs, axis=0) / total
    degrees = np.maximum(np.count_nonzero(precisions, axis=0) - 1, 1)
    dispersion = np.sum(precisions * (logs - mean) ** 2, axis=0) / degrees
    return Evidence(
        mean, np.where(total > 1e-200, np.sqrt(np.maximum(dispersion, 1) / total), np.inf)
    )
