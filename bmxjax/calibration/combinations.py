"""Simulation-based calibration (Talts et al. 2018) of the fits of a combination."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bmxjax.calibration.checks import thinning
from bmxjax.calibration.result import LOG_LIKELIHOOD, Calibration, Record, require_plan
from bmxjax.calibration.simulation import Simulations, simulate
from bmxjax.inference import fit as fitting
from bmxjax.inference.fit_batch import fit_batch
from bmxjax.inference.options import progress_bar, seed_entropy
from bmxjax.likelihoods import totals
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.black_box import outputs
from bmxjax.models.combination import Combination, require_combination
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.validation import listing, require_count
from bmxjax.models.priors.prior import Params
from bmxjax.results.diagnostics import ConvergenceWarning
from bmxjax.results.posterior import Posterior
from bmxjax.results.submodel import Evidence, SubmodelPosterior

Outcome = Posterior | str  # A fit, or why the data set was refused.
# A batch's draws are all held at once.
_BATCH = 256


def calibrate(
    combination: Combination,
    x: Any,
    *,
    sigma: Any = None,
    covariance: Any = None,
    simulations: int = 200,
    fit: Callable[..., Any] | None = None,
    repeats: int = 50,
    exact_evidence: Callable[[Data], Any] | None = None,
    false_alarm: float = 0.01,
    seed: int | PRNGKeyArray = 0,
    progress: bool | None = None,
    **options: Any,
) -> Calibration:
    """Fit data sets that were drawn from the prior, and test the fits against the truth.

    Args:
        combination: The models and their priors.
        x: The inputs, or a `Data` whose inputs and errors to use. Its y plays no part.
        sigma: As for `Data`.
        covariance: As for `Data`.
        simulations: How many data sets.
        fit: In place of `fit`: `fit_batch`, or a function (combination, data, seed=) that gives a
            Posterior.
        repeats: How many of the data sets to fit again, to test the errors of the evidence.
        exact_evidence: In place of that, a function from a `Data` to its log evidence; for an
            Average, to a dict of it by model.
        false_alarm: The family-wise type I error rate.
        seed: An integer or a JAX key.
        progress: Whether to show a progress bar. By default one appears after a second.
        options: Any others go to `fit`, such as method="nuts".
    """
    require_combination("calibrate", combination)
    require_plan(simulations, false_alarm)
    require_count("repeats", repeats, 0)
    fit = fitting.fit if fit is None else fit
    if not callable(fit) or not (exact_evidence is None or callable(exact_evidence)):
        raise TypeError(
            "fit and exact_evidence must be functions. To name a sampler, use method='nuts'."
        )
    drawn = simulate(
        combination, x, sigma=sigma, covariance=covariance, draws=simulations, seed=seed
    )
    record, datasets = Record(np.random.default_rng([*seed_entropy(seed), 4])), list(drawn)
    fits = partial(_fits, fit, combination, options)
    again = fits(datasets[: 0 if exact_evidence else repeats], *record.rng.spawn(1))
    with progress_bar("calibrate", progress) as bar, warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # The result counts them.
        bar.total = len(drawn)
        for index, outcome in enumerate(fits(datasets, *record.rng.spawn(1))):
            second = next(again, None)
            if isinstance(outcome, str):
                record.refused[index] = outcome
            else:
                _record_fit(record, combination, outcome, drawn, index)
                if exact_evidence is not None:
                    exact = _exact(combination, exact_evidence(datasets[index]))
                    _record_evidence(record, outcome, exact)
                elif isinstance(second, Posterior):
                    _record_evidence(record, outcome, _evidences(second))
            bar.update()
    return Calibration(record, false_alarm)


def _fits(
    fit: Callable[..., Any],
    combination: Combination,
    options: dict[str, Any],
    datasets: Sequence[Data],
    rng: np.random.Generator,
) -> Iterator[Outcome]:
    """Yield each data set's outcome. Whether one is refused rests on y alone, so it biases none."""
    options = options | ({"progress": False} if fit in (fitting.fit, fit_batch) else {})
    if fit is fit_batch:
        for start in range(0, len(datasets), _BATCH):
            batch, seed = Data.stack(datasets[start : start + _BATCH]), int(rng.integers(2**63))
            for member in fit(combination, batch, seed=seed, **options):
                yield " ".join(member.problems) if member.failed else member
        return
    for data in datasets:
        try:
            posterior = fit(combination, data, seed=int(rng.integers(2**63)), **options)
        except ValueError as error:
            yield str(error)
            continue
        if not isinstance(posterior, Posterior):
            raise TypeError(f"fit must return a Posterior; got {type(posterior).__name__}.")
        yield posterior


def _record_fit(
    record: Record, combination: Combination, posterior: Posterior, drawn: Simulations, index: int
) -> None:
    components, true = posterior.weighted_components, drawn.model_index[index]
    record.converged.append(posterior.converged)
    record.methods.update(component.method for component, _ in components.values())
    if combination.has_candidates and len(combination.names) > 1:
        for model_index, name in enumerate(combination.names):
            record.forecasts[name].append(
                (components.get(model_index, (None, 0.0))[1], model_index == true)
            )
    if true not in components:
        return
    # Given the true model, its parameters are a draw from that model's own posterior.
    component = components[true][0]
    kept, draws = thinning(component.shape, record.rng), component.flat_draws
    values = {
        name: np.concatenate([truths[[index]], draws[name][kept]])
        for name, truths in drawn.params.items()
        if name in draws
    }
    for name, value in values.items():
        record.add_ranks(name, value)
    if read := {name: values[name] for name in component.likelihood.parameters}:
        likelihood, data = component.likelihood, drawn[index]
        read |= outputs(likelihood.host_functions, read, data.x, 1 + len(kept))
        data = data.select_columns(likelihood.columns)
        record.add_ranks(LOG_LIKELIHOOD, np.asarray(_log_likelihoods(likelihood, read, data)))


@jax.jit
def _log_likelihoods(likelihood: Likelihood, draws: Params, data: Data) -> Float[Array, " draws"]:
    return jax.lax.map(lambda params: totals.total(likelihood, params, data)(params), draws)


def _trusted(posterior: Posterior) -> dict[int, SubmodelPosterior]:
    """Return the components that report convergence, since only their errors are guaranteed."""
    return {k: each for k, (each, _) in posterior.weighted_components.items() if not each.problems}


def _evidences(posterior: Posterior) -> dict[int, Evidence]:
    return {index: component.evidence() for index, component in _trusted(posterior).items()}


def _exact(combination: Combination, answer: Any) -> dict[int, Evidence]:
    names, by_model = combination.names, isinstance(answer, Mapping)
    if by_model != combination.has_candidates or (by_model and not set(answer) <= set(names)):
        requested = (
            f"a dict by some of {listing(names)}" if combination.has_candidates else "one number"
        )
        raise TypeError(f"exact_evidence must return {requested}; got {answer!r}.")
    by_index = {names.index(name): log for name, log in answer.items()} if by_model else {0: answer}
    return {index: Evidence(float(log), 0.0) for index, log in by_index.items()}


def _record_evidence(record: Record, posterior: Posterior, others: dict[int, Evidence]) -> None:
    for index, component in _trusted(posterior).items():
        if index not in others:
            continue
        evidence, other = component.evidence(), others[index]
        scores, miss = record.evidence_scores, other.log - evidence.log
        name, error = (
            " + ".join(component.likelihood.names),
            math.hypot(evidence.error, other.error),
        )
        if 0 < error < math.inf:
            scores[name].append(miss / error)
        elif error == 0 and not math.isclose(evidence.log, other.log, rel_tol=1e-4, abs_tol=1e-4):
            scores[name].append(math.copysign(math.inf, miss))
