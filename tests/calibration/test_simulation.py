"""Simulated data follow the likelihood that `fit` uses."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from answers import linear_posterior
from scipy import stats

import bmxjax as bmx

X = np.array([0.5, 1.0, 2.0])
DRAWS = 20_000
PRIOR = {"a": dist.Normal(1, 2)}
LINE = bmx.Model(lambda x, p: p["a"] * x, 0.3)
FLAT = bmx.Model(lambda x, p: 4.0, lambda x, p: x)
COVARIANCE = 0.2 + 0.1 * np.eye(3)


def assert_moments(y, mean, covariance):
    white = np.linalg.solve(np.linalg.cholesky(covariance), (y.reshape(len(y), -1) - mean).T)
    np.testing.assert_allclose(white.mean(axis=1), 0, atol=4.5 / len(y) ** 0.5)
    np.testing.assert_allclose(np.cov(white), np.eye(len(white)), atol=7 / len(y) ** 0.5)


def kernel(x1, x2, p):
    return 0.5 * jnp.exp(-((x1 - x2) ** 2))


@pytest.mark.parametrize(
    ("combination", "errors"),
    [
        (bmx.Fusion({"l": LINE, "f": FLAT}, PRIOR, noise_variance=0.2), {"sigma": X / 2}),
        (bmx.Fusion({"l": LINE, "f": FLAT}, PRIOR, model_correlation=0.4, prior_variance=3.0), {}),
        (
            bmx.Mixture({"l": LINE, "f": FLAT}, PRIOR, weights=lambda x, p: [0.3, 0.7], of="means"),
            {"covariance": COVARIANCE},
        ),
        (
            bmx.Fusion({"k": bmx.Model(lambda x, p: p["a"], covariance=kernel), "f": FLAT}, PRIOR),
            {"sigma": 0.1},
        ),
        (
            bmx.Fusion({"v": bmx.Model(lambda x, p: p["a"] * jnp.array([x, -x]), 0.1)}, PRIOR),
            {"sigma": np.c_[X, 1 / X]},
        ),
        (
            bmx.Fusion({"b": bmx.Model.from_numpy(lambda x, p: p["a"] * x.cumsum(), 1.0)}, PRIOR),
            {"sigma": 0.5},
        ),
    ],
    ids=["fusion", "correlated-models", "means", "kernel", "vectors", "black-box"],
)
@pytest.mark.slow
def test_normal_data_have_the_mode_and_the_curvature_of_the_log_likelihood(combination, errors):
    drawn = bmx.simulate(combination, X, params={"a": 1.5}, draws=DRAWS, **errors)

    def log_likelihood(y):
        data = bmx.Data(X, y.reshape(drawn.y.shape[1:]), **errors)
        return combination.log_likelihood({"a": 1.5}, data)

    zero = jnp.zeros(drawn.y[0].size)
    slope = jax.jit(jax.grad(log_likelihood))
    covariance = np.linalg.inv([slope(zero) - slope(unit) for unit in np.eye(len(zero))])
    assert_moments(drawn.y, covariance @ slope(zero), covariance)


@pytest.mark.slow
def test_a_mixture_of_densities_picks_a_model_for_each_row():
    models = {"line": LINE, "skewed": bmx.Model.from_distribution(lambda x, p: dist.Gamma(9, x))}
    mixture = bmx.Mixture(models, PRIOR, weights=lambda x, p: [x / 3, 1 - x / 3], of="densities")
    y = bmx.simulate(mixture, X, sigma=0.4, params={"a": -1.0}, draws=DRAWS).y
    cdf = X / 3 * stats.norm.cdf(y, -X, 0.46**0.5) + (1 - X / 3) * stats.gamma.cdf(y * X, 9)
    assert stats.kstest(cdf.ravel(), "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(cdf.T)[0, 1]) < 0.03


@pytest.mark.slow
def test_an_average_draws_one_model_for_each_data_set():
    counts = bmx.Model.from_distribution(
        lambda x, p: dist.Poisson(p["r"] * x), prior={"r": dist.Gamma(6, 2)}
    )
    average = bmx.Average({"line": LINE, "n": counts}, PRIOR, probabilities={"line": 1, "n": 3})
    drawn = bmx.simulate(average, X, draws=DRAWS)
    is_line = drawn.model_index == 0
    assert is_line.mean() == pytest.approx(0.25, abs=0.015)
    np.testing.assert_array_equal(np.isnan(drawn.params["n.r"]), is_line)
    assert_moments(drawn.y[is_line], X, 4 * np.outer(X, X) + 0.3 * np.eye(3))
    residuals = drawn.y - np.outer(drawn.params["n.r"], X)
    assert_moments(residuals[~is_line], 0, np.diag(3 * X))
    assert not bmx.simulate(average, X, params={"a": 1}, model="line", draws=9).model_index.any()


@pytest.mark.slow
def test_the_posterior_predictive_of_an_average():
    y, new = np.array([2.5, 3.0, 5.5]), np.array([1.0, 3.0])
    post = bmx.fit(
        bmx.Average({"line": LINE, "flat": FLAT}, PRIOR), bmx.Data(X, y, 1.0), draws=5000
    )
    drawn = bmx.simulate(post, new, draws=DRAWS)
    is_line = drawn.model_index == 0
    assert 0.1 < post.model_probabilities["line"] < 0.9
    assert is_line.mean() == pytest.approx(post.model_probabilities["line"], abs=0.015)
    mean, covariance, _ = linear_posterior(X[:, None], y, 1.3, np.ones(1), 4 * np.eye(1))
    assert_moments(drawn.y[is_line], mean * new, covariance * np.outer(new, new) + 1.3 * np.eye(2))
    assert_moments(bmx.simulate(post.given("flat"), draws=DRAWS).y, 4, np.diag(1 + X))


def by_row(x, y):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(1, 2)) * x, 0.5), obs=y)


def with_latents(x, y):
    mean = numpyro.sample("mean", dist.Normal(1, 2))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(mean, x)), 0.5), obs=y)


def autoregression(x, y):
    a = numpyro.sample("a", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(a * jnp.append(0.0, y[:-1]), 1), obs=y)


def imported(model):
    return bmx.Average({"m": bmx.Model.from_numpyro(model)})


@pytest.mark.parametrize(
    ("model", "mean", "covariance"),
    [(by_row, X, 4 * np.outer(X, X)), (with_latents, 1, 4 + np.diag(X**2))],
)
@pytest.mark.slow_after(1)
def test_numpyro_models(model, mean, covariance):
    drawn = bmx.simulate(imported(model), bmx.Data(X, X), draws=DRAWS)
    assert_moments(drawn.y, mean, covariance + 0.25 * np.eye(3))


def test_the_seed_fixes_the_draws():
    fusion = bmx.Fusion({"l": LINE}, PRIOR)
    first, same, other = (bmx.simulate(fusion, X, draws=5, seed=seed).y for seed in (1, 1, 2))
    assert (first == same).all()
    assert (first != other).all()


@pytest.mark.parametrize(
    ("source", "x", "options", "message"),
    [
        (LINE, X, {}, "takes an Average"),
        (bmx.Average({"l": LINE}, PRIOR), None, {}, "x is missing"),
        (bmx.Average({"l": LINE}, PRIOR), X, {"params": {}}, "lacks .'a'."),
        (bmx.Average({"l": LINE}, PRIOR), X, {"model": "k"}, "no model named 'k'"),
        (bmx.Fusion({"l": LINE}, PRIOR), X, {"model": "l"}, "belongs to an Average"),
        (bmx.Fusion({"l": LINE}, PRIOR), bmx.Data(X, X), {"sigma": 1}, "its own errors"),
        (bmx.Average({"v": bmx.Model(lambda x, p: x, np.inf)}), X, {}, "no distribution at row 0"),
        (imported(by_row), X, {}, r"Pass Data\(x, y\)"),
        (imported(autoregression), bmx.Data(X, X), {}, "depends on y"),
    ],
)
def test_refusals(source, x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bmx.simulate(source, x, draws=2, **options)
