"""Spike-and-slab regression."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import numpy as np
from jaxtyping import PRNGKeyArray
from numpyro import distributions as dist

from bmxjax._runtime.checkpoints.database import Path
from bmxjax._runtime.checkpoints.store import open_checkpoint
from bmxjax._runtime.compilation_cache import evict_compiled_code
from bmxjax.inference.options import require_room, seed_entropy
from bmxjax.models.data.validation import require_choice, require_count, require_number
from bmxjax.selection import model_priors, slabs
from bmxjax.selection.families import FAMILIES
from bmxjax.selection.fingerprint import identity
from bmxjax.selection.gibbs.chains import Settings
from bmxjax.selection.regression import Regression
from bmxjax.selection.results.selection import Selection
from bmxjax.selection.results.selections import Selections
from bmxjax.selection.space import Space


def select(
    X: Any,
    y: Any = None,
    *,
    data: Any = None,
    family: Literal[
        "gaussian", "bernoulli", "binomial", "poisson", "negative_binomial"
    ] = "gaussian",
    slab: slabs.Slab | dist.Distribution | None = None,
    model_prior: model_priors.ModelPrior | None = None,
    always: Iterable[Any] | str | None = None,
    weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    method: Literal["auto", "enumerate", "gibbs"] = "auto",
    tolerance: float = 0.005,
    max_sweeps: int = 10_000,
    chains: int = 32,
    draws: int = 128,
    seed: int | PRNGKeyArray = 0,
    checkpoint: Path | None = None,
    progress: bool | None = None,
) -> Selection | Selections:
    """Average over the regressions of y on every subset of the terms. Each has an intercept.

    Args:
        X: An array, a data frame, a formula such as "y ~ a + C(b)", or `SufficientStatistics`.
        y: The response, or the name of its column in X. A formula names its own. Several
            responses, as a matrix, a data frame or a list of names, give `Selections`.
        data: The data frame of a formula.
        family: The distribution of y. The links are the identity, the logit and the log.
        slab: The prior of included coefficients: one of `bmxjax.slabs`, or a NumPyro distribution.
            By default `ZellnerSiow()` for the Gaussian family, and `Normal(1)` for the others.
        model_prior: One of `bmxjax.model_priors`; by default `BetaBinomial(1, 1)`.
        always: Terms that every model has. They do not count in the model prior.
        weights: For the Gaussian family, relative precisions; for the others, repeats of a row.
        offset: A known part of the linear predictor, such as the log of an exposure.
        trials: For the binomial family. This and the last two may be names of columns.
        method: "auto" enumerates where that is possible and quick, and otherwise samples.
        tolerance: A sampler stops when every inclusion probability's error is below this.
        max_sweeps: Each chain's budget. Reaching it first gives a `ConvergenceWarning`.
        chains: How many chains to run. The errors come from their differences.
        draws: How many draws to give for each chain.
        seed: An integer or a JAX key. The same seed gives the same result.
        checkpoint: A file that keeps the work so far. The same call resumes from it.
        progress: Whether to show a progress bar. By default one appears after a second.
    """
    # These need pandas, which is slow to import.
    from bmxjax.selection.design.reading import contents, is_many, read, read_many
    from bmxjax.selection.design.response import Extras

    evict_compiled_code()
    require_choice("family", family, tuple(FAMILIES))
    require_choice("method", method, ("auto", "enumerate", "gibbs"))
    require_number("tolerance", tolerance, above=0)
    for label, count, least in [
        ("max_sweeps", max_sweeps, 1),
        ("chains", chains, 4),
        ("draws", draws, 4),
    ]:
        require_count(label, count, least)
    model_prior = model_priors.or_default(model_prior)
    slab = slabs.or_default(slab, family)
    entropy, extras = seed_entropy(seed), Extras(weights, offset, trials)
    settings = Settings(int(chains), int(draws), float(tolerance), int(max_sweeps), progress)

    if is_many(X, y, data):
        setting, responses = read_many(X, y, family, extras)
        space = Space.of(setting.predictors.terms, model_prior, always)
        solve: Any = partial(Selections, setting, responses, slab, entropy=entropy)
    else:
        regression = Regression(read(X, y, data, family, extras), slab)
        space = Space.of(regression.table.terms, model_prior, always)
        solve = partial(Selection, regression, rng=np.random.default_rng(entropy))
    numbers = settings.chains * settings.draws * len(space.terms.columns)
    require_room("select", numbers, "Lower draws= or chains=")

    options = family, method, entropy, settings._replace(progress=None)
    with open_checkpoint(
        checkpoint, lambda: identity(contents(X, y, data, family, extras), slab, space, options)
    ) as checkpoint_store:
        return solve(space, method, settings._replace(checkpoint_store=checkpoint_store))
