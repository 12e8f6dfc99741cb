"""Check a submodel, build the fastest valid problem for it, and find its modes."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from bmxjax._runtime.backends import take
from bmxjax._runtime.summation import Sum
from bmxjax._runtime.threads import Pool, Threads
from bmxjax.inference.engine.drivers import EagerDriver
from bmxjax.inference.engine.evaluation import is_same_sum
from bmxjax.inference.engine.executor import Executor, Members
from bmxjax.inference.engine.marginalization import Collapsed, LinearParameters
from bmxjax.inference.engine.prior_draws import draw_positions, draw_trial_parameters
from bmxjax.inference.engine.problem import Problem, constrain, plan_execution, should_use_fast_math
from bmxjax.inference.engine.reparameterization import count_bounds
from bmxjax.inference.engine.status import Status
from bmxjax.inference.optimization import mode_search, starts
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.options import Settings
from bmxjax.inference.policy import Sampling, choose_smc_options, get_initial_status
from bmxjax.inference.samplers import nuts
from bmxjax.inference.samplers.proposals import Normal
from bmxjax.inference.samplers.runs import measure_rounding
from bmxjax.inference.samplers.smc import SmcOptions, run_smc
from bmxjax.inference.search import Search, choose_axes
from bmxjax.inference.structure.linear import find_linear_parameters
from bmxjax.inference.structure.symmetry import suspect_symmetry
from bmxjax.inference.validation import ValidationReport, check, screen_batch
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.centering import needs_precision_correction
from bmxjax.likelihoods.row_validation import inspect
from bmxjax.models.data.dataset import Data, DataBatch, Row
from bmxjax.models.priors.prior import Params, Prior

# A hierarchy's linear parameters are solved for at once, if that leaves no more than so many.
_MAX_UNCOLLAPSED = 24
# Group effects stay centered if the data set them this many sds apart, which leaves no funnel.
_MIN_GROUP_SEPARATION = 3.0


class Submodel(NamedTuple):
    """A likelihood, the prior of every parameter that it can see, and the user's `init`."""

    likelihood: Likelihood
    prior: Prior
    init: Params
    entropy: list[int]

    @property
    def read_prior(self) -> Prior:
        return self.prior.subset(self.likelihood.parameters)

    @property
    def group_scales(self) -> list[str]:
        """The bounded parameters on which the priors of group effects depend."""
        prior = self.read_prior
        effects = prior.group_effects
        parents = {name for link in prior.links if link.name in effects for name in link.parents}
        return [name for name in sorted(parents) if count_bounds(prior.subset([name])).any()]

    def find_linear(self, data: Data, row_count: int, method: str) -> LinearParameters | None:
        """Return the parameters to solve for. The methods that need a gradient take them all."""
        if method not in ("auto", "smc") or needs_precision_correction(self.likelihood, data):
            return None
        return find_linear_parameters(self.likelihood, self.read_prior, data, row_count)

    def require_gradient(self, method: str) -> None:
        if method not in ("auto", "smc") and (reason := self.likelihood.without_gradient):
            follower = "NUTS" if method == "nuts" else f"method={method!r}"
            raise ValueError(
                f"{reason}, so {follower} has no gradient to follow. Use method='smc'."
            )


def prepare_lone(submodel: Submodel, data: Data, settings: Settings, index: int) -> Sampling:
    """Return what samples one data set, or raise what is wrong with the likelihood on it."""
    submodel.require_gradient(settings.method)
    likelihood, prior = submodel.likelihood, submodel.prior
    find_linear = cache(partial(submodel.find_linear, data, len(data), settings.method))
    prior = dataclasses.replace(prior, is_noncentered=bool(submodel.group_scales))
    search = _search_lone(submodel._replace(prior=prior), data, settings, index, find_linear)
    if prior.is_noncentered and _has_separated_groups(search):
        search = _search_lone(submodel, data, settings.within("centered"), index, find_linear)
    executor, problem = search.executor, search.executor.problem
    is_plain = not (isinstance(problem.log_likelihood, Collapsed) or any(search.axes.held))

    @cache
    def reformulate(may_collapse: bool = True) -> Sampling | None:
        original = copy.copy(executor)
        original.problem = problem
        linear = (
            find_linear() if may_collapse and is_plain and not problem.log_density_offset else None
        )
        other = search._replace(executor=original).reformulate(likelihood, linear, _compile_ahead)
        return other and Sampling(other.complete())

    search = search.with_symmetries()
    is_hard = (search.survey.is_rough | search.survey.is_open)[0]
    is_hard |= any(symmetry.is_exact for symmetry in search.symmetries)
    if is_hard or not search.is_far_from_cuts:
        return reformulate(bool(is_hard)) or Sampling(search.complete())
    completed = search.complete()
    if problem.reparameterization is not None and is_plain:
        options = "reparameterizing", mode_search.reparameterize, executor.members
        mapping, modes = executor.run(*options, (completed.modes,))
        executor.problem = dataclasses.replace(problem, reparameterization=take(mapping, 0))
        completed = completed.with_modes(modes)
    return Sampling(completed, reformulate)


def _search_lone(
    submodel: Submodel,
    data: Data,
    settings: Settings,
    index: int,
    find_linear: Callable[[], LinearParameters | None],
) -> Search:
    likelihood, prior = submodel.likelihood, submodel.read_prior
    build = partial(Problem.build, prior, likelihood, data, mesh=settings.mesh)
    use_fast_math = should_use_fast_math(likelihood, data)
    with Pool(2) as pool:
        checking = pool.submit(lambda: check(likelihood, data, draw_trial_parameters(prior)))
        # On small data the masks cost little. Keeping them spares a second compilation, and lets
        # this one begin before the checks end. Shards must get their calls in one order.
        if use_fast_math or data.shards is not None or likelihood.without_gradient:
            checking.result()
        problem = build(use_fast_math, not use_fast_math or checking.result().occurs("unused"))
        if (likelihood.scales or prior.is_noncentered) and (linear := find_linear()):
            # Fast math is only used once the plain problem has checked it.
            collapsed = build(False, True).collapse(linear)
            problem = collapsed if collapsed.size <= _MAX_UNCOLLAPSED else problem
        executor = Executor(problem, settings, submodel.entropy, *np.array([[index], [len(data)]]))
        is_final = not needs_precision_correction(likelihood, data)
        compiling = pool.submit(_compile_ahead if is_final else id, executor)
        report = checking.result()
        search = _search(submodel, executor)
        if (
            _has_fast_math_error(problem, take(search.modes, (0, 0)), likelihood, data)
            or not search.is_precise
        ):
            executor.problem = problem = build(use_fast_math=False, mask_gradients=True)
            search = _search(submodel, executor)
        compiling.result()
    if problem.is_differentiable and not search.modes.is_used.any():
        raise report.explain_failure()
    is_plain = problem.is_differentiable and not isinstance(problem.log_likelihood, Collapsed)
    highest = float(search.modes.log_density[0, 0]) if is_plain else 0.0
    if needs_precision_correction(likelihood, data, highest):
        return search.with_modes(_center(submodel, search, data, report))
    return search


def _has_separated_groups(search: Search) -> bool:
    """Return whether the standardized group effects lie far from 0, in their conditional sds."""
    prior, mode = search.executor.problem.prior, take(search.modes, (0, 0))
    distances = mode.position * np.linalg.norm(mode.normal.whitener, axis=0)
    distances = distances[prior.mask(prior.group_effects)]
    return any(search.axes.held) and bool(np.mean(distances**2) > _MIN_GROUP_SEPARATION**2)


def prepare_joined(
    submodel: Submodel, batch: DataBatch, indices: Int[np.ndarray, " sets"], settings: Settings
) -> Iterator[tuple[Sampling, Members]]:
    """Yield what samples each group of data sets that share a plan, and those fit to go on.

    A data set that needs another form of the problem is left to be fitted alone.
    """
    submodel.require_gradient(settings.method)
    find_linear = partial(submodel.find_linear, batch[indices[0]], method=settings.method)
    if submodel.group_scales or submodel.likelihood.scales:
        return
    likelihood, prior, row_counts = (
        submodel.likelihood,
        submodel.read_prior,
        batch.row_slices.n[indices],
    )
    settings.show_stage("compiling", 1)(0)
    plans = {
        n: plan_execution(prior.size, n, 1, should_use_fast_math(likelihood, batch.joined, n))
        for n in np.unique(row_counts).tolist()
    }
    plans = {n: plan._replace(use_fast_math=False) for n, plan in plans.items()}
    with Threads(2) as pool:
        screening = pool.submit(
            lambda: screen_batch(likelihood, batch, draw_trial_parameters(prior))
        )
        for plan in dict.fromkeys(plans.values()):
            # Data sets of like length take like times, and an accelerator waits for the slowest.
            group = indices[np.isin(row_counts, [n for n in plans if plans[n] == plan])]
            group = group[np.argsort(batch.row_slices.n[group], kind="stable")]
            rows = take(batch.row_slices, group)
            plan = plan._replace(work=int(rows.n.max()) * likelihood.row_width)
            problem = Problem.build_joined(prior, likelihood, batch.joined, plan, settings.mesh)
            executor = Executor(problem, settings, submodel.entropy, group, rows.n, rows)
            compiling = pool.submit(_compile_smc_ahead, executor)
            search = _search(submodel, executor)
            reformulate = cache(
                partial(_can_reformulate, search, partial(find_linear, rows.n.max()))
            )
            search = (
                search.resume() if search.survey.is_open.any() and not reformulate() else search
            )
            is_ready = search.modes.is_used.any(axis=1) | (not problem.is_differentiable)
            is_ready &= ~(search.survey.is_rough | search.survey.is_open)
            is_ready &= ~suspect_symmetry(search.survey, search.axes)
            compiling.result()
            members = np.flatnonzero(screening.result()[0][group] & is_ready)
            yield Sampling(search, reformulate), members


def _can_reformulate(search: Search, find_linear: Callable[[], LinearParameters | None]) -> bool:
    return bool(search.angles.any() or find_linear())


def _search(submodel: Submodel, executor: Executor) -> Search:
    problem, prior, likelihood = executor.problem, submodel.read_prior, submodel.likelihood
    init, is_collapsed = np.full(prior.size, np.nan), isinstance(problem.log_likelihood, Collapsed)
    if given := submodel.init.keys() & set(prior.names):
        starts.require_supported(prior, submodel.init)
        store = executor.settings.checkpoint_store
        draws = draw_positions(prior.anonymous(), np.random.default_rng(0), 256, store)
        median = starts.measure_prior(draws)[0]
        position = starts.compute_initial_position(prior, submodel.init, median)
        init = np.where(prior.mask(given - problem.projected), position, init)
    scales = [*likelihood.scales, *(submodel.group_scales if prior.is_noncentered else ())]
    held = scales if problem.is_differentiable and not is_collapsed else []
    return Search.run(
        executor, choose_axes(problem, likelihood, held), init[prior.mask(problem.shapes)]
    )


def _allocate_modes(size: int, count: int) -> Modes:
    empty = Modes.allocate(Normal.from_sds(np.zeros(size), np.ones(size)))
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *leaf.shape)), empty)


def _compile_smc_ahead(executor: Executor) -> None:
    """In a batch of small data sets, some are nearly always too far from normal for Metropolis."""
    problem, settings = executor.problem, executor.settings
    is_likely = settings.method == "auto" and problem.plan.is_small and len(executor.indices) > 1
    if (is_likely or settings.method == "smc") and problem.plan.is_cpu and settings.mesh is None:
        options = choose_smc_options(executor, particle_multiplier=1)
        executor.compile_ahead(
            run_smc, (_allocate_modes(problem.size, 1), np.ones(1, int)), options
        )


def _compile_ahead(executor: Executor) -> None:
    """Compile what follows the search, which itself begins by compiling the gradient."""
    problem, settings = executor.problem, executor.settings
    if problem.plan.is_distributed or executor.is_traced or not problem.is_differentiable:
        return
    EagerDriver(problem).compute_log_density(np.zeros((problem.size, 1)))
    if isinstance(problem.log_likelihood, Collapsed):
        measure_rounding(problem, np.zeros(problem.size))
    prefers_nuts = settings.method == "auto" and Status.PREFERS_NUTS in get_initial_status(problem)
    if settings.method == "nuts" or prefers_nuts:
        nuts.compile_ahead(problem, settings.chains)


def _has_fast_math_error(problem: Problem, mode: Modes, likelihood: Likelihood, data: Data) -> bool:
    """Return whether reordered arithmetic found no mode, or another value than plain JAX there."""
    plan = problem.plan
    if not (plan.use_fast_math and plan.is_cpu and problem.is_differentiable):
        return False
    if not (mode.is_used and isinstance(problem.log_likelihood, Sum)):
        return not mode.is_used
    params, log_prior = take(constrain(problem, mode.position[None]), 0)
    report = inspect(likelihood, [params], Row(data.x, data.y, data.sigma), data.row_layout)
    return not is_same_sum(float(mode.log_density - log_prior), report.log_likelihood[0], len(data))


def _center(submodel: Submodel, search: Search, data: Data, report: ValidationReport) -> Modes:
    """Give the executor a problem that is precise in float32, and return its modes."""
    executor, modes = search.executor, search.modes
    problem, mode, members = executor.problem, take(modes, (0, 0)), executor.members
    position, scale = mode.position, mode.normal.scale
    if not problem.is_differentiable:
        inputs = modes, executor.get_remaining(members)
        run = executor.run("SMC", run_smc, members, inputs, SmcOptions(*executor.settings.shape))
        if run.status[0] & Status.NO_FINITE_START:
            raise report.explain_failure()
        position = run.positions.reshape(-1, len(position))[run.log_densities.argmax()]
        scale = run.proposal.normals.scale[0, run.proposal.shares[0, :, 0].argmax(), 0]
    executor.problem = problem.center(
        submodel.read_prior, submodel.likelihood, data, position, scale
    )
    if any(search.axes.held) or not problem.is_differentiable:
        return modes._replace(log_density=modes.log_density - executor.problem.log_density_offset)
    # Rounding stopped L-BFGS short, some runs of it on the way to the same mode.
    return executor.run("finding modes", mode_search.refine_modes, members, (modes,))
