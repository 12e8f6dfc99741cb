"""The reference problems of model mixing, which follow the tutorials of Taweret 1.3."""

import json
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtr

import bmxjax as bmx


class Case(NamedTuple):
    mixture: bmx.Mixture
    data: bmx.Data
    reference: dict
    points: dict | None


def small_coupling(g):
    """The mean and sd of the expansion to second order."""
    first, second = (2**0.5 * math.gamma(2 * j + 0.5) * (-4) ** j for j in (0, 1))
    return first + second * g**2, math.hypot(first, second / 2) / 2**0.5 * 24 * g**4


def large_coupling(g):
    terms = [math.gamma(k / 2 + 0.25) * (-0.5) ** k / (2 * math.factorial(k)) for k in range(3)]
    mean = sum(term * g ** (-k - 0.5) for k, term in enumerate(terms))
    return mean, 2 * terms[2] * g**-3.5 / 6


def probit(x, p):
    z = p["b0"] + p["b1"] * x
    return ndtr(z), ndtr(-z)


def step(x, p):
    first = p["alpha"] * (x <= p["b0"]) + (1 - p["alpha"]) * (x >= p["b1"])
    return first, 1 - first


def lines(variance):
    return {
        "f1": bmx.Model(lambda x, p: (x + p["t1"]) / 2 - 2, variance),
        "f2": bmx.Model(lambda x, p: 3.7 - (x - p["t2"]) / 2, variance),
    }


def load(directory):
    """Return the cases in probit.json and calibration.json, by name."""
    expansions, calibration = (
        json.loads((directory / f"{name}.json").read_text()) for name in ("probit", "calibration")
    )

    def case(mixture, answers, data):
        data = bmx.Data(*(np.array(data[key]) for key in ("x", "y", "y_err")))
        return Case(mixture, data, answers["reference"], answers.get("loglik_points"))

    models = {
        name: bmx.Model(lambda g, p, f=f: f(g)[0], lambda g, p, f=f: jnp.square(f(g)[1]))
        for name, f in [("f1", small_coupling), ("f2", large_coupling)]
    }
    wide = {"b0": dist.Uniform(-20, 20), "b1": dist.Uniform(-20, 20)}
    shifts = {"t1": dist.Uniform(1, 6), "t2": dist.Uniform(-2, 3)}
    steps = {"b0": dist.Uniform(0, 9), "b1": dist.Uniform(0, 9), "alpha": dist.Uniform(0, 1)}
    smooth = {"b0": dist.Normal(0, 1), "b1": dist.Normal(0, 1)}
    mixtures = {
        "step_densities": bmx.Mixture(lines(0.09), steps | shifts, weights=step, of="densities"),
        "step_means": bmx.Mixture(lines(0.0), steps | shifts, weights=step, of="means"),
        "probit_densities": bmx.Mixture(
            lines(0.09), smooth | shifts, weights=probit, of="densities"
        ),
    }
    first = bmx.Mixture(models, wide, weights=probit, of="densities")
    return {"probit": case(first, expansions, expansions["data"])} | {
        name: case(mixture, calibration[name], calibration[name].get("data", calibration["data"]))
        for name, mixture in mixtures.items()
    }
