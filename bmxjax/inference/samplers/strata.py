"""Run NUTS in each mode until it converges, and join the runs by their evidence.

Its chains may never cross between modes. The data sets that need another attempt go on together.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from bmxjax._runtime.backends import take
from bmxjax.inference.engine.executor import Executor, Members
from bmxjax.inference.evidence import estimate_evidence
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.samplers.adaptation import Chains, Schedule, run_nuts, start_chains
from bmxjax.inference.samplers.proposals import Proposal
from bmxjax.inference.samplers.runs import Run, Samples, check_runs
from bmxjax.results.diagnostics import MIN_ESS_PER_CHAIN

# For each attempt: the multiple of the warm-up, and the acceptance to aim for after divergences.
ATTEMPTS = ((1, 0.85), (3, 0.95), (6, 0.99))
_MAX_THINNING = 16
# A lighter mode need not converge, and gets one attempt.
_MIN_SHARE = 0.02
_PROBE_DRAWS, _COMPARED_DRAWS, _MAX_STRAYED = 200, 400, 0.005


def sample_modes(
    executor: Executor, members: Members, modes: Modes, attempt_count: int
) -> list[Samples]:
    """Return NUTS's draws for each member, given its `modes` along a first axis."""
    settings, shares = executor.settings, modes.shares
    order, counts = np.argsort(-shares, axis=1, stable=True), np.count_nonzero(shares, axis=1)
    attempt_count = attempt_count if settings.draws >= MIN_ESS_PER_CHAIN else 1
    strata: dict[int, list[Samples]] = {member: [] for member in members[counts > 1]}
    problems: dict[int, list[str]] = {member: [] for member in strata}
    results = []
    for rank in range(counts.max()):
        rows = np.flatnonzero(counts > rank)
        chosen, mode = members[rows], take(modes, (rows, order[rows, rank]))
        is_heavy = shares[rows, order[rows, rank]] > _MIN_SHARE
        chains = executor.run("starting chains", start_chains, chosen, (mode,), settings.chains)
        if rank:
            # Chains that cross between two modes have sampled both, and a short run shows that.
            schedule = _create_schedule(len(rows), settings.warmup)
            probes, chains = _run(
                executor, chosen, chains, schedule, min(settings.draws, _PROBE_DRAWS)
            )
            is_new = [not _overlaps(take(probes, i), strata[m]) for i, m in enumerate(chosen)]
            chosen, chains, is_heavy = take((chosen, chains, is_heavy), np.array(is_new))
        limits = np.where(is_heavy | (rank == 0), attempt_count, 1)
        for samples in _sample_mode(
            executor, chosen, chains, limits, 0 if rank else settings.warmup
        ):
            is_stratum = np.isin(samples.members, list(strata))
            results += samples.select(~is_stratum)
            for row in np.flatnonzero(is_stratum):
                member, stratum = samples.members[row], take(samples, [row])
                if not rank or member in chosen[is_heavy]:
                    problems[member] = max(problems[member], stratum.report.problems[0], key=len)
                if not _overlaps(take(stratum.run, 0), strata[member]):
                    strata[member].append(stratum)
    for count, (member, parts) in zip(counts[counts > 1], strata.items()):
        joined = _join(executor, parts) if parts[1:] else parts[0]
        # Resampling hides poor mixing, so each mode's own problems stand.
        joined.report.problems[0] = max(joined.report.problems[0], problems[member], key=len)
        if joined.report.problems[0]:
            joined.add_problem(0, f"It has {count} modes: remove a symmetry, or narrow a prior.")
        results.append(joined)
    return results


def _create_schedule(count: int, warmup: int) -> Schedule:
    return Schedule(
        np.full(count, warmup), np.full(count, ATTEMPTS[0][1]), *np.ones((2, count), int)
    )


def _run(
    executor: Executor, members: Members, chains: Chains, schedule: Schedule, draws: int
) -> tuple[Run, Chains]:
    max_warmup = ATTEMPTS[-1][0] * executor.settings.warmup
    # A run that fails leaves some of the budget to another sampler.
    inputs = chains, schedule._replace(budget=executor.get_remaining(members) * 2 // 3)
    run, chains = executor.run("NUTS", run_nuts, members, inputs, draws, max_warmup)
    executor.evaluation_counts[members] += run.evaluation_count
    return run, chains


def _sample_mode(
    executor: Executor, members: Members, chains: Chains, limits: np.ndarray, warmup: int
) -> list[Samples]:
    """Run NUTS in one mode, with more care each time, up to each member's limit of attempts."""
    settings, results = executor.settings, []
    schedule, attempt = _create_schedule(len(members), warmup), 0
    while members.size:
        run, chains = _run(executor, members, chains, schedule, settings.draws)
        (samples,), attempt = check_runs(executor, members, run), attempt + 1
        is_affordable = executor.get_remaining(members) > run.evaluation_count
        is_done = samples.is_converged | (attempt >= limits) | ~is_affordable
        results += samples.select(is_done)
        multiple, careful_target = ATTEMPTS[min(attempt, len(ATTEMPTS) - 1)]
        schedule = Schedule(
            np.full(len(members), multiple * settings.warmup),
            np.where(run.divergent_share > 0, careful_target, schedule.target),
            _choose_thinning(executor, samples, schedule.thinning),
            schedule.budget,
        )
        members, chains, schedule, limits = take((members, chains, schedule, limits), ~is_done)
    return results


def _choose_thinning(executor: Executor, samples: Samples, thinning: np.ndarray) -> np.ndarray:
    """Aim well past the least ESS, since R-hat needs that too, within a budget of gradients."""
    run, ess = samples.run, np.maximum(samples.report.smallest_ess, 1)
    shortfall = 3 * MIN_ESS_PER_CHAIN * executor.settings.chains / ess
    # A chain that was stuck by divergences shows a low ESS that a smaller step may cure.
    factor = np.where(run.divergent_share > 0, np.clip(shortfall, 1, 4), np.maximum(shortfall, 2))
    affordable = executor.get_remaining(samples.members) * thinning // 2 // run.evaluation_count
    return np.clip(np.minimum(np.ceil(thinning * factor), affordable), 1, _MAX_THINNING).astype(int)


def _overlaps(run: Run, strata: Sequence[Samples]) -> bool:
    """Return whether a run visits the same region as one of the `strata`."""
    others = (take(stratum.run, 0) for stratum in strata)
    return any(
        min(_measure_straying(run, o), _measure_straying(o, run)) > _MAX_STRAYED for o in others
    )


def _measure_straying(run: Run, other: Run) -> float:
    """Return the share of late draws whose nearest early draw belongs to the other run."""
    metric = take(run.proposal.normals, 0)

    def thin(source: Run, half: int) -> Float[np.ndarray, "count d"]:
        flat = np.concatenate(np.array_split(source.positions, 2, axis=1)[half])
        return metric.standardize(flat[:: max(1, len(flat) // _COMPARED_DRAWS)].T).T

    late = thin(run, 1)
    same, foreign = (
        np.min(np.sum(early**2, axis=1) - 2 * late @ early.T, axis=1)
        for early in (thin(run, 0), thin(other, 0))
    )
    return float(np.mean(foreign < same))


def _join(executor: Executor, strata: list[Samples]) -> Samples:
    """Return a run in which each draw comes from one of the `strata`, chosen by its mass."""
    shares = softmax([estimate_evidence(executor, stratum).log[0] for stratum in strata])
    members, runs = (
        strata[0].members,
        jax.tree.map(lambda *p: np.concatenate(p), *(s.run for s in strata)),
    )
    chosen = executor.create_rng(members[0]).choice(
        len(shares), runs.log_densities.shape[1:], p=shares
    )
    positions, values = take(runs[:2], (chosen, *np.indices(chosen.shape)))
    components = runs.proposal.normals, shares[:, None] * runs.proposal.shares
    proposal = Proposal(*jax.tree.map(np.concatenate, components))
    log_ratios = values - proposal.log_density(np.concatenate(positions).T).reshape(values.shape)
    totals = shares @ runs.divergent_share, runs.evaluation_count.sum()
    run = Run(positions, values, proposal, log_ratios, runs.status.max(), *totals)
    return check_runs(executor, members, jax.tree.map(lambda leaf: np.asarray(leaf)[None], run))[0]
