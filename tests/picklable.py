"""Models whose functions another process can import."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import bmxjax as bmx

X = np.linspace(0, 1, 20)
Y = 1 + 0.5 * X + 0.3 * np.random.default_rng(2).normal(size=20)
PRIOR, SLOPE = {"a": dist.Normal(0, 1)}, 0.5


def flat(x, p):
    return p["a"]


def sloped(x, p):
    return p["a"] + SLOPE * x


def hierarchy(x, y=None):
    a = numpyro.sample("a", dist.Normal(numpyro.sample("centre", dist.Normal()), 1))
    numpyro.sample("y", dist.Normal(a + x / 2, 0.3), obs=y)


def average():
    return bmx.Average({"flat": bmx.Model(flat), "sloped": bmx.Model(sloped)}, PRIOR)


def fit():
    return bmx.fit(average(), bmx.Data(X, Y, 0.3), draws=100)
