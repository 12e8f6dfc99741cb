"""float32 keeps the evidence right at large n."""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import integrate
from scipy import stats
from scipy.special import expit

import bmxjax as bmx
from bmxjax.likelihoods.centering import ReferencePoint

PROGRAM = Path(__file__).with_name("in_float32.py")


@pytest.mark.slow
def test_evidence_at_a_million_rows(run_program):
    found = json.loads(run_program(PROGRAM, JAX_ENABLE_X64="0"))
    x, y = (column.astype(float) for column in runpy.run_path(PROGRAM)["simulate"]())

    def log_likelihood(a, noise):
        squares = y @ y - 2 * a * (x @ y) + a**2 * (x @ x)
        return -len(y) / 2 * np.log(2 * np.pi * noise**2) - squares / (2 * noise**2)

    def known(a):
        return (log_likelihood(a, 0.125) + stats.norm.logpdf(a, 0, 3))[:, 0]

    def unknown(a, noise):
        prior = stats.norm.logpdf(a, 0, 3) + stats.halfnorm.logpdf(noise)
        return (log_likelihood(a, noise) + prior)[:, 0]

    ranges = (1.999, 2.001), (0.124, 0.126)
    assert found["bytes"] == 4
    assert found["method"] == "metropolis"  # Rounding noise would spoil its weights.
    # All rows share the rounding of log(2 pi sigma^2), which cancels between models.
    difference = integrate(known, ranges[0]).log_evidence - log_likelihood(2, 0.125)
    assert found["line"] - found["fixed"] == pytest.approx(difference, abs=0.005)
    assert found["fixed"] == pytest.approx(log_likelihood(2, 0.125), abs=0.15)
    expected = integrate(unknown, *ranges, points=200).log_evidence
    assert found["any"] == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_an_average_of_float32_arrays_has_the_right_weights():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 3, 4 * 10**6).astype(np.float32)
    y = (2 * x + rng.normal(size=len(x))).astype(np.float32)
    models = {"a": bmx.Model(lambda x, p: 2 * x), "b": bmx.Model(lambda x, p: 2 * x + p["b"])}
    average, b = bmx.Average(models, {"b": dist.Normal(0, 1)}), np.float32(2.0**-10)
    slope = jax.jit(jax.grad(average.log_likelihood))({"b": b}, bmx.Data(x, y, np.float32(1)))["b"]
    residuals = y.astype(float) - 2 * x.astype(float)
    weight = expit(np.sum(residuals**2 - (residuals - b) ** 2) / 2)
    assert slope.dtype == np.float32
    assert 0.02 < weight < 0.98
    assert slope == pytest.approx(weight * np.sum(residuals - b), rel=0.003)


@pytest.mark.slow
def test_evidence_of_small_data_sets_by_every_route(run_program):
    found = json.loads(run_program(PROGRAM, "levels", JAX_ENABLE_X64="0"))
    for index, (sd, y) in enumerate(runpy.run_path(PROGRAM)["levels"]().items()):
        mean = y.mean(dtype=float)
        fixed, best = (stats.norm.logpdf(y.astype(float), at, sd).sum() for at in (300, mean))
        free = best + stats.norm.logpdf(mean, 0, 1000) + np.log(2 * np.pi * sd**2 / len(y)) / 2
        for route, values in found.items():
            expected = fixed if route == "fixed" else free
            assert values[index] == pytest.approx(expected, abs=0.02), route


def test_a_threshold_is_not_shaken():
    models = {"step": bmx.Model(lambda x, p: p["a"] * (x > p["c"]))}
    average = bmx.Average(models, {"a": dist.Normal(), "c": dist.Normal()})
    data, values = bmx.Data([0.0, 1.0], [0.0, 1.0], 1.0), {"a": 0.5, "c": 0.5}
    anchor, _ = ReferencePoint.at(average.likelihoods(data, float)[0], data, values, values)
    assert list(anchor.widths) == ["a"]
