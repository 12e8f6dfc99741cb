import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from bmxjax.kernels import families

PROGRAM = """
import json, numpy as np, bmxjax as bmx
rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3))
y = 1e7 + X[:, 0] + 0.2 * X[:, 1] + rng.normal(size=200)
counts = rng.poisson(1e6 * np.exp(0.3 * X[:, 0] + 2e-4 * X[:, 1]))
gaussian = bmx.select(X, y)
poisson = bmx.select(X, counts, family="poisson", slab=bmx.slabs.BIC())
prediction = gaussian.predict(X[:3], kind="observed")
scores = prediction.score(y[:3])
results = [gaussian.inclusion_probabilities, poisson.inclusion_probabilities, scores.pit]
results += [scores.pointwise_log_score, scores.pointwise_crps, prediction.interval()[0] - 1e7]
many = bmx.select(X, np.c_[y, X[:, 2] + 1e-3 * rng.normal(size=200), rng.normal(size=200)])
results += [*many.inclusion_probabilities.to_numpy(), many.predict(X[:3]).sd[0]]
results += [bmx.inclusion_probabilities(X, y - 1e7)]
results += [bmx.select(X, y, method="gibbs", tolerance=1e-3).inclusion_probabilities]
results = np.array(results).tolist()
"""


@pytest.mark.slow
def test_float32_gives_the_same_answers():
    result = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", PROGRAM + "print(json.dumps(results))"],
        env=os.environ | {"JAX_ENABLE_X64": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    exec(PROGRAM, wide := {})
    assert_allclose(json.loads(result.stdout), wide["results"], atol=3e-3)


def assert_same_shape(function, exact, centre, step):
    """The two may differ by a constant, and must agree near the peak and far from it."""
    points = np.float32(centre + np.append(step * np.arange(-3, 4), [-20, 20]))
    values, slopes = jax.vmap(jax.value_and_grad(function))(points)
    expected = exact(points.astype(float))
    assert values.dtype == np.float32
    assert np.isfinite(slopes).all()
    assert_allclose(values - values[3], expected - expected[3], atol=0.01, rtol=1e-4)


@pytest.mark.parametrize("count", [0, 1, 400_000, 999_999, 1_000_000])
@pytest.mark.slow
def test_likelihoods_of_large_counts_keep_their_shape(count):
    narrow, trials, log_mean = np.float32(count), np.float32(1e6), np.log(count + 0.5)
    assert_same_shape(
        lambda x: families.binomial_log_likelihood(narrow, trials, x),
        lambda x: count * special.log_expit(x) + (1e6 - count) * special.log_expit(-x),
        log_mean - np.log(1e6 - count + 0.5),
        (min(count, 1e6 - count) + 1) ** -0.5,
    )
    assert_same_shape(
        lambda x: families.poisson_log_likelihood(narrow, x),
        lambda x: stats.poisson.logpmf(count, np.exp(x)),
        log_mean,
        (count + 1) ** -0.5,
    )

    def negative_binomial(log_size):
        value = families.negative_binomial_log_likelihood(narrow, np.float32(log_mean), log_size)
        return value + families.negative_binomial_normaliser(narrow, log_size)

    sizes = np.float32([-3, 0, 2, 3, 6])
    expected = stats.nbinom.logpmf(count, np.exp(1.0 * sizes), special.expit(sizes - log_mean))
    assert np.ptp(jax.vmap(negative_binomial)(sizes) - expected) < 0.01
