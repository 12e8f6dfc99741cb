"""A model from NumPy behaves like the same model in JAX."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import assert_matches, integrate
from scipy import stats

import bmxjax as bmx

X = {"t": np.linspace(0, 2, 7), "label": list("abcdefg")}
Y = np.exp(-X["t"]) + 0.1 * np.cos(9 * X["t"])
PRIOR, PARAMS = {"k": dist.HalfNormal(2)}, {"k": 0.8}
COMBINATIONS = {
    "average": bmx.Average,
    "fusion": lambda *given: bmx.Fusion(*given, model_correlation=0.3),
    "densities": lambda *given: bmx.Mixture(
        *given, weights=lambda x, p: [0.7, 0.3], of="densities"
    ),
    "means": lambda *given: bmx.Mixture(*given, weights=lambda x, p: [1.2, -0.2], of="means"),
}


def in_place_decay(x, p):
    assert isinstance(x["t"], np.ndarray)
    x["t"] *= -float(p["k"])
    return np.exp(x["t"])


def pair(combine):
    other = bmx.Model(lambda x, p: 1 / (1 + p["k"] * x["t"]), 0.05)
    variance = lambda x, p: 0.01 * p["k"] + 0.01 * x["t"]  # noqa: E731
    boxed = bmx.Model.from_numpy(in_place_decay, variance)
    traced = bmx.Model(lambda x, p: jnp.exp(-p["k"] * x["t"]), variance)
    return [combine({"decay": model, "other": other}, PRIOR) for model in (boxed, traced)]


@pytest.mark.parametrize("name", COMBINATIONS)
@pytest.mark.slow_after(1)
def test_likelihoods_and_predictions_match(name):
    data = bmx.Data(X, Y, 0.1)

    def results(combination):
        prediction = combination.predict(PARAMS, {"t": [0.3, 2.5]})
        batch = jax.jit(jax.vmap(combination.log_density, (0, None)))(
            {"k": jnp.ones(2).at[0].set(2)}, data
        )
        pointwise = combination.pointwise_log_likelihood(PARAMS, data).ravel()
        return np.hstack([pointwise, batch, prediction.mean, prediction.sd, *prediction.interval()])

    np.testing.assert_allclose(*map(results, pair(COMBINATIONS[name])))


@pytest.mark.parametrize("name", ["fusion", "densities"])
@pytest.mark.slow
def test_fits_match_quadrature(fit, name):
    errors = {"covariance": 0.01 * (np.eye(7) + 1)} if name == "fusion" else {"sigma": 0.1}
    (boxed, traced), data = pair(COMBINATIONS[name]), bmx.Data(X, Y, **errors)
    density = jax.vmap(lambda k: traced.log_density({"k": k[0]}, data))
    post = fit(boxed, data)
    assert_matches(post, ["k"], integrate(lambda k: np.array(density(k)), (0, 8), points=2000))
    curves = jax.vmap(lambda k: traced.predict({"k": k}, X).mean)(post.draws["k"].ravel())
    np.testing.assert_allclose(post.predict(X).mean, curves.mean(axis=0))
    with warnings.catch_warnings(action="ignore"):  # The first row sways the fit.
        table = bmx.compare({"boxed": post, "traced": fit(traced, data)})
    assert abs(table.elpd_difference).max() < 0.2


def test_a_black_box_with_no_parameters_is_exact(fit):
    model = bmx.Model.from_numpy(lambda x, p: np.column_stack([x["t"], -x["t"]]), lambda x, p: 0.5)
    y = np.column_stack([Y, Y])
    post = fit(bmx.Average({"m": model}), bmx.Data(X, y))
    right = stats.norm.logpdf(y, np.c_[X["t"], -X["t"]], 0.5**0.5).sum()
    assert post.log_evidence == pytest.approx(right)
    np.testing.assert_allclose(post.predict({"t": [3.0]}).mean, [[3, -3]])


class SolverError(Exception):
    pass


@pytest.mark.parametrize("survived", [0, 700])
def test_an_exception_reaches_the_user_as_itself(fit, survived):
    calls = iter(range(survived))

    def fragile(x, p):
        if next(calls, None) is None:
            raise SolverError("no root")
        return p["k"] * x["t"]

    with pytest.raises(SolverError, match="no root") as caught:
        fit(bmx.Average({"m": bmx.Model.from_numpy(fragile)}, PRIOR), bmx.Data(X, Y, 0.1))
    assert "k = " in caught.value.__notes__[0]


def test_there_is_no_gradient():
    with pytest.raises(TypeError, match=r"'decay' comes from Model\.from_numpy"):
        jax.grad(pair(bmx.Fusion)[0].log_density)(PARAMS, bmx.Data(X, Y, 0.1))


def test_integer_columns_do_not_overflow_and_can_still_index():
    x = {"group": np.arange(20) % 2, "kelvin": 5000 * np.arange(1, 21)}
    expected = np.array([1.0, 2.0])[x["group"]] * x["kelvin"].astype(float) ** 4
    host_function = bmx.Model.from_numpy(
        lambda x, p: np.array([1.0, 2.0])[x["group"]] * x["kelvin"] ** 4
    )
    np.testing.assert_allclose(bmx.Average({"box": host_function}).predict({}, x).mean, expected)
