"""Each mistake gets an error that names its cause, before any sampling."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from mistakes import refusal_test

import bmxjax as bmx
from bmxjax.inference.policy import Sampling

X, Y = np.array([1.0, 2.0, 3.0]), np.array([1.1, 1.9, 3.2])
PRIOR = {"a": dist.Normal(0, 1)}
THREE = {"a": dist.Normal().expand([3])}
LINE = bmx.Model(lambda x, p: p["a"] * x, 0.1)


@pytest.fixture(autouse=True)
def _no_sampling(monkeypatch):
    monkeypatch.setattr(Sampling, "run", lambda *_: pytest.fail("It began to sample."))


def fit(mean=lambda x, p: p["a"] * x, variance=0.0, x=X, y=Y, sigma=0.1, prior=PRIOR, **options):
    return bmx.fit(
        bmx.Fusion({"m": bmx.Model(mean, variance)}, prior), bmx.Data(x, y, sigma), **options
    )


def average(models, y=Y):
    return bmx.fit(bmx.Average(models, PRIOR), bmx.Data(X, y, 0.1))


def counts(distribution):
    return {"m": bmx.Model.from_distribution(distribution)}


VALUE_ERRORS = {
    "y is NaN at row 1": lambda: bmx.Data(X, [1, np.nan, 2]),
    "y is NaN at row 2": lambda: bmx.Data(X, np.ma.masked_greater(Y, 3)),
    "x is inf at row 0": lambda: bmx.Data([np.inf, 1, 2], Y),
    "x has 2 rows but y has 3": lambda: bmx.Data(X[:2], Y),
    "columns of x have lengths": lambda: bmx.Data({"a": X, "b": X[:2]}, Y),
    "more than one column named 'a'": lambda: bmx.Data(
        pd.DataFrame(np.ones((3, 2)), columns=["a", "a"]), Y
    ),
    "not empty": lambda: bmx.Data([], []),
    "sigma is -0.1 at row 1.*negative": lambda: bmx.Data(X, Y, [0.1, -0.1, 0.1]),
    r"sigma has shape \(3, 1\)": lambda: bmx.Data(X, Y, np.ones((3, 1))),
    "variance is -1.0.*negative": lambda: bmx.Model(lambda x, p: x, -1),
    "prior_variance is -2": lambda: bmx.Fusion({"m": LINE}, PRIOR, prior_variance=-2),
    "no model named 'lin'.*Did you mean 'line'": lambda: bmx.Average(
        {"line": LINE}, probabilities={"lin": 1}
    ),
    "no model named 'lien'": lambda: average({"line": LINE}).given("lien"),
    "shadows": lambda: bmx.Average({"m": bmx.Model(lambda x, p: x, prior=PRIOR)}, PRIOR),
    "'a' is improper": lambda: fit(
        prior={"a": dist.ImproperUniform(dist.constraints.real, (), ())}
    ),
    "'a' is discrete": lambda: fit(prior={"a": dist.Poisson(1)}),
    "'a' gives NaN or infinite draws": lambda: fit(prior={"a": dist.Normal(0, np.inf)}),
    "model 'm' reads the parameter 'b', which has no prior": lambda: fit(lambda x, p: p["b"] * x),
    "no column named 'tim'.*Did you mean 'time'": lambda: fit(lambda x, p: x["tim"], x={"time": X}),
    r"y has shape \(3, 1\).*ravel": lambda: fit(y=Y[:, None]),
    r"gives shape \(1,\) for one observation": lambda: fit(x=X[:, None]),
    r"variance of model 'm' has shape \(3,\)": lambda: fit(variance=np.ones(3)),
    "negative variance at row 2": lambda: fit(variance=lambda x, p: 2.5 - x),
    "negative variance at row 0 for a = -": lambda: fit(variance=lambda x, p: p["a"]),
    r"reads x\['t'\], which is NaN or infinite at row 1": lambda: fit(
        lambda x, p: jnp.where(x["t"] > 0, p["a"], 0), x={"t": [1, np.nan, 2]}
    ),
    "NaN or infinite mean at row 0, at every start.*init=": lambda: fit(
        lambda x, p: jnp.log(-x * p["a"] ** 2)
    ),
    "NaN or infinite mean at row 1": lambda: fit(lambda x, p: p["a"] / (x - 2)),
    "past the end of an array at row 2": lambda: fit(
        lambda x, p: p["a"][x], x=[1, 2, 3], prior=THREE
    ),
    "past the end of an array at row 1": lambda: fit(
        lambda x, p: p["a"][x].sum(), x=[[0, 1], [1, 3], [0, 0]], prior=THREE
    ),
    "'m' indexes past the end of an array at row 1 of x": lambda: fit(
        lambda x, p: p["a"][x], x=[0, 1, 2], prior=THREE
    ).predict([2, 3]),
    "'m' has a negative variance at row 0 of x": lambda: fit(variance=lambda x, p: x).predict(
        [-1.0]
    ),
    "no parameter named 'b'": lambda: fit().expect(lambda p: p["b"]),
    "total variance is 0 at row 0": lambda: fit(sigma=0.0),
    "infinite at row 1.*No model is left": lambda: fit(
        variance=lambda x, p: jnp.where(x == 2, jnp.inf, 1.0)
    ),
    "'f', 'g' each have variance 0 at row 0": lambda: bmx.fit(
        bmx.Fusion({name: bmx.Model(lambda x, p: x) for name in "fg"}), bmx.Data(X, Y, 0.1)
    ),
    "row 0, which is outside its support": lambda: average(counts(lambda x, p: dist.Poisson(x))),
    "out-of-range argument": lambda: average(
        counts(lambda x, p: dist.Bernoulli(p["a"])), y=[0, 1, 1]
    ),
    "'broken' has a NaN": lambda: average(
        {
            "fine": bmx.Model(lambda x, p: jnp.exp(p["a"])),
            "broken": bmx.Model(lambda x, p: jnp.sqrt(-x)),
        }
    ),
    "method is 'hmc'": lambda: fit(method="hmc"),
    "chains is 0": lambda: fit(chains=0),
    "In init: There is no parameter named 'b'": lambda: fit(init={"b": 1.0}),
    "inside its prior's support": lambda: fit(prior={"a": dist.HalfNormal(1)}, init={"a": -1.0}),
    "at most 5000": lambda: fit(
        lambda x, p: p["a"].sum(), prior={"a": dist.Normal().expand([5001])}
    ),
    r"params lacks \['a'\]": lambda: bmx.Fusion({"m": LINE}, PRIOR).log_prior({}),
    "kind is 'curve'": lambda: fit().predict(X, kind="curve"),
    "needs sigma=": lambda: fit(sigma=X).predict(X, kind="observed"),
    r"each row had shape \(\)": lambda: fit().predict(X[:, None]),
    "cannot differentiate .m.*while_loop.*method='smc'": lambda: fit(
        lambda x, p: jax.lax.while_loop(lambda v: v < x, lambda v: v + 1, p["a"]), method="nuts"
    ),
    "level is 95": lambda: fit().predict(X).interval(95),
}
TYPE_ERRORS = {
    "NumPy.*jax.numpy": lambda: fit(lambda x, p: np.exp(p["a"] * x)),
    "math.*jax.numpy": lambda: fit(lambda x, p: math.sin(x)),
    "branches on x or p.*jnp.where": lambda: fit(lambda x, p: p["a"] if x > 1 else 0.0),
    "y holds '1,9' at row 1": lambda: bmx.Data(X, ["1", "1,9", "3"]),
    r"x\['t'\] holds 'n/a' at row 2": lambda: fit(
        lambda x, p: x["t"], x={"t": ["1", "2", "n/a"], "u": X}
    ),
    "must be a NumPyro distribution": lambda: fit(prior={"a": 1.0}),
    "needs a mean and a variance": lambda: bmx.Fusion(counts(lambda x, p: dist.Poisson(x))),
    "declare it with Model": lambda: bmx.Fusion({"m": lambda x, p: x}),
    "data must be a Data": lambda: bmx.fit(bmx.Fusion({"m": LINE}, PRIOR), (X, Y)),
    "got DataBatch.*use fit_batch": lambda: bmx.fit(
        bmx.Fusion({"m": LINE}, PRIOR), bmx.Data.stack([bmx.Data(X, Y)])
    ),
    "belongs to an Average": lambda: fit().model_probabilities,
}

test_mistakes = refusal_test({ValueError: VALUE_ERRORS, TypeError: TYPE_ERRORS})
