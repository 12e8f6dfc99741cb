"""Mistakes with mixtures, correlations, black boxes and comparisons name their cause."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from mistakes import refusal_test

import bmxjax as bmx

X, Y = np.array([1.0, 2.0, 3.0]), np.array([1.1, 1.9, 3.2])
DATA, PRIOR = bmx.Data(X, Y, 0.1), {"a": dist.Normal(0, 1)}
LINE = bmx.Model(lambda x, p: p["a"] * x, 0.1)
TWO, THREE = {"f": LINE, "g": LINE}, {"f": LINE, "g": LINE, "h": LINE}
INDEFINITE = np.array([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]])
CORRELATED = bmx.Data(X, Y, covariance=np.eye(3))
COUNTS = bmx.Model.from_distribution(lambda x, p: dist.Poisson(x))


def densities(weights):
    return bmx.Mixture(TWO, PRIOR, weights=weights, of="densities")


def fit(model=LINE, data=DATA, **options):
    return bmx.fit(bmx.Average({"m": model}, PRIOR), data, **options)


def with_kernel(kernel, data=DATA):
    return fit(bmx.Model(lambda x, p: p["a"] * x, covariance=kernel), data)


def compare_with(x, y):
    return bmx.compare({"one": fit(), "two": fit(data=bmx.Data(x, y, 0.1))})


VALUE_ERRORS = {
    "model 'g' is negative at row 1": lambda: bmx.fit(densities(lambda x, p: [x, 1 - x]), DATA),
    "do not sum to 1 at row 0": lambda: bmx.fit(densities(lambda x, p: [0.5, 0.6]), DATA),
    "do not sum to 1 at row 0 of x": lambda: densities(lambda x, p: [0.5, 0.6]).log_likelihood(
        {"a": 1.0}, DATA
    ),
    "negative at row 1 of x": lambda: densities(lambda x, p: [x, 1 - x]).predict({"a": 1.0}, X),
    r"weights gives shape \(1,\).*2 models": lambda: bmx.fit(densities(lambda x, p: 0.5), DATA),
    "no model named 'gg'": lambda: bmx.fit(densities(lambda x, p: {"f": 0.5, "gg": 0.5}), DATA),
    "weights reads the parameter 'b'": lambda: bmx.fit(densities(lambda x, p: [p["b"]] * 2), DATA),
    "weight is NaN": lambda: bmx.fit(densities(lambda x, p: [jnp.log(-x)] * 2), DATA),
    "can be negative.*constraint='simplex'": lambda: densities(bmx.weights.Constant("sum")),
    "of is 'density'": lambda: bmx.Mixture(TWO, weights=bmx.weights.Constant(), of="density"),
    "say with features=": lambda: bmx.weights.Softmax({"u": X, "v": Y}),
    "no column named 'w'": lambda: bmx.weights.Switch({"u": X}, "w"),
    "gives it no scale": lambda: bmx.weights.Softmax(X, lambda x: [x, 1.0]),
    "no parameter named 'widht'": lambda: densities(
        bmx.weights.Switch(X, prior={"widht": dist.HalfNormal()})
    ),
    "covariance is not positive semi-definite.*-0.8": lambda: bmx.Data(X, Y, covariance=INDEFINITE),
    "covariance is not symmetric": lambda: bmx.Data(X, Y, covariance=np.tril(np.ones((3, 3)))),
    r"covariance has shape \(3,\)": lambda: bmx.Data(X, Y, covariance=X),
    "sigma or covariance, not both": lambda: bmx.Data(X, Y, 0.1, covariance=np.eye(3)),
    "at most 10000": lambda: with_kernel(lambda a, b, p: 1.0, bmx.Data(*np.ones((2, 10_001)))),
    "covariance of the data is singular": lambda: with_kernel(lambda a, b, p: 1.0, bmx.Data(X, Y)),
    "model 'm' is not positive definite": lambda: with_kernel(lambda a, b, p: 1 + (a - b) ** 2),
    "model 'm' is not symmetric": lambda: with_kernel(lambda a, b, p: a),
    "model_correlation is not positive definite": lambda: bmx.Fusion(
        THREE, model_correlation=INDEFINITE
    ),
    "not a correlation matrix at row 0": lambda: bmx.fit(
        bmx.Fusion(THREE, PRIOR, model_correlation=lambda x, p: INDEFINITE), DATA
    ),
    "two exact copies": lambda: bmx.Fusion(TWO, model_correlation=1.0),
    "diagonal of model_correlation is 2": lambda: bmx.Fusion(TWO, model_correlation=2 * np.eye(2)),
    "data cannot have a covariance": lambda: bmx.fit(
        densities(lambda x, p: [0.5, 0.5]), CORRELATED
    ),
    "cannot use the data's covariance": lambda: fit(COUNTS, CORRELATED),
    r"shape \(3, 1\); it must be \(3,\)": lambda: fit(
        bmx.Model.from_numpy(lambda x, p: x[:, None])
    ),
    "reads the parameter 'b'": lambda: fit(bmx.Model.from_numpy(lambda x, p: p["b"] * x)),
    "NaN or infinite mean at row 0": lambda: fit(bmx.Model.from_numpy(lambda x, p: np.nan * x)),
    "from_numpy, so NUTS": lambda: fit(bmx.Model.from_numpy(lambda x, p: x), method="nuts"),
    "'a' enters only through steps": lambda: fit(
        bmx.Model(lambda x, p: jnp.floor(p["a"])), method="nuts"
    ),
    "different data: y differs at row 2": lambda: compare_with(X, [1.1, 1.9, 3.3]),
    "different data: x differs at row 0": lambda: compare_with(2 * X, Y),
    "different data: y has shape": lambda: compare_with(X[:2], Y[:2]),
    r"y has shape \(2,\), but the prediction": lambda: fit().predict(X).score(Y[:2]),
    "collinear, and their priors are so wide": lambda: bmx.fit(
        bmx.Fusion(
            {"m": bmx.Model.linear(lambda x: [x, x / 3])},
            {"beta": dist.Normal(0, 1e16).expand([2])},
        ),
        DATA,
    ),
}
TYPE_ERRORS = {
    "Mixture of means needs a mean": lambda: bmx.Mixture(
        {"f": LINE, "g": COUNTS}, weights=bmx.weights.Constant(), of="means"
    ),
    "weights must be a function": lambda: densities([0.5, 0.5]),
    "Pass the Data": lambda: bmx.weights.GaussianProcess(X, constraint="sum"),
    r"Data\(covariance=\)": lambda: bmx.Model(lambda x, p: x, covariance=np.eye(3)),
    "fits must be a dict": lambda: bmx.compare([1, 2]),
}

test_mistakes = refusal_test({ValueError: VALUE_ERRORS, TypeError: TYPE_ERRORS})
