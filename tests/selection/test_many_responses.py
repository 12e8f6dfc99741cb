import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from regressions import brute_force, over_g, simulate
from scipy import special

import bmxjax as bmx
from bmxjax.selection.design import projections
from bmxjax.selection.enumeration import batched, multi_response

X, _ = simulate(n=40, p=4)
RNG = np.random.default_rng(1)
Y = X @ (RNG.normal(size=(4, 7)) * (RNG.random((4, 7)) < 0.4)) + RNG.normal(size=(40, 7))
Y = Y * np.geomspace(1e-3, 1e3, 7) + 5
UNIFORM = bmx.model_priors.Uniform()


def tables(result):
    parts = result.inclusion_probabilities, result.coefficients, result.intercept
    prediction = result.predict(X[:2])
    return np.column_stack([*parts, result.log_evidence, prediction.mean.T, prediction.sd.T])


def assert_same(result, index, single, new, **options):
    close = {"rtol": 1e-7, "atol": 1e-12}
    assert_allclose(
        result.inclusion_probabilities.iloc[index], single.inclusion_probabilities, **close
    )
    assert_allclose(result.coefficients.iloc[index], single.coefficients.T.stack(), **close)
    assert_allclose(result.intercept.iloc[index], single.intercept, **close)
    assert_allclose(result.log_evidence.iloc[index], single.log_evidence, **close)
    ours, theirs = (each.predict(new, kind="observed", **options) for each in (result, single))
    assert_allclose([ours.mean[:, index], ours.sd[:, index]], [theirs.mean, theirs.sd], **close)


@pytest.mark.parametrize("slab", [bmx.slabs.ZellnerSiow(), bmx.slabs.Normal(0.7)], ids=str)
def test_every_response_matches_brute_force(slab):
    result = bmx.select(X, Y, slab=slab, model_prior=UNIFORM)
    prediction = result.predict(X[:3])
    assert result.converged.all()
    assert not result._individual_fits
    for index in (0, 3, 6):
        exact = brute_force(X, Y[:, index], slab)
        assert_allclose(result.inclusion_probabilities.loc[index], exact.inclusion, atol=1e-7)
        assert_allclose(result.coefficients["mean"].loc[index], exact.mean, rtol=1e-6)
        assert_allclose(result.coefficients["sd"].loc[index] ** 2, np.diag(exact.covariance), 1e-6)
        moments = prediction.mean[:, index], prediction.sd[:, index] ** 2
        assert_allclose(moments, exact.predict(X[:3]), rtol=1e-6)


def test_evidence_is_the_prior_mean_of_the_bayes_factors():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": Y[:, 2]})
    slab, prior = bmx.slabs.ZellnerSiow(), bmx.model_priors.Bernoulli(0.3, max_size=3)
    result = bmx.select("y ~ a * b + c", data=frame, model_prior=prior)
    columns, y = np.c_[X[:, :3], X[:, 0] * X[:, 1]], Y[:, 2] - Y[:, 2].mean()
    columns, factors, weights = columns - columns.mean(axis=0), [], []
    for z in map(np.array, np.ndindex(2, 2, 2, 2)):
        if z.sum() <= 3 and z[3] <= z[0] * z[1]:
            residuals = y - columns[:, z == 1] @ np.linalg.lstsq(columns[:, z == 1], y)[0]
            factors.append(over_g(slab, 40, z.sum(), residuals @ residuals / (y @ y))[0])
            weights.append((0.3 / 0.7) ** z.sum())
    assert_allclose(result.log_evidence, special.logsumexp(factors, b=weights / np.sum(weights)))
    assert_allclose(result.given(["a"]).log_evidence, factors[4])


@pytest.mark.parametrize("slab", [bmx.slabs.ZellnerSiow(), bmx.slabs.Normal()], ids=str)
def test_factors_copies_weights_and_offsets_agree_with_single_calls(slab, monkeypatch):
    monkeypatch.setattr(batched, "_LISTED_CHUNK_SIZE", 2)
    frame = pd.DataFrame(X, columns=[*"abcd"]).assign(copy=X[:, 0], site=[*"nesw"] * 10)
    frame = frame.assign(w=np.arange(40) % 3, known=X[:, 1] ** 2, u=Y[:, 3], v=Y[:, 4])
    options = {"slab": slab, "always": "d", "weights": "w", "offset": "known"}
    result = bmx.select(frame, ["u", "v"], **options)
    single = bmx.select(frame.drop(columns="u"), "v", **options)
    assert not result._individual_fits
    assert_same(result, 1, single, frame[1:3])
    assert_allclose(result["v"].top_models(3)["probability"], single.top_models(3)["probability"])
    assert_allclose(result[-1].coefficients, single.coefficients)


def test_more_columns_than_rows():
    wide, prior = RNG.normal(size=(8, 20)), bmx.model_priors.Uniform(max_size=2)
    result = bmx.select(wide, Y[:8], model_prior=prior)
    assert not result._individual_fits
    assert_same(result, 2, bmx.select(wide, Y[:8, 2], model_prior=prior), wide[:2])


def test_chunk_size_and_other_responses_change_nothing(monkeypatch, compilations):
    whole = tables(bmx.select(X, Y))
    for module in (multi_response, batched, projections):
        monkeypatch.setattr(module, "_ELEMENT_CHUNK_SIZE", 48)
    monkeypatch.setattr(multi_response, "_MAX_STORED", 0)
    with compilations() as compiled:
        assert_allclose(tables(bmx.select(X, Y[:, [5, 0, 3, 1]])), whole[[5, 0, 3, 1]], rtol=1e-10)
    assert not compiled


def test_bad_responses_are_flagged_and_affect_no_other():
    frame = pd.DataFrame({"flat": 0.1, "good": Y[:, 1], "holed": Y[:, 2], "text": "a"})
    frame.loc[5, "holed"], frame["exact"] = np.nan, 2 * X[:, 1] + 1e-9 * Y[:, 3]
    with pytest.warns(bmx.ConvergenceWarning, match="3 of 5 responses"):
        result = bmx.select(X, frame)
    assert result.converged.tolist() == [False, True, False, False, True]
    for name, reason in {"flat": "constant", "holed": "NaN at row 5", "text": "numbers"}.items():
        assert reason in result.problems[name][0]
        with pytest.raises(ValueError, match=reason):
            result[name]
    assert np.isnan(tables(result)[~result.converged]).all()
    assert_same(result, 1, single := bmx.select(X, Y[:, 1]), X[:2])
    exact = bmx.select(X, frame["exact"]).inclusion_probabilities
    assert_allclose(result.inclusion_probabilities.loc["exact"], exact, rtol=1e-4)

    ours, theirs = (each.predict(X[:2], kind="observed") for each in (result, single))
    assert_allclose(np.array(ours.interval())[..., 1], theirs.interval(), rtol=1e-6)
    assert np.isnan(ours.interval()[0][:, 0]).all()


@pytest.mark.slow
def test_other_families_and_samplers_go_one_response_at_a_time():
    counts = RNG.poisson(np.exp(X[:, :2])).astype(float)
    options = {"family": "poisson", "slab": bmx.slabs.BIC()}
    with pytest.warns(bmx.ConvergenceWarning, match="must be a count"):
        result = bmx.select(X, np.c_[counts, counts[:, 0] - 0.5], **options)
    assert_same(result, 1, bmx.select(X, counts[:, 1], **options), X[:2])

    sampled = bmx.select(X, Y[:, :2], method="gibbs")
    gaps = sampled.inclusion_probabilities - bmx.select(X, Y[:, :2]).inclusion_probabilities
    assert sampled[0].method == "gibbs"
    assert (gaps.abs() < 4 * sampled.inclusion_error + 1e-4).all(axis=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y.T), r"y has shape \(7, 40\)"),
        ((X, 0 * Y), "No response can be fitted"),
        ((np.c_[X, np.ones(40)], Y), "Column 'x4' is constant"),
        ((pd.DataFrame(X), pd.DataFrame(Y)[::-1]), "in another order"),
        (({"a": X[:, 0], "u": Y[:, 0]}, {"u": Y[:, 0]}), "also a column of X"),
        (({"a": X[:, 0], "u": Y[:, 0]}, ["u", "v"]), "no column named 'v'"),
    ],
)
def test_faults_that_all_responses_share_are_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        bmx.select(*arguments)
