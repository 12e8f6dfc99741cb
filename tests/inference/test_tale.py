"""The tale of two models: f1 is mediocre everywhere, and f2 exact except at the first point."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import assert_matches, integrate
from scipy.special import logsumexp
from scipy.stats import norm

import bmxjax as bmx

T = np.linspace(0.2, 2, 6)
SIGMA, V1 = 0.2, 0.05
Y = np.exp(-0.8 * T) + T / 4 + SIGMA * np.random.default_rng(3).normal(size=6)
PRIOR = {"theta": dist.Normal(1, 0.7)}
MODELS = {
    "f1": bmx.Model(lambda x, p: jnp.exp(-p["theta"] * x["t"]), V1),
    "f2": bmx.Model(lambda x, p: jnp.exp(-p["theta"] * x["t"]) + x["t"] / 4, lambda x, p: x["v2"]),
}
VARIANCES = [0.0, 0.3, 30.0, np.inf]


def data(v2):
    return bmx.Data({"t": T, "v2": np.where(T[0] == T, v2, 0.0)}, Y, SIGMA)


def average_density(theta, v2):
    first = norm.logpdf(Y, np.exp(-theta * T), np.sqrt(SIGMA**2 + V1)).sum(axis=-1)
    second = (
        norm.logpdf(Y, np.exp(-theta * T) + T / 4, np.sqrt(SIGMA**2 + v2 * (T[0] == T)))
        if v2 < np.inf
        else None
    )
    terms = [first] if second is None else [first, second.sum(axis=-1)]
    return logsumexp(terms, axis=0) + np.log(0.5) + norm.logpdf(theta[:, 0], 1, 0.7)


def fusion_density(theta, v2):
    weight = np.where(T[0] == T, 1.0 if v2 == np.inf else v2 / (V1 + v2), 0.0)
    terms = norm.logpdf(
        Y, np.exp(-theta * T) + (1 - weight) * T / 4, np.sqrt(SIGMA**2 + weight * V1)
    )
    return terms.sum(axis=-1) + norm.logpdf(theta[:, 0], 1, 0.7)


CASES = pytest.mark.parametrize(
    ("combination", "density"),
    [(bmx.Average(MODELS, PRIOR), average_density), (bmx.Fusion(MODELS, PRIOR), fusion_density)],
    ids=["average", "fusion"],
)


@CASES
@pytest.mark.parametrize("v2", VARIANCES)
def test_density_and_gradient(combination, density, v2):
    grid, step = np.linspace(-0.5, 3, 15), 1e-5
    both = jax.vmap(jax.value_and_grad(combination.log_density), (0, None))
    value, gradient = both({"theta": grid}, data(v2))
    np.testing.assert_allclose(value, density(grid[:, None], v2), rtol=1e-10)
    difference = density(grid[:, None] + step, v2) - density(grid[:, None] - step, v2)
    np.testing.assert_allclose(gradient["theta"], difference / (2 * step), rtol=1e-6)


@CASES
@pytest.mark.parametrize("v2", VARIANCES)
@pytest.mark.parametrize("method", ["auto", "nuts"])
@pytest.mark.slow_after(4)
def test_posterior_matches_quadrature(fit, combination, density, v2, method):
    posterior = fit(combination, data(v2), method=method)
    assert_matches(posterior, ["theta"], integrate(lambda theta: density(theta, v2), (-3, 7)))


def test_in_the_limit_averaging_discards_f2_and_fusion_keeps_it(fit):
    average = fit(bmx.Average(MODELS, PRIOR), data(np.inf))
    assert average.model_probabilities == {"f1": 1.0, "f2": 0.0}
    with pytest.raises(ValueError, match=r"probability 0.*infinite at row 0"):
        average.given("f2")
    fusion = fit(bmx.Fusion(MODELS, PRIOR), data(np.inf))
    np.testing.assert_allclose(fusion.predict(data(np.inf).x).weights["f2"], [0, 1, 1, 1, 1, 1])
