"""Mixtures and their weights, against the formulas written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import bmxjax as bmx

X = np.linspace(0.1, 2, 9)
Y = np.sin(2 * X)
DATA = bmx.Data(X, Y, 0.2)
PRIOR = {"a": dist.Normal(0, 1), "b": dist.Normal(0, 2)}
PARAMS = {"a": 0.7, "b": -1.3}
# Not in alphabetical order, which is what JAX gives a dict.
MODELS = {
    "z": bmx.Model(lambda x, p: p["a"] * x, lambda x, p: 0.1 * x**2),
    "m": bmx.Model(lambda x, p: 1 - p["a"] * x**2, 0.3),
}
MEANS, VARIANCES = np.array([0.7 * X, 1 - 0.7 * X**2]), np.array([0.1 * X**2, 0.3 + 0 * X])
WEIGHTS = np.array([expit(1 - 1.3 * X), expit(1.3 * X - 1)])


def logistic(x, p):
    first = jax.nn.sigmoid(1 + p["b"] * x)
    return {"m": 1 - first, "z": first}


def test_a_mixture_of_densities():
    mixture = bmx.Mixture(MODELS, PRIOR, weights=logistic, of="densities")
    right = logsumexp(stats.norm.logpdf(Y, MEANS, (VARIANCES + 0.04) ** 0.5), b=WEIGHTS, axis=0)
    np.testing.assert_allclose(mixture.pointwise_log_likelihood(PARAMS, DATA), right, rtol=1e-12)
    np.testing.assert_allclose(jax.jit(mixture.log_likelihood)(PARAMS, DATA), right.sum())

    mean, prediction = np.sum(WEIGHTS * MEANS, axis=0), mixture.predict(PARAMS, X)
    np.testing.assert_allclose(prediction.mean, mean)
    np.testing.assert_allclose(
        prediction.sd**2, np.sum(WEIGHTS * (VARIANCES + (MEANS - mean) ** 2), axis=0)
    )
    np.testing.assert_allclose(prediction.weights["z"], WEIGHTS[0])
    cdf = np.sum(WEIGHTS * stats.norm.cdf(prediction.interval(0.8)[1], MEANS, VARIANCES**0.5), 0)
    np.testing.assert_allclose(cdf, 0.9)
    curve = mixture.predict(PARAMS, X, kind="mean")
    np.testing.assert_allclose([curve.mean, curve.sd], [mean, 0 * mean], atol=1e-14)


def test_a_mixture_of_means_takes_any_weights():
    weights = np.array([1 - 1.3 * X, 0.5 + 0 * X])
    mixture = bmx.Mixture(MODELS, PRIOR, weights=lambda x, p: [1 + p["b"] * x, 0.5], of="means")
    mean, variance = np.sum(weights * MEANS, axis=0), np.sum(weights**2 * VARIANCES, axis=0)
    right = stats.norm.logpdf(Y, mean, (variance + 0.04) ** 0.5).sum()
    np.testing.assert_allclose(mixture.log_likelihood(PARAMS, DATA), right)
    np.testing.assert_allclose(mixture.predict(PARAMS, X).sd ** 2, variance)
    np.testing.assert_allclose(bmx.kernels.mix_means(weights, MEANS, VARIANCES), [mean, variance])


def test_any_distribution_and_vector_observations_mix_as_wholes():
    y = np.column_stack([Y, -Y])
    models = {
        "normal": bmx.Model(lambda x, p: p["a"] * jnp.array([x, -x]), 0.1),
        "heavy": bmx.Model.from_distribution(lambda x, p: dist.Cauchy(jnp.zeros(2), 2.0)),
    }
    mixture = bmx.Mixture(models, PRIOR, weights=lambda x, p: [0.8, 0.2], of="densities")
    each = [stats.norm.logpdf(y, 0.7 * np.c_[X, -X], 0.1**0.5), stats.cauchy.logpdf(y, 0, 2)]
    right = logsumexp(np.sum(each, axis=2), b=[[0.8], [0.2]], axis=0).sum()
    np.testing.assert_allclose(mixture.log_likelihood(PARAMS, bmx.Data(X, y)), right)


@pytest.mark.parametrize("of", ["densities", "means"])
@pytest.mark.slow_after(1)
def test_a_model_with_no_weight_may_be_undefined(of):
    def mixture(low):
        models = {
            "root": bmx.Model(lambda x, p: jnp.sqrt(p["a"] * low(1 - x)), lambda x, p: low(1 - x)),
            "line": bmx.Model(lambda x, p: p["a"] * x, 0.1),
        }

        def weights(x, p):
            first = jnp.where(x < 1, jax.nn.sigmoid(p["b"]), 0.0)
            return first, 1 - first

        noise = lambda x, p: p["b"] ** 2  # noqa: E731
        return bmx.Mixture(models, PRIOR, weights=weights, of=of, noise_variance=noise)

    undefined, defined = (
        jax.value_and_grad(mixture(low).log_density)(PARAMS, DATA) for low in (jnp.array, jnp.abs)
    )
    np.testing.assert_allclose(jax.tree.leaves(undefined), jax.tree.leaves(defined))


FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 5)), columns=[*"uvfgh"])
TABLES = {name: bmx.Model.from_columns(name, 0.1) for name in "fgh"}
BUILT_IN = {
    "simplex": lambda data: bmx.weights.Constant(),
    "sum": lambda data: bmx.weights.Constant("sum"),
    **{
        shape: lambda data, shape=shape: bmx.weights.Switch(data, "u", shape=shape)
        for shape in ("logistic", "probit", "cosine", "step")
    },
    "softmax": lambda data: bmx.weights.Softmax(data, ["u", "v"]),
    "process": lambda data: bmx.weights.GaussianProcess(data, ["u", "v"]),
    "free process": lambda data: bmx.weights.GaussianProcess(data, ["u", "v"], constraint="sum"),
}


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.slow
def test_built_in_weights_sum_to_one_and_ignore_the_units_of_x(name):
    def prior_weights(frame):
        weights = BUILT_IN[name](bmx.Data(frame, frame.f))
        mixture = bmx.Mixture(TABLES, weights=weights, of="means")
        drawn = mixture.predict(mixture.sample_prior(1), frame).weights
        return weights.on_simplex, np.array(list(drawn.values()))

    on_simplex, weights = prior_weights(FRAME)
    np.testing.assert_allclose(weights.sum(axis=0), 1)
    assert weights.std() > 0.01
    assert not on_simplex or weights.min() >= 0
    rescaled = FRAME.assign(u=1e6 + 1e3 * FRAME.u, v=1e-9 * FRAME.v)
    np.testing.assert_allclose(prior_weights(rescaled)[1], weights, atol=1e-8)


@pytest.mark.parametrize(
    ("shape", "rise"),
    [
        ("logistic", expit),
        ("probit", stats.norm.cdf),
        ("cosine", lambda z: (1 - np.cos(np.pi * np.clip(z + 1, 0, 2) / 2)) / 2),
    ],
)
@pytest.mark.slow_after(1)
def test_a_switch_hands_over_in_the_order_of_the_models(shape, rise):
    mixture = bmx.Mixture(MODELS, PRIOR, weights=bmx.weights.Switch(X, shape=shape), of="means")
    params = PARAMS | {"weights.location": [1.2], "weights.width": [0.4]}
    np.testing.assert_allclose(
        mixture.predict(params, X).weights["m"], rise((X - 1.2) / 0.4), atol=1e-14
    )


def test_free_weights_treat_every_model_alike():
    mixture = bmx.Mixture(TABLES, weights=bmx.weights.Constant("sum"), of="means")
    slopes = jax.jacobian(
        lambda offset: jnp.stack(
            [*mixture.predict({"weights.offset": offset}, FRAME).weights.values()]
        )
    )(jnp.zeros(2))[:, 0]
    np.testing.assert_allclose(slopes @ slopes.T, np.eye(3) - 1 / 3, atol=1e-14)
