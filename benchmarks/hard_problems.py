"""Simulated problems with periods, lines, mirror modes, bent ridges and funnels.

Given one or two parameters each is linear and normal, so quadrature over those gives its evidence.
A generator returns a `Problem`. Those of one kind have the same shapes, and share compiled code.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats
from scipy.special import logsumexp, softmax

import bmxjax as bmx


class Problem(NamedTuple):
    """`quadrature()` returns a grid of `name`'s values, and the log of the mass at each."""

    combination: bmx.Average
    data: bmx.Data
    name: str
    quadrature: Callable

    def solve(self):
        """Return the log evidence, and the posterior mean and sd of the parameter `name`."""
        values, masses = self.quadrature()
        mean = softmax(masses) @ values
        return logsumexp(masses), mean, (softmax(masses) @ (values - mean) ** 2) ** 0.5


def integrate_coefficients(list_columns, grid, y, sigma, sd):
    """Return log p(y) at each point of `grid`, for coefficients that are N(0, sd) a priori."""
    results = []
    for part in np.array_split(grid, len(grid) // 4000 + 1):
        design = np.stack(np.broadcast_arrays(*list_columns(part)), axis=-1) * (sd / sigma)
        precision, slopes = design.mT @ design + np.eye(design.shape[-1]), (y / sigma) @ design
        fit = np.vecdot(np.linalg.solve(precision, slopes[..., None])[..., 0], slopes)
        results.append((fit - np.linalg.slogdet(precision)[1]) / 2)
    return np.concatenate(results) + stats.norm.logpdf(y, 0, sigma).sum()


def list_midpoints(low, high, count):
    """Return the midpoints of equal cells, and the log of a cell's width."""
    return low + (np.arange(count) + 0.5) * (high - low) / count, np.log((high - low) / count)


def compute_sinusoid(t, p):
    angle = 2 * np.pi * t / p["period"]
    return p["c"] + p["a"] * jnp.cos(angle) + p["b"] * jnp.sin(angle)


def generate_period(rng):
    """A sinusoid, from absent to strong, sampled unevenly over 100 to 2,000 shortest periods."""
    span, period = np.exp(rng.uniform(np.log([100, 1]), np.log([2000, 100])))
    t = np.sort(rng.uniform(0, span, 50))
    y = rng.uniform(0, 2.5) * np.sin(2 * np.pi * t / period + rng.uniform(0, 7))
    y += rng.normal(size=len(t))
    prior = dict.fromkeys("abc", dist.Normal(0, 3)) | {"period": dist.LogUniform(1, 500)}

    def list_columns(frequencies):
        angles = 2 * np.pi * frequencies[:, None] * t
        return 1.0, np.cos(angles), np.sin(angles)

    def quadrature():
        grid, log_width = list_midpoints(1 / 500, 1, max(int(60 * span), 60_000))
        masses = integrate_coefficients(list_columns, grid, y, 1.0, 3.0)
        return 1 / grid, masses + log_width - np.log(grid * np.log(500))

    average = bmx.Average({"m": bmx.Model(compute_sinusoid)}, prior)
    return Problem(average, bmx.Data(t, y, 1.0), "period", quadrature)


def compute_line(x, p):
    return p["level"] + p["height"] * jnp.exp(-0.5 * (x - p["center"]) ** 2)


def generate_line(rng):
    """An emission line of unit width and positive height, somewhere in 400 pixels."""
    x = np.arange(400.0)
    y = 1 + rng.uniform(0, 6) * np.exp(-0.5 * (x - rng.uniform(5, 395)) ** 2)
    y += rng.normal(size=len(x))
    prior = {"level": dist.Normal(0, 3), "height": dist.HalfNormal(3)}

    def quadrature():
        grid, log_width = list_midpoints(0, 400, 16_000)
        shapes = np.exp(-0.5 * (x - grid[:, None]) ** 2)
        masses = integrate_coefficients(lambda rows: (1.0, rows), shapes, y, 1.0, 3.0)
        # A half-normal prior doubles the normal one, times the chance that the height is positive.
        design = np.stack([1 + 0 * shapes, shapes], axis=-1)
        covariance = np.linalg.inv(design.mT @ design + np.eye(2) / 9)
        height = np.vecdot(covariance[:, 1], y @ design) / covariance[:, 1, 1] ** 0.5
        return grid, masses + stats.norm.logcdf(height) + log_width + np.log(2 / 400)

    average = bmx.Average({"m": bmx.Model(compute_line)}, prior | {"center": dist.Uniform(0, 400)})
    return Problem(average, bmx.Data(x, y, 1.0), "center", quadrature)


def compute_decays(t, p):
    return p["a"] * jnp.exp(-jnp.exp(p["u"]) * t) + p["b"] * jnp.exp(-jnp.exp(p["v"]) * t)


def generate_mirror(rng):
    """Two exchangeable decays, from well separated to one bent ridge."""
    t, sigma = np.linspace(0, 5, 24), np.exp(rng.uniform(np.log(0.01), np.log(0.1)))
    y = rng.uniform(0.5, 2, 2) @ np.exp(-np.exp(rng.normal(size=(2, 1))) * t)
    y += sigma * rng.normal(size=len(t))
    prior = dict.fromkeys("ab", dist.Normal(0, 2)) | dict.fromkeys("uv", dist.Normal(0, 1))

    def quadrature():
        axis, log_width = list_midpoints(-5, 5, 1000)
        grid = np.column_stack([axis[indices] for indices in np.triu_indices(len(axis))])
        masses = integrate_coefficients(
            lambda pairs: np.exp(-np.exp(pairs.T)[..., None] * t), grid, y, sigma, 2.0
        )
        masses += stats.norm.logpdf(grid).sum(axis=1) + 2 * log_width
        return grid.T.ravel(), np.tile(masses - np.log(2) * (grid[:, 0] == grid[:, 1]), 2)

    average = bmx.Average({"m": bmx.Model(compute_decays)}, prior)
    return Problem(average, bmx.Data(t, y, np.full(len(t), sigma)), "u", quadrature)


def compute_saturation(x, p):
    return (p["a"] + p["b"] * x) / (1 + jnp.exp(p["u"]) * x)


def generate_ridge(rng):
    """A ratio of lines over a short range, whose coefficients trade off along a bent ridge."""
    x, sigma = np.linspace(1, 2, 20), np.exp(rng.uniform(np.log(0.001), np.log(0.05)))
    y = (rng.normal(0, 3) + rng.normal(0, 3) * x) / (1 + np.exp(rng.normal()) * x)
    y += sigma * rng.normal(size=len(x))

    def quadrature():
        grid, log_width = list_midpoints(-12, 12, 20_000)
        masses = integrate_coefficients(
            lambda u: [x**k / (1 + np.exp(u)[:, None] * x) for k in (0, 1)], grid, y, sigma, 10.0
        )
        return grid, masses + stats.norm.logpdf(grid, 0, 2) + log_width

    prior = dict.fromkeys("ab", dist.Normal(0, 10)) | {"u": dist.Normal(0, 2)}
    average = bmx.Average({"m": bmx.Model(compute_saturation)}, prior)
    return Problem(average, bmx.Data(x, y, np.full(len(x), sigma)), "u", quadrature)


def model_groups(group, y=None):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(2))
    effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([10]).to_event(1))
    numpyro.sample("y", dist.Normal(effects[group], 1), obs=y)


def generate_funnel(rng):
    """A centered hierarchy of 10 groups, whose spread may be near 0."""
    group = np.arange(30) % 10
    y = rng.normal(rng.normal(rng.normal(), 1.5 * rng.random() ** 2, 10)[group])

    def quadrature():
        grid, log_width = list_midpoints(0, 12, 4000)
        masses = integrate_coefficients(
            lambda tau: [5.0, *(tau[:, None] * (group == k) for k in range(10))], grid, y, 1.0, 1.0
        )
        return grid, masses + stats.halfnorm.logpdf(grid, 0, 2) + log_width

    average = bmx.Average({"m": bmx.Model.from_numpyro(model_groups)})
    return Problem(average, bmx.Data(group, y), "m.tau", quadrature)


GENERATORS = {
    "period": generate_period,
    "line": generate_line,
    "mirror": generate_mirror,
    "ridge": generate_ridge,
    "funnel": generate_funnel,
}
