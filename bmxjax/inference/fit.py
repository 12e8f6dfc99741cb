"""The posterior of a combination of models, on one data set or on each of a batch."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, PRNGKeyArray

from bmxjax._compiler.platform import use_platform_of
from bmxjax._runtime.checkpoints.database import Path
from bmxjax._runtime.checkpoints.store import open_checkpoint
from bmxjax._runtime.compilation_cache import evict_compiled_code
from bmxjax._runtime.cores import get_core_count
from bmxjax._runtime.meshes import flattened
from bmxjax._runtime.threads import Threads, one_blas_thread
from bmxjax.inference.fingerprint import describe_fit
from bmxjax.inference.options import Settings, progress_bar, require_room, seed_entropy
from bmxjax.inference.preparation import Submodel
from bmxjax.inference.submodel import prepare_fit
from bmxjax.inference.validation import ZeroEvidenceError
from bmxjax.models.combination import Combination, require_combination
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.validation import require_choice, require_count, require_number
from bmxjax.results.diagnostics import ConvergenceWarning
from bmxjax.results.posterior import Posterior
from bmxjax.results.submodel import SubmodelBatch, SubmodelPosterior

Method = Literal["auto", "nuts", "smc", "laplace", "vi"]

_SMALL_MATRIX = 1000
_MAX_CONCURRENT_ROWS = 2**16


def fit(
    combination: Combination,
    data: Data,
    *,
    seed: int | PRNGKeyArray = 0,
    draws: int = 1000,
    chains: int = 4,
    warmup: int = 200,
    method: Method = "auto",
    init: Mapping[str, ArrayLike] | None = None,
    budget: float = 1.0,
    mesh: Mesh | None = None,
    checkpoint: Path | None = None,
    progress: bool | None = None,
) -> Posterior:
    """Return the posterior of an `Average`, a `Fusion` or a `Mixture`.

    An Average is fitted model by model, and the models are weighted by their evidence. A run that
    has not converged is repeated with more care, and then gives a `ConvergenceWarning`.

    Args:
        combination: The models and their priors.
        data: The observations.
        seed: An integer or a JAX key. The same seed gives the same draws.
        draws: How many draws to keep from each chain.
        chains: How many chains to run.
        warmup: How many steps each NUTS chain takes to adapt, on the first attempt.
        method: "auto" is exact where it can be, uses Metropolis-Hastings where the posterior is
            nearly normal, and otherwise NUTS. It takes tempered SMC where there are several modes
            or no useful gradient, or NUTS fails, and importance sampling where there are many.
            It solves for parameters that enter linearly where that helps.
            "nuts" and "smc" insist on one sampler.
            "laplace" and "vi" fit a normal to each mode, and correct it by importance resampling.
        init: Values of some or all parameters, as one more start for the search for modes.
        budget: A multiple of the default limit on each model's density evaluations, which takes
            about a minute on small data. A fit that reaches the limit has not converged.
        mesh: Devices that share out the chains. To divide the rows instead, use `Data.shard`.
        checkpoint: A file that keeps the work so far. The same call resumes from it.
        progress: Whether to show a progress bar. By default one appears after a second.
    """
    require_combination("fit", combination)
    combination = combination.for_data(data)
    if mesh is not None and data.shards is not None:
        raise ValueError("data are already sharded, and use their own devices; leave out mesh=.")
    entropy, options = seed_entropy(seed), (chains, draws, warmup, method, budget)
    with open_fit(
        "fit", combination, [data], entropy, options, init, mesh, checkpoint, progress
    ) as settings:
        fits = _fit_submodels(
            combination, list_submodels(combination, data, init, entropy), data, settings
        )
    posterior = Posterior(combination, fits, data, np.random.default_rng(entropy))
    if not posterior.converged:
        warnings.warn(" ".join(posterior.problems), ConvergenceWarning, stacklevel=2)
    return posterior


@contextmanager
def open_fit(
    caller: str,
    combination: Combination,
    datasets: Sequence[Data],
    entropy: list[int],
    options: tuple[int, int, int, Method, float],
    init: Mapping[str, ArrayLike] | None,
    mesh: Mesh | None,
    checkpoint: Path | None,
    progress: bool | None,
) -> Iterator[Settings]:
    """Check the options that `fit` and `fit_batch` share, and open the checkpoint and the bar."""
    (chains, draws, warmup, method, budget), prior = options, combination.prior
    require_count("draws", draws, 4)
    require_count("chains", chains, 1)
    remedy = "Lower draws=" + (", or fit the data sets in several batches" if datasets[1:] else "")
    require_room(caller, len(datasets) * int(chains) * int(draws) * max(prior.size, 1), remedy)
    require_choice("method", method, ("auto", "nuts", "smc", "laplace", "vi"))
    require_count("warmup", warmup, 0)
    require_number("budget", budget, 0)
    mesh, start = None if mesh is None else flattened(mesh), accept_init(combination, init)
    identity = caller, entropy, *options, list(start), start
    evict_compiled_code()
    with (
        use_platform_of(datasets[0].y),
        open_checkpoint(checkpoint, lambda: describe_fit(combination, datasets, identity)) as store,
        progress_bar(caller, progress) as bar,
        one_blas_thread(prior.size <= _SMALL_MATRIX),
    ):
        yield Settings(
            int(chains), int(draws), int(warmup), method, float(budget), bar, mesh, store
        )


def accept_init(combination: Combination, init: Mapping[str, ArrayLike] | None) -> dict[str, Any]:
    return combination.prior.accept({} if init is None else init, "init", complete=False)


def list_submodels(
    combination: Combination, data: Data, init: Mapping[str, ArrayLike] | None, entropy: list[int]
) -> list[Submodel]:
    prior, start = combination.prior, accept_init(combination, init)
    likelihoods = combination.likelihoods(data, jnp.result_type(float))
    prior.require_valid()
    if not combination.has_candidates:
        return [Submodel(likelihoods[0], prior, start, [*entropy, 1])]
    # A stream that follows the model's name leaves its fit the same in any order and company.
    return [
        Submodel(
            likelihood,
            prior.subset(combination.visible(name).values()),
            start,
            [*entropy, 1, *name.encode()],
        )
        for name, likelihood in zip(combination.names, likelihoods)
    ]


def require_nonzero_evidence(combination: Combination, reasons: Iterable[Any]) -> None:
    """Raise if every submodel has prior probability 0, or a string for why it is ruled out."""
    pairs = list(zip(reasons, combination.probabilities))
    if all(isinstance(reason, str) or p == 0 for reason, p in pairs):
        text = " ".join(reason for reason, _ in pairs if isinstance(reason, str))
        raise ValueError(f"{text} No model is left: correct that row, or a model.")


def show_submodel(submodel: Submodel, settings: Settings) -> None:
    settings.bar.set_description_str(", ".join(submodel.likelihood.names)[:30], refresh=False)


def _fit_submodels(
    combination: Combination, submodels: list[Submodel], data: Data, settings: Settings
) -> list[SubmodelPosterior | str]:
    """Return the fit of each submodel, or the reason why the data rule it out."""

    def prepare(submodel: Submodel) -> Callable[[], SubmodelBatch] | str:
        evict_compiled_code()
        try:
            return prepare_fit(submodel, data, settings.within(submodel.entropy))
        except ZeroEvidenceError as reason:
            return str(reason)

    def draw(submodel: Submodel, sample: Callable[[], SubmodelBatch]) -> SubmodelPosterior:
        show_submodel(submodel, settings)
        fits = sample()
        if combination.has_candidates:
            fits.evidence()  # Now, so that the progress bar covers it.
        return fits[0]

    # Unless the data are large this is mostly compilation, which the cores can share.
    is_threaded = (
        data.shards is None and settings.mesh is None and len(data) <= _MAX_CONCURRENT_ROWS
    )
    is_threaded &= len(submodels) > 1 and not any(s.likelihood.host_functions for s in submodels)
    with Threads(get_core_count()) as pool:
        prepared = list((pool.map if is_threaded else map)(prepare, submodels))
    require_nonzero_evidence(combination, prepared)
    return [
        outcome if isinstance(outcome, str) else draw(s, outcome)
        for s, outcome in zip(submodels, prepared)
    ]
