"""Results in ArviZ and in notebooks."""

import arviz as az
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import bmxjax as bmx

RNG = np.random.default_rng(2)
X = np.linspace(0, 1, 30)
Y = 1 + 0.4 * X + 0.3 * RNG.normal(size=30)
MODELS = {
    "<b>flat</b>": bmx.Model(lambda x, p: p["a"]),
    "$x$": bmx.Model(lambda x, p: p["a"] + p["b"] * x, prior={"b": dist.Normal(0, 1)}),
}
COLUMNS = {"a/b": X, "<i>": RNG.normal(size=30)}


@pytest.fixture(scope="module")
def average():
    return bmx.fit(bmx.Average(MODELS, {"a": dist.Normal(0, 1)}), bmx.Data(X, Y, 0.3))


def elpd(exported):
    return az.loo(exported).elpd


@pytest.mark.slow
def test_arviz_agrees_on_an_averages_summary_and_loo(average, tmp_path):
    assert 0.1 < average.model_probabilities["$x$"] < 0.9
    expected = bmx.compare({"bma": average})["elpd_loo"].item()
    bmx.save(average, path := tmp_path / "fit.nc")
    for exported in [average.to_arviz(), az.from_netcdf(path), bmx.load(path).to_arviz()]:
        assert elpd(exported) == pytest.approx(expected, abs=0.1)
        np.testing.assert_allclose(
            az.summary(exported)["mean"].astype(float), average.summary()["mean"], atol=0.02
        )


def test_each_draws_log_likelihood_is_under_its_own_model(average, tmp_path):
    exported = average.to_arviz()
    a, b, sloped = (
        each.values[..., None]
        for each in [*exported.posterior.data_vars.values(), exported.sample_stats["model_index"]]
    )
    expected = stats.norm.logpdf(Y, a + sloped * b * X, 0.3)
    np.testing.assert_allclose(exported.log_likelihood["y"], expected)
    bmx.save(average, tmp_path / "fit.nc", log_likelihood=False)
    with pytest.raises(ValueError, match="model="):
        bmx.load(tmp_path / "fit.nc").to_arviz(log_likelihood=True)


@pytest.mark.slow
def test_a_weighted_selections_log_likelihood_and_loo(tmp_path):
    weights, offset = RNG.uniform(1, 3, 30), X**2 / 10
    selection = bmx.select(COLUMNS, Y, weights=weights, offset=offset)
    draws, matrix = selection.draws, np.array([*COLUMNS.values()])
    means = draws["intercept"][..., None] + draws["beta"] @ matrix + offset
    expected = stats.norm.logpdf(Y, means, draws["sigma"][..., None] / weights**0.5)
    bmx.save(selection, path := tmp_path / "fit.nc")
    for exported in [selection.to_arviz(), az.from_netcdf(path), bmx.load(path).to_arviz()]:
        np.testing.assert_allclose(exported.log_likelihood["y"], expected)
        np.testing.assert_equal(
            exported.posterior["beta"].sel(beta_dim_0="a/b").values, draws["beta"][..., 0]
        )
    plain = -np.log(np.exp(-expected).mean(axis=(0, 1))).sum()
    assert elpd(selection.to_arviz()) == pytest.approx(plain, abs=0.2)
    # A column that no draw has is constant, and ArviZ must still find an efficiency.
    assert elpd(selection.given(["a/b"]).to_arviz()) == pytest.approx(plain, abs=2)


def test_a_selection_of_counts_has_their_log_likelihood():
    counts = RNG.poisson(np.exp(2 * X))
    selection = bmx.select(X, counts, family="poisson", slab=bmx.slabs.BIC())
    rates = np.exp(selection.draws["intercept"][..., None] + selection.draws["beta"] * X)
    np.testing.assert_allclose(
        selection.to_arviz().log_likelihood["y"], stats.poisson.logpmf(counts, rates)
    )


def test_names_are_text_in_notebooks(average):
    for result, tag in [(average, "b"), (bmx.select(COLUMNS, Y), "i")]:
        page = result._repr_html_()
        assert f"<{tag}>" not in page
        assert f"<th>&lt;{tag}&gt;" in page
        assert page.startswith('<div class="tex2jax_ignore mathjax_ignore">')
