"""Correlated models and observations, against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from answers import assert_matches, integrate, linear_posterior
from jax.test_util import check_grads
from scipy import stats

import bmxjax as bmx

RNG = np.random.default_rng(0)
X = np.linspace(0, 2, 8)
Y = 1 + 0.5 * X + 0.3 * RNG.normal(size=8)
COVARIANCE = 0.04 * np.eye(8) + 0.05 * np.outer(1 + X, 1 + X)
CORRELATION = np.array([[1, 0.9, 0.2], [0.9, 1, -0.1], [0.2, -0.1, 1]])
NAMES = ["c", "a", "b"]


def fused(means, variances, correlation):
    x = {f"mean {n}": [m] for n, m in zip(NAMES, means)}
    x |= {f"variance {n}": [v] for n, v in zip(NAMES, variances)}
    models = {n: bmx.Model.from_columns(f"mean {n}", f"variance {n}") for n in NAMES[: len(means)]}
    result = bmx.Fusion(models, model_correlation=correlation).predict({}, x)
    weights = np.ravel([*result.weights.values()])
    return result.mean[0], result.sd[0] ** 2, weights, result.conflict[0]


def least_squares(means, variances, correlation):
    precision = np.linalg.inv(correlation * np.sqrt(np.outer(variances, variances)))
    weights = precision.sum(axis=0) / precision.sum()
    residuals = means - weights @ means
    conflict = (residuals @ precision @ residuals / (len(means) - 1)) ** 0.5
    return weights @ means, 1 / precision.sum(), weights, conflict


@pytest.mark.parametrize(
    "given",
    [
        CORRELATION,
        lambda x, p: CORRELATION,
        {("c", "a"): 0.9, ("b", "c"): 0.2, ("a", "b"): -0.1},
        pd.DataFrame(CORRELATION, NAMES, NAMES).sort_index().sort_index(axis=1),
    ],
    ids=["matrix", "function", "pairs", "frame"],
)
@pytest.mark.slow_after(2)
def test_correlated_models_get_least_squares_weights(given):
    means, variances = np.array([1.0, 2.0, 0.5]), np.array([0.3, 2.0, 0.7])
    right = least_squares(means, variances, CORRELATION)
    assert right[2].min() < 0
    np.testing.assert_allclose(np.hstack(fused(means, variances, given)), np.hstack(right))


def test_a_near_copy_does_not_count_twice():
    alone = fused([1.0, 3.0], [1.0, 2.0], None)
    copied = fused([1.0, 3.0, 3.0], [1.0, 2.0, 2.0], {("a", "b"): 1 - 1e-8})
    np.testing.assert_allclose(copied[:2], alone[:2], rtol=1e-6)
    assert alone[3] == pytest.approx(2 / 3**0.5)


@pytest.mark.slow
def test_limits_of_correlated_models():
    right = least_squares(np.array([1.0, 0.5]), [0.3, 0.7], CORRELATION[::2, ::2])
    mean, variance, weights, conflict = fused([1, np.nan, 0.5], [0.3, np.inf, 0.7], CORRELATION)
    np.testing.assert_allclose([mean, variance, *weights[::2], conflict], np.hstack(right))
    exact = fused([1.0, 2.0, 0.5], [0.3, 0.0, 0.7], CORRELATION)
    np.testing.assert_allclose(np.hstack(exact[:3]), [2, 0, 0, 1, 0])

    def kernel(variances):
        return bmx.kernels.correlated_fusion_weights(variances, jnp.array(CORRELATION))

    check_grads(kernel, (jnp.array([0.3, 2.0, 0.7]),), order=2, eps=1e-6)
    for limit in (0.0, np.inf):
        assert np.isfinite(jax.tree.leaves(jax.jacrev(kernel)(jnp.array([0.3, limit, 0.7])))).all()


def test_the_conflict_of_an_exact_fit_counts_the_spread_of_its_parameters(fit):
    models = {
        "line": bmx.Model(lambda x, p: p["a"] * x, 0.1),
        "flat": bmx.Model(lambda x, p: 1.0, 0.3),
    }
    post = fit(bmx.Fusion(models, {"a": dist.Normal(0, 1)}), bmx.Data(X, Y, 1.0))
    mean, sd = post.summary().loc["a", ["mean", "sd"]]
    np.testing.assert_allclose(
        post.predict(X).conflict ** 2, ((mean * X - 1) ** 2 + (sd * X) ** 2) / 0.4
    )


def bump(first, second, p):
    return p["s"] ** 2 * jnp.exp(-((first - second) ** 2))


KERNEL = np.exp(-(np.subtract.outer(X, X) ** 2))
PRIOR = {"a": dist.Normal(0, 2), "s": dist.HalfNormal(1)}


@pytest.mark.slow
def test_kernels_and_the_datas_covariance_add_up_in_a_fusion():
    models = {
        "smooth": bmx.Model(lambda x, p: p["a"] * x, 0.02, covariance=bump),
        "rough": bmx.Model(lambda x, p: jnp.log(x), lambda x, p: jnp.where(x > 1, x, jnp.inf)),
    }
    fusion, data = bmx.Fusion(models, PRIOR), bmx.Data(X, Y, covariance=COVARIANCE)
    params, rough = {"a": 0.8, "s": 0.5}, np.where(X > 1, 0.27 / (0.27 + X), 0)
    mean = (1 - rough) * 0.8 * X + rough * np.log(np.maximum(X, 1))
    smooth = np.outer(1 - rough, 1 - rough) * (0.25 * KERNEL + 0.02 * np.eye(8))
    total = COVARIANCE + smooth + np.diag(rough**2 * X)
    right = stats.multivariate_normal.logpdf(Y, mean, total)
    np.testing.assert_allclose(fusion.log_likelihood(params, data), right)
    check_grads(lambda p: fusion.log_likelihood(p, data), (params,), order=2, eps=1e-5)

    others = [np.delete(np.arange(8), row) for row in range(8)]
    rest = [stats.multivariate_normal.logpdf(Y[o], mean[o], total[np.ix_(o, o)]) for o in others]
    np.testing.assert_allclose(fusion.pointwise_log_likelihood(params, data), right - rest)


def test_vector_observations_with_a_covariance():
    y, covariance = np.column_stack([Y, -Y]), np.kron(COVARIANCE, [[1, 0.5], [0.5, 2]])
    model = bmx.Model(lambda x, p: p["a"] * jnp.array([x, -x]), covariance=bump)
    found = bmx.Average({"m": model}, PRIOR).log_likelihood(
        {"a": 0.8, "s": 0.5}, bmx.Data(X, y, covariance=covariance)
    )
    total = covariance + np.kron(0.25 * KERNEL, np.eye(2))
    right = stats.multivariate_normal.logpdf(y.ravel(), 0.8 * np.c_[X, -X].ravel(), total)
    np.testing.assert_allclose(found, right)


def test_linear_models_with_correlated_errors_are_exact(fit):
    fixed = lambda first, second, p: bump(first, second, {"s": 0.3})  # noqa: E731
    line = bmx.Model.linear(
        lambda x: [1, x], prior={"beta": dist.Normal(0, 2).expand([2])}, covariance=fixed
    )
    average = bmx.Average({"line": line, "one": bmx.Model(lambda x, p: 1.0)})
    post = fit(average, bmx.Data(X, Y, covariance=COVARIANCE))
    whitener = np.linalg.inv(np.linalg.cholesky(COVARIANCE + 0.09 * KERNEL))
    design = whitener @ np.vander(X, 2, increasing=True)
    mean, covariance, evidence = linear_posterior(
        design, whitener @ Y, 1, np.zeros(2), 4 * np.eye(2)
    )
    assert set(post.methods.values()) == {"exact"}
    np.testing.assert_allclose(post.summary()[["mean", "sd"]].T, [mean, np.diag(covariance) ** 0.5])
    np.testing.assert_allclose(
        [post.given(name).log_evidence for name in ("line", "one")],
        [
            evidence + np.linalg.slogdet(whitener)[1],
            stats.multivariate_normal.logpdf(Y, np.ones(8), COVARIANCE),
        ],
    )


@pytest.mark.parametrize("n", [8, 120], ids=["small", "fast-math"])
@pytest.mark.slow
def test_a_kernel_with_an_unknown_scale(fit, n, fast_math_flags):
    x = np.linspace(0, 4, n)
    y = x + 0.4 * np.sin(2 * x) + 0.2 * np.random.default_rng(1).normal(size=n)
    values, vectors = np.linalg.eigh(np.exp(-(np.subtract.outer(x, x) ** 2)))

    def log_density(a, s):
        terms = stats.norm.logpdf(y @ vectors, a * (x @ vectors), (0.04 + s**2 * values) ** 0.5)
        return terms.sum(axis=1) + (stats.norm.logpdf(a, 0, 2) + stats.halfnorm.logpdf(s))[:, 0]

    model = bmx.Model(lambda x, p: p["a"] * x, covariance=bump)
    post = fit(bmx.Average({"m": model}, PRIOR), bmx.Data(x, y, 0.2))
    assert fast_math_flags == [n > 8]
    assert_matches(post, ["a", "s"], integrate(log_density, (-1, 3), (0, 4), points=250))


def test_many_correlated_models_match_generalised_least_squares():
    rng = np.random.default_rng(0)
    correlation, sds = np.corrcoef(rng.normal(size=(9, 30))), rng.uniform(0.5, 2, 9)
    kept = np.arange(9) != 4
    weights, variance = bmx.kernels.correlated_fusion_weights(
        np.where(kept, sds**2, np.inf), jnp.array(correlation)
    )
    covariance = (correlation * np.outer(sds, sds))[kept][:, kept]
    precisions = np.linalg.solve(covariance, np.ones(8))
    np.testing.assert_allclose(weights, np.insert(precisions, 4, 0) / precisions.sum(), atol=1e-12)
    assert variance == pytest.approx(1 / precisions.sum())
