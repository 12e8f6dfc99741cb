"""Batches agree with closed forms, quadrature and single fits."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from answers import assert_matches, integrate, linear_posterior
from scipy import stats
from scipy.special import softmax

import bmxjax as bmx

PRIOR = {"a": dist.Normal(0, 3), "k": dist.HalfNormal(2)}
DECAY = bmx.Model(lambda x, p: p["a"] * jnp.exp(-p["k"] * x))
FIXED = bmx.Model(lambda x, p: p["a"] * jnp.exp(-x))
AVERAGE = bmx.Average({"decay": DECAY, "fixed": FIXED}, PRIOR)
LENGTHS = [40, 9, 130, 65, 24, 33]


def decay_data(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 3, n)
    return bmx.Data(x, 2 * np.exp(-1.2 * x) + 0.2 * rng.normal(size=n), 0.2)


def decay_answer(data):
    x, y = np.asarray(data.x), np.asarray(data.y)

    def log_density(a, k):
        prior = stats.norm.logpdf(a, 0, 3) + stats.halfnorm.logpdf(k, 0, 2)
        return prior[:, 0] + stats.norm.logpdf(y, a * np.exp(-k * x), 0.2).sum(axis=1)

    return integrate(log_density, (0, 6), (0, 5), points=200)


@pytest.fixture(scope="module")
def batch():
    return bmx.Data.stack([decay_data(n, seed) for seed, n in enumerate(LENGTHS)])


@pytest.fixture(scope="module")
def fits(batch):
    return bmx.fit_batch(AVERAGE, batch)


def test_an_average_of_unequal_data_sets_matches_quadrature(batch, fits):
    assert fits.converged.all()
    assert fits.draws["a"].shape == fits.model_index.shape == (6, 4, 1000)
    for index, data in enumerate(batch):
        answer, design = decay_answer(data), np.exp(-np.asarray(data.x))[:, None]
        fixed = linear_posterior(design, np.asarray(data.y), 0.04, np.zeros(1), 9 * np.eye(1))
        assert fits[index].methods["fixed"] == "exact"
        assert_matches(fits[index].given("decay"), ["a", "k"], answer)
        assert fits[index].given("fixed").log_evidence == pytest.approx(fixed[2], abs=1e-9)
        assert fits[index].given("fixed").summary().loc["a", "mean"] == pytest.approx(fixed[0][0])
        expected = softmax([answer.log_evidence, fixed[2]])[0]
        assert fits.model_probabilities["decay"][index] == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_batched_results_are_those_of_each_posterior(fits):
    x, y = [0.0, 1.0, 4.0], np.tile([2.0, 0.5, 0.1], (6, 1))
    summary, prediction = fits.summary(), fits.predict(x, kind="observed")
    low, high = prediction.interval(0.9)
    for index in (1, 5):
        own = fits[index].predict(x, kind="observed")
        pd.testing.assert_frame_equal(summary.loc[index], fits[index].summary(), check_names=False)
        found = prediction.mean, prediction.sd, prediction.weights["fixed"], low, high
        expected = own.mean, own.sd, own.weights["fixed"], *own.interval(0.9)
        np.testing.assert_allclose(np.array(found)[:, index], expected, rtol=1e-7)
        assert fits.best_model[index] == fits[index].best_model
    np.testing.assert_allclose(fits.expect(lambda p: p["a"]), summary["mean"][:, "a"], atol=0.02)
    each = [post.predict(x, kind="observed").score(y[0]).crps for post in fits]
    assert prediction.score(y).crps == pytest.approx(np.mean(each))


@pytest.mark.slow
def test_a_result_depends_on_neither_the_chunk_nor_other_data_sets(batch, fits):
    others = bmx.Data.stack([batch[0], decay_data(29, 50), decay_data(110, 51), *list(batch)[3:]])
    again = bmx.fit_batch(AVERAGE, others, chunk_size=2)
    kept = [0, 3, 4, 5]
    np.testing.assert_allclose(again.draws["a"][kept], fits.draws["a"][kept], rtol=1e-6)
    np.testing.assert_allclose(again.log_evidence[kept], fits.log_evidence[kept], rtol=1e-9)


def test_new_data_and_seeds_compile_nothing(fits, compilations):
    batch = bmx.Data.stack([decay_data(n, 10 + seed) for seed, n in enumerate(LENGTHS)])
    with compilations() as compiled:
        again = bmx.fit_batch(AVERAGE, batch, seed=3)
    assert not compiled
    assert not np.allclose(again.draws["a"], fits.draws["a"])


@pytest.mark.slow
def test_bad_data_sets_are_flagged_and_affect_no_other():
    models = {
        "counts": bmx.Model.from_distribution(lambda x, p: dist.Poisson(p["rate"] * x["t"])),
        "normal": bmx.Model.from_columns(mean="t", variance="v"),
    }
    average = bmx.Average(models, {"rate": dist.Gamma(2, 1)})
    t, y = np.array([1.0, 2, 3]), np.array([1.0, 3, 2])
    datasets = {
        "good": bmx.Data({"t": t, "v": t}, y),
        "negative variance": bmx.Data({"t": t, "v": [1, -1, 1]}, y),
        "not counts": bmx.Data({"t": t, "v": t}, y + 0.5),
    }
    with pytest.warns(bmx.ConvergenceWarning, match="1 of 3.*negative variance at row 1"):
        fits = bmx.fit_batch(average, bmx.Data.stack(datasets))
    assert fits.converged.tolist() == [True, False, True]
    assert list(fits.problems) == ["negative variance"]
    assert "NOT converged" in repr(fits[1])
    with pytest.raises(TypeError, match=r"labels\.index"):
        fits["good"]
    assert fits.best_model[1:] == [None, "normal"]
    assert fits.model_probabilities["counts"][2] == 0
    shape, rate = 2 + y.sum(), 1 + t.sum()
    assert fits[0].given("counts").expect(lambda p: p["rate"]) == pytest.approx(shape / rate, 0.03)
    mean = fits.predict({"t": [2.0], "v": [1.0]}).mean[:, 0]
    for values in mean, fits.log_evidence, fits.model_probabilities["normal"]:
        assert np.isnan(values).tolist() == [False, True, False]
    assert mean[2] == 2
    assert np.isnan(fits.draws["rate"][1]).all()
    assert fits.summary().loc["negative variance"].isna().all(axis=None)
    with pytest.raises(ValueError, match=r"No data set could be fitted.*negative variance"):
        bmx.fit_batch(average, bmx.Data.stack([datasets["negative variance"]]))


@pytest.mark.slow
def test_a_mixture_with_two_modes():
    models = {
        "square": bmx.Model(lambda x, p: p["a"] ** 2 * x),
        "flat": bmx.Model(lambda x, p: 0.0),
    }
    prior = {"a": dist.Normal(0.5, 1), "w": dist.Beta(2, 2)}
    mixture = bmx.Mixture(models, prior, weights=lambda x, p: (p["w"], 1 - p["w"]), of="densities")
    rng, datasets = np.random.default_rng(0), []
    for n in (20, 45):
        x, sigma = rng.uniform(1, 2, n), rng.uniform(0.2, 0.4, n)
        datasets.append(bmx.Data(x, x * (rng.random(n) < 0.7) + sigma * rng.normal(size=n), sigma))
    for data, post in zip(datasets, bmx.fit_batch(mixture, bmx.Data.stack(datasets))):
        x, y, sigma = map(np.asarray, (data.x, data.y, data.sigma))

        def log_density(a, w, x=x, y=y, sigma=sigma):
            terms = w * stats.norm.pdf(y, a**2 * x, sigma) + (1 - w) * stats.norm.pdf(y, 0, sigma)
            prior = stats.norm.logpdf(a, 0.5) + stats.beta.logpdf(w, 2, 2)
            return prior[:, 0] + np.log(terms).sum(axis=1)

        assert_matches(post, ["a", "w"], integrate(log_density, (-1.5, 1.5), (0, 1), points=300))


@pytest.mark.parametrize(("size", "method"), [(14, "smc"), (34, "auto"), (70, "auto")])
@pytest.mark.slow
def test_many_parameters(size, method):
    rng = np.random.default_rng(size)
    designs = [rng.normal(size=(n, size)) + rng.normal(size=(n, 1)) for n in (70, 90)]
    datasets = [bmx.Data(x, x[:, 0] + 0.5 * rng.normal(size=len(x)), 0.5) for x in designs]
    # The model is linear, but not in a way that can be read from its steps.
    model = bmx.Model(lambda x, p: x @ jnp.maximum(p["b"], -1e3))
    fusion = bmx.Fusion({"m": model}, {"b": dist.Normal(0, 2).expand([size])})
    for x, data, post in zip(
        designs, datasets, bmx.fit_batch(fusion, bmx.Data.stack(datasets), method=method)
    ):
        prior = np.zeros(size), 4 * np.eye(size)
        mean, covariance, log_evidence = linear_posterior(x, np.asarray(data.y), 0.25, *prior)
        summary = post.summary()
        np.testing.assert_array_less(abs(summary["mean"] - mean), 4.5 * summary["mcse"])
        np.testing.assert_allclose(summary["sd"], np.diag(covariance) ** 0.5, rtol=0.08)
        assert post.log_evidence == pytest.approx(log_evidence, abs=0.05)


@pytest.mark.slow
def test_correlated_data_sets_keep_their_covariance():
    x, y = np.arange(4.0), np.array([0.3, 0.9, 2.4, 2.8])
    datasets = [bmx.Data(x, y, covariance=0.1 * np.eye(4) + 0.5), bmx.Data(x[:3], y[:3], 0.3)]
    line = bmx.Fusion({"m": bmx.Model(lambda x, p: p["a"] * x)}, {"a": dist.Normal(0, 1)})
    expected = [
        stats.multivariate_normal.logpdf(y, cov=np.outer(x, x) + 0.1 * np.eye(4) + 0.5),
        stats.multivariate_normal.logpdf(y[:3], cov=np.outer(x[:3], x[:3]) + 0.09 * np.eye(3)),
    ]
    np.testing.assert_allclose(bmx.fit_batch(line, bmx.Data.stack(datasets)).log_evidence, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: bmx.Data.stack([]), "empty"),
        (lambda data: bmx.Data.stack(data), "list or dict of Data"),
        (lambda data: bmx.Data.stack([data, (1, 2)]), "Data set 1 is a tuple"),
        (lambda data: bmx.Data.stack([data, bmx.Data({"t": [1]}, [1])]), "Data set 1 has rows"),
        (lambda data: bmx.fit_batch(AVERAGE, [data]), r"Data\.stack"),
        (lambda data: bmx.fit(AVERAGE, bmx.Data.stack([data])), "fit_batch"),
        (lambda data: bmx.fit_batch(AVERAGE, bmx.Data.stack([data]), chunk_size=0), "chunk_size"),
        (lambda data: bmx.fit_batch(AVERAGE, bmx.Data.stack([data]), mesh=2), "Mesh"),
        (lambda data: bmx.fit_batch(AVERAGE, bmx.Data.stack([data] * 99), draws=10**7), "batches"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(decay_data(5, 0))
