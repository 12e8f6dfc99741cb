import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from jax.test_util import check_grads
from scipy import special, stats

import bmxjax as bmx

RNG = np.random.default_rng(0)
X, Y, SIGMA = RNG.uniform(0.2, 2, 9), RNG.normal(size=9), RNG.uniform(0.1, 0.4, 9)
DATA = bmx.Data(X, Y, SIGMA)
PRIOR = {"a": dist.Normal(0, 1), "s": dist.Uniform(0, 2)}
MODELS = {
    "z": bmx.Model(lambda x, p: p["a"] * x, lambda x, p: p["s"] * x**2),
    "b": bmx.Model(
        lambda x, p: jnp.exp(-p["k"][0] * x) + p["k"][1], 0.3, {"k": dist.Gamma(2, 1).expand([2])}
    ),
}
PARAMS = {"a": 0.4, "s": 0.6, "b.k": np.array([0.8, 0.1])}
MEANS, VARIANCES = np.array([0.4 * X, np.exp(-0.8 * X) + 0.1]), np.array([0.6 * X**2, 0.3 + 0 * X])
FUSION = bmx.Fusion(
    MODELS, PRIOR, prior_mean=1.5, prior_variance=4, noise_variance=lambda x, p: p["s"] / 10
)
AVERAGE = bmx.Average(MODELS, PRIOR, probabilities={"b": 1, "z": 3})


def test_fusion_matches_the_formula():
    variance = 1 / (1 / 4 + np.sum(1 / VARIANCES, axis=0))
    mean = variance * (1.5 / 4 + np.sum(MEANS / VARIANCES, axis=0))
    terms = stats.norm.logpdf(Y, mean, np.sqrt(SIGMA**2 + 0.06 + variance))
    log_prior = stats.norm.logpdf(0.4) + np.log(0.5) + stats.gamma.logpdf([0.8, 0.1], 2).sum()
    np.testing.assert_allclose(FUSION.pointwise_log_likelihood(PARAMS, DATA), terms, rtol=1e-12)
    np.testing.assert_allclose(
        FUSION.log_density(PARAMS, DATA), terms.sum() + log_prior, rtol=1e-12
    )
    prediction = jax.jit(FUSION.predict)(PARAMS, X)
    np.testing.assert_allclose(prediction.mean, mean, rtol=1e-12)
    np.testing.assert_allclose(
        prediction.interval(0.9), stats.norm.interval(0.9, mean, variance**0.5)
    )
    np.testing.assert_allclose(list(prediction.weights.values()), variance / VARIANCES, rtol=1e-12)


def test_average_matches_the_formula_and_keeps_its_order_under_jit():
    terms = stats.norm.logpdf(Y, MEANS, np.sqrt(SIGMA**2 + VARIANCES))
    np.testing.assert_allclose(AVERAGE.pointwise_log_likelihood(PARAMS, DATA), terms, rtol=1e-12)
    found = jax.jit(bmx.Average.log_likelihood)(AVERAGE, PARAMS, DATA)
    np.testing.assert_allclose(
        found, special.logsumexp(terms.sum(axis=1), b=[0.75, 0.25]), rtol=1e-12
    )
    np.testing.assert_allclose(AVERAGE.predict(PARAMS, X).mean, [0.75, 0.25] @ MEANS, rtol=1e-12)


@pytest.mark.parametrize("combination", [FUSION, AVERAGE], ids=["fusion", "average"])
@pytest.mark.slow_after(1)
def test_gradients_match_finite_differences(combination):
    @jax.jit
    def log_density(params, x, y):
        return combination.log_density(params, bmx.Data(x, y, SIGMA))

    check_grads(log_density, (PARAMS, X, Y), order=1)


def test_prior_is_minus_infinity_outside_its_support_under_jit():
    assert jax.jit(bmx.Fusion.log_prior)(FUSION, PARAMS | {"s": -1.0}) == -np.inf
    draws = jax.vmap(FUSION.sample_prior)(jax.random.split(jax.random.key(0), 2000))
    assert stats.kstest(draws["b.k"][:, 1], stats.gamma(2).cdf).pvalue > 0.001
    assert abs(np.corrcoef(draws["a"], draws["s"])[0, 1]) < 0.1


@pytest.mark.parametrize(
    "mean",
    [
        lambda x, p: p["k"][0] * jnp.sqrt(x - 1),
        lambda x, p: jnp.log(x * p["k"][0] - p["k"][0]),
        lambda x, p: jnp.tanh(jnp.log(x - 1) * jnp.ones(2) @ p["k"]),
    ],
)
@pytest.mark.slow_after(1)
def test_a_model_with_no_weight_may_be_nan_without_spoiling_gradients(mean):
    def fusion(mean):
        partial = bmx.Model(
            mean, lambda x, p: p["s"] / jnp.where(x > 1, x, 0.0), {"k": dist.Normal().expand([2])}
        )
        return bmx.Fusion({"z": MODELS["z"], "b": partial}, PRIOR)

    defined = fusion(lambda x, p: mean(jnp.where(x > 1, x, 2.0), p))
    found, expected = (
        jax.jit(jax.value_and_grad(each.log_likelihood, (0, 1)))(PARAMS, DATA)
        for each in (fusion(mean), defined)
    )
    assert np.isfinite(found[0])
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-12, equal_nan=False), found, expected
    )


def test_arrays_inside_a_model_get_gradients():
    class Line(eqx.Module):
        slope: jax.Array

        def __call__(self, x, p):
            return self.slope * x

    fusion = bmx.Fusion({"line": bmx.Model(Line(jnp.array(0.5)))})
    gradient = jax.jit(jax.grad(lambda fusion: fusion.log_likelihood({}, DATA)))(fusion)
    expected = np.sum((Y - 0.5 * X) * X / SIGMA**2)
    np.testing.assert_allclose(jax.tree.leaves(gradient.models[0].mean), [expected], rtol=1e-12)


def test_a_changed_closure_is_seen():
    slope = 1.0
    fusion = bmx.Fusion({"line": bmx.Model(lambda x, p: slope * x)})
    for slope in (1.0, 2.0):
        np.testing.assert_allclose(fusion.predict({}, X).mean, slope * X)


def test_vector_observations_are_fused_element_by_element():
    y = np.stack([Y, -Y], axis=1)
    models = {
        "first": bmx.Model(lambda x, p: jnp.array([x, 0.0]), np.array([0.0, np.inf])),
        "second": bmx.Model(lambda x, p: jnp.array([5.0, x**2]), 0.2),
    }
    expected = stats.norm.logpdf(Y, X, SIGMA) + stats.norm.logpdf(-Y, X**2, np.sqrt(SIGMA**2 + 0.2))
    found = bmx.Fusion(models).pointwise_log_likelihood({}, bmx.Data(X, y, SIGMA))
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_float32_stays_float32():
    data = bmx.Data(X.astype("f4"), Y.astype("f4"), 0.1)
    params = jax.tree.map(np.float32, PARAMS)
    for combination in (FUSION, AVERAGE):
        assert combination.log_density(params, data).dtype == np.float32
        assert combination.predict(params, data.x).sd.dtype == np.float32


@pytest.mark.parametrize(
    "table",
    [
        dict,
        pl.DataFrame,
        lambda columns: pd.DataFrame(columns, index=[7, 3, 3]).convert_dtypes(),
        lambda columns: pd.DataFrame(columns).astype({"t": "uint8", "group": "category"}),
    ],
)
def test_tables_and_integers_give_the_same_result_as_clean_floats(table):
    x = table({"t": [100, 200, 250], "group": [1, 0, 1], "label": ["a", "b", "c"]})
    model = bmx.Model(lambda x, p: p["level"][x["group"]] * x["t"] ** 9 / 1e20 + x["t"] ** -1)
    fusion = bmx.Fusion({"m": model}, {"level": dist.Normal().expand([2])})
    t = np.array([100.0, 200, 250])
    expected = stats.norm.logpdf([1, 2, 3], np.array([3, 2, 3]) * t**9 / 1e20 + 1 / t, 2).sum()
    np.testing.assert_allclose(
        fusion.log_likelihood({"level": [2, 3]}, bmx.Data(x, [1, 2, 3], 2)), expected
    )


def test_data_are_copied():
    y = Y.copy()
    data = bmx.Data(X, y)
    y[:] = 0
    np.testing.assert_array_equal(data.y, Y)


def test_new_hyperparameters_and_functions_compile_nothing(compilations):
    def log_density(scale, variance):
        fusion = bmx.Fusion(
            {"m": bmx.Model(lambda x, p: p["a"] * x, variance)}, {"a": dist.Normal(0, scale)}
        )
        return fusion.log_density({"a": 0.5}, DATA)

    first = log_density(1, 2)
    with compilations() as compiled:
        second = log_density(2.5, np.float64(0.3))
    assert compiled == []
    assert first != second


@pytest.mark.parametrize(
    ("distribution", "exact"),
    [
        (lambda x, p: dist.Binomial(x, probs=0.3), stats.binom(12, 0.3)),
        (
            lambda x, p: dist.TransformedDistribution(
                dist.Exponential(1.0), dist.transforms.AffineTransform(x, 2.0)
            ),
            stats.expon(12, 2),
        ),
    ],
    ids=["count-from-x", "no-mean-in-numpyro"],
)
@pytest.mark.slow_after(1)
def test_new_observations_from_a_distribution(distribution, exact):
    average = bmx.Average({"m": bmx.Model.from_distribution(distribution)})
    prediction = average.predict({}, [12], kind="observed")
    found = np.ravel([prediction.mean, prediction.sd, *prediction.interval(0.7)])
    np.testing.assert_allclose(found, [exact.mean(), exact.std(), *exact.interval(0.7)], rtol=0.03)
    assert average.log_likelihood({}, bmx.Data([12], [-1])) == -np.inf


@pytest.mark.slow
def test_new_multinomial_observations():
    model = bmx.Model.from_distribution(lambda x, p: dist.Multinomial(10, jnp.array([x, 1 - x])))
    low, high = bmx.Average({"m": model}).predict({}, [0.3], kind="observed").interval(0.8)
    np.testing.assert_array_equal([low[0], high[0]], stats.binom.interval(0.8, 10, [0.3, 0.7]))


def test_multinomial_totals_that_vary_by_row():
    model = bmx.Model.from_distribution(lambda x, p: dist.Multinomial(x, jnp.array([0.3, 0.7])))
    found = bmx.Average({"m": model}).log_likelihood({}, bmx.Data([3, 5], [[1, 2], [4, 1]]))
    np.testing.assert_allclose(found, stats.binom.logpmf([1, 4], [3, 5], 0.3).sum())


def test_functions_that_differ_only_in_a_derivative_rule_are_told_apart():
    def gradient(slope):
        identity = jax.custom_jvp(lambda a: a)
        identity.defjvps(lambda change, *_: slope * change)
        fusion = bmx.Fusion({"m": bmx.Model(lambda x, p: identity(p["a"]))}, {"a": dist.Normal()})
        return jax.grad(fusion.log_likelihood)({"a": 0.0}, bmx.Data([0.0], [1.0], 1.0))["a"]

    assert (gradient(2.0), gradient(3.0)) == (2, 3)
