"""Linear parameters, periods, symmetries, angles and hierarchies, against quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from answers import assert_matches, integrate, linear_posterior
from scipy import stats
from scipy.special import logsumexp, softmax

import bmxjax as bmx
from bmxjax._compiler.platform import PLATFORM
from bmxjax.inference.engine.coordinates import Ordering, Rotation
from bmxjax.inference.engine.problem import Problem
from bmxjax.inference.fit import list_submodels
from bmxjax.inference.samplers.runs import measure_rounding

X = np.linspace(0.1, 2, 9)
Y = np.exp(-X) + 0.1 * np.random.default_rng(0).normal(size=len(X))
NORMAL = dist.Normal(0.5, 2.0)


def collapse(combination, data):
    (submodel,) = list_submodels(combination.for_data(data), data, None, [0])
    linear = submodel.find_linear(data, len(data), "auto")
    problem = Problem.build(submodel.read_prior, submodel.likelihood, data, False, True)
    return problem.collapse(linear) if linear else problem


def build_sinusoid(amplitude, span, count=40):
    """Return a fusion and its data, then a grid of log periods with their masses and amplitudes."""
    rng = np.random.default_rng(1)
    t = np.sort(rng.uniform(0, span, count))
    y = amplitude * np.sin(2 * np.pi * t / 1.37 + 1) + rng.normal(size=count)

    def compute_mean(t, p):
        angle = 2 * np.pi * t / p["period"]
        return p["a"] * jnp.cos(angle) + p["b"] * jnp.sin(angle)

    prior = dict.fromkeys("ab", dist.Normal(0, 2)) | {"period": dist.LogUniform(1, 100)}
    frequencies, step = np.linspace(0.01, 1, 100 * span, retstep=True)
    angles = 2 * np.pi * frequencies[:, None] * t
    design = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    precision, slopes = design.mT @ design + np.eye(2) / 4, y @ design
    means = np.linalg.solve(precision, slopes[..., None])[..., 0]
    masses = (np.vecdot(means, slopes) - np.log(np.linalg.det(4 * precision))) / 2
    masses += stats.norm.logpdf(y).sum() + np.log(step / frequencies / np.log(100))
    fusion = bmx.Fusion({"m": bmx.Model(compute_mean)}, prior)
    return fusion, bmx.Data(t, y, 1.0), -np.log(frequencies), masses, means


@pytest.mark.parametrize(
    ("mean", "noise", "sampled"),
    [
        (lambda x, p: p["a"] + p["b"] * jnp.exp(-p["c"] * x), 0.0, {"c"}),
        (lambda x, p: p["a"] * (p["b"] + p["c"] * x), 0.0, {"b", "c"}),
        (lambda x, p: p["a"] + p["b"] * x, lambda x, p: p["c"] ** 2, {"c"}),
        (lambda x, p: p["a"] + p["b"] * x + p["c"], lambda x, p: p["c"] ** 2, {"c"}),
        (lambda x, p: jnp.where(x > p["c"], p["a"], p["b"]), 0.0, {"c"}),
        (lambda x, p: abs(p["a"]) + jnp.maximum(p["b"], x) + p["c"] ** 2, 0.0, {"a", "b", "c"}),
    ],
)
def test_only_parameters_that_enter_linearly_are_integrated_out(mean, noise, sampled):
    fusion = bmx.Fusion({"m": bmx.Model(mean)}, dict.fromkeys("abc", NORMAL), noise_variance=noise)
    assert collapse(fusion, bmx.Data(X, Y, 0.1)).shapes.keys() == sampled


@pytest.mark.parametrize(
    "prior", [dist.HalfNormal(1), dist.Uniform(1.2, 1.5), dist.LogNormal(0, 1), dist.Laplace(0, 1)]
)
@pytest.mark.slow_after(2)
def test_projection_keeps_the_integral_under_any_prior(prior):
    model = bmx.Model(lambda x, p: p["offset"] + p["a"] * jnp.exp(-x))
    problem = collapse(
        bmx.Fusion({"m": model}, {"offset": NORMAL, "a": prior}), bmx.Data(X, Y, 0.3)
    )
    offsets, step = np.linspace(-30, 30, 3000, retstep=True)
    found = logsumexp(jnp.vectorize(lambda u: problem(u[None]))(offsets)) + np.log(step)
    edges = np.arange(-3000, 5000) / 1000
    a = edges[edges >= getattr(prior.support, "lower_bound", -9)] + 0.0005
    a = a[a < getattr(prior.support, "upper_bound", 9)]
    marginal = stats.multivariate_normal(0.5 + 0 * X, 0.09 * np.eye(len(X)) + 4)
    masses = marginal.logpdf(Y - a[:, None] * np.exp(-X)) + np.asarray(prior.log_prob(a))
    assert problem.projected == {"a"}
    assert found == pytest.approx(logsumexp(masses) + np.log(0.001), abs=1e-4)


def test_an_ordering_has_a_mean_weight_of_one_and_sorts_in_proportion_to_it():
    ordering, rng = Ordering(np.array([[0, 2, 4], [1, 3, 5]]), 0.7), np.random.default_rng(0)
    point = rng.normal(size=6)
    images = ordering.sort(np.tile(point[:, None], 20_000), rng.random((3, 20_000)))
    images, counts = np.unique(images.T, axis=0, return_counts=True)
    weights = np.exp([ordering.compute_log_weight(image) for image in images])
    assert weights.mean() == pytest.approx(1)
    np.testing.assert_allclose(counts / 20_000, weights / 6, atol=0.01)


def test_a_rotation_keeps_a_uniform_angle_uniform():
    rotation = Rotation.from_center(np.array([2.0, 2.0]), np.array([True, False]))
    positions = np.random.default_rng(0).logistic(size=(2, 50))
    moved, log_jacobian = rotation.apply(positions)
    before, after = (stats.logistic.logpdf(points).sum(axis=0) for points in (positions, moved))
    np.testing.assert_allclose(after + log_jacobian, before)
    np.testing.assert_allclose(rotation.invert().apply(moved)[0], positions)
    np.testing.assert_allclose(rotation.apply(np.zeros((2, 1)))[0].ravel(), [2, 0])


@pytest.mark.parametrize(("amplitude", "span"), [(1.0, 300), (0.0, 300), (3.0, 2000)])
@pytest.mark.slow_after(1)
def test_a_period_among_hundreds_of_peaks(fit, amplitude, span):
    fusion, data, log_periods, masses, means = build_sinusoid(amplitude, span)
    post, shares = fit(fusion, data), softmax(masses)
    assert post.methods == {"m": "importance"}
    assert abs(post.log_evidence - logsumexp(masses)) < 4 * post.log_evidence_error < 0.06
    is_short = np.log(post.draws["period"]) < 1
    assert is_short.mean() == pytest.approx(shares @ (log_periods < 1), abs=0.035)
    assert post.draws["b"].mean() == pytest.approx(shares @ means[:, 1], abs=0.04)


@pytest.mark.slow
def test_a_period_with_the_plan_of_an_accelerator():
    fusion, data, _, masses, _ = build_sinusoid(1.0, 100, count=20)
    with PLATFORM("gpu"):
        assert bmx.fit(fusion, data).log_evidence == pytest.approx(logsumexp(masses), abs=0.05)


@pytest.mark.slow
def test_a_budget_too_small_to_resolve_the_peaks_says_so():
    fusion, data, *_ = build_sinusoid(3.0, 300)
    stretched = bmx.Data(1e4 * data.x, data.y, 1.0)
    with pytest.warns(bmx.ConvergenceWarning, match="more peaks .* Raise budget="):
        assert not bmx.fit(fusion, stretched, budget=0.02).converged


@pytest.mark.parametrize("method", ["smc", "nuts"])
@pytest.mark.slow
def test_a_sampler_stops_at_its_budget(method):
    model = bmx.Model(lambda x, p: jnp.exp(-p["a"] * x) + jnp.tanh(p["b"]))
    fusion = bmx.Fusion({"m": model}, dict.fromkeys("ab", NORMAL))
    with pytest.warns(bmx.ConvergenceWarning, match="used up its budget"):
        bmx.fit(fusion, bmx.Data(X, Y, 0.1), method=method, budget=1e-4)
    with pytest.raises(ValueError, match="budget is 0"):
        bmx.fit(fusion, bmx.Data(X, Y, 0.1), budget=0)


@pytest.mark.slow
def test_exchangeable_components_count_every_mirror_mode(fit):
    """Clusters this far apart are each conjugate, in each of 120 equally likely labellings."""
    counts, centers = np.array([8, 5, 6, 9, 4]), np.arange(-20.0, 21, 10)
    y = np.repeat(centers, counts) + 0.5 * np.random.default_rng(0).normal(size=counts.sum())

    def mix(x, p):
        return dist.MixtureSameFamily(dist.Categorical(p["w"]), dist.Normal(p["mu"], 0.5))

    prior = {"mu": dist.Normal(0, 15).expand([5]), "w": dist.Dirichlet(np.ones(5))}
    post = fit(bmx.Average({"m": bmx.Model.from_distribution(mix)}, prior), bmx.Data(y, y))
    parts = np.split(y, counts.cumsum()[:-1])
    expected = sum(
        stats.multivariate_normal(0 * p, 0.25 * np.eye(len(p)) + 225).logpdf(p) for p in parts
    )
    expected += stats.dirichlet_multinomial.logpmf(counts, np.ones(5), len(y))
    expected += (
        np.log(120) - stats.multinomial.logpmf(counts, len(y), [0.2] * 5) - len(y) * np.log(5)
    )
    assert post.log_evidence == pytest.approx(expected, abs=0.05)
    mu, w = (post.draws[name].reshape(-1, 5) for name in ("mu", "w"))
    np.testing.assert_allclose(np.bincount(mu.argmax(axis=1)) / len(mu), 0.2, atol=0.03)
    ordered = np.take_along_axis(w, mu.argsort(axis=1), axis=1)
    np.testing.assert_allclose(ordered.mean(axis=0), (counts + 1) / (len(y) + 5), atol=0.01)


@pytest.mark.parametrize("second", [0.0, 0.4], ids=["exchangeable", "unequal priors"])
@pytest.mark.slow_after(1)
def test_two_decay_rates_keep_both_labellings(second):
    x = np.linspace(0, 4, 12)
    y = np.exp(-0.4 * x) + np.exp(-2.5 * x) + 0.03 * np.random.default_rng(0).normal(size=12)
    model = bmx.Model(lambda x, p: jnp.exp(-jnp.exp(p["a"]) * x) + jnp.exp(-jnp.exp(p["b"]) * x))
    prior = {"a": dist.Normal(0, 1), "b": dist.Normal(second, 1)}

    def log_density(a, b):
        terms = stats.norm.logpdf(y, np.exp(-np.exp(a) * x) + np.exp(-np.exp(b) * x), 0.03)
        return terms.sum(axis=1) + (stats.norm.logpdf(a) + stats.norm.logpdf(b, second))[:, 0]

    post = bmx.fit(bmx.Fusion({"m": model}, prior), bmx.Data(x, y, 0.03))
    assert_matches(post, ["a", "b"], integrate(log_density, (-1.5, 2), (-1.5, 2), points=400))


@pytest.mark.slow
def test_a_phase_at_the_ends_of_its_interval_wraps():
    t = np.sort(np.random.default_rng(0).uniform(-20, 20, 30))
    y = np.cos(2 * t) + 0.3 * np.random.default_rng(1).normal(size=30)
    model = bmx.Model(lambda t, p: jnp.cos(p["frequency"] * t + p["phase"]))
    prior = {"frequency": dist.Uniform(0.5, 12), "phase": dist.Uniform(0, 2 * np.pi)}

    def log_density(frequency, phase):
        terms = stats.norm.logpdf(y, np.cos(frequency * t + phase), 0.3)
        return terms.sum(axis=1) - np.log(11.5 * 2 * np.pi)

    post = bmx.fit(bmx.Fusion({"m": model}, prior), bmx.Data(t, y, 0.3))
    expected = integrate(log_density, (1.9, 2.1), (0, 2 * np.pi), points=400)
    assert_matches(post, ["frequency", "phase"], expected)


@pytest.mark.parametrize("scale_prior", [dist.HalfCauchy(2.0), dist.LogUniform(1e-12, 10.0)])
@pytest.mark.slow
def test_a_centered_hierarchy_is_integrated_out(fit, scale_prior):
    group, rng = np.arange(60) % 20, np.random.default_rng(0)
    y = 1 + 0.3 * rng.normal(size=20)[group] + rng.normal(size=60)

    def model(x, y=None):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", scale_prior)
        effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([20]).to_event(1))
        numpyro.sample("y", dist.Normal(effects[x], 1), obs=y)

    post = fit(bmx.Average({"m": bmx.Model.from_numpyro(model)}), bmx.Data(group, y))
    taus = np.asarray(scale_prior.icdf((np.arange(600) + 0.5) / 600))
    design, priors = np.eye(20)[group], (25 + (1e-9 + tau**2) * np.eye(20) for tau in taus)
    fits = [linear_posterior(design, y, 1.0, np.zeros(20), prior) for prior in priors]
    means, _, masses = map(np.array, zip(*fits))
    assert post.log_evidence == pytest.approx(logsumexp(masses) - np.log(600), abs=0.03)
    found = post.draws["m.effects"].mean(axis=(0, 1))
    np.testing.assert_allclose(found, softmax(masses) @ means, atol=0.03)


@pytest.mark.parametrize(
    ("exposure", "spread"), [(2.0, 0.1), (3000.0, 0.7)], ids=["weak", "strong"]
)
@pytest.mark.slow
def test_a_centered_poisson_hierarchy_needs_no_rewriting(exposure, spread):
    rng = np.random.default_rng(0)
    y = rng.poisson(exposure * np.exp(spread * rng.normal(size=20)))

    def model(x, y=None):
        tau = numpyro.sample("tau", dist.HalfNormal(1))
        effects = numpyro.sample("effects", dist.Normal(0, tau).expand([20]).to_event(1))
        numpyro.sample("y", dist.Poisson(exposure * jnp.exp(effects[x])), obs=y)

    post = bmx.fit(bmx.Average({"m": bmx.Model.from_numpyro(model)}), bmx.Data(np.arange(20), y))
    taus, effects = np.arange(0.005, 2, 0.01), np.arange(-6, 6, 0.002)
    terms = stats.poisson.pmf(y[:, None], exposure * np.exp(effects))
    groups = 0.002 * terms @ stats.norm.pdf(effects[:, None], 0, taus)
    masses = np.log(groups + 1e-300).sum(axis=0) + stats.halfnorm.logpdf(taus) + np.log(0.01)
    assert post.draws["m.tau"].mean() == pytest.approx(softmax(masses) @ taus, abs=0.015)
    assert post.log_evidence == pytest.approx(logsumexp(masses), abs=0.05)


@pytest.mark.parametrize("has_gradient", [True, False])
@pytest.mark.slow
def test_a_partial_init_finds_a_needle(has_gradient):
    x = np.linspace(-1, 1, 30)
    y = 40 * np.exp(-8 * x**2) + np.random.default_rng(0).normal(size=30)
    xp, declare = (jnp, bmx.Model) if has_gradient else (np, bmx.Model.from_numpy)
    model = declare(lambda x, p: xp.exp(p["log_height"] - 8 * (x - p["center"]) ** 2))
    prior = {"log_height": dist.Normal(-3, 3), "center": dist.Normal(3e5, 1e6)}

    def log_density(log_height, center):
        terms = stats.norm.logpdf(y, np.exp(log_height - 8 * (x - center) ** 2)).sum(axis=1)
        return terms + stats.norm.logpdf(log_height[:, 0], -3, 3) + stats.norm.logpdf(0, 3e5, 1e6)

    post = bmx.fit(bmx.Fusion({"m": model}, prior), bmx.Data(x, y, 1.0), init={"center": 0.05})
    expected = integrate(log_density, (3.5, 3.9), (-0.05, 0.05), points=100)
    assert_matches(post, list(prior), expected, evidence=False)
    assert abs(post.log_evidence - expected.log_evidence) < 4 * post.log_evidence_error < 0.2


@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_a_jitter_on_correlated_noise_needs_no_new_factorization(unit):
    covariance = 0.04 * np.exp(-abs(X[:, None] - X)) + np.diag(0.01 * X)
    data = bmx.Data(X, unit * Y, covariance=unit**2 * covariance)
    models = {"m": bmx.Model(lambda x, p: unit * jnp.exp(-p["k"] * x))}
    prior = {"k": NORMAL, "s": dist.HalfNormal(unit)}
    for noise, is_jitter in (lambda x, p: p["s"] ** 2, True), (lambda x, p: x * p["s"] ** 2, False):
        problem = collapse(bmx.Fusion(models, prior, noise_variance=noise), data)
        total = covariance + np.diag(noise(X, {"s": 0.2}) + 0 * X)
        expected = stats.multivariate_normal.logpdf(Y, np.exp(-0.9 * X), total)
        found = problem.log_likelihood(problem.anonymize({"k": 0.9, "s": 0.2 * unit}))
        assert (problem.log_likelihood.whitener is not None) == is_jitter
        assert found == pytest.approx(expected - len(X) * np.log(unit))


def test_a_prior_with_a_spike_is_not_projected():
    spiked = dist.MixtureSameFamily(
        dist.Categorical(np.full(2, 0.5)), dist.Normal(0, np.array([1e-4, 2]))
    )
    model = bmx.Model(lambda x, p: p["a"] * x + p["b"] + p["c"] * x**2)
    prior = {"a": spiked, "b": dist.LogUniform(1e-12, 10.0), "c": dist.HalfNormal(1)}
    assert collapse(bmx.Fusion({"m": model}, prior), bmx.Data(X, Y, 0.1)).projected == {"c"}


def test_collinear_terms_under_wide_priors_show_their_rounding():
    model = bmx.Model(lambda x, p: p["a"] + p["b"] + jnp.exp(-p["k"] * x))
    for sd, is_precise in (1e3, True), (1e7, False):
        prior = dict.fromkeys("ab", dist.Normal(0, sd)) | {"k": NORMAL}
        problem = collapse(bmx.Fusion({"m": model}, prior), bmx.Data(X, Y, 0.1))
        assert (measure_rounding(problem, np.ones(1)) < 1e-3) == is_precise


def compute_lines(x, centers):
    return 5 * jnp.exp(-((x[..., None] - centers) ** 2) / 2).sum(axis=-1)


@pytest.mark.slow
def test_two_groups_of_exchangeable_lines_visit_every_labelling():
    x, centers = np.linspace(0, 24, 100), np.arange(2.0, 24, 4)
    y = compute_lines(x, centers[::2]) - compute_lines(x, centers[1::2])
    model = bmx.Model(lambda x, p: compute_lines(x, p["up"]) - compute_lines(x, p["down"]))
    prior = dict.fromkeys(["up", "down"], dist.Uniform(0, 24).expand([3]))
    draws = bmx.fit(bmx.Fusion({"m": model}, prior), bmx.Data(x, y, 0.3)).draws
    orders = np.hstack([draws[name].reshape(-1, 3).argsort(axis=1) for name in prior])
    assert len(np.unique(orders, axis=0)) == 36


@pytest.mark.parametrize("family", [dist.Normal, dist.Logistic])
@pytest.mark.slow
def test_a_hierarchy_keeps_its_mirror_modes(family):
    x, rng = np.linspace(0, 10, 40), np.random.default_rng(0)
    y = compute_lines(x, np.array([3.0, 7.0])) + 0.5 * rng.normal(size=40)

    def model(x, y=None):
        tau = numpyro.sample("tau", dist.HalfNormal(0.2))
        centers = numpyro.sample("centers", dist.Uniform(0, 10).expand([2]).to_event(1))
        effects = numpyro.sample("effects", dist.Normal(0, tau).expand([4]).to_event(1))
        mean = effects[x["group"]] + compute_lines(x["t"], centers)
        numpyro.sample("y", family(mean, 0.5), obs=y)

    data = bmx.Data({"t": x, "group": np.arange(40) % 4}, y)
    centers = bmx.fit(bmx.Average({"m": bmx.Model.from_numpyro(model)}), data).draws["m.centers"]
    assert np.mean(centers[..., 0] < centers[..., 1]) == pytest.approx(0.5, abs=0.04)
