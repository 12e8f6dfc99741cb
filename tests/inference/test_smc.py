"""Tempered SMC and learned weights, against quadrature and closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import assert_matches, integrate, linear_posterior
from jax.scipy.special import ndtr
from scipy import stats
from scipy.special import logsumexp, softmax

import bmxjax as bmx


@pytest.mark.slow
def test_a_step_has_no_gradient_and_goes_to_smc(fit):
    x = np.arange(10.0)
    y = np.where(x < 4.5, 0.0, 1.0) + 0.5 * np.random.default_rng(0).normal(size=10)
    models = {"low": bmx.Model(lambda x, p: 0.0), "high": bmx.Model(lambda x, p: p["a"])}
    switch = bmx.weights.Switch(x, shape="step")
    mixture = bmx.Mixture(models, {"a": dist.Normal(0, 2)}, weights=switch, of="means")
    post = fit(mixture, bmx.Data(x, y, 0.5))

    def log_density(a, location):
        terms = stats.norm.logpdf(y, a * (x > location), 0.5).sum(axis=1)
        return terms + stats.norm.logpdf(a[:, 0], 0, 2) - np.log(9)

    assert set(post.methods.values()) == {"smc"}
    assert_matches(
        post, ["a", "weights.location[0]"], integrate(log_density, (-4, 6), (0, 9), points=450)
    )


@pytest.mark.parametrize("method", ["auto", "smc"])
@pytest.mark.parametrize("n", [1, 4000], ids=["small", "fast-math"])
@pytest.mark.slow_after(1)
def test_far_modes_of_unequal_mass_and_width_get_their_shares(fit, method, n, fast_math_flags):
    # The mean is 0 at a = -20 and at a = 30, where it is nine times as steep.
    model = bmx.Model(
        lambda x, p: jnp.where(p["a"] < 25, -p["a"] - 20, 9 * (p["a"] - 30)) + p["b"] ** 2
    )
    prior = {"a": dist.Uniform(-50, 50), "b": dist.Normal(0, 1)}
    data = bmx.Data(np.zeros(n), np.zeros(n), 0.3 * n**0.5)
    post = fit(bmx.Fusion({"m": model}, prior), data, method=method)
    assert post.converged
    assert fast_math_flags == [n > 1 and fit is bmx.fit]
    assert post.expect(lambda p: p["a"] > 25) == pytest.approx(0.1, abs=0.02)
    constant = n * stats.norm.logpdf(0, 0, 0.3 * n**0.5) - stats.norm.logpdf(0, 0, 0.3)
    assert post.log_evidence == pytest.approx(constant + np.log(10 / 9 / 100), abs=0.03)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow_after(1)
def test_a_mode_ten_times_narrower_in_five_parameters_keeps_its_half(fit, seed):
    d, narrower = 5, 10
    # The wide mode fits worse by just enough to leave the two with the same likelihood mass.
    misfit = np.sqrt(2 * d * np.log(narrower))

    def residual(row, p):
        narrow, wide = (
            jnp.append(5 * narrower * (p["a"] - 3), 0),
            jnp.append(5 * (p["a"] + 3), misfit),
        )
        return jnp.where(p["a"][0] > 0, narrow, wide)[row]

    fusion = bmx.Fusion({"m": bmx.Model(residual)}, {"a": dist.Normal(0, 4).expand([d])})
    post = fit(fusion, bmx.Data(np.arange(d + 1), np.zeros(d + 1), 1.0), seed=seed)
    sds = np.hypot(4, [0.2 / narrower, 0.2])
    masses = d * (stats.norm.logpdf(3, 0, sds) - np.log(5 * narrower)) + stats.norm.logpdf(0)
    assert post.converged
    assert post.log_evidence == pytest.approx(logsumexp(masses), abs=0.03)
    assert np.mean(post.draws["a"][..., 0] > 0) == pytest.approx(softmax(masses)[0], abs=0.04)


@pytest.mark.slow
def test_the_reported_errors_are_the_real_ones(fit):
    x = np.linspace(0, 1, 12)
    y, design = 1 + x + 0.3 * np.cos(9 * x), np.vander(x, 4, increasing=True)
    mean, _, evidence = linear_posterior(design, y, 0.04, np.zeros(4), 9 * np.eye(4))
    model = bmx.Model.linear(lambda x: x ** jnp.arange(4))
    fusion = bmx.Fusion({"m": model}, {"beta": dist.Normal(0, 3).expand([4])})
    posts = [fit(fusion, bmx.Data(x, y, 0.2), method="smc", seed=seed) for seed in range(24)]
    of_evidence = [(post.log_evidence - evidence) / post.log_evidence_error for post in posts]
    of_means = [(each["mean"] - mean) / each["mcse"] for each in (p.summary() for p in posts)]
    for misses in (of_evidence, of_means):
        assert 1 / 1.5 < np.sqrt(np.mean(np.square(misses))) < 1.5


@pytest.mark.slow
def test_a_funnel_is_not_passed_as_converged(fit):
    funnel = bmx.Model.from_distribution(lambda x, p: dist.Logistic(p["z"], jnp.exp(p["v"] / 2)))
    prior = {"v": dist.Normal(0, 3), "z": dist.Normal(0, 1000).expand([4])}
    with pytest.warns(bmx.ConvergenceWarning, match="funnel"):
        fit(bmx.Average({"m": funnel}, prior), bmx.Data([0.0], np.zeros((1, 4))), draws=400)


@pytest.mark.slow
def test_a_normal_funnel_is_integrated_out():
    funnel = bmx.Model.from_distribution(lambda x, p: dist.Normal(p["z"], jnp.exp(p["v"] / 2)))
    prior = {"v": dist.Normal(0, 3), "z": dist.Normal(0, 1000).expand([4])}
    post = bmx.fit(bmx.Average({"m": funnel}, prior), bmx.Data([0.0], np.zeros((1, 4))))
    assert post.log_evidence == pytest.approx(4 * stats.norm.logpdf(0, 0, 1000), abs=0.02)
    assert post.draws["v"].std() == pytest.approx(3, rel=0.05)


@pytest.mark.slow
def test_a_rare_weight_on_a_high_variance_model_counts_in_the_predictive_sd(fit):
    x = np.linspace(0, 1, 10)
    models = {
        "near": bmx.Model(lambda x, p: 0.0, lambda x, p: 0.01 + 1e4 * x**8),
        "far": bmx.Model(lambda x, p: 0.0, lambda x, p: 0.01 + 100 * (1 - x) ** 8),
    }

    def weights(x, p):
        return ndtr(p["a"] + p["b"] * x), ndtr(-p["a"] - p["b"] * x)

    prior = dict.fromkeys("ab", dist.Uniform(-20, 20))
    post = fit(bmx.Mixture(models, prior, weights=weights, of="densities"), bmx.Data(x, 0 * x))
    a, b = (grid.reshape(-1, 1) for grid in np.meshgrid(*[np.arange(-19.95, 20, 0.1)] * 2))
    shares = stats.norm.cdf([a + b * x, -a - b * x])
    variances = 0.01 + np.array([1e4 * x**8, 100 * (1 - x) ** 8])[:, None]
    masses = softmax(np.log(np.sum(shares / variances**0.5, axis=0)).sum(axis=1))
    assert masses @ shares[0, :, -1] < 1e-3
    np.testing.assert_allclose(
        post.predict(x).sd, (masses @ np.sum(shares * variances, 0)) ** 0.5, rtol=0.06
    )


@pytest.mark.slow
def test_constant_weights_on_the_simplex(fit):
    y = np.random.default_rng(0).normal([0.0] * 12 + [2.0] * 5)
    models = {"zero": bmx.Model(lambda x, p: 0.0), "two": bmx.Model(lambda x, p: 2.0)}
    mixture = bmx.Mixture(models, weights=bmx.weights.Constant(), of="densities")

    def log_density(w):
        return np.log(w * stats.norm.pdf(y) + (1 - w) * stats.norm.pdf(y, 2)).sum(axis=1)

    post = fit(mixture, bmx.Data(y, y, 1.0))
    assert_matches(post, ["weights.w[0]"], integrate(log_density, (0, 1)))


def test_free_weights_of_nearly_collinear_models_are_exact_and_stay_small(fit):
    rng = np.random.default_rng(0)
    truth = 1000 + 100 * rng.normal(size=40)
    x = {name: truth + rng.normal(size=40) for name in "ab"}
    x["c"] = x["b"] + 1e-9 * rng.normal(size=40)
    models = {name: bmx.Model.from_columns(name) for name in x}
    mixture = bmx.Mixture(models, weights=bmx.weights.Constant("sum"), of="means")
    post = fit(mixture, bmx.Data(x, truth, 0.7))
    table = np.column_stack([*x.values()]) - truth[:, None]
    prior = np.full(3, 1 / 3), 2 / 3 * (np.eye(3) - 1 / 3)
    mean, _, evidence = linear_posterior(table, 0 * truth, 0.49, *prior)
    assert set(post.methods.values()) == {"exact"}
    assert post.log_evidence == pytest.approx(evidence)
    np.testing.assert_allclose([w[0] for w in post.predict(x).weights.values()], mean, rtol=1e-6)


@pytest.mark.slow
def test_integrating_out_a_gaussian_process_keeps_its_posterior(fit):
    x = np.linspace(-1, 1, 15)
    data = bmx.Data(x, np.abs(x) + 0.1 * np.random.default_rng(0).normal(size=15), 0.1)
    pinned = {"length": 0.8, "detail": 0.3, "correction": 0.05}
    narrow = {name: dist.Normal(value, 1e-7) for name, value in pinned.items()}
    process = bmx.weights.GaussianProcess(data, constraint="sum", knots=6, prior=narrow)
    models = {"down": bmx.Model(lambda x, p: -x), "up": bmx.Model(lambda x, p: x)}
    mixture = bmx.Mixture(models, weights=process, of="means")
    post = fit(mixture, data)

    def curve(amplitude, linear):
        params = pinned | {"length": [0.8], "amplitude": amplitude}
        params |= {"offset": linear[:1] / 2, "coefficients": linear[1:].reshape(2, 8)}
        return mixture.predict({f"weights.{k}": v for k, v in params.items()}, x).mean

    base, slope = (np.array([curve(a, unit) for unit in np.eye(17)]).T for a in (0.0, 1.0))
    logs = np.linspace(-4, 3, 200)
    designs = [base + amplitude * (slope - base) for amplitude in np.exp(logs)]
    fits = [linear_posterior(d, np.array(data.y), 0.01, np.zeros(17), np.eye(17)) for d in designs]
    masses = [result[2] for result in fits] + stats.norm.logpdf(logs, np.log(0.5), 0.7)
    assert post.log_evidence == pytest.approx(logsumexp(masses) + np.log(7 / 199), abs=0.03)
    means = np.array([design @ result[0] for design, result in zip(designs, fits)])
    variances = np.array(
        [np.diag(design @ result[1] @ design.T) for design, result in zip(designs, fits)]
    )
    mean, prediction = softmax(masses) @ means, post.predict(x)
    np.testing.assert_allclose(prediction.mean, mean, atol=0.005)
    np.testing.assert_allclose(
        prediction.sd**2, softmax(masses) @ (variances + (means - mean) ** 2), rtol=0.12
    )


@pytest.mark.slow
@pytest.mark.long_running
def test_a_gaussian_process_on_the_simplex_finds_where_each_model_is_good(fit):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 120)
    y = np.where(np.abs(x) < 0.5, 1.0, -1.0) + 0.3 * rng.normal(size=120)
    models = {"middle": bmx.Model(lambda x, p: 1.0), "edges": bmx.Model(lambda x, p: -1.0)}
    process = bmx.weights.GaussianProcess(x, knots=12)
    post = fit(bmx.Mixture(models, weights=process, of="densities"), bmx.Data(x, y, 0.3))
    np.testing.assert_allclose(post.predict([-0.9, 0, 0.9]).weights["middle"], [0, 1, 0], atol=0.05)


@pytest.mark.parametrize(("d", "narrower"), [(2, 10), (5, 5)])
@pytest.mark.slow
def test_a_black_box_keeps_a_narrow_mode_that_tempering_loses(fit, d, narrower):
    # The wide mode fits worse by just enough to leave the two with the same likelihood mass.
    misfit = np.sqrt(2 * d * np.log(narrower))

    def residuals(x, p):
        if p["a"][0] > 0:
            return np.append(5 * narrower * (p["a"] - 3), 0)
        return np.append(5 * (p["a"] + 3), misfit)

    code = bmx.Model.from_numpy(residuals)
    fusion = bmx.Fusion({"code": code}, {"a": dist.Normal(0, 4).expand([d])})
    post = fit(fusion, bmx.Data(np.arange(d + 1), np.zeros(d + 1), 1.0))

    sds = np.hypot(4, [0.2 / narrower, 0.2])
    masses = d * (stats.norm.logpdf(3, 0, sds) - np.log(5 * narrower)) + stats.norm.logpdf(0)
    assert post.converged
    assert post.log_evidence == pytest.approx(logsumexp(masses), abs=0.03)
    assert np.mean(post.draws["a"][..., 0] > 0) == pytest.approx(softmax(masses)[0], abs=0.04)


@pytest.mark.slow
def test_a_switch_of_means_keeps_away_from_rows_where_a_table_has_no_value(fit):
    t = np.arange(10.0)
    x = {"t": t, "f": np.where(t > 6, np.nan, 0), "v": np.where(t > 6, np.inf, 0)}
    y = (t > 4) + 0.7 * np.random.default_rng(0).normal(size=10)
    models = {"table": bmx.Model.from_columns("f", "v"), "one": bmx.Model(lambda x, p: 1.0)}
    mixture = bmx.Mixture(models, weights=bmx.weights.Switch(x, "t", shape="step"), of="means")
    post = fit(mixture, bmx.Data(x, y, 0.7))

    gaps = stats.norm.logpdf(y, t > t[:7, None], 0.7).sum(axis=1)
    assert post.draws["weights.location"].max() < 7
    assert post.log_evidence == pytest.approx(logsumexp(gaps) - np.log(9), abs=0.03)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow_after(1)
def test_heavy_tails_that_the_data_do_not_touch_are_kept(fit, seed):
    model = bmx.Model(lambda x, p: jnp.tanh(p["a"]).sum())
    fusion = bmx.Fusion({"m": model}, {"a": dist.Cauchy().expand([4])})
    draws = fit(fusion, bmx.Data([0.0], [0.0], 100.0), seed=seed).draws["a"]
    assert np.mean(abs(draws) > 10) == pytest.approx(2 * stats.cauchy.sf(10), abs=0.012)


@pytest.mark.parametrize(("prior_sd", "center"), [(1e4, 3.0), (0.3, 3.0)], ids=["vague", "far"])
def test_init_guides_a_black_box_to_a_narrow_mode(fit, prior_sd, center):
    x = np.linspace(0, 6, 40)

    def compute_bump(a):
        return np.exp(-0.5 * ((x - a) / 0.3) ** 2)

    y = compute_bump(center) + 0.1 * np.random.default_rng(0).normal(size=len(x))
    model = bmx.Model.from_numpy(lambda _, p: compute_bump(p["a"]))
    fusion = bmx.Fusion({"m": model}, {"a": dist.Normal(0, prior_sd)})

    def log_density(a):
        return stats.norm.logpdf(y, compute_bump(a), 0.1).sum(axis=1) + stats.norm.logpdf(
            a[:, 0], 0, prior_sd
        )

    assert_matches(
        fit(fusion, bmx.Data(x, y, 0.1), init={"a": center}), ["a"], integrate(log_density, (2, 4))
    )


def test_a_mode_beside_a_steep_side_keeps_its_mass_under_a_vague_prior(fit):
    x = np.linspace(0.1, 2, 8)
    y = np.exp(-0.8 * x) + 0.2 * np.random.default_rng(0).normal(size=len(x))

    def compute_mean(xp, x, a):
        return xp.where(a < 3, xp.exp(-xp.minimum(a, 3) * x), xp.exp(-0.62 * x) + 0.5 * (a - 10))

    def log_density(a):
        return stats.norm.logpdf(y, compute_mean(np, x, a), 0.2).sum(axis=1) + stats.norm.logpdf(
            0, 0, 2e6
        )

    model = bmx.Model(lambda x, p: compute_mean(jnp, x, p["a"]))
    post = fit(
        bmx.Fusion({"m": model}, {"a": dist.Normal(0, 2e6)}), bmx.Data(x, y, 0.2), init={"a": 0.6}
    )
    assert_matches(post, ["a"], integrate(log_density, (-1, 12)))
