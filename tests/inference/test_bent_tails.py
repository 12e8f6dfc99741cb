"""A posterior with a long, thin, bent tail, which particles that start at its mode do not fill."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import linear_posterior
from scipy import stats
from scipy.special import logsumexp, softmax

import bmxjax as bmx

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
T = RNG.uniform(1, 3, 40)
Y = (1 + T) / (1 + 0.5 * T**2) + 0.05 * RNG.normal(size=len(T))
DATA = bmx.Data(T, Y, 0.05)
PRIOR = {"c": dist.Normal(0, 2), "d": dist.Normal(0, 2), "e": dist.HalfNormal(2)}
RATIO = bmx.Fusion(
    {"m": bmx.Model(lambda t, p: (p["c"] + p["d"] * t) / (1 + p["e"] * t**2))}, PRIOR
)


@pytest.mark.parametrize("batched", [False, True], ids=["fit", "fit_batch"])
def test_the_evidence_and_the_tail(batched):
    log_e, masses = np.linspace(-12, 2, 700), []
    for e in np.exp(log_e):
        design = np.c_[T**0, T] / (1 + e * T[:, None] ** 2)
        given = linear_posterior(design, Y, 0.05**2, np.zeros(2), 4 * np.eye(2))[2]
        masses.append(given + stats.halfnorm.logpdf(e, 0, 2) + np.log(e * (log_e[1] - log_e[0])))
    if batched:
        fits = bmx.fit_batch(RATIO, bmx.Data.stack([DATA] * 4))
    else:
        fits = [bmx.fit(RATIO, DATA, seed=seed) for seed in range(4)]
    found = [(post.log_evidence, np.log(post.draws["e"]).mean()) for post in fits]
    expected = logsumexp(masses), softmax(masses) @ log_e
    np.testing.assert_allclose(np.mean(found, axis=0), expected, atol=0.04)


def test_a_thin_tail_beside_a_nearly_normal_mode(fit):
    """A large rate leaves only the first point. Proposals about the mode seldom get there."""
    t = np.linspace(0, 3, 12)
    y = np.array([0.88, 0.42, 0.1, -0.02, 0.11, 0.12, -0.22, -0.21, -0.03, -0.09, -0.22, 0.07])
    model = bmx.Model(lambda t, p: p["a"] / (1 + jnp.square(p["rate"] * t)))
    fusion = bmx.Fusion({"m": model}, {"a": dist.Normal(1, 1), "rate": dist.LogNormal(0, 1)})
    log_rates, step = np.linspace(-6, 7, 600, retstep=True)
    curves = 1 / (1 + (np.exp(log_rates)[:, None] * t) ** 2)
    given = [linear_posterior(c[:, None], y, 0.15**2, np.ones(1), np.eye(1))[2] for c in curves]
    exact = logsumexp(given + stats.norm.logpdf(log_rates)) + np.log(step)
    for seed in range(12):
        post = fit(fusion, bmx.Data(t, y, 0.15), seed=seed, chains=2, draws=500)
        assert abs(post.log_evidence - exact) < 4 * post.log_evidence_error
        assert post.methods == {"m": "smc"}
