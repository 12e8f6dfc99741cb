import numpy as np
import pytest
from numpy.testing import assert_allclose
from regressions import simulate
from scipy import special, stats

import bmxjax as bmx
from bmxjax import slabs

X, Y = simulate(n=30, p=2)
OFFSET, TRIALS = np.linspace(-0.3, 0.3, 30), np.arange(30) % 5 + 2
COUNTS = np.random.default_rng(0).binomial(TRIALS, special.expit(X[:, 0]))
DISTRIBUTIONS = {
    "binomial": lambda link, _: stats.binom(TRIALS, special.expit(link)),
    "poisson": lambda link, _: stats.poisson(np.exp(link)),
    "negative_binomial": lambda link, size: stats.nbinom(size, size / (size + np.exp(link))),
}


def test_one_gaussian_model_scores_as_a_student():
    given = bmx.select(X, Y, slab=slabs.GPrior(), always=[0, 1])
    prediction = given.predict(X, kind="observed")
    student, scores = (
        stats.t(29, prediction.mean, prediction.sd * (27 / 29) ** 0.5),
        prediction.score(Y, 0.5),
    )
    assert_allclose(scores.pointwise_log_score, student.logpdf(Y), atol=1e-3)
    assert_allclose(scores.pit, student.cdf(Y), atol=1e-5)
    steps = np.arange(0.005, 12, 0.01)[:, None]
    crps = np.sum(student.cdf(Y - steps) ** 2 + student.sf(Y + steps) ** 2, axis=0) * 0.01
    assert_allclose(scores.pointwise_crps, crps, rtol=3e-3)
    assert scores.coverage == np.mean(np.abs(student.cdf(Y) - 0.5) < 0.25)


@pytest.mark.parametrize("family", DISTRIBUTIONS)
@pytest.mark.slow
def test_counts_score_as_the_mixture_over_their_draws(family):
    extras = {"offset": OFFSET, "trials": TRIALS if family == "binomial" else None}
    slab = None if family == "negative_binomial" else slabs.BIC()
    selection = bmx.select(X, COUNTS, family=family, slab=slab, **extras)
    draws = {name: each.reshape(4096, -1) for name, each in selection.draws.items()}
    link = draws["intercept"] + draws["beta"] @ X.T + OFFSET
    values = np.arange(40)[:, None]
    masses = (
        DISTRIBUTIONS[family](link, draws.get("dispersion")).pmf(values[..., None]).mean(axis=1)
    )
    mass, cdf = masses[COUNTS, range(30)], masses.cumsum(axis=0)

    prediction = selection.predict(X, kind="observed", **extras)
    scores, (low, high) = prediction.score(COUNTS, 0.5), prediction.interval(0.5)
    assert_allclose(scores.pointwise_log_score, np.log(mass), atol=0.03)
    assert_allclose(scores.pointwise_crps, np.sum((cdf - (values >= COUNTS)) ** 2, 0), atol=0.04)
    assert np.all(np.abs(scores.pit - cdf[COUNTS, range(30)] + mass / 2) < mass / 2 + 0.01)
    assert scores.coverage == np.mean((low <= COUNTS) & (high >= COUNTS))
    with pytest.raises(ValueError, match="must be a count"):
        prediction.score(COUNTS + 0.5)
    if family == "binomial":
        with pytest.raises(ValueError, match="cannot outnumber"):
            prediction.score(TRIALS + 1)
    else:
        far = selection.predict([[150, 0]], kind="observed", offset=0).score([1])
        assert 1e12 < far.crps < np.inf
