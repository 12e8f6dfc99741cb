"""Fit one submodel (a fusion, a mixture, or one model of an average) to one data set or many."""

import copy
import dataclasses
from collections.abc import Callable
from functools import cache, partial

import jax
import numpy as np
from jaxtyping import Int

from bmxjax._compiler.platform import use_platform_of
from bmxjax._runtime.checkpoints.store import CheckpointStore
from bmxjax._runtime.threads import one_blas_thread
from bmxjax.inference import conjugate
from bmxjax.inference.engine.prior_draws import draw_parameters, draw_trial_parameters
from bmxjax.inference.engine.status import Status
from bmxjax.inference.evidence import cover_tails, refine_evidence
from bmxjax.inference.options import Settings
from bmxjax.inference.policy import Sampling, Tier
from bmxjax.inference.preparation import Submodel, prepare_joined, prepare_lone
from bmxjax.inference.samplers.runs import Samples, compute_parameters
from bmxjax.inference.validation import check, describe
from bmxjax.likelihoods.black_box import HostFunction
from bmxjax.likelihoods.densities import DensityMixture
from bmxjax.models.data.dataset import Data, DataBatch
from bmxjax.models.priors.prior import Params
from bmxjax.results.diagnostics import diagnose_batch
from bmxjax.results.submodel import Evidence, ExactNormal, SubmodelBatch

Indices = Int[np.ndarray, " sets"]

MAX_PARAMETERS = 5000
# Importance sampling reaches the tails of a posterior with up to this many parameters.
_MAX_COVERED = 8


def prepare_fit(
    submodel: Submodel, data: Data, settings: Settings, index: int = 0
) -> Callable[[], SubmodelBatch]:
    """Check a lone data set and find its modes. Return the function that draws its posterior.

    Raises:
        ZeroEvidenceError: If the data are impossible under the likelihood.
    """
    likelihood, data = submodel.likelihood, data.select_columns(submodel.likelihood.columns)
    if _is_exact(submodel, settings):
        normal, log_evidence = conjugate.solve(likelihood, submodel.prior, data)
        fits = _draw_exact(submodel, settings, np.array([index]), [normal], [log_evidence])
        return partial(_add_host_references, fits, data, CheckpointStore())
    settings.show_stage("compiling and optimising", 1)(0)
    sampling = prepare_lone(submodel, data, settings, index)

    def draw() -> SubmodelBatch:
        best = sampling
        best.run(best.executor.members)
        if best.status[0] & Status.DEFERRED and isinstance(other := best.reformulate(), Sampling):
            other.run(other.executor.members)
            best = other if other.scores[0] >= best.scores[0] else best
        if not best.results:
            raise check(
                likelihood, data, draw_trial_parameters(submodel.read_prior)
            ).explain_failure()
        fits = _summarize(submodel, best, data, *best.results[0])
        return _add_host_references(fits, data, settings.checkpoint_store)

    return draw


def fit_joined(
    submodel: Submodel, batch: DataBatch, indices: Indices, settings: Settings
) -> list[SubmodelBatch]:
    """Fit some data sets together. Those with a fault, or no finite start, are left out."""
    if _is_exact(submodel, settings):
        solved = conjugate.solve_batch(
            submodel.likelihood, submodel.prior, batch, indices, settings
        )
        return [_draw_exact(submodel, settings, *solved)] if len(solved[0]) else []
    fits = []
    for sampling, members in prepare_joined(submodel, batch, indices, settings):
        sampling.run(members)
        is_kept = sampling.status & Status.DEFERRED == 0
        results = [(t, part) for t, s in sampling.results for part in s.select(is_kept[s.members])]
        fits += [_summarize(submodel, sampling, batch.joined, *result) for result in results]
    return fits


def _is_exact(submodel: Submodel, settings: Settings) -> bool:
    prior = submodel.read_prior
    if prior.size > MAX_PARAMETERS:
        raise ValueError(
            f"There are {prior.size} parameters in {describe(submodel.likelihood)}. fit keeps a "
            f"dense covariance and takes at most {MAX_PARAMETERS}; beyond that, give log_density "
            "to another sampler."
        )
    is_conjugate = settings.method == "auto" and conjugate.is_conjugate(submodel.likelihood, prior)
    return is_conjugate or not prior.names


def _draw_exact(
    submodel: Submodel,
    settings: Settings,
    indices: Indices,
    normals: list[ExactNormal],
    log_evidences: list[float],
) -> SubmodelBatch:
    normal = jax.tree.map(lambda *parts: np.array(parts), *normals)
    draws = {
        k: np.empty((len(indices), *settings.shape, *v.shape[1:])) for k, v in normal.mean.items()
    }
    for row, (index, each) in enumerate(zip(indices, normals)):
        rng = np.random.default_rng([*submodel.entropy, index, 0, 1])
        for name, values in each.at(rng.standard_normal((*settings.shape, each.rank))).items():
            draws[name][row] = values
    draws = _add_unread(submodel, settings, indices, draws)
    evidence = partial(Evidence, np.array(log_evidences, float), np.zeros(len(indices)))
    return SubmodelBatch(
        indices, submodel.likelihood, "exact", draws, evidence, settings.shape, normal
    )


def _summarize(
    submodel: Submodel, sampling: Sampling, data: Data, tier: Tier, samples: Samples
) -> SubmodelBatch:
    """Return the results of one tier. The evidence and the tails are computed on first use."""
    executor, prior, likelihood = sampling.executor, submodel.read_prior, submodel.likelihood
    problem, shape, indices = (
        executor.problem,
        executor.settings.shape,
        executor.indices[samples.members],
    )

    @cache
    def compute_evidence() -> Evidence:
        forked = copy.copy(sampling)
        forked.executor = executor.fork(1)
        with use_platform_of(data.y), one_blas_thread():
            log, error = refine_evidence(forked.executor, samples, partial(forked.replicate, tier))
        return Evidence(log + problem.log_density_offset, error)

    def shuffle(draws: Params) -> Params:
        name, rng = (
            next(iter(problem.shapes)),
            np.random.default_rng([*submodel.entropy, indices[0], 0, 3]),
        )
        shape = draws[name].shape[: -len(prior.shapes[name]) or None]
        return sampling.search.symmetries[0].shuffle(draws, shape, rng)

    def restore_symmetry(positions: np.ndarray, draws: Params) -> Params:
        """Undo a lone data set's ordering, given its `draws` at the `positions`."""
        if problem.ordering is None:
            return draws
        if sampling.search.symmetries[0].is_collapsed:
            return compute_parameters(executor.fork(3), 0, positions, shuffle)
        return shuffle(draws)

    @cache
    def compute_tails(row: int) -> tuple[Params, np.ndarray]:
        with use_platform_of(data.y):
            positions, masses = cover_tails(executor.fork(2), samples, row)
            draws = compute_parameters(executor, samples.members[row], positions)
            return restore_symmetry(positions, draws), masses

    is_cheap = problem.plan.is_cheap and not (problem.plan.use_fast_math or problem.host_functions)
    is_covered = is_cheap and prior.size <= _MAX_COVERED and isinstance(likelihood, DensityMixture)
    draws = restore_symmetry(samples.run.positions, samples.draws)
    derived = prior.derive({k: v.reshape(-1, *v.shape[2:]) for k, v in draws.items()})
    derived = {k: v.reshape(len(indices), *shape, *v.shape[2:]) for k, v in derived.items()}
    # Shuffling would hide poor mixing, so the problems stay those of the ordered draws.
    changed = derived if draws is samples.draws else draws | derived
    samples.report.diagnostics.update({k: diagnose_batch(v) for k, v in changed.items()})
    draws = _add_unread(submodel, executor.settings, indices, draws) | derived
    tails = compute_tails if is_covered else None
    return SubmodelBatch(
        indices,
        likelihood,
        tier.method,
        draws,
        compute_evidence,
        shape,
        None,
        samples.report,
        tails,
    )


def _add_unread(submodel: Submodel, settings: Settings, indices: Indices, draws: Params) -> Params:
    """Add the parameters that the likelihood does not read, whose posterior is their prior."""
    prior, (chains, length) = submodel.prior, settings.shape
    if (unread := prior.subset(set(prior.names) - draws.keys())).names:
        rngs = (np.random.default_rng([*submodel.entropy, index, 0, 2]) for index in indices)
        sets = [draw_parameters(unread, rng, chains * length) for rng in rngs]
        shapes = {
            name: (len(indices), chains, length, *unread.shapes[name]) for name in unread.names
        }
        draws = draws | {
            k: np.reshape([sample[k] for sample in sets], s) for k, s in shapes.items()
        }
    return {name: np.require(draws[name], requirements="W") for name in prior.names}


def _add_host_references(
    fits: SubmodelBatch, data: Data, checkpoint_store: CheckpointStore
) -> SubmodelBatch:
    """Have black boxes raise if their results at the posterior's draws ever change."""
    if not fits.likelihood.host_functions:
        return fits
    likelihood = fits[0].with_host_references(data.all_inputs).likelihood
    for host_function in likelihood.host_functions:
        _require_replayable(host_function, checkpoint_store)

    @cache
    def compute_evidence() -> Evidence:
        for host_function in likelihood.host_functions if fits.method != "exact" else ():
            host_function.require_unchanged()
        return fits.evidence()

    return dataclasses.replace(fits, likelihood=likelihood, evidence=compute_evidence)


def _require_replayable(host_function: HostFunction, checkpoint_store: CheckpointStore) -> None:
    """Raise if a black box gives other results at the posterior's draws than in the checkpoint."""
    reference = host_function.reference
    assert reference is not None
    inputs = host_function.label, reference.draws
    stored = checkpoint_store.load_or_compute(inputs, lambda: reference.results)
    if not np.array_equal(stored, reference.results, equal_nan=True):
        host_function._replace(reference=reference._replace(results=stored)).require_unchanged()
