"""Sound fits pass, and each kind of fault fails its own check."""

from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest

import bmxjax as bmx
from bmxjax.inference import evidence

X = np.linspace(-1, 1, 8)
MODELS = {
    "flat": bmx.Model(lambda x, p: p["a"]),
    "line": bmx.Model(lambda x, p: p["a"] + p["b"] * x, prior={"b": dist.Normal(0, 1)}),
}
PRIOR = {"a": dist.Normal(0, 1)}
AVERAGE = bmx.Average(MODELS, PRIOR)
SIMULATION_COUNT = 100
COLUMNS = np.random.default_rng(0).normal(size=(12, 2))


@pytest.fixture
def benchmark_cases(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import calibration

    return calibration.SOUND | calibration.BROKEN


def failures(result):
    table = result.summary()
    return set(table.index[~table["passed"]])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["auto", "collapsed", "joint-laplace"])
def test_the_samplers_pass(benchmark_cases, case):
    result = benchmark_cases[case](simulations=SIMULATION_COUNT)
    assert result.passed, result
    assert len(result.converged) == SIMULATION_COUNT


@pytest.mark.slow
def test_that_many_simulations_detect_a_bias_of_half_an_sd():
    level = bmx.Fusion({"m": bmx.Model(lambda x, p: p["a"])}, PRIOR)

    def fit_shifted(combination, data, seed):
        """With one row and a sigma of 1, the mean is y / 2 and the sd is the root of 1 / 2."""
        return bmx.fit(combination, bmx.Data(data.x, data.y + 0.5**0.5, 1.0), seed=seed)

    options = {"fit": fit_shifted, "simulations": SIMULATION_COUNT, "repeats": 0}
    assert ("rank", "a") in failures(bmx.calibrate(level, [0.0], sigma=1.0, **options))


@pytest.mark.slow
def test_a_broken_gibbs_sampler_fails(benchmark_cases):
    assert ("rank", "sigma") in failures(benchmark_cases["broken-gibbs"](simulations=8))


@pytest.mark.slow
def test_a_batch_passes_and_its_probabilities_come_true():
    result = bmx.calibrate(AVERAGE, X, sigma=0.5, fit=bmx.fit_batch, simulations=160, draws=100)
    assert result.passed, result
    assert len(result.ranks["a"]) == 160 > len(result.ranks["line.b"]) > 50
    table = result.reliability()
    # The two models' outcomes mirror each other, so only half of them are independent.
    errors = np.sqrt(2 * table["probability"] * (1 - table["probability"]) / table["size"])
    assert (abs(table["true"] - table["probability"]) < 4 * errors).all()
    assert table["size"].sum() == 320


@pytest.mark.slow
def test_overconfidence_fails_the_ranks():
    def fit(combination, data, seed):
        return bmx.fit(combination, bmx.Data(data.x, data.y, 0.25), seed=seed)

    result = bmx.calibrate(AVERAGE, X, sigma=0.5, fit=fit, simulations=40, repeats=0)
    assert not result.passed
    assert ("rank", "a") in failures(result)
    assert result.summary().loc[("rank", "a"), "spread"] > 1.3


@pytest.mark.slow
def test_wrong_odds_fail_only_the_probabilities():
    skewed = bmx.Average(MODELS, PRIOR, probabilities={"flat": 20, "line": 1})

    def fit(_, data, seed):
        return bmx.fit(skewed, data, seed=seed)

    result = bmx.calibrate(AVERAGE, X, sigma=0.5, fit=fit, simulations=40, repeats=0)
    assert failures(result) == {("probability", "flat"), ("probability", "line")}


@pytest.mark.slow
def test_understated_errors_fail_only_the_evidence(benchmark_cases, monkeypatch):
    honest = evidence.bridge
    monkeypatch.setattr(
        evidence, "bridge", lambda *ratios: (honest(*ratios)[0], 0.2 * honest(*ratios)[1])
    )
    result = benchmark_cases["auto-normal"](simulations=10, exact_evidence=None)
    assert failures(result) == {("evidence", "exponential"), ("evidence", "rational")}


@pytest.mark.slow
def test_refused_data_sets_are_set_aside():
    def fit(combination, data, seed):
        if data.y[0] > 0:
            raise ValueError("Too high.")
        return bmx.fit(combination, data, seed=seed)

    result = bmx.calibrate(AVERAGE, X, sigma=0.5, fit=fit, simulations=40, repeats=0)
    assert result.passed
    assert 0 < len(result.refused) == 40 - len(result.converged)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gibbs"}, "No simulated data set could be fitted.*method is 'gibbs'"),
        ({"fit": "nuts"}, "must be functions"),
        ({"fit": lambda *_, seed: None}, "must return a Posterior"),
        ({"exact_evidence": lambda data: 0.0}, "a dict by some of"),
        ({"false_alarm": 5}, "below 1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bmx.calibrate(AVERAGE, X, sigma=0.5, simulations=2, **options)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (COLUMNS, {"slab": bmx.slabs.BIC()}, "no prior to draw from"),
        (COLUMNS, {"weights": 2}, "does not take weights"),
        (COLUMNS[:3], {}, "two more rows"),
        ("y ~ a", {}, "matrix or data frame"),
    ],
)
def test_refusals_of_selections(columns, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bmx.calibrate_selection(columns, **options)


@pytest.mark.slow
def test_a_run_fails_if_most_data_sets_are_refused():
    def choosy(combination, data, seed):
        if data.y[0] < 1:
            raise ValueError("Too low.")
        return bmx.fit(combination, data, seed=seed)

    level = bmx.Fusion({"m": bmx.Model(lambda x, p: p["a"])}, {"a": dist.Normal(0, 1)})
    result = bmx.calibrate(level, np.zeros(2), sigma=1.0, simulations=40, fit=choosy, repeats=0)
    assert not result.passed
    assert result.problems == ["Most data sets were refused: Too low."]
