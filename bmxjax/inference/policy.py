"""The table that says which sampler a data set gets next, until its draws converge."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import logsumexp

from bmxjax._runtime.backends import take
from bmxjax.inference.engine.executor import Executor, Members
from bmxjax.inference.engine.problem import Problem
from bmxjax.inference.engine.status import Status
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.samplers.adaptive_importance import run_importance
from bmxjax.inference.samplers.importance import resample_proposals
from bmxjax.inference.samplers.independence import run_metropolis
from bmxjax.inference.samplers.missing_mass import estimate_missing_mass
from bmxjax.inference.samplers.proposals import Normal, Proposal
from bmxjax.inference.samplers.runs import Run, Samples, check_runs
from bmxjax.inference.samplers.smc import SmcOptions, continue_smc, run_smc
from bmxjax.inference.samplers.strata import sample_modes
from bmxjax.inference.samplers.variational import fit_variational
from bmxjax.inference.search import Search
from bmxjax.results.diagnostics import MIN_ESS_PER_CHAIN

# SMC moves without gradients. Up to these sizes it beats a struggling NUTS, or one that must visit
# several modes; and is still worth a try.
_MAX_SIZE_PREFERRING_SMC, _MAX_SIZE_TRYING_SMC = 16, 40
# A mode whose log mass is this far below the heaviest's may have no draw by chance.
_MAX_LOG_MASS_DEFICIT = 4.0
_MAX_MISSING_MASS = 0.02
# Only a run of SMC that took less than this share of the remaining budget is continued.
_MAX_REPLICATED_SHARE = 1 / 64
# With more peaks than this along an axis, tempering from the prior would seldom find the best.
_MAX_TEMPERED_PEAKS = 200
# Draws whose ratio to the proposal is this far above the median, in logs, mix slowly. Half of
# their share counts as an error of the evidence.
_OUTLYING_LOG_RATIO = 2.3
_FUNNEL_SIGNS = Status.UNREACHED_MODE | Status.DRIFTING


class Tier(NamedTuple):
    """A sampler, for the data sets that have every `required` flag and no `excluded` one."""

    method: str
    sample: Callable[[Sampling, Members], list[Samples]]
    required: Status = Status.NONE
    excluded: Status = Status.NONE


class Sampling:
    """The modes of an executor's data sets, their status flags, and the best draws so far.

    `reformulate()` returns what samples a better form of the problem, or for a batch whether there
    is one.
    """

    def __init__(
        self, search: Search, reformulate: Callable[[], Sampling | bool | None] = lambda: None
    ) -> None:
        self.search, self.executor, self.reformulate = search, search.executor, reformulate
        self.status = get_initial_status(self.executor.problem) | 0 * self.executor.members
        self.status |= Status.ROUGH * (search.peak_counts is not None)
        self.status |= Status.OPEN_SEARCH * search.survey.is_open
        self.results: list[tuple[Tier, Samples]] = []
        self.scores = np.full(len(self.status), -np.inf)

    @property
    def modes(self) -> Modes:
        return self.search.modes

    def run(self, members: Members) -> None:
        """Take the members through the table. `results` then lacks those with no finite start."""
        settings = self.executor.settings
        for tier in TIERS[settings.method]:
            status = self.status | Status.UNIMODAL * (np.count_nonzero(self.modes.shares, 1) == 1)
            status = (status | Status.RESOLVED * self.modes.is_resolved.any(axis=1))[members]
            excluded = tier.excluded | Status.CONVERGED | Status.DEFERRED
            has_budget = (self.executor.get_remaining(members) > 0) | (
                self.scores[members] == -np.inf
            )
            is_suited = (status & tier.required == tier.required) & (status & excluded == 0)
            chosen = members[is_suited & has_budget]
            for samples in self.run_tier(tier, chosen) if chosen.size else []:
                is_done = samples.is_converged | (settings.draws < MIN_ESS_PER_CHAIN)
                is_spent = ~is_done & (self.executor.get_remaining(samples.members) == 0)
                flags = self.status[samples.members] & Status.OPEN_SEARCH
                flags |= samples.run.status | Status.OVER_BUDGET * is_spent
                self.status[samples.members] |= flags | Status.CONVERGED * is_done
                samples.add_problems(flags & ~samples.run.status)
                self._keep_better(tier, samples, is_done)

    def run_tier(self, tier: Tier, members: Members) -> list[Samples]:
        results = []
        for samples in tier.sample(self, members):
            # NUTS is trusted to have reached the modes unless SMC has shown signs of a funnel.
            is_doubted = self.status[samples.members] & _FUNNEL_SIGNS > 0
            is_doubted |= tier.method not in ("nuts", "metropolis")
            is_unreached = is_doubted & self._misses_mode(samples) & (samples.run.status == 0)
            status = samples.run.status | Status.UNREACHED_MODE * is_unreached
            run = samples.run._replace(status=status)
            if tier.method in ("smc", "nuts", "laplace", "vi"):
                run = self._probe(samples._replace(run=run), tier.method == "smc")
            samples.add_problems(run.status)
            results.append(samples._replace(run=run))
        return results

    def _probe(self, samples: Samples, is_smc: bool) -> Run:
        """Look for mass that converged draws did not reach, and search from any that is found."""
        run, rows = samples.run, np.flatnonzero(samples.is_converged & (samples.run.status == 0))
        if not rows.size:
            return run
        members, ratios = samples.members[rows], run.log_ratios[rows].reshape(len(rows), -1)
        log_evidence = np.log(ratios.shape[1]) - logsumexp(-ratios, axis=1)
        inputs = take(run.first_proposal, rows), ratios.max(axis=1), log_evidence
        missing = self.executor.run("probing", estimate_missing_mass, members, inputs)
        status, error = run.status.copy(), run.evidence_error.astype(float)
        status[rows] = Status.MISSING_MASS * (is_large := missing.ratio > _MAX_MISSING_MASS)
        is_outlying = ratios > np.median(ratios, axis=1, keepdims=True) + _OUTLYING_LOG_RATIO
        error[rows] = np.hypot(np.log1p(missing.ratio), is_smc * is_outlying.mean(axis=1) / 2)
        if is_large.any():
            self.search = self.search.extend(members[is_large], missing.position[is_large])
        return run._replace(status=status, evidence_error=error)

    def replicate(self, tier: Tier, samples: Samples) -> list[Samples]:
        """Return another run for each of some converged ones, for a more precise evidence."""
        if tier.method != "smc":
            replicas = self.run_tier(tier, samples.members)
            return [part for replica in replicas for part in replica.select(replica.is_converged)]
        remaining = self.executor.get_remaining(samples.members)
        is_affordable = samples.run.evaluation_count < _MAX_REPLICATED_SHARE * remaining
        if not is_affordable.any():
            return []
        # Tempering again would take several times as long.
        (samples,) = samples.select(is_affordable)
        run = self.executor.run("SMC", continue_smc, samples.members, (samples.run,))
        return samples._replace(run=run).select(run.status == 0)

    def _misses_mode(self, samples: Samples) -> np.ndarray:
        modes, problem = take(self.modes, samples.members), self.executor.problem
        heaviest = np.where(modes.is_resolved, modes.log_mass, -np.inf).max(axis=1, keepdims=True)
        is_expected = (modes.log_mass > heaviest - _MAX_LOG_MASS_DEFICIT) | ~modes.is_resolved
        highest = np.where(is_expected & modes.is_used, modes.log_density, -np.inf).max(axis=1)
        reached = samples.run.log_densities.max(axis=(1, 2)) + problem.size / 2 + 2
        return highest > reached

    def _keep_better(self, tier: Tier, samples: Samples, is_done: np.ndarray) -> None:
        """Keep converged draws, or else those with the best ESS."""
        ess = samples.report.smallest_ess
        # A fault that SMC found in itself outweighs its ESS, which can be high all the same.
        is_faulty = (samples.run.status > 0) & (tier.method == "smc")
        scores = np.where(is_done, np.inf, np.where(is_faulty, -1 / (1 + ess), ess))
        is_better = scores > self.scores[samples.members]
        improved = samples.members[is_better]
        self.scores[improved] = scores[is_better]
        earlier = ((t, s.select(~np.isin(s.members, improved))) for t, s in self.results)
        parts = [*earlier, (tier, samples.select(is_better))]
        self.results = [(source, part) for source, kept in parts for part in kept]


def get_initial_status(problem: Problem) -> Status:
    plan, size, has_gradient = problem.plan, problem.size, problem.is_differentiable
    flags = {
        Status.DIFFERENTIABLE: has_gradient,
        Status.CHEAP: plan.is_cheap and not problem.host_functions,
        Status.SMALL: plan.is_small,
        Status.PREFERS_NUTS: has_gradient and size > _MAX_SIZE_PREFERRING_SMC,
        Status.REQUIRES_NUTS: has_gradient and size > _MAX_SIZE_TRYING_SMC,
    }
    return Status(sum(flag for flag, holds in flags.items() if holds))


def choose_smc_options(executor: Executor, particle_multiplier: int) -> SmcOptions:
    is_cheap = Status.CHEAP in get_initial_status(executor.problem)
    from_modes, is_first = (
        executor.problem.is_differentiable and not is_cheap,
        particle_multiplier == 1,
    )
    return SmcOptions(
        *executor.settings.shape, particle_multiplier, from_modes, is_cheap and is_first
    )


def _sample_metropolis(sampling: Sampling, members: Members) -> list[Samples]:
    executor, inputs = sampling.executor, (take(sampling.modes, members),)
    run = executor.run("Metropolis", run_metropolis, members, inputs, *executor.settings.shape)
    return check_runs(executor, members, run)


def _defer(sampling: Sampling, members: Members) -> list[Samples]:
    sampling.status[members] |= Status.DEFERRED * bool(sampling.reformulate())
    return []


def _sample_importance(sampling: Sampling, members: Members) -> list[Samples]:
    executor, known = sampling.executor, (sampling.modes, sampling.search.peak_counts)
    inputs = *take(known, members), executor.get_remaining(members) // 4
    run = executor.run("importance", run_importance, members, inputs, *executor.settings.shape)
    return check_runs(executor, members, run)


def _sample_smc(
    particle_multiplier: int, sampling: Sampling, members: Members, from_modes: bool = False
) -> list[Samples]:
    executor, modes = sampling.executor, take(sampling.modes, members)
    options = choose_smc_options(executor, particle_multiplier)
    peak_counts = sampling.search.peak_counts
    from_modes |= bool(peak_counts is not None and peak_counts.max() > _MAX_TEMPERED_PEAKS)
    options = options._replace(from_modes=options.from_modes or from_modes)
    run = executor.run("SMC", run_smc, members, (modes, executor.get_remaining(members)), options)
    results, has_no_start = (
        check_runs(executor, members, run),
        run.status & Status.NO_FINITE_START > 0,
    )
    is_retried = has_no_start & modes.is_used.any(axis=1) & (not options.from_modes)
    sampling.status[members[has_no_start & ~is_retried]] |= Status.NO_FINITE_START
    if is_retried.any():
        results += _sample_smc(particle_multiplier, sampling, members[is_retried], from_modes=True)
    return results


def _sample_nuts(attempt_count: int, sampling: Sampling, members: Members) -> list[Samples]:
    return sample_modes(sampling.executor, members, take(sampling.modes, members), attempt_count)


def _sample_nuts_from_draws(sampling: Sampling, members: Members) -> list[Samples]:
    """Start NUTS in the bulk of the best draws so far, where a funnel's mode is no guide."""
    starts = {}
    for _, samples in sampling.results:
        for row in np.flatnonzero(np.isin(samples.members, members)):
            positions = np.concatenate(samples.run.positions[row], dtype=float).T
            values, sds = samples.run.log_densities[row].ravel(), positions.std(axis=1)
            normal = Normal.from_sds(positions.mean(axis=1), np.where(sds > 0, sds, 1.0))
            normal = normal.match_moments(positions, np.full(len(values), 1 / len(values)))
            typical = np.argsort(values)[len(values) // 2]
            starts[samples.members[row]] = Modes.from_normal(
                positions[:, typical], values[typical], normal
            )
    modes = jax.tree.map(lambda *parts: np.array(parts)[:, None], *map(starts.get, members))
    return sample_modes(sampling.executor, members, modes, 2)


def _sample_laplace(sampling: Sampling, members: Members) -> list[Samples]:
    normals, shares, heavy_share = take(sampling.modes, members).to_proposal()
    proposals = Proposal(normals, shares, np.full(len(members), heavy_share))
    return resample_proposals(sampling.executor, members, proposals)


def _sample_variational(sampling: Sampling, members: Members) -> list[Samples]:
    executor, inputs = sampling.executor, (take(sampling.modes, members),)
    return resample_proposals(
        executor, members, executor.run("VI", fit_variational, members, inputs)
    )


_GIVES_UP = Status.UNREACHED_MODE | Status.NO_FINITE_START
_ONE_MODE = Status.DIFFERENTIABLE | Status.UNIMODAL
_SMC = [
    Tier("smc", partial(_sample_smc, multiplier), excluded=_GIVES_UP) for multiplier in (1, 4, 16)
]
_DEFER = Tier("", _defer)

TIERS = {
    "auto": [
        Tier("importance", _sample_importance, Status.ROUGH),
        Tier("metropolis", _sample_metropolis, Status.DIFFERENTIABLE | Status.RESOLVED),
        _DEFER._replace(required=Status.PREFERS_NUTS),
        Tier("nuts", partial(_sample_nuts, 3), Status.PREFERS_NUTS),
        Tier(
            "nuts",
            partial(_sample_nuts, 1),
            _ONE_MODE | Status.RESOLVED,
            Status.SMALL | Status.PREFERS_NUTS | Status.ROUGH,
        ),
        _SMC[0]._replace(excluded=Status.REQUIRES_NUTS),
        _DEFER,
        _SMC[1]._replace(required=Status.CHEAP, excluded=_GIVES_UP | Status.REQUIRES_NUTS),
        Tier(
            "nuts",
            _sample_nuts_from_draws,
            Status.DIFFERENTIABLE | Status.UNREACHED_MODE,
            Status.PREFERS_NUTS,
        ),
        Tier(
            "nuts", partial(_sample_nuts, 3), _ONE_MODE, Status.UNREACHED_MODE | Status.PREFERS_NUTS
        ),
        _SMC[1]._replace(excluded=_GIVES_UP | Status.PREFERS_NUTS | Status.CHEAP),
        _SMC[2]._replace(required=Status.CHEAP, excluded=_GIVES_UP | Status.PREFERS_NUTS),
    ],
    "nuts": [Tier("nuts", partial(_sample_nuts, 3))],
    "smc": [_SMC[0], _DEFER, _SMC[1], _SMC[2]._replace(required=Status.CHEAP)],
    "laplace": [Tier("laplace", _sample_laplace)],
    "vi": [Tier("vi", _sample_variational)],
}
