import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from regressions import UNIFORM, brute_force, simulate
from scipy import optimize, stats

import bmxjax as bmx
from bmxjax import model_priors, slabs

X, Y = simulate(n=25, p=4)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(y=Y)


@pytest.fixture(scope="module")
def selection():
    return bmx.select(FRAME, "y", slab=slabs.GPrior(), model_prior=UNIFORM)


def student(mean, variance):
    """With a fixed g, every marginal in one model is a t with n - 1 degrees of freedom."""
    return stats.t(24, mean, np.sqrt(variance * 22 / 24))


def one_model(z):
    return brute_force(X, Y, slabs.GPrior(), lambda other: 0 if all(other == z) else -np.inf)


def test_intervals_in_one_model_are_students(selection):
    given, answer = selection.given(["a", "c"]), one_model([True, False, True, False])
    table = given.summary(0.9)
    for index, name in [(0, "a"), (2, "c")]:
        expected = student(answer.mean[index], answer.covariance[index, index]).interval(0.9)
        assert_allclose(table.loc[name, ["low", "high"]], expected, atol=1e-4)
    assert not table.loc[["b", "d"]].to_numpy().any()
    mean, variance = answer.predict(np.vstack([X[:2], np.zeros(4)]))
    expected = student(mean[:2], variance[:2] + answer.noise).interval(0.9)
    assert_allclose(given.predict(FRAME[:2], kind="observed").interval(0.9), expected, atol=1e-4)
    expected = student(mean[2], variance[2]).interval(0.9)
    assert_allclose(table.loc["(Intercept)", ["low", "high"]], expected, atol=1e-4)
    sigma = table.loc["(sigma)"]
    assert sigma["mean"] ** 2 + sigma["sd"] ** 2 == pytest.approx(answer.noise, rel=1e-3)


def test_the_cdf_and_the_interval_have_the_point_mass(selection):
    answer = brute_force(X, Y, slabs.GPrior())
    parts = [(p, one_model(z)) for p, z in zip(answer.probabilities, answer.models) if z[1]]

    def cdf(value):
        slab = sum(p * student(m.mean[1], m.covariance[1, 1]).cdf(value) for p, m in parts)
        return slab + (1 - answer.inclusion[1]) * (value >= 0)

    values = np.array([-np.inf, -0.3, -1e-9, 0, 0.2, 0.7, np.inf])
    assert_allclose(selection.posterior_cdf("b", values), cdf(values), atol=3e-4)
    high = optimize.brentq(lambda value: cdf(value) - 0.975, 0, 9)
    assert selection.summary().loc["b", "high"] == pytest.approx(high, abs=1e-3)
    assert cdf(-1e-9) < 0.25 < cdf(0)
    assert selection.summary(0.5).loc["b", "low"] == 0


@pytest.mark.slow
def test_draws_under_a_mixture_over_g_have_the_exact_moments():
    selection = bmx.select(X[:12] + 5, Y[:12], slab=slabs.HyperG(), draws=2000)
    draws, table = selection.draws, selection.summary()
    assert draws["beta"].shape == (32, 2000, 4)
    values = np.column_stack([draws["beta"].reshape(-1, 4), draws["intercept"].ravel()])
    assert_allclose((values.mean(axis=0) - table["mean"][:5]) / table["sd"][:5], 0, atol=0.015)
    assert_allclose(values.std(axis=0), table["sd"][:5], rtol=0.02)
    inclusion = selection.expect(lambda p: p["beta"] != 0)
    assert_allclose(inclusion, selection.inclusion_probabilities, atol=1e-3)


def test_best_and_median_models(selection):
    answer = brute_force(X, Y, slabs.GPrior())
    best = answer.models[answer.probabilities.argmax()]
    assert_allclose(selection.given("best").coefficients["mean"], one_model(best).mean)
    assert_allclose(selection.given("median").inclusion_probabilities, answer.inclusion > 0.5)
    null = selection.given([])
    assert_allclose(null.predict(FRAME[:1]).mean, Y.mean())
    assert null.top_models()["terms"].tolist() == [()]
    assert_allclose(null.summary().loc["(Intercept)", "sd"], Y.std(ddof=3) / 5)
    assert not null.draws["beta"].any()


@pytest.mark.parametrize(
    ("prior", "chance"),
    [
        (model_priors.BetaBinomial(2, 6), 0.25),
        (model_priors.Bernoulli({"d": 0.1, "c": 0.2, "b": 0.3, "a": 0.4}), 0.4),
        (model_priors.Uniform(max_size=1), 0.2),
        (model_priors.Bernoulli([0.75, 0.5, 0.5, 0.8], max_size=1), 3 / 10),
    ],
)
def test_prior_cdf(prior, chance):
    selection = bmx.select(FRAME, "y", model_prior=prior)
    noise = (
        selection.predict(FRAME[:1], kind="observed").sd ** 2 - selection.predict(FRAME[:1]).sd ** 2
    )
    slab, values = stats.cauchy(0, np.sqrt(noise[0]) / X[:, 0].std()), np.array([-2, 0, 0.5])
    expected = chance * slab.cdf(values) + (1 - chance) * (values >= 0)
    assert_allclose(selection.prior_cdf("a", values), expected, atol=2e-4)


@pytest.mark.slow
def test_prior_cdf_with_heredity_and_a_distribution():
    selection = bmx.select("y ~ a * b", data=FRAME, slab=dist.Uniform(-1, 3), model_prior=UNIFORM)
    assert_allclose(selection.prior_cdf("a:b", [-2, -0.5, 0, 4]), [0, 0.025, 0.85, 1])
    assert selection.prior_cdf("a", -1e-12) == pytest.approx(0.15)
    low, high = selection.predict(FRAME[:1], kind="observed").interval()
    assert high - low == pytest.approx(
        4 * selection.predict(FRAME[:1], kind="observed").sd, rel=0.05
    )


@pytest.mark.slow
def test_a_rare_term_has_its_moments():
    X, y = simulate(n=60, p=200, correlation=0, effects=(1.5,))
    options = {"slab": slabs.GPrior(), "model_prior": model_priors.Bernoulli(1e-4, max_size=2)}
    sampled, exact = (
        bmx.select(X, y, method=m, **options).coefficients for m in ("gibbs", "enumerate")
    )
    assert exact["probability"].median() < 1e-4
    assert_allclose(sampled["sd"], exact["sd"], rtol=0.2)


def test_the_callers_data_are_not_changed_or_kept():
    X_, y, new = X.copy(), Y.copy(), X[:2].copy()
    selection = bmx.select(X_, y, slab=slabs.GPrior(), model_prior=UNIFORM)
    prediction = selection.predict(new)
    assert np.array_equal(X_, X)
    X_[:], y[:], new[:] = 0, 0, 9
    assert_allclose(prediction.interval(), selection.predict(X[:2]).interval())
    assert_allclose(selection.given(["x0"]).coefficients["mean"], one_model(np.arange(4) == 0).mean)


def test_repr(selection):
    assert "4 terms, 25 rows" in repr(selection)
    assert f"P(a) = {selection.inclusion_probabilities['a']:.4g}" in repr(selection)
