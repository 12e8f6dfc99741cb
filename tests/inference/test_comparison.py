"""Leave-one-out scores, the weights of fits, and held-out scores."""

import arviz_base
import arviz_stats
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import linear_posterior
from arviz_stats.base import array_stats
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

import bmxjax as bmx
from bmxjax.comparison.weights import pseudo_bma_weights, stacking_weights

X = np.linspace(-1, 1, 30)
Y = 0.5 * X + 0.25 * X**2 + 0.2 * np.random.default_rng(0).normal(size=30)
TERMS = {"line": 2, "parabola": 3}
MODELS = {
    name: bmx.Model.linear(
        lambda x, terms=terms: [x**k for k in range(terms)],
        prior={"beta": dist.Normal().expand([terms])},
    )
    for name, terms in TERMS.items()
}


def log_evidences(rows, covariance):
    designs = (np.vander(X[rows], terms, increasing=True) for terms in TERMS.values())
    own = covariance[np.ix_(rows, rows)]
    return np.array([stats.multivariate_normal.logpdf(Y[rows], cov=d @ d.T + own) for d in designs])


@pytest.mark.parametrize("shared", [0.0, 0.02], ids=["independent", "correlated"])
@pytest.mark.slow_after(1)
def test_leave_one_out_matches_refitting(shared):
    covariance = 0.04 * np.eye(30) + shared * np.outer(np.sin(5 * X), np.sin(5 * X))
    data = bmx.Data(X, Y, covariance=covariance) if shared else bmx.Data(X, Y, 0.2)
    average = bmx.fit(bmx.Average(MODELS), data)
    table = bmx.compare({"average": average} | {name: average.given(name) for name in MODELS})
    whole = log_evidences(np.arange(30), covariance)
    rest = np.array([log_evidences(np.delete(np.arange(30), row), covariance) for row in range(30)])
    right = np.column_stack([logsumexp(whole) - logsumexp(rest, axis=1), whole - rest])
    np.testing.assert_allclose(table.pointwise["elpd_loo"], right, atol=0.04)
    np.testing.assert_allclose(table.log_evidence, [logsumexp(whole) - np.log(2), *whole])
    np.testing.assert_allclose(table.elpd_loo_error, (30 * right.var(axis=0)) ** 0.5, rtol=0.03)
    assert table.pareto_k.max() < 0.7


@pytest.mark.slow
def test_an_influential_row_is_reported():
    data = bmx.Data([*X, 40.0], [*Y, 15.0], 0.2)
    with pytest.warns(bmx.ConvergenceWarning, match="Pareto k is above 0.7 at up to 1 rows"):
        table = bmx.compare(bmx.fit(bmx.Average(MODELS), data))
    assert table.pointwise["pareto_k", "line"].idxmax() == 30


@pytest.mark.slow
def test_a_comparison_predicts_with_its_weights():
    average = bmx.fit(bmx.Average(MODELS), bmx.Data(X, Y, 0.2))
    table, new = bmx.compare(average), [0.3, 2.0]
    by_evidence = table.predict(new, weights="evidence", kind="observed")
    np.testing.assert_allclose(
        by_evidence.interval(), average.predict(new, kind="observed").interval()
    )
    each = np.array([average.given(name).predict(new).mean for name in MODELS])
    np.testing.assert_allclose(table.predict(new).mean, table.stacking_weight.to_numpy() @ each)
    np.testing.assert_allclose(bmx.stack(average).predict(new).mean, table.predict(new).mean)


def test_stacking_weights_maximise_the_log_score():
    y = np.random.default_rng(1).normal(size=(200, 1))
    scores = stats.norm.logpdf(y, [-1, -0.2, 0.7, 4], [1, 0.6, 1, 1])
    best = minimize(lambda z: -logsumexp(scores, b=softmax(z), axis=1).sum(), np.zeros(4), tol=1e-9)
    np.testing.assert_allclose(stacking_weights(scores), softmax(best.x), atol=1e-4)
    twins = stacking_weights(scores[:, [0, 0, 1, 2]])
    np.testing.assert_allclose(twins[:2], softmax(best.x)[0] / 2, atol=1e-3)


def test_stacking_weights_agree_with_arviz():
    rng = np.random.default_rng(2)
    y, trees, left_out = rng.normal(size=100), {}, []
    for name, centre in zip("abc", [-0.8, 0.1, 1.0]):
        means = rng.normal(centre, 0.1, (4, 500))
        table = stats.norm.logpdf(y, means[..., None], 0.8)
        trees[name] = arviz_base.from_dict(
            {"posterior": {"m": means}, "log_likelihood": {"y": table}}
        )
        rows = table.reshape(-1, 100).T
        left_out.append(logsumexp(array_stats.psislw(rows, axis=-1)[0] + rows, axis=1))
    theirs = arviz_stats.compare(trees, method="stacking").weight[[*"abc"]]
    np.testing.assert_allclose(stacking_weights(np.array(left_out).T), theirs, atol=0.011)


def test_weights_of_many_models_with_very_low_scores():
    rng = np.random.default_rng(3)
    scores = -100 + rng.normal(size=(3000, 1)) + rng.normal(size=(3000, 54)) * rng.random(54)
    weights = stacking_weights(scores)
    assert weights.sum() == pytest.approx(1, abs=1e-12)
    assert weights.min() >= 0
    # At the optimum no model's density is, on average, above the mixture's.
    ratios = np.exp(scores - logsumexp(scores, b=weights, axis=1, keepdims=True)).mean(axis=0)
    assert ratios.max() < 1 + 1e-6
    assert pseudo_bma_weights(scores, rng).sum() == pytest.approx(1)


def test_pseudo_bma_weights_allow_for_the_noise_of_the_scores():
    gaps = np.random.default_rng(4).normal(size=5000)
    gaps = 0.014 + (gaps - gaps.mean()) / gaps.std()
    weights = pseudo_bma_weights(np.column_stack([gaps, 0 * gaps]), np.random.default_rng(0))
    assert weights[0] == pytest.approx(stats.norm.cdf(0.014 * 5000**0.5), abs=0.03)


@pytest.mark.slow
def test_hierarchical_stacking_uses_each_fit_where_it_predicts_well():
    rng = np.random.default_rng(5)
    x = rng.uniform(-1, 1, 200)
    data = bmx.Data(x, np.abs(x) + 0.1 * rng.normal(size=200), 0.1)
    models = {"down": bmx.Model(lambda x, p: -x), "up": bmx.Model(lambda x, p: x)}
    fits = {name: bmx.fit(bmx.Fusion({"m": model}), data) for name, model in models.items()}
    prediction = bmx.stack(fits, bmx.weights.Switch(x)).predict([-0.8, 0.8], kind="observed")
    np.testing.assert_allclose(prediction.weights["up"], [0, 1], atol=0.01)
    np.testing.assert_allclose([prediction.mean, prediction.sd], [[0.8] * 2, [0.1] * 2], atol=0.02)


@pytest.mark.parametrize("method", ["auto", "smc"])
@pytest.mark.slow_after(1)
def test_scores_of_a_normal_prediction(method):
    post = bmx.fit(bmx.Average({"line": MODELS["line"]}), bmx.Data(X, Y, 0.2), method=method)
    new, y = np.array([0.0, 3.0, -4.0]), np.array([0.1, 2.2, -1.7])
    design, rows = (np.vander(each, 2, increasing=True) for each in (X, new))
    mean, covariance, _ = linear_posterior(design, Y, 0.04, np.zeros(2), np.eye(2))
    sd = np.sqrt(np.diag(rows @ covariance @ rows.T) + 0.04)
    z, scores = (y - rows @ mean) / sd, post.predict(new, kind="observed").score(y, level=0.8)
    crps = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    tolerance = 1e-9 if method == "auto" else 0.04
    np.testing.assert_allclose(scores.pointwise_crps, crps, rtol=tolerance)
    np.testing.assert_allclose(scores.pit, stats.norm.cdf(z), atol=tolerance / 2)
    np.testing.assert_allclose(
        scores.log_score, np.mean(stats.norm.logpdf(z) - np.log(sd)), atol=tolerance
    )
    assert scores.coverage == np.mean(np.abs(z) < stats.norm.ppf(0.9))


@pytest.mark.slow
def test_scores_of_counts():
    y = np.random.default_rng(6).poisson(2.0, 400)
    average = bmx.Average({"m": bmx.Model.from_distribution(lambda x, p: dist.Poisson(x))})
    scores = average.predict({}, np.full(400, 2.0), kind="observed").score(y)
    np.testing.assert_allclose(scores.pointwise_log_score, stats.poisson.logpmf(y, 2))
    counts = np.arange(40)[:, None]
    crps = np.sum((stats.poisson.cdf(counts, 2) - (counts >= y)) ** 2, axis=0)
    assert scores.crps == pytest.approx(crps.mean(), rel=0.02)
    assert stats.kstest(scores.pit, "uniform").pvalue > 0.01
