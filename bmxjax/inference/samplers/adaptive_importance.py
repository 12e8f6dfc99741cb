"""Adaptive importance sampling, for a posterior with a few tall modes among many small ones.

The proposal mixes the modes' normals, a histogram that learns the rest of the mass, and the prior.
Every round is unbiased given the earlier ones, so the evidence counts modes that no search listed.
"""

import math
from typing import NamedTuple

from jaxtyping import Float, Int

from bmxjax._runtime.backends import Key, Tensor
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.engine.status import Status
from bmxjax.inference.optimization.mode_search import fit_prior
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.samplers.histogram import CELL_COUNT, Histogram, Marginals, sum_by_cell
from bmxjax.inference.samplers.proposals import Proposal
from bmxjax.inference.samplers.runs import Run
from bmxjax.kernels.resampling import normalize_weights

_PRIOR_SHARE, _MIN_SHARE, _HEAVY_SHARE = 0.1, 0.2, 0.3
# The first rounds only adapt. A run is given up after the second number if it cannot succeed.
_WARMUP_ROUNDS, _TRIAL_ROUNDS, _MAX_ROUNDS = 3, 12, 96
# As multiples of the draws: the ESS to aim for, and the least that is accepted.
_TARGET_ESS, _MIN_ESS = 2.5, 0.5
# No point counts for more than this share of a round when the histogram adapts.
_MAX_INFLUENCE = 0.02


class _State(NamedTuple):
    round_index: Int[Tensor, ""]
    masses: Float[Tensor, "d cells"]  # Summed over rounds: what the modes' normals leave.
    log_sums: Float[Tensor, " 2"]  # Of the weights and of their squares, since the warm-up.
    kept: Float[Tensor, "d+2 draws"]  # Each draw's position, log density and serial number.


def run_importance(
    driver: Driver,
    key: Key,
    modes: Modes,
    peak_counts: Float[Tensor, " d"],
    budget: Tensor,
    chains: int,
    draws: int,
) -> Run:
    """Return draws and the evidence, or a rejected run if the weights stay too uneven."""
    xp, d, total = driver.xp, driver.size, chains * draws
    count, scale = 4096 if driver.problem.plan.is_cheap else 1024, max(total, 4000)
    marginals = Marginals.from_normal(fit_prior(driver, driver.fold_in(key, 0), 1024))
    normals = Proposal(modes.normal, modes.shares, _HEAVY_SHARE)
    radii = CELL_COUNT / xp.maximum(32, 8 * peak_counts)
    last = xp.clip(budget // count, _TRIAL_ROUNDS, _MAX_ROUNDS * scale // 4000)

    def run_round(state: _State) -> _State:
        keys = [driver.fold_in(key, 1 + 4 * state.round_index + index) for index in range(4)]
        histogram = Histogram.fit(state.masses, radii)
        share = (state.masses[0].sum() + 0.5) / (state.round_index + 1)
        share = xp.clip(share, _MIN_SHARE, 1 - _PRIOR_SHARE - _MIN_SHARE)
        uniforms, choices = (
            driver.uniform(keys[0], (2, d, count)),
            driver.uniform(keys[1], (count,)),
        )
        quantiles = histogram.compute_quantiles(uniforms.astype(float))
        spread = marginals.compute_positions(xp.where(choices < share, quantiles, uniforms[1]))
        positions = xp.where(choices < share + _PRIOR_SHARE, spread, normals.sample(keys[2], count))

        quantiles, log_wide = marginals.locate(positions)
        log_heights = histogram.compute_log_density(quantiles) + xp.log(share)
        log_wide += xp.logaddexp(log_heights, math.log(_PRIOR_SHARE))
        log_near = normals.log_density(positions) + xp.log(1 - _PRIOR_SHARE - share)
        log_proposals = xp.logaddexp(log_wide, log_near)
        values = driver.compute_log_density(positions)
        weights, log_sum = normalize_weights(
            xp.where(values > -xp.inf, values - log_proposals, -xp.inf)
        )
        influence = xp.minimum(weights, _MAX_INFLUENCE)
        influence = xp.nan_to_num(influence / influence.sum() * xp.exp(log_wide - log_proposals))

        earlier = xp.where(state.round_index > _WARMUP_ROUNDS, state.log_sums, -xp.inf)
        fresh = xp.stack([log_sum, 2 * log_sum + xp.log((weights**2).sum())])
        log_sums = xp.logaddexp(earlier, fresh)
        # Reservoir sampling: a draw is replaced with this round's share of all the weight.
        picks = driver.uniform(keys[3], (total,)) / xp.exp(log_sum - log_sums[0])
        chosen = xp.minimum(xp.searchsorted(weights.cumsum(), picks), count - 1)
        serial = state.round_index * count + chosen
        rows = xp.concatenate([positions[:, chosen], xp.stack([values[chosen], serial])])
        kept = xp.where(picks < 1, rows, state.kept)
        masses = state.masses + sum_by_cell(quantiles, influence)
        return _State(state.round_index + 1, masses, log_sums, kept)

    def get_ess(state: _State) -> Float[Tensor, ""]:
        return xp.exp(2 * state.log_sums[0] - state.log_sums[1])

    def is_open(state: _State) -> Tensor:
        index, ess = state.round_index, get_ess(state)
        is_hopeless = (index >= _TRIAL_ROUNDS) & ~(ess * last / index > _MIN_ESS * scale)
        is_short = (index < last) & ~(ess > _TARGET_ESS * scale) & ~is_hopeless
        return (index <= _WARMUP_ROUNDS) | is_short

    first = _State(xp.asarray(0), xp.zeros((d, CELL_COUNT)), xp.zeros(2), xp.zeros((d + 2, total)))
    state = driver.while_loop(is_open, run_round, first)
    # Copies of a point stay side by side, so that the diagnostics count them as correlated.
    kept, ess = state.kept[:, xp.argsort(state.kept[-1])], get_ess(state)
    used = (state.round_index - _WARMUP_ROUNDS) * count
    values, shape = kept[d], (chains, draws)
    return Run(
        kept[:d].T.reshape(*shape, d),
        values.reshape(shape),
        normals,
        (values - normals.log_density(kept[:d])).reshape(shape),
        xp.where(ess > _MIN_ESS * scale, 0, int(Status.REJECTED)),
        evaluation_count=state.round_index * count,
        log_evidence=state.log_sums[0] - xp.log(used),
        evidence_error=xp.sqrt(abs(1 / ess - 1 / used)),
    )
