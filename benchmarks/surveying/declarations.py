"""The survey's problems, as a user of bmxjax declares them."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bmxjax as bmx

from . import problems
from .problems import PRIOR_SD, PROBLEMS, SIGMA, TABLES


def prior(width=2):
    return {"b": dist.Normal(0, PRIOR_SD).expand([width])}


def of_b(function, xp=jnp):
    return lambda x, p: function(xp, x, p["b"])


@cache
def fusion(name, constructor=bmx.Model, xp=jnp):
    def model(k):
        return constructor(of_b(problem.means[k], xp), lambda x, p: problems.variances(x)[k])

    problem = PROBLEMS[name]
    return bmx.Fusion({"low": model(0), "high": model(1)}, prior(len(problem.truth)))


@cache
def decays(models):
    # With their exponents as arrays, the models can share compiled code.
    means = [of_b(partial(problems.decay, power)) for power in jnp.array(problems.powers(models))]
    return bmx.Average(dict(zip(TABLES, map(bmx.Model, means))), prior())


@cache
def tables():
    models = {
        name: bmx.Model.from_columns(name, sd**2) for name, sd in zip(TABLES, problems.TABLE_SDS)
    }
    noise, correlation = of_b(problems.table_noise), problems.TABLE_CORRELATION
    return bmx.Fusion(models, prior(), model_correlation=correlation, noise_variance=noise)


@cache
def kernel():
    def covariance(first, second, p):
        return problems.kernel(jnp, first["t"], second["t"], p["b"])

    model = bmx.Model(lambda x, p: p["b"][0] * x["t"], covariance=covariance)
    return bmx.Average({"f0": model}, prior())


def poisson(x, p):
    return dist.Poisson(jnp.exp(problems.line(x, p["b"])))


def poisson_in_numpyro(x, y=None):
    b = numpyro.sample("b", prior()["b"].to_event(1))
    with numpyro.plate("rows", len(x["t"])):
        numpyro.sample("y", poisson(x, {"b": b}), obs=y)


def mixture(weights, of, shared=None, models=2):
    columns = {name: bmx.Model.from_columns(name) for name in TABLES[:models]}
    return bmx.Mixture(columns, shared, weights=weights, of=of)


def handover(x, p):
    first = jax.nn.sigmoid(problems.line(x, p["b"]))
    return first, 1 - first


def process(data):
    return mixture(bmx.weights.GaussianProcess(data, "t"), "means")


# The problem whose data each takes, and a function from those data to the combination.
COMBINATIONS = {
    "saturation": ("saturation", lambda _: fusion("saturation")),
    "ridge": ("ridge", lambda _: fusion("ridge")),
    "wide": ("wide", lambda _: fusion("wide")),
    "black box": ("saturation", lambda _: fusion("saturation", bmx.Model.from_numpy, np)),
    "tables": ("tables", lambda _: tables()),
    "2 decays": ("decay", lambda _: decays(2)),
    "30 decays": ("decay", lambda _: decays(30)),
    "kernel": ("kernel", lambda _: kernel()),
    "counts": (
        "counts",
        lambda _: bmx.Average({"f0": bmx.Model.from_distribution(poisson)}, prior()),
    ),
    "numpyro": (
        "counts",
        lambda _: bmx.Average({"f0": bmx.Model.from_numpyro(poisson_in_numpyro)}),
    ),
    "handover": ("handover", lambda _: mixture(handover, "densities", prior())),
    "constant": ("tables", lambda _: mixture(bmx.weights.Constant(), "means", models=30)),
    "switch": ("handover", lambda data: mixture(bmx.weights.Switch(data, "t"), "densities")),
    "softmax": ("blend", lambda data: mixture(bmx.weights.Softmax(data, "t"), "means")),
    "simplex process": ("blend", process),
}


def declare(name, n, seed):
    problem, combination = COMBINATIONS[name]
    data = bmx.Data(*PROBLEMS[problem].data(n, seed), SIGMA)
    return combination(data), data


@cache
def regressions(widths):
    def model(width):
        return bmx.Model.linear(lambda x: x[:width], "b", prior=prior(width))

    return bmx.Average({name: model(width) for name, width in zip(TABLES, widths)})


def declare_linear(problem, n, seed):
    X, y, covariance = problem.data(n, seed)
    data = bmx.Data(X, y, covariance=covariance) if problem.correlated else bmx.Data(X, y, SIGMA)
    return regressions(problem.widths), data


def side_by_side(draws):
    """Return a dict of draws as one array, (chain, draw, number)."""
    columns = [np.reshape(each, (*each.shape[:2], -1)) for _, each in sorted(draws.items())]
    return np.concatenate(columns, axis=2)
