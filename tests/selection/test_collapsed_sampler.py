"""Collapsed Gibbs against enumeration, which other tests hold to brute force."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from regressions import UNIFORM, assert_within_errors, simulate

import bmxjax as bmx
from bmxjax import model_priors, slabs
from bmxjax.selection.gibbs.collapsed import CollapsedSampler
from bmxjax.selection.gibbs.initialization import starting_point
from bmxjax.selection.gibbs.screening import View
from bmxjax.selection.gibbs.working_sets import Sizing, WorkingSets


def both(*arguments, **options):
    return (bmx.select(*arguments, method=method, **options) for method in ("gibbs", "enumerate"))


@pytest.fixture(params=[False, True], ids=["whole", "thinned"])
def thinning(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(CollapsedSampler, "sizing", Sizing(8, 1.0, 1.2, 0.5))
        monkeypatch.setattr("bmxjax.selection.gibbs.working_sets._SPARE_SDS", 0)


@pytest.mark.parametrize(
    "slab", [slabs.ZellnerSiow(), slabs.EmpiricalBayes(), slabs.BIC(), slabs.Normal(2)], ids=repr
)
@pytest.mark.slow_after(1)
def test_each_slab(slab):
    X, y = simulate(n=40, p=10)
    sampled, exact = both(X, y, slab=slab)
    assert_within_errors(sampled, exact.inclusion_probabilities)
    scale = exact.coefficients["sd"].max()
    assert_allclose(sampled.coefficients, exact.coefficients, atol=0.08 * scale)
    assert_allclose(sampled.model_sizes, exact.model_sizes, atol=0.03)
    assert sampled.top_models(3)["terms"].equals(exact.top_models(3)["terms"])
    assert_allclose(
        sampled.top_models(3)["probability"], exact.top_models(3)["probability"], rtol=0.03
    )


@pytest.mark.parametrize("n", [100, 100_000])
@pytest.mark.slow
def test_strong_effects_of_near_copies(n):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(n, 10))
    X[:, 1] = X[:, 0] + rng.normal(size=n) / 20 / n**0.5
    X[:, 3] = X[:, 2] + 1e-3 * rng.normal(size=n)
    X[:, 6] = X[:, 4] + X[:, 5] + rng.normal(size=n) / 10 / n**0.5
    y = 20 * X[:, 0] + 2000 * (X[:, 2] - X[:, 3]) + 9 * X[:, 4] + 4 * X[:, 5] + rng.normal(size=n)
    sampled, exact = both(X, y)
    assert exact.inclusion_probabilities[["x0", "x1", "x4", "x6"]].between(0.05, 0.95).all()
    assert_within_errors(sampled, exact.inclusion_probabilities)


@pytest.mark.slow
def test_factors_heredity_and_a_size_limit(thinning):
    X, y = simulate(n=90, p=4, correlation=0.2)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(f=list("uvw") * 30, g=list("pqrst") * 18)
    frame["y"] = y + 0.5 * X[:, 0] * (frame["f"] == "u") + 0.4 * (frame["g"] == "p")
    prior = model_priors.Bernoulli(0.6, max_size=4)
    options = {"data": frame, "slab": slabs.GPrior(8), "model_prior": prior, "always": "d"}
    sampled, exact = both("y ~ a * (b + f) + c + d + g", **options)
    assert_within_errors(sampled, exact.inclusion_probabilities)


@pytest.mark.slow
def test_reported_errors_match_real_ones(thinning):
    X, y = simulate(n=40, p=18, correlation=0.8, effects=(1, 0.5, -0.5))
    options = {"slab": slabs.GPrior(), "model_prior": model_priors.Bernoulli(0.15)}
    exact = bmx.select(X, y, **options).inclusion_probabilities
    fits = [
        bmx.select(X, y, method="gibbs", seed=seed, tolerance=0.02, draws=32, **options)
        for seed in range(16)
    ]
    real = np.mean([(fit.inclusion_probabilities - exact) ** 2 for fit in fits])
    assert 1 / 1.5 < (np.mean([fit.inclusion_error**2 for fit in fits]) / real) ** 0.5 < 1.5


@pytest.mark.slow
def test_many_terms_under_a_size_limit():
    X, y = simulate(n=60, p=300, effects=(1.0, 0.5))
    sampled, exact = both(X, y, model_prior=model_priors.BetaBinomial(max_size=2))
    assert_within_errors(sampled, exact.inclusion_probabilities)


@pytest.mark.slow
def test_a_difference_of_two_among_thousands_of_columns_is_found():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 1500))
    X[:, 901] = X[:, 7] + 0.01 * rng.normal(size=100)
    selection = bmx.select(X, 300 * (X[:, 7] - X[:, 901]) + rng.normal(size=100))
    assert selection.top_models(1)["terms"][0] == ("x7", "x901")


@pytest.mark.slow
def test_very_wide_data():
    X, y = simulate(n=150, p=5000, correlation=0, effects=(1, -1, 1))
    selection = bmx.select(X, y)
    assert list(np.flatnonzero(selection.inclusion_probabilities > 0.5)) == [0, 1, 2]
    assert_allclose(selection.coefficients["mean"][:3], [1, -1, 1], atol=0.3)


@pytest.mark.parametrize("idle", ["level", "favoured term"])
@pytest.mark.slow
def test_an_idle_column_in_the_model_leaves_the_working_sets_small(idle, monkeypatch):
    X, y = simulate(n=120, p=400, correlation=0, effects=(1,))
    frame = {f"x{j}": column for j, column in enumerate(X.T)} | {"f": list("uvw") * 40}
    y, chances = y + 2 * (np.arange(120) % 3 == 1), np.full(401, 0.002)
    chances[5] = 0.002 if idle == "level" else 0.99
    draw = WorkingSets.draw

    def checked(self, *arguments):
        assert self.slots < 200
        return draw(self, *arguments)

    monkeypatch.setattr(WorkingSets, "draw", checked)
    selection = bmx.select(frame, y, model_prior=model_priors.Bernoulli(chances))
    assert selection.inclusion_probabilities[["x0", "f"]].min() > 0.99


@pytest.mark.parametrize("slab", [slabs.ZellnerSiow(), slabs.Normal()])
def test_screening_weighs_a_factor_whose_first_level_alone_differs(slab):
    X, y = simulate(n=120, p=2, effects=(1,))
    level = np.arange(120) % 12
    frame = {"a": X[:, 0], "b": X[:, 1], "f": [f"level {chr(97 + k)}" for k in level]}
    selection = bmx.select(frame, y + 3 * (level == 0), slab=slab, model_prior=UNIFORM)
    top = selection.top_models(8)
    exact = dict(zip(top["terms"], top["log_bayes_factor"]))
    start = starting_point(selection._regression.conjugate, selection._space)[1]
    assert start.included[2]
    for present in (False, True):
        view = View.of(start.quadratic, start.space, np.array([True, False, present]))
        assert view.inclusion_log_odds()[2] == pytest.approx(exact["a", "f"] - exact["a",])


@pytest.mark.slow
def test_a_large_model_outgrows_its_buffer():
    X, y = simulate(n=400, p=130, correlation=0, effects=np.full(100, 1.0))
    selection = bmx.select(X, y, model_prior=UNIFORM, slab=slabs.GPrior(), draws=8)
    assert (selection.inclusion_probabilities[:100] > 0.999).all()
    assert selection.model_sizes[:100].sum() == 0


@pytest.mark.slow
def test_the_budget_gives_a_warning_and_the_seed_repeats():
    X, y = simulate(n=40, p=10)
    with pytest.warns(bmx.ConvergenceWarning, match="uncertain by .* max_sweeps=200"):
        first, second = (
            bmx.select(X, y, method="gibbs", tolerance=1e-6, max_sweeps=200) for _ in "12"
        )
    assert not first.converged
    assert first.inclusion_probabilities.equals(second.inclusion_probabilities)


@pytest.mark.slow
def test_new_data_compile_nothing(compilations):
    bmx.select(*simulate(n=40, p=10), method="gibbs")
    with compilations() as names:
        bmx.select(*simulate(n=55, p=10, seed=3), method="gibbs")
    assert not names
