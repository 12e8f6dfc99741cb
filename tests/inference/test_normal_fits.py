"""Laplace and variational fits, and the unconstrained density, against quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import assert_matches, integrate
from scipy.special import logsumexp, softmax
from scipy.stats import halfnorm, norm

import bmxjax as bmx
from bmxjax.inference.engine.drivers import EagerDriver
from bmxjax.inference.engine.problem import Problem
from bmxjax.inference.samplers.importance import smooth_weights
from bmxjax.inference.samplers.proposals import Normal
from bmxjax.inference.samplers.variational import maximize_bound

X = np.linspace(0, 2, 12)
Y = np.exp(-X) + np.random.default_rng(0).normal(0, 0.15, len(X))
DATA = bmx.Data(X, Y, 0.15)
CURVES = {"exp": lambda xp, x, r: xp.exp(-r * x), "rational": lambda xp, x, r: 1 / (1 + r * x)}
AVERAGE = bmx.Average(
    {name: bmx.Model(lambda x, p, f=f: f(jnp, x, p["r"])) for name, f in CURVES.items()},
    {"r": dist.HalfNormal(3)},
)


def answer(name):
    def log_density(r):
        log_likelihood = norm.logpdf(Y, CURVES[name](np, X, r), 0.15).sum(axis=-1)
        return log_likelihood + halfnorm.logpdf(r[:, 0], scale=3)

    return integrate(log_density, (0, 15))


@pytest.mark.parametrize("method", ["laplace", "vi"])
@pytest.mark.slow_after(1)
def test_an_average_of_skewed_posteriors(fit, method):
    post = fit(AVERAGE, DATA, method=method)
    assert post.methods == dict.fromkeys(CURVES, method)
    for name in CURVES:
        assert_matches(post.given(name), ["r"], answer(name))
    expected = softmax([answer(name).log_evidence for name in CURVES])
    np.testing.assert_allclose(list(post.model_probabilities.values()), expected, atol=0.005)


@pytest.mark.parametrize("method", ["laplace", "vi"])
@pytest.mark.slow_after(1)
def test_a_ring_fails_the_check(fit, method):
    model = bmx.Model(lambda x, p: jnp.sum(p["a"] ** 2))
    fusion = bmx.Fusion({"m": model}, {"a": dist.Normal(0, 1).expand([6])})
    with pytest.warns(bmx.ConvergenceWarning, match="Pareto k"):
        assert not fit(fusion, bmx.Data(X, Y + 5, 0.15), method=method).converged


def test_the_variational_normal_of_a_log_gamma():
    """For exp(a u - e^u), the best normal has variance 1 / a and mean log(a) - 1 / (2 a)."""
    fusion = bmx.Fusion({"m": bmx.Model(lambda x, p: x, 1.0)}, {"g": dist.Gamma(2.0, 1.0)})
    likelihood = fusion.likelihoods(DATA, float)[0]
    driver = EagerDriver(Problem.build(fusion.prior, likelihood, DATA, False, True))
    points = norm.ppf((np.arange(960) + 0.5) / 960)[None]
    normal, _ = maximize_bound(driver, Normal.from_sds(np.array([2.0]), np.array([0.1])), points)
    found = normal.center[0], normal.scale[0, 0]
    np.testing.assert_allclose(found, [np.log(2) - 1 / 4, 0.5**0.5], atol=0.02)


@pytest.mark.parametrize("k", [0.4, 0.9])
def test_pareto_k_of_pareto_weights(k):
    log_ratios = -k * np.log((np.arange(4000) + 0.5) / 4000)
    weights, found = smooth_weights(log_ratios)
    assert abs(found - k) < 0.05
    assert weights.argmax() == 0


@pytest.mark.parametrize("model", [None, "rational"])
def test_the_unconstrained_density_integrates_to_the_evidence(model):
    density, grid = bmx.unconstrained(AVERAGE, DATA, model=model), np.arange(-8, 4, 0.01)[:, None]
    values = jax.jit(jax.vmap(density.log_density))(grid)
    evidences = [answer(name).log_evidence for name in CURVES if model in (None, name)]
    expected = logsumexp(evidences) - np.log(len(evidences))
    np.testing.assert_allclose(logsumexp(values) + np.log(0.01), expected, rtol=1e-5)
    np.testing.assert_allclose(density.constrain(grid)["r"], np.exp(grid[:, 0]))
    np.testing.assert_allclose(density.unconstrain({"r": 2}), [np.log(2)])
    with pytest.raises(ValueError, match=r"must be \(1,\)"):
        density.log_density(np.zeros(3))
