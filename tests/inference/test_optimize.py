"""Modes and Laplace evidences, and their derivatives, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from answers import integrate, linear_posterior
from scipy.optimize import minimize_scalar
from scipy.stats import norm

import bmxjax as bmx

RNG = np.random.default_rng(0)
X = np.linspace(0.1, 2, 30)
NOISE = 0.2 * RNG.normal(size=len(X))
Y = 1 + 0.5 * X + NOISE


def alone(mean, prior):
    return bmx.Fusion({"m": bmx.Model(mean)}, prior)


def line(scale):
    return alone(lambda x, p: p["b"][0] + p["b"][1] * x, {"b": dist.Normal(0, scale).expand([2])})


def exact_line(x, y, scale):
    design = np.column_stack([np.ones_like(x), x])
    return linear_posterior(design, y, 0.04, np.zeros(2), scale**2 * np.eye(2))


@pytest.mark.slow
def test_badly_scaled_problem_and_new_data_compile_nothing(compilations):
    bmx.optimize(line(1.0), bmx.Data(X, Y, 0.2))
    x = 1e6 * (1 + X / 100)
    with compilations() as names:
        best = bmx.optimize(line(1e4), bmx.Data(x, Y, 0.2))
    design = np.vstack([np.column_stack([np.ones_like(x), x]) / 0.2, np.eye(2) / 1e4])
    expected = np.linalg.lstsq(design, np.append(Y / 0.2, [0, 0]))[0]
    assert best.converged
    assert not names
    np.testing.assert_allclose(best.params["b"], expected, rtol=1e-5)


@pytest.mark.slow
def test_bounded_modes_have_no_jacobian_and_may_lie_on_the_bound():
    prior = {"a": dist.HalfNormal(1), "g": dist.LogNormal(0, 2), "u": dist.Uniform(0, 1)}
    fusion, data = alone(lambda x, p: 3 + p["a"] * x, prior), bmx.Data(X, Y, 0.2)
    best = bmx.optimize(fusion, data)
    assert best.converged
    found = np.hstack([best.params[name] for name in "ag"])
    np.testing.assert_allclose(found, [0, np.exp(-4)], atol=1e-5)
    np.testing.assert_allclose(best.log_density, fusion.log_density(best.params, data))


@pytest.mark.slow
def test_an_average_of_models_with_many_modes_under_vmap():
    models = {
        "wave": bmx.Model(lambda x, p: jnp.sin(p["w"] * x), prior={"w": dist.Uniform(0, 60)}),
        "flat": bmx.Model(lambda x, p: p["c"], prior={"c": dist.Normal(0.1, 1)}),
    }
    ys, average = np.sin(np.array([[7.0], [31.0]]) * X) + NOISE, bmx.Average(models)
    best = jax.vmap(lambda y: bmx.optimize(average, bmx.Data(X, y, 0.2)))(ys)
    grid = np.linspace(0, 60, 60001)
    expected = [grid[np.sum((np.sin(grid[:, None] * X) - y) ** 2, axis=1).argmin()] for y in ys]
    assert best.converged.all()
    np.testing.assert_allclose(best.params["wave.w"], expected, atol=1e-3)
    np.testing.assert_allclose(best.params["flat.c"], 0.1, atol=1e-5)


@pytest.mark.slow
def test_the_optimum_has_two_implicit_derivatives():
    def mode(inputs):
        fusion = alone(lambda x, p: jnp.exp(p["r"] * x), {"r": dist.HalfNormal(inputs[0])})
        return bmx.optimize(fusion, bmx.Data(X, Y * inputs[1], 0.2), starts=1).params["r"]

    def reference(inputs):
        def loss(r):
            return np.sum((Y * inputs[1] - np.exp(r * X)) ** 2) / 0.04 + (r / inputs[0]) ** 2

        return minimize_scalar(loss, (0.1, 0.5), tol=1e-12).x

    def differences(function, at):
        return np.array([function(at + h) - function(at - h) for h in 1e-3 * np.eye(2)]) / 2e-3

    at = np.array([0.05, 1.0])
    hessian, slope = jax.jit(jax.jacfwd(lambda i: (jax.grad(mode)(i),) * 2, has_aux=True))(at)
    np.testing.assert_allclose(slope, differences(reference, at), rtol=2e-3)
    expected = differences(lambda inputs: differences(reference, inputs), at)
    np.testing.assert_allclose(hessian, expected, rtol=0.02)


@pytest.mark.slow
def test_laplace_evidence_and_its_gradient_are_exact_for_a_linear_model():
    def evidence(scale, stretch):
        return bmx.laplace_evidence(line(scale), bmx.Data(X * stretch, Y, 0.2), starts=1)

    value, slopes = jax.jit(jax.value_and_grad(evidence, argnums=(0, 1)))(0.7, 1.0)
    ends = [exact_line(X * (1 + b), Y, 0.7 + a)[2] for a, b in 1e-4 * np.r_[np.eye(2), -np.eye(2)]]
    np.testing.assert_allclose(value, exact_line(X, Y, 0.7)[2])
    np.testing.assert_allclose(slopes, np.subtract(ends[:2], ends[2:]) / 2e-4, rtol=1e-5)


@pytest.mark.slow
def test_laplace_evidence_sums_over_modes_and_models():
    models = {
        "square": bmx.Model(lambda x, p: p["a"] ** 2 + x / 2),
        "fixed": bmx.Model(lambda x, p: 0.9 + x / 2),
        "useless": bmx.Model(lambda x, p: x, np.inf),
    }
    average = bmx.Average(models, {"a": dist.Normal(0.2, 1)})

    def log_likelihood(level):
        return norm.logpdf(Y, level + X / 2, 0.2).sum(axis=-1)

    square = integrate(lambda a: log_likelihood(a**2) + norm.logpdf(a[:, 0], 0.2), (-3, 3))
    expected = np.logaddexp(square.log_evidence, log_likelihood(0.9)) - np.log(3)
    assert abs(bmx.laplace_evidence(average, bmx.Data(X, Y, 0.2)) - expected) < 0.002


@pytest.mark.parametrize(
    ("options", "error"),
    [({}, 1e-7), ({"batch_size": 256, "polish": False, "tolerance": 1.0, "starts": 1}, 3e-3)],
    ids=["sampled-starts", "minibatches-alone"],
)
@pytest.mark.slow
def test_much_data(options, error):
    x = np.linspace(0, 2, 5000)
    y = 1 + x / 2 + 0.2 * np.random.default_rng(1).normal(size=len(x))
    design = np.column_stack([np.ones_like(x), x]) / 0.2
    expected = np.linalg.solve(design.T @ design + np.eye(2) / 0.02**2, design.T @ y / 0.2)
    best = bmx.optimize(line(0.02), bmx.Data(x, y, 0.2), **options)
    assert best.converged
    np.testing.assert_allclose(best.params["b"], expected, atol=error)


def test_a_mean_of_nan_is_refused_by_name():
    with pytest.raises(ValueError, match=r"'m'.*row 3"):
        bmx.optimize(alone(lambda x, p: jnp.sqrt(0.25 - x), {}), bmx.Data(X, Y, 0.2))


@pytest.mark.slow
def test_an_optimiser_takes_its_own_steps_and_warns_of_nonconvergence():
    fusion, data, init = line(1.0), bmx.Data(X, Y, 0.2), {"b": np.zeros(2)}
    options = {"optimizer": optax.sgd(1e-4), "steps": 1, "starts": 1, "polish": False}
    with pytest.warns(bmx.ConvergenceWarning, match="steps="):
        best = bmx.optimize(fusion, data, init=init, **options)
    assert not best.converged
    np.testing.assert_allclose(best.params["b"], 1e-4 * np.array([Y.sum(), Y @ X]) / 0.04)


@pytest.mark.parametrize(
    ("model", "options", "error", "words"),
    [
        (bmx.Model.from_numpy(lambda x, p: p["a"] * x), {}, ValueError, "from_numpy.*Use fit"),
        (bmx.Model(lambda x, p: jnp.floor(p["a"])), {}, ValueError, "no gradient"),
        (bmx.Model(lambda x, p: p["a"]), {"optimizer": "adam"}, TypeError, "optax.adam"),
        (bmx.Model(lambda x, p: p["a"]), {"starts": 0}, ValueError, "starts is 0"),
        (bmx.Model(lambda x, p: p["a"]), {"init": {"a": -1.0}}, ValueError, "support"),
    ],
)
def test_refusals(model, options, error, words):
    fusion = bmx.Fusion({"m": model}, {"a": dist.HalfNormal(1)})
    with pytest.raises(error, match=words):
        bmx.optimize(fusion, bmx.Data(X, Y, 0.2), **options)


@pytest.mark.slow
def test_derivatives_commute_with_vmap():
    count = 2  # As many as there are modes and parameters, so a transposed axis raises no error.

    def compute(y):
        data = bmx.Data(X, y, 0.2)
        slope = bmx.optimize(line(1.0), data, starts=2).params["b"][1]
        return bmx.laplace_evidence(line(1.0), data, starts=2) + 100 * slope

    responses, design = Y + RNG.normal(0, 0.1, (count, len(X))), np.vander(X, 2, increasing=True)
    precision = np.linalg.inv(design @ design.T + 0.04 * np.eye(len(X)))
    actual = jax.grad(lambda ys: jax.vmap(compute)(ys) @ np.arange(1.0, count + 1))(responses)
    expected = (100 * X - responses) @ precision * np.arange(1, count + 1)[:, None]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
