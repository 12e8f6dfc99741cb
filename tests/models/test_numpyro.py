"""NumPyro models inside an Average, and combinations inside NumPyro models."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from numpyro.infer.util import log_density
from scipy import integrate, special, stats

import bmxjax as bmx
from bmxjax.inference.engine.problem import Problem

N, SD = 24, 0.5
RNG = np.random.default_rng(0)
T, GROUP = RNG.normal(size=N), np.arange(N) % 3
Y = 0.5 * T + np.array([0.3, 0.0, -0.2])[GROUP] + SD * RNG.normal(size=N)
DATA = bmx.Data({"t": T, "group": GROUP}, Y, SD)
DUMMIES = np.eye(3)[GROUP]


def average_of(model):
    return bmx.Average({"m": bmx.Model.from_numpyro(model)})


def normal_answer(features, covariance):
    """Return the log evidence, and the posterior mean and covariance, of a linear model."""
    marginal = features @ covariance @ features.T + SD**2 * np.eye(N)
    gain = covariance @ features.T @ np.linalg.inv(marginal)
    evidence = stats.multivariate_normal.logpdf(Y, cov=marginal)
    return evidence, gain @ Y, covariance - gain @ features @ covariance


def left_out_total(features, covariance):
    precision = np.linalg.inv(features @ covariance @ features.T + SD**2 * np.eye(N))
    diagonal = np.diag(precision)
    return stats.norm.logpdf(precision @ Y / diagonal, scale=diagonal**-0.5).sum()


def grouped(x, y=None):
    b, mu = numpyro.sample("b", dist.Normal()), numpyro.sample("mu", dist.Normal())
    with numpyro.plate("groups", 3):
        a = numpyro.sample("a", dist.Normal(mu, 0.4))
    numpyro.sample("unseen", dist.Normal(mu, 0.4))
    numpyro.deterministic("gap", a[0] - a[2])
    numpyro.deterministic("rises", b > -10)
    with numpyro.plate("rows", len(x["t"])):
        numpyro.sample("y", dist.Normal(a[x["group"]] + b * x["t"], SD), obs=y)


@pytest.mark.slow
def test_hierarchy_beside_an_ordinary_model_matches_the_closed_form(fit):
    line = bmx.Model(lambda x, p: p["b"] * x["t"], prior={"b": dist.Normal()})
    post = fit(bmx.Average({"f1": bmx.Model.from_numpyro(grouped), "f2": line}), DATA)
    features, covariance = np.c_[T, DUMMIES, np.zeros(N)], np.eye(5)
    covariance[1:, 1:] = 1 + 0.16 * np.eye(4)
    evidence, mean, spread = normal_answer(features, covariance)
    share = special.expit(evidence - normal_answer(T[:, None], np.eye(1))[0])
    assert 0.05 < share < 0.95
    assert post.model_probabilities["f1"] == pytest.approx(share, abs=0.01)

    given = post.given("f1")
    assert given.log_evidence == pytest.approx(evidence, abs=0.03)
    rows = ["f1.b", "f1.a[0]", "f1.a[1]", "f1.a[2]", "f1.unseen", "f1.gap"]
    table, linear = post.summary().loc[rows], np.vstack([np.eye(5), [0, 1, 0, -1, 0]])
    assert_allclose(table["mean"], linear @ mean, atol=0.04)
    assert_allclose(table["sd"], np.diag(linear @ spread @ linear.T) ** 0.5, rtol=0.07)
    assert (given.draws["f1.rises"] == 1).all()

    new = given.predict({"t": np.array([2.0]), "group": np.array([2])}, kind="observed")
    row = np.array([2.0, 0, 0, 1, 0])
    exact = stats.norm(row @ mean, np.sqrt(row @ spread @ row + SD**2))
    assert_allclose([*new.mean, *new.sd], [exact.mean(), exact.std()], atol=0.02)
    assert_allclose(np.ravel(new.interval(0.9)), exact.interval(0.9), atol=0.05)
    left_out = given._left_out.log_density.sum()
    assert left_out == pytest.approx(left_out_total(features, covariance), abs=0.15)


@pytest.mark.slow
def test_support_that_follows_another_parameter_matches_quadrature(fit):
    def model(x, y):
        top = numpyro.sample("top", dist.Gamma(3.0, 1.0))
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Uniform(0, top))), obs=y)

    counts = np.array([2, 4, 1, 3])
    post = fit(average_of(model), bmx.Data(np.zeros(4), counts))

    def integral(power):
        # The prior density of the rate is the integral of Gamma(top; 3) / top above it.
        def f(r):
            return r**power * stats.poisson.pmf(counts, r).prod() * stats.gamma.sf(r, 2) / 2

        return integrate.quad(f, 0, 30)[0]

    assert post.log_evidence == pytest.approx(np.log(integral(0)), abs=0.03)
    assert post.draws["m.rate"].mean() == pytest.approx(integral(1) / integral(0), abs=0.05)
    assert (post.draws["m.rate"] < post.draws["m.top"]).all()


def test_factor_counts_in_the_evidence_but_in_no_row(fit, monkeypatch):
    def model(x, y=None):
        b = numpyro.sample("b", dist.Normal())
        numpyro.factor("penalty", dist.Normal(0, 0.3).log_prob(b))
        numpyro.sample("y", dist.Normal(b * x["t"], SD).to_event(1), obs=y)

    monkeypatch.setattr("bmxjax.results.leave_one_out._ELEMENT_CHUNK_SIZE", 2**15)
    post, prior = fit(average_of(model), DATA), np.eye(1) * 0.09 / 1.09
    evidence, mean, _ = normal_answer(T[:, None], prior)
    evidence += stats.norm.logpdf(0, scale=1.09**0.5)
    assert post.log_evidence == pytest.approx(evidence, abs=0.02)
    assert_allclose(post.predict({"t": np.ones(2)}).mean, mean[0], atol=0.01)
    left_out = post._left_out.log_density.sum()
    assert left_out == pytest.approx(left_out_total(T[:, None], prior), abs=0.1)


def centred(x, y=None):
    b = numpyro.sample("b", dist.Normal(), sample_shape=(2,))
    numpyro.sample("y", dist.Normal(b[0] + b[1] * (x["t"] - x["t"].mean()), SD), obs=y)


def counted(x, y=None):
    with numpyro.plate("groups", len(np.unique(x["group"]))):
        a = numpyro.sample("a", dist.Normal(0, numpyro.sample("s", dist.HalfNormal())))
    numpyro.sample("y", dist.Normal(a[x["group"]], SD), obs=y)


def local(x, y=None):
    with numpyro.plate("rows", len(x["t"])):
        numpyro.sample("y", dist.Normal(numpyro.sample("truth", dist.Normal()), SD), obs=y)


def weighted(x, y=None):
    b = numpyro.sample("b", dist.Normal(y.mean(), 1))
    with numpyro.handlers.mask(mask=x["group"] > 0), numpyro.handlers.scale(scale=2.0):
        numpyro.sample("y", dist.StudentT(4, b * x["t"]), obs=y)


def lagged(x, y):
    b = numpyro.sample("b", dist.Uniform(-1, 1))
    scan(lambda last, now: (numpyro.sample("y", dist.Normal(b * last), obs=now), None), 0.0, y)


def dormant(link, column, x, y):
    """The rows are linked only at values of c that no trial would pick."""
    strength = jnp.maximum(0, 0.5 - abs(numpyro.sample("c", dist.Uniform(0, 100)) - 0.5))
    numpyro.sample("y", dist.Normal(strength * link((x | {"y": y})[column]), SD), obs=y)


def within_rows(x, scale, y=None):
    b = numpyro.sample("b", dist.Normal().expand([3]))
    table = jnp.sort(jax.nn.softmax(x["t"][:, None] * b).cumsum(axis=1))
    mean = table[jnp.arange(len(table)), x["group"]] + jax.lax.map(jnp.sin, x["t"])
    numpyro.sample("y", dist.Normal(mean, scale), obs=y)


@pytest.mark.parametrize(
    ("model", "predicts", "splits"),
    [
        (grouped, True, True),
        (weighted, True, True),
        (centred, False, True),
        (counted, False, True),
        (local, False, True),
        (lagged, False, False),
        (partial(within_rows, scale=SD), True, True),
        (partial(dormant, lambda t: jnp.convolve(t, jnp.ones(3), "same"), "t"), False, True),
        (partial(dormant, lambda t: jnp.arange(len(t)), "t"), False, True),
        (partial(dormant, jnp.cumsum, "t"), False, True),
        (partial(dormant, lambda y: jnp.roll(y, 1), "y"), False, False),
    ],
)
@pytest.mark.slow_after(4)
def test_density_is_numpyros_and_what_has_no_meaning_is_refused(model, predicts, splits):
    average = average_of(model).for_data(DATA)
    rng = np.random.default_rng(1)
    params = {name: rng.uniform(0.1, 0.9, d.shape()) for name, d in average.prior.items()}
    own = {name.removeprefix("m."): jnp.asarray(value) for name, value in params.items()}
    expected = log_density(model, (DATA.x,), {"y": DATA.y}, own)[0]
    assert_allclose(average.log_density(params, DATA), expected, rtol=1e-10)
    if splits:
        rows = average.pointwise_log_likelihood(params, DATA)
        assert_allclose(rows.sum() + average.log_prior(params), expected, rtol=1e-10)
    else:
        with pytest.raises(TypeError, match="no pointwise"):
            average.pointwise_log_likelihood(params, DATA)
    if predicts:
        assert np.isfinite(average.predict(params, DATA.x).mean).all()
    else:
        with pytest.raises(TypeError, match="cannot predict"):
            average.predict(params, DATA.x)


def test_traced_data_need_the_model_read_first():
    average, params = average_of(centred), {"m.b": np.array([0.1, 0.4])}
    with pytest.raises(TypeError, match="for_data"):
        jax.jit(average.log_density)(params, DATA)
    other = bmx.Data(DATA.x, Y + 1)
    value = jax.jit(average.for_data(DATA).log_likelihood)(params, other)
    assert_allclose(value, stats.norm.logpdf(Y + 1, 0.1 + 0.4 * (T - T.mean()), SD).sum())


def subsampled():
    with numpyro.plate("rows", N, subsample_size=4):
        return 0.0


def walk():
    return scan(lambda z, _: (z := numpyro.sample("z", dist.Normal(z)), z), 0.0, None, N)[1]


@pytest.mark.parametrize(
    ("mean", "seen", "message"),
    [
        (lambda: numpyro.sample("z", dist.Bernoulli(0.5)), None, "'z' is discrete"),
        (lambda: numpyro.sample("b", dist.Normal().mask(False)), None, "'b' is improper"),
        (
            lambda: numpyro.sample("b", dist.ImproperUniform(dist.constraints.real, (), ())),
            None,
            "'b' is improper",
        ),
        (lambda: numpyro.param("b", 0.0), None, "no prior"),
        (numpyro.handlers.scale(lambda: numpyro.sample("b", dist.Normal()), 2.0), None, "scaled"),
        (subsampled, None, "subsample"),
        (walk, None, "its own values"),
        (lambda: jnp.zeros((N, 1)), None, "count many times"),
        (lambda: 0.0, jnp.exp, "Jacobian"),
        (lambda: 0.0, lambda y: None, "does not observe y"),
    ],
)
def test_what_leaves_no_evidence_is_refused(mean, seen, message):
    def model(x, y):
        numpyro.sample("y", dist.Normal(mean()), obs=y if seen is None else seen(y))

    with pytest.raises(ValueError, match=message):
        bmx.fit(average_of(model), DATA)


def center_on_the_mean(x, y=None):
    b = numpyro.sample("b", dist.Normal())
    numpyro.sample("y", dist.Normal(b * (x["t"] - x["t"].mean()), SD), obs=y)


def scale_the_prior(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, jnp.abs(x["t"]).max()))
    numpyro.sample("y", dist.Normal(b * x["t"], SD), obs=y)


def regress_on_t(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x["t"], SD), obs=y)


@pytest.mark.parametrize(
    ("model", "get_feature"),
    [
        (center_on_the_mean, lambda t: t - t.mean()),
        (scale_the_prior, lambda t: t * abs(t).max()),
        (regress_on_t, lambda t: t),
    ],
)
@pytest.mark.slow
def test_a_batch_reads_the_model_on_each_data_set(model, get_feature, tmp_path):
    sets = [(T, Y), (3 * T[:15] + 1, -Y[:15]), (T / 2 - 1, Y)]
    batch, average = bmx.Data.stack([bmx.Data({"t": t}, y) for t, y in sets]), average_of(model)
    fits = bmx.fit_batch(average, batch)
    bmx.save(fits, tmp_path / "fits.nc")
    loaded = bmx.load(tmp_path / "fits.nc", model=average)
    for (t, y), posterior, again in zip(sets, fits, loaded):
        covariance = np.outer(get_feature(t), get_feature(t)) + SD**2 * np.eye(len(t))
        assert_allclose(
            posterior.log_evidence, stats.multivariate_normal.logpdf(y, cov=covariance), atol=0.02
        )
        slopes = posterior.draws["m.b"][..., None]
        expected = stats.norm.logpdf(y, slopes * (t - t.mean() * (model is center_on_the_mean)), SD)
        for each in posterior, again:
            assert_allclose(each.to_arviz().log_likelihood["y"], expected)


@pytest.mark.slow
def test_a_prior_that_one_data_set_makes_invalid_fails_that_one_alone():
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Uniform(0, y.max())), SD), obs=y)

    batch = bmx.Data.stack([bmx.Data(T, Y + shift) for shift in (-9, 0, 5)])
    with pytest.warns(bmx.ConvergenceWarning, match="2 of 3"):
        fits = bmx.fit_batch(average_of(model), batch, init={"m.a": 4.0})
    assert "support" in fits.problems[1][0]
    assert_allclose(fits.expect(lambda p: p["m.a"]), [np.nan, np.nan, 5 + Y.mean()], atol=0.01)


def test_a_batch_needs_parameters_of_one_shape():
    def model(x, y=None):
        latents = numpyro.sample("z", dist.Normal().expand([len(x["t"])]))
        numpyro.sample("y", dist.Normal(latents, SD), obs=y)

    with pytest.raises(ValueError, match=r"\(5,\).* on data set 1, but .*\(24,\)"):
        bmx.fit_batch(average_of(model), bmx.Data.stack([DATA, DATA.take(np.s_[:5])]))


def test_only_an_average_takes_a_numpyro_model():
    with pytest.raises(TypeError, match="for an Average"):
        bmx.Fusion({"m": bmx.Model.from_numpyro(grouped)})


def fusion():
    """Its fused mean is a[group] + b t, and its variance makes up SD with a sigma of 0.3."""
    return bmx.Fusion(
        {
            "f1": bmx.Model(lambda x, p: 2 * p["a"][x["group"]], 0.32),
            "f2": bmx.Model(lambda x, p: 2 * p["b"] * x["t"], 0.32, {"b": dist.Normal()}),
        }
    )


@pytest.mark.slow
def test_nuts_and_svi_of_a_users_hierarchy_match_the_closed_form():
    def model(data):
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("groups", 3):
            a = numpyro.sample("a", dist.Normal(mu, 0.4))
        fusion().observe(data, {"a": a})

    covariance, data = np.eye(4), bmx.Data(DATA.x, Y, 0.3)
    covariance[1:, 1:] = 1 + 0.16 * np.eye(3)
    evidence, mean, spread = normal_answer(np.c_[T, DUMMIES], covariance)
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0), data)
    draws = np.c_[mcmc.get_samples()["f2.b"], mcmc.get_samples()["a"]]
    assert_allclose(draws.mean(axis=0), mean, atol=0.02)
    assert_allclose(draws.std(axis=0), np.diag(spread) ** 0.5, rtol=0.08)

    optimiser = numpyro.optim.Adam(lambda step: 0.05 * 0.998**step)
    svi = SVI(model, AutoMultivariateNormal(model), optimiser, Trace_ELBO(4))
    losses = svi.run(jax.random.key(0), 2000, data, progress_bar=False).losses
    assert -losses[-500:].mean() == pytest.approx(evidence, abs=0.05)


@pytest.mark.parametrize("kind", ["average", "mixture"])
def test_observe_adds_the_likelihood_and_only_the_priors_not_given(kind):
    models = {
        "f1": bmx.Model(lambda x, p: p["b"] * x["t"]),
        "f2": bmx.Model(lambda x, p: p["c"] + p["d"]),
    }
    prior = {"c": dist.Normal(0, 2), "d": dist.Normal(5, 1)}
    terms = stats.norm.logpdf(Y, [0.4 * T, 0.3 + 0 * T], SD) + np.log(0.5)
    if kind == "average":
        combination = bmx.Average(models, prior)
        expected = special.logsumexp(terms.sum(axis=1) - (N - 1) * np.log(0.5))
    else:
        halves = lambda x, p: jnp.full(2, 0.5)  # noqa: E731
        combination = bmx.Mixture(models, prior, weights=halves, of="densities")
        expected = special.logsumexp(terms, axis=0).sum()
    value = log_density(combination.observe, (DATA, {"f1.b": 0.4, "d": 0.1}), {}, {"c": 0.2})[0]
    assert_allclose(value, expected + stats.norm.logpdf(0.2, scale=2))


def test_observe_refuses_a_plate_and_a_misspelt_name():
    params = {"a": np.zeros(3), "f2.b": 0.0}
    with pytest.raises(ValueError, match="inside the plate 'groups'"), numpyro.plate("groups", 3):
        fusion().observe(DATA, params)
    with pytest.raises(ValueError, match=r"'f2\.bb', which has no prior"):
        fusion().observe(DATA, params | {"f2.bb": 1.0})


def test_candidate_models_must_observe_the_same_values():
    def lagged(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * y[:-1]), obs=y[1:])

    models = {"lagged": bmx.Model.from_numpyro(lagged), "zero": bmx.Model(lambda x, p: 0.0)}
    with pytest.raises(ValueError, match="'lagged' observes 23 values of y and model 'zero'"):
        bmx.fit(bmx.Average(models), DATA)
    twins = bmx.Average(dict.fromkeys("ab", models["lagged"])).for_data(DATA)
    expected = stats.norm.logpdf(Y[1:], 0.5 * Y[:-1]).sum()
    assert twins.log_likelihood({"a.b": 0.5, "b.b": 0.5}, DATA) == pytest.approx(expected)


def test_a_model_of_the_whole_data_is_batched_by_their_length():
    x = np.linspace(0, 1, 50_000)
    data = bmx.Data({"t": x}, x)
    average = average_of(centred).for_data(data)
    (likelihood,) = average.likelihoods(data, float)
    assert Problem.build(
        average.prior, likelihood, data, use_fast_math=True, mask_gradients=False
    ).plan.work >= len(x)
