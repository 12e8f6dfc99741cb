"""The checks keep their false-alarm rates, and see the faults that they are for."""

import itertools

import numpy as np
import pytest
from numpyro import distributions as dist
from scipy import stats

import bmxjax as bmx
from bmxjax.calibration import checks
from bmxjax.calibration.regressions import RegressionPrior


def of_ranks(rng, shift=0.0, scale=1.0):
    """Half of the values are exactly 0, as in a spike and slab."""
    values = rng.normal(size=(20, 300)) * (rng.random((20, 300)) < 0.5)
    return checks.check_ranks(checks.rank(shift + scale * values[0], values[1:], rng), 19, rng)


def of_chains(rng):
    """The chains have an ESS of 100 each, the least that counts as converged."""
    chains = rng.normal(size=(2, 500, 100))
    for step in range(1, 500):
        chains[:, step] = 2 / 3 * chains[:, step - 1] + 5**0.5 / 3 * chains[:, step]
    kept = chains.reshape(1000, -1)[checks.thinning((2, 500), rng)]
    return checks.check_ranks(checks.rank(rng.normal(size=100), kept, rng), len(kept), rng)


def of_probabilities(rng, shift=0.0, scale=1.0):
    log_odds = rng.normal(0, 2, 300)
    happened = rng.logistic(size=300) < log_odds
    return checks.check_probabilities(stats.logistic.cdf(shift + scale * log_odds), happened)


def of_errors(rng, scale=1.4, outlier=0.0):
    return checks.check_errors(np.append(rng.normal(0, scale, 300), outlier))


@pytest.mark.parametrize("check", [of_ranks, of_chains, of_probabilities, of_errors])
@pytest.mark.slow_after(1)
def test_false_alarms_are_as_rare_as_promised(check):
    rng = np.random.default_rng(0)
    alarms = sum(check(rng).p_value <= 0.1 for _ in range(200))
    assert alarms <= stats.binom.ppf(0.999, 200, 0.1)


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (of_ranks, {"shift": 0.3}),
        (of_ranks, {"scale": 4.0}),
        (of_ranks, {"scale": 0.2}),
        (of_probabilities, {"shift": 1.0}),
        (of_probabilities, {"scale": 3.0}),
        (of_probabilities, {"scale": 0.2}),
        (of_errors, {"scale": 2.0}),
        (of_errors, {"scale": 0.3}),
        (of_errors, {"scale": 1.0, "outlier": 10.0}),
        (of_errors, {"outlier": np.inf}),
    ],
)
def test_faults_are_found(check, fault):
    assert check(np.random.default_rng(0), **fault).p_value < 1e-3


def test_one_impossible_event_fails():
    assert checks.check_probabilities(np.array([0.5, 0.0]), np.array([True, True])).p_value == 0


def test_models_are_drawn_from_a_truncated_prior():
    rng, chances = np.random.default_rng(0), np.array([0.2, 0.5, 0.7])
    models = bmx.model_priors.Bernoulli(chances, max_size=2)
    X, slab = rng.normal(size=(8, 3)), bmx.slabs.GPrior()
    prior = RegressionPrior(X, list("abc"), "gaussian", slab, models, 1, 1.0)
    codes = [(prior.draw(rng)[0]["beta"] != 0) @ [4, 2, 1] for _ in range(2000)]
    masses = np.where([*itertools.product([0, 1], repeat=3)], chances, 1 - chances).prod(1)[:-1]
    assert stats.chisquare(np.bincount(codes), 2000 * masses / masses.sum()).pvalue > 1e-3


def test_a_flat_prior_on_the_noise_gives_the_textbook_posterior():
    rng = np.random.default_rng(0)
    X, always = rng.normal(size=(8, 2)), bmx.model_priors.Bernoulli(1.0)
    prior = RegressionPrior(X, list("ab"), "gaussian", dist.Laplace(), always, 1, 3.0)
    truths, responses = zip(*(prior.draw(rng) for _ in range(500)))
    squares = np.linalg.lstsq(np.c_[np.ones(8), X], np.transpose(responses))[1]
    np.testing.assert_allclose(squares, 5 * 3.0**2)
    pivots = squares / np.square([truth["sigma"] for truth in truths])
    assert stats.kstest(pivots, stats.chi2(5).cdf).pvalue > 1e-3
