"""Likelihoods and predictions have two derivatives: in parameters, data and models' arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from transformations import assert_transforms

import bmxjax as bmx

X = np.linspace(0.2, 1.7, 32)
POINT = {
    "params": {"a": 0.8, "s": 0.4},
    "data": {"x": X, "y": np.sin(2 * X), "sigma": 0.3 + X / 10},
    "arrays": {"network": np.array([[0.5, -0.7], [0.3, 0.9]]), "scale": 1.5, "share": 0.3},
}


def network(weights, x, p):
    return p["a"] * jnp.tanh(weights[0] * x) @ weights[1]


def declare(kind, arrays):
    share, prior = arrays["share"], {"a": dist.Normal(0, arrays["scale"]), "s": dist.HalfNormal(1)}
    kernel = {"covariance": lambda u, v, p: p["s"] * jnp.exp(-((u - v) ** 2) / share)}
    models = {
        "network": bmx.Model(
            jax.tree_util.Partial(network, arrays["network"]),
            lambda x, p: p["s"] * x**2,
            **(kernel if kind == "kernel" else {}),
        ),
        "wave": bmx.Model(lambda x, p: jnp.sin(x / p["a"]) * x ** p["s"], share),
    }
    if kind == "limits":
        models["partial"] = bmx.Model(
            lambda x, p: jnp.sqrt(p["a"] * (x - 1)),
            lambda x, p: jnp.where(x < 1, jnp.inf, jnp.where(x < 1.5, p["s"], 0.0)),
        )
    if kind == "average":
        models["t"] = bmx.Model.from_distribution(lambda x, p: dist.Laplace(p["a"] - x, p["s"]))
        return bmx.Average(models, prior, probabilities={"network": share, "wave": 1, "t": 1})
    if kind in ("densities", "means"):

        def weights(x, p):
            return jax.nn.softmax(jnp.array([share, p["a"] * x]))

        return bmx.Mixture(models, prior, weights=weights, of=kind)
    return bmx.Fusion(models, prior, model_correlation=share if kind == "correlated" else None)


def build(kind, point):
    x, y, sigma = (point["data"][name] for name in ("x", "y", "sigma"))
    if kind == "kernel":
        data = bmx.Data(x, y, covariance=jnp.diag(sigma**2) + jnp.outer(sigma, sigma))
    else:
        data = bmx.Data(x, y, sigma)
    return declare(kind, point["arrays"]), point["params"], data


KINDS = ["limits", "average", "densities", "means", "correlated", "kernel"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_likelihoods(kind):
    def likelihoods(point):
        combination, params, data = build(kind, point)
        pointwise = combination.pointwise_log_likelihood(params, data)
        return combination.log_density(params, data), pointwise

    assert_transforms(likelihoods, POINT)


@pytest.mark.parametrize("kind", ["fusion", "limits", "densities"])
@pytest.mark.slow
def test_predictions(kind):
    def predictions(point):
        combination, params, data = build(kind, point)
        found = combination.predict(params, data.x, kind="observed", sigma=data.sigma)
        return found.mean, found.sd, found.interval(0.9), found.weights, found.conflict

    assert_transforms(predictions, POINT)


@pytest.mark.parametrize("moving", ["s", "x", "network"])
@pytest.mark.slow_after(1)
def test_one_input_moves_while_the_rest_are_constants(moving):
    """Custom derivatives then meet unbatched values with batched tangents."""

    def log_density(value):
        point = {
            group: {name: value if name == moving else old for name, old in inputs.items()}
            for group, inputs in POINT.items()
        }
        combination, params, data = build("limits", point)
        return combination.log_density(params, data)

    start = next(inputs[moving] for inputs in POINT.values() if moving in inputs)
    assert_transforms(log_density, start)
