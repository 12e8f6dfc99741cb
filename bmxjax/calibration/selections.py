"""Simulation-based calibration of `select`."""

import warnings
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray
from numpyro import distributions as dist

from bmxjax.calibration.checks import thinning
from bmxjax.calibration.regressions import RegressionPrior, Values
from bmxjax.calibration.result import LOG_LIKELIHOOD, Calibration, Record, require_plan
from bmxjax.inference.options import progress_bar, seed_entropy
from bmxjax.models.data.labels import get_column_labels
from bmxjax.models.data.tables import read_array
from bmxjax.models.data.validation import (
    as_numbers,
    not_finite,
    refuse,
    require_choice,
    require_number,
)
from bmxjax.results.diagnostics import ConvergenceWarning
from bmxjax.selection import model_priors, slabs
from bmxjax.selection.families import FAMILIES
from bmxjax.selection.results.selection import Selection
from bmxjax.selection.select import select

_OPTIONS = "method", "tolerance", "max_sweeps", "chains", "draws"


def calibrate_selection(
    X: Any,
    *,
    family: str = "gaussian",
    slab: slabs.Slab | dist.Distribution | None = None,
    model_prior: model_priors.ModelPrior | None = None,
    trials: Any = None,
    residual_sd: float = 1.0,
    simulations: int = 200,
    false_alarm: float = 0.01,
    seed: int | PRNGKeyArray = 0,
    progress: bool | None = None,
    **options: Any,
) -> Calibration:
    """Run `select` on responses that were drawn from its priors, and test it against the truth.

    Args:
        X: A matrix or a data frame of numbers. Each column is a term.
        family: This, `slab`, `model_prior` and `trials` are as for `select`.
        residual_sd: The scale of a Gaussian y, which its flat prior leaves open: the sd of its
            residuals on all the columns. It matters only if the slab is a NumPyro distribution.
        simulations: This, `false_alarm`, `seed` and `progress` are as for `calibrate`.
        options: `select`'s method, tolerance, max_sweeps, chains and draws.
    """
    require_plan(simulations, false_alarm)
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(
            f"calibrate_selection does not take {unknown[0]}=; it passes on {_OPTIONS}."
        )
    prior = _prior(X, family, slab, model_priors.or_default(model_prior), trials, residual_sd)
    options |= {"family": family, "slab": prior.slab, "model_prior": model_prior, "trials": trials}
    record = Record(np.random.default_rng([*seed_entropy(seed), 4]))
    with progress_bar("calibrate", progress) as bar, warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # The result counts them.
        bar.total = simulations
        # A stream for each data set keeps the responses the same whatever the sampler does.
        for index, rng in enumerate(record.rng.spawn(simulations)):
            truth, y = prior.draw(rng)
            try:
                selection = select(X, y, seed=int(rng.integers(2**63)), progress=False, **options)
            except ValueError as error:  # Such as a constant y. Y alone decides, which biases none.
                record.refused[index] = str(error)
            else:
                assert isinstance(selection, Selection)
                _record_selection(record, prior, selection, truth, y)
            bar.update()
    return Calibration(record, false_alarm)


def _prior(
    X: Any,
    family: str,
    slab: Any,
    model_prior: model_priors.ModelPrior,
    trials: Any,
    residual_sd: float,
) -> RegressionPrior:
    require_choice("family", family, tuple(FAMILIES))
    require_number("residual_sd", residual_sd, above=0)
    slab = slabs.or_default(slab, family)
    if not isinstance(slab, slabs.GPrior | slabs.MixtureOverG | slabs.Normal | dist.Distribution):
        raise TypeError(
            f"slab is {slab!r}, which is no prior to draw from. Use a g-prior or a mixture of "
            "them, slabs.Normal(scale), or a NumPyro distribution."
        )
    if isinstance(X, str) or np.ndim(X) != 2:
        raise TypeError("X must be a matrix or data frame of numbers, with a column for each term.")
    matrix = np.array(read_array(X, "X"), float)
    refuse(not_finite, matrix, "X", "it must be finite. Drop such rows")
    (n, p), centred = matrix.shape, matrix - matrix.mean(axis=0)
    if len(constant := np.flatnonzero(np.ptp(matrix, axis=0) == 0)):
        raise ValueError(f"Column {constant[0]} of X is constant; drop it.")
    is_regular = n > p + 1 and np.linalg.matrix_rank(centred / centred.std(axis=0)) == p
    if family == "gaussian" and not isinstance(slab, slabs.Normal) and not is_regular:
        raise ValueError(
            f"X has shape {matrix.shape}. To be drawn from, this slab needs independent columns, "
            "and two more rows than columns. Drop columns, or use slabs.Normal(scale)."
        )
    counts = np.asarray(as_numbers(1 if trials is None else trials, "trials"), float)
    if counts.shape not in ((), (n,)):
        raise ValueError(f"trials has shape {counts.shape}; it must be a number or of length {n}.")
    terms: list[Any] = list(get_column_labels(X) or (f"x{index}" for index in range(p)))
    return RegressionPrior(matrix, terms, family, slab, model_prior, counts, float(residual_sd))


def _record_selection(
    record: Record, prior: RegressionPrior, selection: Selection, truth: Values, y: np.ndarray
) -> None:
    record.converged.append(selection.converged)
    record.methods[selection.method] += 1
    kept = thinning(selection.draws["intercept"].shape, record.rng)
    values = {
        name: np.concatenate([[truth[name]], draws.reshape(-1, *draws.shape[2:])[kept]])
        for name, draws in selection.draws.items()
    }
    for index, (term, chance) in enumerate(selection.inclusion_probabilities.items()):
        record.forecasts[str(term)].append((chance, truth["beta"][index] != 0))
        record.add_ranks(f"beta[{term}]", values["beta"][:, index])
    for name in [name for name in values if name != "beta"]:
        record.add_ranks(name, values[name])
    record.add_ranks(LOG_LIKELIHOOD, prior.log_likelihoods(values, y))
