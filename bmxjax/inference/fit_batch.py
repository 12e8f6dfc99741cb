"""The posteriors of one combination on many data sets."""

import operator
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, PRNGKeyArray

from bmxjax._runtime.checkpoints.database import Path
from bmxjax._runtime.compilation_cache import evict_compiled_code
from bmxjax.inference.fit import (
    Method,
    accept_init,
    list_submodels,
    open_fit,
    require_nonzero_evidence,
    show_submodel,
)
from bmxjax.inference.optimization.starts import require_supported
from bmxjax.inference.options import Settings, progress_bar, seed_entropy
from bmxjax.inference.preparation import Submodel
from bmxjax.inference.submodel import fit_joined, prepare_fit
from bmxjax.inference.validation import ZeroEvidenceError
from bmxjax.likelihoods.base import collect_columns
from bmxjax.likelihoods.centering import needs_precision_correction
from bmxjax.likelihoods.correlated import is_correlated
from bmxjax.likelihoods.imported import WholeLikelihood
from bmxjax.models.combination import Combination, require_combination
from bmxjax.models.data.dataset import DataBatch
from bmxjax.models.data.validation import require_count
from bmxjax.results.batch import PosteriorBatch
from bmxjax.results.diagnostics import ConvergenceReport, Diagnostics, warn_of_members
from bmxjax.results.submodel import Evidence, SubmodelFits, SubmodelPosterior

# Past these sizes, a lone data set's fast-math kernel repays its compilation.
_MAX_JOINED_ROWS, _MAX_JOINED_PARAMETERS = 2**16, 64


def fit_batch(
    combination: Combination,
    batch: DataBatch,
    *,
    seed: int | PRNGKeyArray = 0,
    draws: int = 1000,
    chains: int = 4,
    warmup: int = 200,
    method: Method = "auto",
    init: Mapping[str, ArrayLike] | None = None,
    budget: float = 1.0,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    checkpoint: Path | None = None,
    progress: bool | None = None,
) -> PosteriorBatch:
    """Return the posterior of an `Average`, a `Fusion` or a `Mixture` on each of many data sets.

    Each gets the search, the samplers and the checks of `fit`, in compiled programs that take many
    data sets at once. One that `fit` would refuse is flagged, and spoils no other.

    Args:
        combination: The models and their priors.
        batch: The data sets, from `Data.stack`.
        seed: An integer or a JAX key. A data set's draws depend on it and on the set's index.
        draws: How many draws to keep from each chain.
        chains: How many chains to run.
        warmup: As for `fit`.
        method: As for `fit`.
        init: As for `fit`, and the same for every data set.
        budget: As for `fit`, for each data set.
        chunk_size: How many data sets a device holds at once. It changes no result.
        mesh: Devices that share out the data sets.
        checkpoint: A file that keeps the work so far. The same call resumes from it.
        progress: Whether to show a progress bar. By default one appears after a second.
    """
    if not isinstance(batch, DataBatch):
        raise TypeError(f"batch must come from Data.stack(datasets); got {type(batch).__name__}.")
    require_combination("fit_batch", combination)
    if chunk_size is not None:
        require_count("chunk_size", chunk_size, 1)
    combinations, errors = combination._for_batch(batch, partial(_validate_prior, init))
    combination = next(combination for combination in combinations if combination is not None)
    entropy, options = seed_entropy(seed), (chains, draws, warmup, method, budget)
    first = combinations.index(combination)
    datasets = [batch[first], *(data for index, data in enumerate(batch) if index != first)]
    with open_fit(
        "fit_batch", combination, datasets, entropy, options, init, mesh, checkpoint, progress
    ) as settings:
        fitting = _BatchFit(
            combinations, batch, init, entropy, settings._replace(chunk_size=chunk_size), errors
        )
        submodels = fitting.list_shared(first)
        fits = [fitting.fit_submodel(index, submodel) for index, submodel in enumerate(submodels)]
        for part in (part for fit in fits for part in fit.parts if combination.has_candidates):
            part.evidence()  # Now, so that the progress bar covers it.
    _flag_failures(combination, submodels, fits, errors, batch, settings)
    posteriors = PosteriorBatch(combination, fits, batch, entropy)
    warn_of_members(posteriors.problems, len(posteriors), "data sets", stacklevel=2)
    return posteriors


class _BatchFit:
    """One call's inputs. `errors` collects why some data sets cannot be fitted, by index."""

    def __init__(
        self,
        combinations: list[Combination | None],
        batch: DataBatch,
        init: Mapping[str, ArrayLike] | None,
        entropy: list[int],
        settings: Settings,
        errors: dict[int, str],
    ) -> None:
        self.combinations, self.batch, self.settings, self.errors = (
            combinations,
            batch,
            settings,
            errors,
        )
        self._list_submodels = partial(list_submodels, init=init, entropy=entropy)
        self._submodels: dict[int, list[Submodel]] = {}

    def list_shared(self, index: int) -> list[Submodel]:
        """Return the submodels of one data set, traced for the dtypes of the joined rows."""
        self.combination = self._get_combination(index)
        likelihoods = self.combination.likelihoods(self.batch[index], jnp.result_type(float))
        if not any(likelihood.host_functions for likelihood in likelihoods):
            self.batch = self.batch.select_columns(collect_columns(likelihoods))
        return self._list_submodels(self.combination, self.batch.aligned(index))

    def fit_submodel(self, model_index: int, shared: Submodel) -> SubmodelFits:
        """Fit together the data sets that can be, and then the others one by one."""
        evict_compiled_code()
        batch, settings = self.batch, self.settings.within(shared.entropy)
        show_submodel(shared, settings)
        pending = [index for index in range(len(batch)) if index not in self.errors]
        can_pad = {index: self._can_share(model_index, shared, index) for index in pending}
        joined = np.flatnonzero([can_pad.get(index, False) for index in range(len(batch))])
        is_joined = shared.read_prior.size <= _MAX_JOINED_PARAMETERS or shared.likelihood.is_linear
        # Plain JAX has no reverse derivative of the loop over a slice of the joined rows.
        is_joined &= not shared.likelihood.is_opaque
        is_joined &= bool(joined.size)
        fits = SubmodelFits(
            len(batch), fit_joined(shared, batch, joined, settings) if is_joined else []
        )
        pending = [index for index in pending if index not in fits]
        advance = settings.show_stage("one by one", len(pending))
        quiet = settings._replace(bar=progress_bar("", False), mesh=None)
        for index in pending:
            evict_compiled_code()
            try:
                data = batch.padded(index) if can_pad[index] else batch[index]
                submodel = shared if can_pad[index] else self._get_submodels(index)[model_index]
                fits.add(prepare_fit(submodel, data, quiet.within(index), index)())
            except ZeroEvidenceError as reason:
                fits.replacements[index] = str(reason)
            except ValueError as error:
                self.errors[index] = str(error)
            advance(1)
        return fits

    def _can_share(self, model_index: int, shared: Submodel, index: int) -> bool:
        """Return whether a data set's rows can be told apart from other rows, and from padding."""
        likelihood, data = shared.likelihood, self.batch[index]
        if likelihood.host_functions or isinstance(likelihood, WholeLikelihood):
            return False
        if is_correlated(likelihood, data) or needs_precision_correction(likelihood, data):
            return False
        # A NumPyro model's priors, and its way of observing y, may depend on the data.
        return len(data) <= _MAX_JOINED_ROWS and (
            self.combinations[index] is self.combination
            or _is_equal(self._get_submodels(index)[model_index][:2], shared[:2])
        )

    def _get_submodels(self, index: int) -> list[Submodel]:
        if index not in self._submodels:
            self._submodels[index] = self._list_submodels(
                self._get_combination(index), self.batch[index]
            )
        return self._submodels[index]

    def _get_combination(self, index: int) -> Combination:
        combination = self.combinations[index]
        assert combination is not None
        return combination


def _validate_prior(init: Mapping[str, ArrayLike] | None, combination: Combination) -> None:
    combination.prior.require_valid()
    if init:
        require_supported(combination.prior, accept_init(combination, init))


def _is_equal(first: object, second: object) -> bool:
    (leaves, structure), (others, other_structure) = map(jax.tree.flatten, (first, second))
    return operator.eq(structure, other_structure) and all(map(np.array_equal, leaves, others))


def _flag_failures(
    combination: Combination,
    submodels: list[Submodel],
    fits: list[SubmodelFits],
    errors: dict[int, str],
    batch: DataBatch,
    settings: Settings,
) -> None:
    """Replace every fit of a data set that has an error by NaN, or raise if all of them have."""
    for index in {index for fit in fits for index in fit.replacements} - errors.keys():
        try:
            require_nonzero_evidence(combination, (fit.replacements.get(index) for fit in fits))
        except ValueError as error:
            errors[index] = str(error)
    if len(errors) == len(batch):
        raise ValueError(f"No data set could be fitted. Data set {batch.labels[0]!r}: {errors[0]}")
    for submodel, submodel_fits in zip(submodels, fits):
        shapes = submodel.prior.shapes
        draws = {
            k: np.broadcast_to(np.nan, (*settings.shape, *shape)) for k, shape in shapes.items()
        }
        diagnostics = {k: Diagnostics(*[np.full(shape, np.nan)] * 4) for k, shape in shapes.items()}
        evidence = partial(Evidence, np.nan, np.nan)
        for index, reason in errors.items():
            report = ConvergenceReport(diagnostics, 0, [reason])
            submodel_fits.replacements[index] = SubmodelPosterior(
                submodel.likelihood, "failed", draws, evidence, settings.shape, None, report
            )
