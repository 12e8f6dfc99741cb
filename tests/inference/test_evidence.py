import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import assert_matches, integrate, linear_posterior
from scipy import special, stats

import bmxjax as bmx

X = np.linspace(-1, 1, 25)
Y = 0.5 + X + 0.25 * X**2 + 0.3 * np.random.default_rng(1).normal(size=25)
DATA = bmx.Data(X, Y, 0.3)


def polynomial(terms):
    prior = {"beta": dist.Normal(0, 0.6).expand([terms])}
    return bmx.Model.linear(lambda x: x ** jnp.arange(terms), prior=prior)


@pytest.mark.parametrize(("method", "tolerance"), [("auto", 1e-10), ("nuts", 0.01)])
@pytest.mark.slow
def test_models_whose_modes_are_fifty_sd_apart(fit, method, tolerance):
    models = {
        "low": bmx.Model(lambda x, p: p["a"] + 1.5),
        "high": bmx.Model(lambda x, p: p["a"] - 1.5),
    }
    posterior = fit(bmx.Average(models, {"a": dist.Normal(0, 1.5)}), DATA, method=method)
    answers = [
        linear_posterior(np.ones((25, 1)), Y - s, 0.09, np.zeros(1), 2.25 * np.eye(1))
        for s in (1.5, -1.5)
    ]
    means, covariances, log_evidences = (np.ravel(part) for part in zip(*answers))
    assert np.ptp(means) / np.sqrt(covariances[0]) > 49.9
    expected = special.softmax(log_evidences)
    assert 0.2 < expected[0] < 0.8
    np.testing.assert_allclose(
        list(posterior.model_probabilities.values()), expected, atol=tolerance
    )
    assert abs(posterior.summary().loc["a", "mean"] - expected @ means) < 3 * tolerance


@pytest.mark.parametrize(("method", "tolerance"), [("auto", 1e-10), ("nuts", 0.01)])
@pytest.mark.slow_after(1)
def test_models_of_different_dimension(fit, method, tolerance):
    sizes, odds = [2, 3, 8], np.array([1.0, 2, 5])
    average = bmx.Average(
        {str(k): polynomial(k) for k in sizes}, probabilities=dict(zip(map(str, sizes), odds))
    )
    posterior = fit(average, DATA, method=method)
    logs = [
        linear_posterior(np.vander(X, k, True), Y, 0.09, np.zeros(k), 0.36 * np.eye(k))[2]
        for k in sizes
    ]
    expected = special.softmax(logs + np.log(odds))
    assert expected.min() > 0.05
    np.testing.assert_allclose(
        list(posterior.model_probabilities.values()), expected, atol=tolerance
    )
    assert abs(posterior.log_evidence - special.logsumexp(logs, b=odds / 8)) < 3 * tolerance


@pytest.mark.slow
def test_poisson_against_negative_binomial(fit):
    exposure = np.linspace(1, 3, 20)
    counts = np.random.default_rng(4).negative_binomial(8, 8 / (8 + 3 * exposure))
    models = {
        "poisson": bmx.Model.from_distribution(lambda x, p: dist.Poisson(p["rate"] * x)),
        "negative binomial": bmx.Model.from_distribution(
            lambda x, p: dist.NegativeBinomial2(p["rate"] * x, p["shape"]),
            {"shape": dist.LogNormal(2, 0.7)},
        ),
    }
    posterior = fit(bmx.Average(models, {"rate": dist.Gamma(2, 0.5)}), bmx.Data(exposure, counts))

    def rate_prior(rate):
        return stats.gamma.logpdf(rate[:, 0], 2, scale=2)

    def overdispersed(rate, log_shape):
        shape = np.exp(log_shape)
        terms = stats.nbinom.logpmf(counts, shape, shape / (shape + rate * exposure))
        return terms.sum(axis=1) + rate_prior(rate) + stats.norm.logpdf(log_shape[:, 0], 2, 0.7)

    first = integrate(
        lambda r: stats.poisson.logpmf(counts, r * exposure).sum(axis=1) + rate_prior(r), (0, 9)
    )
    second = integrate(overdispersed, (0, 9), (-2, 7), points=300)
    expected = special.expit(first.log_evidence - second.log_evidence)
    assert 0.1 < expected < 0.9
    assert abs(posterior.model_probabilities["poisson"] - expected) < 0.01
    assert_matches(posterior.given("poisson"), ["rate"], first)
    assert abs(posterior.given("negative binomial").log_evidence - second.log_evidence) < 0.03

    # Under the Poisson model a new count is negative binomial, by conjugacy.
    total = 0.5 + exposure.sum()
    exact = stats.nbinom(2 + counts.sum(), total / (total + 2))
    prediction = posterior.given("poisson").predict([2.0], kind="observed")
    np.testing.assert_allclose(
        [prediction.mean[0], prediction.sd[0]], [exact.mean(), exact.std()], rtol=0.01
    )
    np.testing.assert_array_equal(np.ravel(prediction.interval(0.6)), exact.interval(0.6))


def test_data_outside_one_models_support_rule_it_out(fit):
    models = {
        "normal": bmx.Model(lambda x, p: x),
        "positive": bmx.Model.from_distribution(
            lambda x, p: dist.Exponential(p["r"]), {"r": dist.Gamma(2, 1)}
        ),
    }
    posterior = fit(bmx.Average(models), DATA)
    assert posterior.model_probabilities == {"normal": 1.0, "positive": 0.0}
    np.testing.assert_allclose(
        posterior.log_evidence, stats.norm.logpdf(Y, X, 0.3).sum() - np.log(2)
    )
    assert np.isnan(posterior.draws["positive.r"]).all()


@pytest.mark.parametrize("method", ["auto", "nuts"])
@pytest.mark.slow
def test_the_reported_error_of_the_evidence_is_the_real_one(fit, method):
    y = Y[:6]
    fusion = bmx.Fusion(
        {"m": bmx.Model(lambda x, p: 0.0, lambda x, p: p["v"])}, {"v": dist.InverseGamma(3, 1)}
    )
    exact = stats.multivariate_t(shape=np.eye(6) / 3, df=6).logpdf(y)
    fits = [fit(fusion, bmx.Data(X[:6], y), seed=seed, method=method) for seed in range(40)]
    scores = np.array(
        [(result.log_evidence - exact) / result.log_evidence_error for result in fits]
    )
    assert abs(scores.mean()) < 0.55
    assert 0.67 < scores.std() < 1.5


@pytest.mark.slow
def test_order_of_models_and_units_of_y_change_nothing(fit):
    def fit_in_units(unit, order):
        models = {
            "decay": bmx.Model(
                lambda x, p: p["a"] * jnp.exp(p["k"] * x), prior={"k": dist.Normal(0, 2)}
            ),
            "bent": bmx.Model(lambda x, p: p["a"] * (1 + 2 * x + x**2), (0.2 * unit) ** 2),
        }
        average = bmx.Average({name: models[name] for name in order}, {"a": dist.HalfNormal(unit)})
        return fit(average, bmx.Data(X, unit * Y, 0.3 * unit))

    first, swapped, small = (
        fit_in_units(1.0, ["decay", "bent"]),
        fit_in_units(1.0, ["bent", "decay"]),
        fit_in_units(1e-12, ["decay", "bent"]),
    )
    assert 0.02 < first.model_probabilities["decay"] < 0.98
    assert swapped.model_probabilities == pytest.approx(first.model_probabilities, abs=1e-12)
    assert small.model_probabilities == pytest.approx(first.model_probabilities, abs=0.01)
    assert small.log_evidence == pytest.approx(first.log_evidence - 25 * np.log(1e-12), abs=0.03)
    assert small.expect(lambda p: p["a"]) * 1e12 == pytest.approx(
        first.expect(lambda p: p["a"]), rel=0.02
    )
