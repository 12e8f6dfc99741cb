"""Posteriors that need no sampler: no parameters, or linear models with normal priors."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from bmxjax._runtime.backends import take
from bmxjax._runtime.meshes import replicate
from bmxjax._runtime.row_layouts import DenseRows, RowSlice
from bmxjax.inference.engine.executor import map_datasets
from bmxjax.inference.engine.prior_draws import draw_trial_parameters
from bmxjax.inference.options import Settings
from bmxjax.inference.validation import ZeroEvidenceError, check, describe, screen_batch
from bmxjax.kernels.regression import Regression, regress
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.centering import needs_precision_correction, precise_total
from bmxjax.likelihoods.correlated import Joint, is_correlated
from bmxjax.likelihoods.normal import NormalLikelihood
from bmxjax.models.data.dataset import Data, DataBatch
from bmxjax.models.priors.distributions import is_normal, normal_form
from bmxjax.models.priors.prior import Params, Prior, anonymize_keys
from bmxjax.results.submodel import ExactNormal

_MAX_ROUNDING = 0.01
_ROW_BLOCK = 64


def is_conjugate(likelihood: Likelihood, prior: Prior) -> bool:
    """Return whether the posterior is normal."""
    return likelihood.is_linear and all(map(is_normal, prior.distributions))


def solve(likelihood: Likelihood, prior: Prior, data: Data) -> tuple[ExactNormal, float]:
    """Return the posterior of every parameter with a normal prior, and the log evidence."""
    normal = normal_part(prior)
    validation_report = check(likelihood, data, [_get_means(likelihood, normal)])
    log_evidence = validation_report.log_likelihoods[0]
    if likelihood.parameters:
        normal, log_evidence = _condition(likelihood, normal, data)
    elif is_correlated(likelihood, data):
        log_evidence = float(_joint(Joint.of(likelihood, data), validation_report.draws[0]))
    elif needs_precision_correction(likelihood, data, log_evidence):
        log_evidence = precise_total(likelihood, validation_report.draws[0], data)
    if log_evidence == -math.inf and not validation_report.occurs("mean"):
        raise ZeroEvidenceError(f"The data have probability 0 under {describe(likelihood)}.")
    if not math.isfinite(log_evidence):
        raise validation_report.explain_failure()
    return normal, log_evidence


def solve_batch(
    likelihood: Likelihood,
    prior: Prior,
    batch: DataBatch,
    indices: Int[np.ndarray, " sets"],
    settings: Settings,
) -> tuple[Int[np.ndarray, " solved"], list[ExactNormal], list[float]]:
    """Return those of the `indices` that give no trouble, and what `solve` would for each."""
    normal = normal_part(prior)
    is_valid, log_likelihoods = screen_batch(likelihood, batch, [_get_means(likelihood, normal)])
    indices = indices[is_valid[indices]]
    if not (likelihood.parameters and indices.size):
        indices = indices[np.isfinite(log_likelihoods[indices])]
        return indices, [normal] * len(indices), log_likelihoods[indices].tolist()
    shared = replicate((*_anonymize(likelihood, normal), batch.joined), settings.mesh)
    rows = RowSlice(batch.row_slices.start[indices], batch.row_slices.n[indices], _ROW_BLOCK)
    numbers = (_ROW_BLOCK + normal.rank) * (normal.rank + 1) * likelihood.row_width
    stacked = map_datasets(
        "solving", _regress_slice, shared, rows, settings, batch.row_slices.n, numbers
    )
    regressions = [take(stacked, row) for row in range(len(indices))]
    kept = [
        i
        for i, regression in enumerate(regressions)
        if np.isfinite(regression.log_evidence) and is_resolved(regression)
    ]
    return (
        indices[kept],
        [updated(normal, regressions[i]) for i in kept],
        stacked.log_evidence[kept].tolist(),
    )


def _regress_slice(
    shared: tuple[NormalLikelihood, ExactNormal, Data], rows: RowSlice
) -> Regression:
    first = regression_on(*shared, row_slice=rows)
    return regression_on(*shared, first.mean, rows) if needs_second_pass(first) else first


def _get_means(likelihood: Likelihood, prior: ExactNormal) -> Params:
    read = likelihood.parameters
    return {name: mean for name, mean in prior.mean.items() if name in read}


def _anonymize(likelihood: Likelihood, prior: ExactNormal) -> tuple[Likelihood, ExactNormal]:
    names = list(prior.mean)
    return likelihood.anonymous(names), ExactNormal(
        *(anonymize_keys(part, names) for part in prior)
    )


def normal_part(prior: Prior) -> ExactNormal:
    """Return the joint prior of the parameters whose own priors are normal."""
    normal = _as_exact_normal(prior.subset(name for name, d in prior.items() if is_normal(d)))
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(normal)):
        draw_trial_parameters(prior)  # Raises, with the parameter's name.
    return normal


def _as_exact_normal(prior: Prior) -> ExactNormal:
    """Return a prior whose parameters are all normal as one joint normal."""
    mean, directions, start = {}, {}, 0
    for name, distribution in prior.items():
        form, shape = normal_form(distribution), distribution.shape()
        rows = np.zeros((prior.size, math.prod(shape)))
        rows[start : start + len(form[0])] = form[1].T
        start += len(form[0])
        mean[name], directions[name] = form[0].reshape(shape), rows.reshape(-1, *shape)
    return ExactNormal(mean, directions)


def _condition(likelihood: Likelihood, prior: ExactNormal, data: Data) -> tuple[ExactNormal, float]:
    """Return the posterior and the log evidence, from one pass over the data."""
    from_guess = partial(_regress, *_anonymize(likelihood, prior), data)
    regression = jax.device_get(from_guess(np.zeros(prior.rank)))
    if needs_second_pass(regression) and math.isfinite(regression.log_evidence):
        regression = jax.device_get(from_guess(regression.mean))
    log_evidence = float(regression.log_evidence)
    if math.isfinite(log_evidence) and needs_precision_correction(likelihood, data, log_evidence):
        # Bayes's rule at the mean needs one sum over the rows, which the host can make precise.
        mean, log_volume = regression.mean.astype(float), np.log(abs(np.diag(regression.scale)))
        log_evidence = precise_total(likelihood, prior.at(mean), data) - mean @ mean / 2
        log_evidence += log_volume.sum(dtype=float)
    if not is_resolved(regression):
        raise ValueError(
            f"Some coefficients of {describe(likelihood)} are collinear, and their priors are so "
            "wide that rounding would decide the posterior. Narrow the priors, or drop a term."
        )
    return updated(prior, regression), float(log_evidence)


def needs_second_pass(regression: Regression) -> bool:
    """In float32, large residuals at the prior's mean blur the small ones, however few the rows."""
    return regression.mean.dtype != np.float64


def is_resolved(regression: Regression) -> bool:
    return not regression.condition * np.finfo(regression.mean.dtype).eps > _MAX_ROUNDING


def updated(prior: ExactNormal, regression: Regression) -> ExactNormal:
    """Return the posterior of the parameters, given that of their standard coefficients."""
    moved = prior.at(np.asarray(regression.mean, float))
    directions = {
        name: np.tensordot(regression.scale.T, d, 1) for name, d in prior.directions.items()
    }
    return ExactNormal(moved, directions)


def regression_on(
    likelihood: NormalLikelihood,
    prior: ExactNormal,
    data: Data,
    guess: Float[Array, " d"] | None = None,
    row_slice: RowSlice | None = None,
) -> Regression:
    """Condition the prior's standard coefficients on the data, or on one slice of them."""

    def at(coefficients: Float[Array, " d"]) -> Params:
        return {
            name: mean + jnp.tensordot(coefficients, prior.directions[name], 1, precision="highest")
            for name, mean in prior.mean.items()
        }

    if not is_correlated(likelihood, data):
        return regress(
            lambda c, row: likelihood.residual(at(c), data.complete(row)),
            data.rows,
            row_slice or data.row_layout,
            prior.rank,
            guess=guess,
        )

    joint, origin = Joint.of(likelihood, data), jnp.zeros(prior.rank) if guess is None else guess

    def residuals(coefficients: Float[Array, " d"]) -> Float[Array, " size"]:
        return joint.marginals(at(coefficients))[0]

    def innovation(
        coefficients: Float[Array, " d"], row: tuple[Float[Array, " d+1"], Array]
    ) -> tuple[Array, Array]:
        """What the values before it leave unexplained of one value, and the variance of that."""
        terms, sd = row
        return sd * (jnp.sum(terms[:-1] * (coefficients - origin)) + terms[-1]), sd**2

    factor = jnp.linalg.cholesky(joint.covariance(prior.mean))
    table = jnp.column_stack([jax.jacfwd(residuals)(origin), residuals(origin)])
    rows = solve_triangular(factor, table, lower=True), jnp.diag(factor)
    return regress(innovation, rows, DenseRows(data.y.size), prior.rank, guess=guess)


_joint, _regress = jax.jit(Joint.__call__), jax.jit(regression_on)
