"""Fusion and mixture problems, each written once and built for bmxjax, NumPyro and PyMC.

A model is a function of an array module `xp`, the inputs and the parameters. It broadcasts, so
bmxjax can call it for one observation and the peers for all of them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

SIGMA = 0.1
PRIOR_SD = 2.0


class Problem(NamedTuple):
    means: tuple[Callable, Callable]
    truth: dict
    positive: tuple[str, ...]  # These have half-normal priors, and the rest normal ones.
    features: int = 0
    mixture: str | None = None  # "densities" or "means", with a logistic weight, or a fusion.


def variances(x):
    """The first model is good at small t, and the second at large t."""
    return 1e-3 + 0.02 * x["t"] ** 4, 1e-3 + 0.02 / (0.01 + x["t"] ** 4)


PROBLEMS = {
    "rational": Problem(
        (
            lambda xp, x, p: p["a"] + p["b"] * x["t"] + p["c"] * x["t"] ** 2,
            lambda xp, x, p: p["d"] / (1 + p["e"] * x["t"] ** 2),
        ),
        {"a": 2.0, "b": -0.3, "c": -0.5, "d": 1.8, "e": 0.5},
        ("e",),
    ),
    "transcendental": Problem(
        (
            lambda xp, x, p: p["a"] * xp.exp(-p["b"] * x["t"]),
            lambda xp, x, p: p["c"] * x["t"] ** -p["d"] + 0.3 * xp.sin(p["e"] + x["t"]),
        ),
        {"a": 2.0, "b": 0.7, "c": 0.9, "d": 0.8, "e": 0.4},
        ("b", "d", "e"),
    ),
    "50 parameters": Problem(
        (
            lambda xp, x, p: x["u"] @ p["a"] + p["c"],
            lambda xp, x, p: p["d"] * xp.tanh(x["v"] @ p["b"]),
        ),
        {"a": np.linspace(-0.5, 0.5, 24), "b": np.linspace(-0.3, 0.3, 24), "c": 0.5, "d": 1.5},
        ("d",),
        features=24,
    ),
    # Its three coefficients trade against each other, along a bent ridge.
    "curved": Problem(
        (
            lambda xp, x, p: p["a"] + p["b"] * x["t"],
            lambda xp, x, p: (p["c"] + p["d"] * x["t"]) / (1 + p["e"] * x["t"] ** 2),
        ),
        {"a": 1.0, "b": 0.5, "c": 1.0, "d": 1.0, "e": 0.5},
        ("e",),
    ),
}
for kind in ("densities", "means"):
    PROBLEMS[f"mixture of {kind}"] = Problem(
        (
            lambda xp, x, p: p["a"] + p["b"] * x["t"],
            lambda xp, x, p: p["d"] / (1 + p["e"] * x["t"] ** 2),
        ),
        {"a": 2.0, "b": -0.3, "d": 1.8, "e": 0.9, "u": 3.0, "v": -2.0},
        ("e",),
        mixture=kind,
    )


def first_weight(xp, x, p):
    return 1 / (1 + xp.exp(-p["u"] - p["v"] * x["t"]))


def mixture_log_density(problem, xp, x, y, p):
    """The log density of each observation, less a constant. The models have variance 0."""
    weight, (first, second) = first_weight(xp, x, p), (f(xp, x, p) for f in problem.means)
    if problem.mixture == "means":
        return -0.5 * ((y - second - weight * (first - second)) / SIGMA) ** 2
    log_odds = p["u"] + p["v"] * x["t"]
    terms = [-0.5 * ((y - mean) / SIGMA) ** 2 for mean in (first, second)]
    return xp.logaddexp(terms[0], terms[1] - log_odds) + xp.log(weight)


def fusion_terms(x):
    """Return the two weights and the total sd."""
    first, second = variances(x)
    fused = 1 / (1 / first + 1 / second)
    return fused / first, fused / second, (SIGMA**2 + fused) ** 0.5


def fused_mean(problem, xp, x, p, first, second):
    return first * problem.means[0](xp, x, p) + second * problem.means[1](xp, x, p)


def simulate(problem, n, seed=0):
    rng = np.random.default_rng(seed)
    x = {"t": rng.uniform(0.05, 3.0, n)}
    if problem.features:
        for name in "uv":
            common = rng.normal(size=(n, 1))
            x[name] = 0.6 * common + 0.8 * rng.normal(size=(n, problem.features))
    *weights, sd = fusion_terms(x)
    if problem.mixture:
        first = first_weight(np, x, problem.truth)
        first = first if problem.mixture == "means" else rng.random(n) < first
        weights, sd = (first, 1 - first), SIGMA
    return x, fused_mean(problem, np, x, problem.truth, *weights) + sd * rng.normal(size=n)


def numpyro_prior(problem):
    import numpyro.distributions as dist

    def prior(name):
        return dist.HalfNormal(PRIOR_SD) if name in problem.positive else dist.Normal(0.0, PRIOR_SD)

    return {name: prior(name).expand(np.shape(value)) for name, value in problem.truth.items()}


def bmx_combination(problem):
    import jax.numpy as jnp

    import bmxjax as bmx

    def weights(x, p):
        first = first_weight(jnp, x, p)
        return first, 1 - first

    if problem.mixture:
        models = {str(k): bmx.Model(partial(f, jnp)) for k, f in enumerate(problem.means)}
        return bmx.Mixture(models, numpyro_prior(problem), weights=weights, of=problem.mixture)

    def model(k):
        return bmx.Model(lambda x, p: problem.means[k](jnp, x, p), lambda x, p: variances(x)[k])

    return bmx.Fusion({"near": model(0), "far": model(1)}, numpyro_prior(problem))


def numpyro_model(problem):
    """Return a model of (x, y, terms). Passing `fusion_terms(x)` saves computing them each time."""
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    prior = numpyro_prior(problem)

    def model(x, y, terms=None):
        p = {name: numpyro.sample(name, distribution) for name, distribution in prior.items()}
        if problem.mixture:
            numpyro.factor("y", mixture_log_density(problem, jnp, x, y, p).sum())
            return
        *weights, sd = fusion_terms(x) if terms is None else terms
        mean = fused_mean(problem, jnp, x, p, *weights)
        numpyro.sample("y", dist.Normal(mean, sd, validate_args=False), obs=y)

    return model


def pymc_model(problem, x, y):
    """The weights and the sd are computed beforehand, so PyMC folds them into constants."""
    import pymc as pm
    import pytensor.tensor as pt

    with pm.Model() as model:
        p = {
            name: (pm.HalfNormal if name in problem.positive else pm.Normal)(
                name, sigma=PRIOR_SD, shape=np.shape(value)
            )
            for name, value in problem.truth.items()
        }
        *weights, sd = fusion_terms(x)
        columns = {name: pt.as_tensor(column) for name, column in x.items()}
        if problem.mixture:
            pm.Potential("y", mixture_log_density(problem, pt, columns, y, p).sum())
        else:
            pm.Normal("y", fused_mean(problem, pt, columns, p, *weights), sd, observed=y)
    return model
