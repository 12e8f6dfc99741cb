"""What a sampler returns, and the convergence check of that."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import Key, Tensor, take
from bmxjax._runtime.chunking import map_chunks_on_host, row_count
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.engine.evaluation import solve_linear_parameters
from bmxjax.inference.engine.executor import Executor, Members
from bmxjax.inference.engine.marginalization import Collapsed
from bmxjax.inference.engine.problem import Problem, constrain
from bmxjax.inference.engine.status import MESSAGES, Status
from bmxjax.inference.samplers.proposals import Proposal
from bmxjax.models.priors.prior import Params
from bmxjax.results.diagnostics import ConvergenceReport, check_convergence

# The host diagnoses so many data sets at once, which stay in cache.
HOST_CHUNK_SIZE = 16


class Run(NamedTuple):
    """Draws in unconstrained space, of one data set or of several along a first axis."""

    positions: Float[Tensor, "*sets chains draws d"]
    log_densities: Float[Tensor, "*sets chains draws"]
    proposal: Proposal  # Near the posterior, and not fitted to these draws.
    log_ratios: Float[Tensor, "*sets chains draws"]  # Of the density to the proposal's.
    status: Int[Tensor, "*sets"] = 0
    divergent_share: Float[Tensor, "*sets"] = 0.0
    evaluation_count: Int[Tensor, "*sets"] = 0
    log_evidence: Float[Tensor, "*sets"] = np.nan  # If the sampler estimates it itself.
    evidence_error: Float[Tensor, "*sets"] = 0.0  # Besides that of bridge sampling.

    @property
    def first_proposal(self) -> Proposal:
        """For several data sets: the proposal, or that of SMC's first group of particles."""
        normals, shares, heavy_share = self.proposal
        index = np.s_[:, :, 0] if shares.ndim > 2 else np.s_[:]
        return Proposal(take(normals, index), shares[index], heavy_share)


class Samples(NamedTuple):
    """The runs of some data sets, with their parameters and diagnostics, along a first axis."""

    members: Members
    run: Run
    draws: Params
    report: ConvergenceReport

    @property
    def is_converged(self) -> Bool[np.ndarray, " sets"]:
        return ~self.report.problems.astype(bool)

    def add_problem(self, row: int | np.integer, message: str) -> None:
        self.report.problems[row] = [*self.report.problems[row], message]

    def add_problems(self, status: Int[np.ndarray, " sets"]) -> None:
        for flag, message in MESSAGES.items():
            for row in np.flatnonzero(status & flag):
                self.add_problem(row, message)

    def select(self, mask: Bool[np.ndarray, " sets"]) -> list[Samples]:
        """Return the rows in `mask`, as a list that is empty if there are none."""
        return [self] if mask.all() else [take(self, mask)] if mask.any() else []


class WeightedPoints(NamedTuple):
    """Draws from a proposal, with the log density and its ratio to the proposal's at each."""

    positions: Float[Tensor, "d count"]
    log_densities: Float[Tensor, " count"]
    log_ratios: Float[Tensor, " count"]


def propose(driver: Driver, key: Key, proposal: Proposal, count: int) -> WeightedPoints:
    """Draw `count` points in all. A proposal with a batch axis gives each of its entries a part."""
    xp, positions = driver.xp, proposal.sample(key, count // proposal.shares[0].size)
    log_proposals = proposal.log_density(positions).ravel()
    positions = xp.moveaxis(positions, -2, 0).reshape(driver.size, -1)
    values = driver.compute_log_density(positions)
    return WeightedPoints(
        positions, values, xp.where(values > -xp.inf, values - log_proposals, values)
    )


def check_runs(executor: Executor, members: Members, run: Run) -> list[Samples]:
    """Return the runs that were not rejected, with their diagnostics."""
    is_usable = run.status & Status.REJECTED == 0
    if not is_usable.any():
        return []
    members, run = (members, run) if is_usable.all() else take((members, run), is_usable)

    def check_chunk(
        chunk: tuple[Members, np.ndarray, np.ndarray], count: int
    ) -> tuple[Params, ConvergenceReport]:
        draws = take(compute_parameters(executor, chunk[0][0], chunk[1]), np.s_[:count])
        return draws, check_convergence(draws, chunk[2][:count])

    size, is_threaded = min(HOST_CHUNK_SIZE, len(executor.indices)), executor.settings.mesh is None
    rows = members, run.positions, run.divergent_share
    return [Samples(members, run, *map_chunks_on_host(check_chunk, rows, size, is_threaded))]


def compute_parameters(
    executor: Executor,
    member: int,
    positions: Float[np.ndarray, "*points d"],
    transform: Callable[[Params], Params] = lambda draws: draws,
) -> Params:
    """Return the parameters at positions. Linear ones are drawn for `member`, after `transform`."""
    problem, flat = executor.problem, positions.reshape(-1, positions.shape[-1])
    draws = transform(constrain(problem, flat)[0])
    if isinstance(problem.log_likelihood, Collapsed):
        draws = solve_linear(problem, draws, executor.create_rng(member))[0]
    return {name: v.reshape(*positions.shape[:-1], *v.shape[1:]) for name, v in draws.items()}


def solve_linear(
    problem: Problem, draws: Params, rng: np.random.Generator
) -> tuple[Params, Float[np.ndarray, " draws"]]:
    """Return every parameter of a collapsed problem, and the rounding error of its density."""
    collapsed, plan = problem.log_likelihood, problem.plan
    assert isinstance(collapsed, Collapsed)
    points = (
        problem.anonymize(draws),
        rng.standard_normal((row_count(draws), collapsed.integrated_size)),
    )
    solve = partial(solve_linear_parameters, problem)
    solved, errors = map_chunks_on_host(solve, points, plan.get_call_size(False), plan.is_threaded)
    return dict(zip(problem.names.value or (), map(solved.get, collapsed.prior.names))), errors


def measure_rounding(problem: Problem, position: Float[np.ndarray, " d"]) -> float:
    """Return the error of a collapsed density. Wide priors on collinear terms make it large."""
    draws = constrain(problem, position[None])[0]
    return float(solve_linear(problem, draws, np.random.default_rng(0))[1][0])
