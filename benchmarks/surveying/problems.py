"""The survey's problems, in NumPy alone. Nothing in bmxjax was tuned on them.

Unless it says otherwise, a problem has one vector of parameters `b`, with a normal prior. Its
functions take an array module `xp` and broadcast, so they serve one observation or all of them.
"""

from collections.abc import Callable
from functools import partial
from math import ceil, log2
from typing import NamedTuple

import numpy as np
from scipy.special import expit, gammaln

SIGMA, PRIOR_SD = 0.1, 2.0
LOG_2PI = np.log(2 * np.pi)


class Problem(NamedTuple):
    truth: np.ndarray
    simulate: Callable  # (rng, n, b) gives x and y.
    log_likelihood: Callable  # Of (xp, x, y, b), where x has been prepared.
    prepare: Callable = lambda x, y: x  # What a careful user of a peer computes only once.
    means: tuple = ()

    def data(self, n, seed):
        return self.simulate(np.random.default_rng([n, seed]), n, self.truth)

    def log_density(self, xp, x, y, b):
        return self.log_likelihood(xp, x, y, b) + log_normal(xp, b, 0, PRIOR_SD).sum()


def log_normal(xp, y, mean, sd):
    return -(((y - mean) / sd) ** 2 + LOG_2PI) / 2 - xp.log(sd)


def inputs(rng, n):
    return {"t": rng.uniform(0.1, 4, n)}


def variances(x):
    return (0.04 * x["t"] ** 2) ** 2, (0.15 / x["t"]) ** 2


def fusion_terms(x, y=None):
    first, second = variances(x)
    fused = first * second / (first + second)
    return x | {"weight": fused / first, "latent": fused, "sd": np.sqrt(SIGMA**2 + fused)}


def fused_mean(means, xp, x, b):
    return x["weight"] * means[0](xp, x, b) + (1 - x["weight"]) * means[1](xp, x, b)


def fusion(truth, *means, features=0):
    def simulate(rng, n, b):
        x = inputs(rng, n)
        if features:
            x |= {name: rng.normal(0, 0.07, (n, features)) for name in "uv"}
        terms = fusion_terms(x)
        return x, rng.normal(fused_mean(means, np, terms, b), terms["sd"])

    def log_likelihood(xp, x, y, b):
        residuals = (y - fused_mean(means, xp, x, b)) / x["sd"]
        return x["constant"] - (residuals**2).sum() / 2

    def prepare(x, y):
        terms = fusion_terms(x)
        return terms | {"constant": log_normal(np, 0, 0, terms["sd"]).sum()}

    return Problem(np.array(truth), simulate, log_likelihood, prepare, means)


def decay(power, xp, x, b):
    return b[0] * xp.exp(-xp.exp(b[1]) * x["t"] ** power)


def powers(models):
    """The exponent of each model of an average of decays. The first is the true one."""
    return np.linspace(1, 1.15, models).tolist()


def simulate_decay(rng, n, b):
    x = inputs(rng, n)
    return x, rng.normal(decay(1, np, x, b), SIGMA)


TABLES = [f"f{k}" for k in range(30)]
TABLE_SDS, TABLE_CORRELATION = np.linspace(0.1, 0.4, 30), 0.3


def table_noise(xp, x, b):
    return xp.exp(b[0] + b[1] * x["t"])


def fuse_tables(x, y=None):
    correlation = TABLE_CORRELATION + (1 - TABLE_CORRELATION) * np.eye(30)
    precisions = np.linalg.solve(correlation * np.outer(TABLE_SDS, TABLE_SDS), np.ones(30))
    mean = precisions @ [x[name] for name in TABLES] / precisions.sum()
    return {"t": x["t"], "mean": mean, "variance": SIGMA**2 + 1 / precisions.sum()}


def tables_sd(xp, x, b):
    return xp.sqrt(x["variance"] + table_noise(xp, x, b))


def simulate_tables(rng, n, b):
    x = inputs(rng, n)
    x |= {name: rng.normal(np.sin(x["t"]), sd) for name, sd in zip(TABLES, TABLE_SDS)}
    fused = fuse_tables(x)
    return x, rng.normal(fused["mean"], tables_sd(np, fused, b))


def kernel(xp, first, second, b):
    return 0.09 * xp.exp(-xp.exp(b[1]) * abs(first - second))


def kernel_covariance(xp, x, b):
    return kernel(xp, x["t"][:, None], x["t"], b) + SIGMA**2 * xp.eye(len(x["t"]))


def simulate_kernel(rng, n, b):
    x = inputs(rng, n)
    return x, b[0] * x["t"] + np.linalg.cholesky(kernel_covariance(np, x, b)) @ rng.normal(size=n)


def kernel_log_likelihood(xp, x, y, b):
    # With the residuals as a border, one factorisation gives their whitened values too.
    residuals = (y - b[0] * x["t"])[None]
    blocks = [[kernel_covariance(xp, x, b), residuals.T], [residuals, xp.full((1, 1), 1e30)]]
    root = xp.linalg.cholesky(xp.block(blocks))
    return log_normal(xp, root[-1, :-1], 0, 1.0).sum() - xp.log(xp.diag(root)[:-1]).sum()


def line(x, b):
    return b[0] + b[1] * x["t"]


def simulate_counts(rng, n, b):
    x = inputs(rng, n)
    return x, rng.poisson(np.exp(line(x, b))).astype(float)


def simulate_handover(rng, n, b, of="densities"):
    """Two tabulated models, of which the first gives way to the second."""
    x = inputs(rng, n)
    x |= {"f0": 1 + np.sin(x["t"]) / 3, "f1": 0.8 + np.cos(x["t"]) / 5}
    first = expit(line(x, b))
    first = rng.random(n) < first if of == "densities" else first
    return x, rng.normal(first * x["f0"] + (1 - first) * x["f1"], SIGMA)


def handover_log_likelihood(xp, x, y, b):
    odds = xp.exp(line(x, b))
    return xp.log((odds * x["first"] + x["second"]) / (1 + odds)).sum()


def handover_densities(x, y):
    first, second = (np.exp(log_normal(np, y, x[name], SIGMA)) for name in TABLES[:2])
    return {"t": x["t"], "first": first, "second": second}


PROBLEMS = {
    "saturation": fusion(
        [1.5, -0.3],
        lambda xp, x, b: b[0] * x["t"] / (1 + xp.exp(b[1]) * x["t"]),
        lambda xp, x, b: b[0] * xp.exp(-b[1]) * (1 - 1 / (1.5 + x["t"])),
    ),
    # Inputs far from 0 tie the intercept to the slope.
    "ridge": fusion(
        [-1.0, 0.02],
        lambda xp, x, b: xp.arcsinh(b[0] + b[1] * (100 + x["t"])),
        lambda xp, x, b: 0.9 * (b[0] + b[1] * (100 + x["t"])),
    ),
    "wide": fusion(
        np.cos(np.arange(200)),
        lambda xp, x, b: x["u"] @ b[:100] + x["v"] @ b[100:],
        lambda xp, x, b: xp.arcsinh(x["u"] @ b[:100]) + x["v"] @ b[100:],
        features=100,
    ),
    "decay": Problem(
        np.array([2.0, -0.5]),
        simulate_decay,
        lambda xp, x, y, b: log_normal(xp, y, decay(x["power"], xp, x, b), SIGMA).sum(),
    ),
    "tables": Problem(
        np.array([-3.0, 0.5]),
        simulate_tables,
        lambda xp, x, y, b: log_normal(xp, y, x["mean"], tables_sd(xp, x, b)).sum(),
        fuse_tables,
    ),
    "kernel": Problem(np.array([0.7, 0.5]), simulate_kernel, kernel_log_likelihood),
    "counts": Problem(
        np.array([0.3, 0.4]),
        simulate_counts,
        lambda xp, x, y, b: (y * line(x, b) - xp.exp(line(x, b))).sum() - x["constant"],
        lambda x, y: x | {"constant": gammaln(y + 1).sum()},
    ),
    "handover": Problem(
        np.array([3.0, -1.5]), simulate_handover, handover_log_likelihood, handover_densities
    ),
}
PROBLEMS["blend"] = PROBLEMS["handover"]._replace(simulate=partial(simulate_handover, of="means"))
FITTED_ROWS = 200  # Of the posterior that predicts, where a row's size counts the new inputs.


def prepared(name, n, seed, models=1):
    """Return the (x, y) of `log_density`, for each model of an average."""
    x, y = PROBLEMS[name].data(n, seed)
    x = PROBLEMS[name].prepare(x, y)
    return [(x | {"power": power}, y) for power in powers(models)]


class Linear(NamedTuple):
    """An average of regressions, each on the first `width` columns of one matrix."""

    widths: tuple[int, ...]
    condition: float = 1.0
    correlated: bool = False

    def data(self, n, seed):
        """Return X, y and the errors' covariance, which is None if they are independent."""
        rng, p = np.random.default_rng([n, seed]), max(self.widths)
        rotation = np.linalg.qr(rng.normal(size=(p, p)))[0]
        X = rng.normal(size=(n, p)) * np.geomspace(1, 1 / self.condition, p) @ rotation
        mean = X @ (0.5 ** np.arange(p) * 10 * SIGMA / np.sqrt(n))
        if not self.correlated:
            return X, rng.normal(mean, SIGMA), None
        covariance = SIGMA**2 * 0.8 ** np.abs(np.arange(n) - np.arange(n)[:, None])
        return X, mean + np.linalg.cholesky(covariance) @ rng.normal(size=n), covariance


NESTED = Linear((2, 3, 4))


def regression(n, p, seed, family="gaussian", responses=()):
    """Return correlated columns, and responses on which five of them have modest effects."""
    rng = np.random.default_rng([n, p, seed])
    X = rng.normal(size=(n, p + 2))
    X = (X[:, 2:] + X[:, 1:-1] + X[:, :-2]) / np.sqrt(3)
    link = X[:, np.linspace(0, p - 1, 5, dtype=int)] @ [5, -4, 3, -2, 1.5] / np.sqrt(n)
    draw = {
        "gaussian": lambda: (link + rng.normal(size=(*responses, n))).T,
        "bernoulli": lambda: rng.binomial(1, expit(2 * link)),
        "binomial": lambda: rng.binomial(TRIALS, expit(link)),
        "poisson": lambda: rng.poisson(np.exp(link)),
        "negative_binomial": lambda: rng.poisson(np.exp(link) * rng.gamma(4, 1 / 4, n)),
    }
    return X, draw[family]()


TRIALS, INCLUSION, REGRESSION_ROWS = 4, 0.2, 150


def enumerable(models, seed):
    """Return a regression with at least so many models."""
    return regression(REGRESSION_ROWS, ceil(log2(models)), seed)
