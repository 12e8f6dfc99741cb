"""Right answers from NumPy and SciPy alone."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp


class Quadrature(NamedTuple):
    log_evidence: float
    mean: np.ndarray
    sd: np.ndarray


def integrate(log_density, *ranges, points=20001):
    """Integrate a broadcasting log density by the midpoint rule, on a box."""
    widths = [(high - low) / points for low, high in ranges]
    axes = [low + width * (np.arange(points) + 0.5) for (low, _), width in zip(ranges, widths)]
    grid = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(len(ranges), -1)
    values = log_density(*grid[:, :, None])
    weights = np.exp(values - logsumexp(values))
    mean = grid @ weights
    sd = np.sqrt((grid - mean[:, None]) ** 2 @ weights)
    return Quadrature(logsumexp(values) + np.log(widths).sum(), mean, sd)


def linear_posterior(design, y, variance, prior_mean, prior_covariance):
    """Return the mean, covariance and log evidence of a conjugate regression."""
    marginal = design @ prior_covariance @ design.T + np.diag(np.broadcast_to(variance, len(y)))
    residual = y - design @ prior_mean
    gain = np.linalg.solve(marginal, design @ prior_covariance).T
    quadratic = residual @ np.linalg.solve(marginal, residual)
    log_evidence = -0.5 * (quadratic + np.linalg.slogdet(2 * np.pi * marginal)[1])
    return (
        prior_mean + gain @ residual,
        prior_covariance - gain @ design @ prior_covariance,
        log_evidence,
    )


def assert_matches(posterior, names, answer, evidence=True):
    """Means lie within 4 reported errors, sds within 8%, and the log evidence within 0.03."""
    summary = posterior.summary().loc[names]
    assert posterior.converged
    np.testing.assert_array_less(np.abs(summary["mean"] - answer.mean), 4 * summary["mcse"])
    np.testing.assert_allclose(summary["sd"], answer.sd, rtol=0.08)
    if evidence:
        assert abs(posterior.log_evidence - answer.log_evidence) < 0.03
