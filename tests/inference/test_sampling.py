import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from answers import Quadrature, assert_matches, integrate
from scipy import special, stats

import bmxjax as bmx
from bmxjax.inference.samplers import runs


def single(mean, prior, variance=0.0):
    return bmx.Fusion({"m": bmx.Model(mean, variance)}, prior)


def decay_data(n, seed=0, noise=0.3):
    x = np.linspace(0, 3, n)
    return x, 2 * np.exp(-x) + noise * np.random.default_rng(seed).normal(size=n)


def decay():
    return single(
        lambda x, p: p["a"] * jnp.exp(-p["k"] * x),
        {"a": dist.Normal(0, 3), "k": dist.HalfNormal(2)},
    )


def decay_answer(x, y, host_function, points):
    def density(a, k):
        prior = stats.norm.logpdf(a[:, 0], 0, 3) + stats.halfnorm.logpdf(k[:, 0], 0, 2)
        return stats.norm.logpdf(y, a * np.exp(-k * x), 0.3).sum(axis=1) + prior

    return integrate(density, *host_function, points=points)


@pytest.mark.parametrize(("method", "used"), [("auto", "metropolis"), ("nuts", "nuts")])
@pytest.mark.slow_after(1)
def test_large_data_with_fast_math(fit, method, used, fast_math_flags):
    x, y = decay_data(9001)
    posterior = fit(decay(), bmx.Data(x, y, 0.3), method=method)
    assert posterior.methods == {"m": used}
    assert fast_math_flags == [fit is bmx.fit]
    assert_matches(posterior, ["a", "k"], decay_answer(x, y, [(1.9, 2.1), (0.93, 1.07)], 40))


@pytest.mark.parametrize(
    "prior", [dist.HalfNormal(5), dist.Uniform(0, 10)], ids=["positive", "interval"]
)
@pytest.mark.slow
def test_a_straight_ridge_between_bounded_parameters_stays_straight(fit, prior):
    x = np.linspace(0.99, 1.01, 2500)
    y = 1 + 2 * x + np.random.default_rng(5).normal(0, 0.025, len(x))
    posterior = fit(
        single(lambda x, p: p["a"] + p["b"] * x, {"a": prior, "b": prior}), bmx.Data(x, y, 0.025)
    )
    # Only a lone data set is reparameterized, which lets Metropolis serve.
    assert posterior.methods == {"m": "metropolis"} or fit is not bmx.fit

    def density(total, b):
        priors = np.array(prior.log_prob(np.stack([total - b, b])[..., 0])).sum(axis=0)
        return stats.norm.logpdf(y, total + b * (x - 1), 0.025).sum(axis=1) + priors

    answer = integrate(density, (2.996, 3.004), (1.4, 2.6), points=40)
    assert_matches(
        posterior, ["b"], Quadrature(answer.log_evidence, answer.mean[1:], answer.sd[1:])
    )


@pytest.mark.parametrize(("method", "used"), [("auto", "smc"), ("nuts", "nuts")])
@pytest.mark.slow_after(1)
def test_a_skewed_posterior(fit, method, used):
    x, y = decay_data(5)
    x = x / 20  # Too short a stretch to pin the rate down.
    posterior = fit(decay(), bmx.Data(x, y / 4, 0.3), method=method)
    assert posterior.methods == {"m": used}
    assert_matches(posterior, ["a", "k"], decay_answer(x, y / 4, [(-2, 3), (0, 12)], 400))


def test_seeds_repeat_and_new_data_compile_nothing(compilations):
    bmx.fit(decay(), bmx.Data(*decay_data(5), 0.3))
    first = bmx.fit(decay(), bmx.Data(*decay_data(5), 0.3), seed=jax.random.key(7), method="nuts")
    other = bmx.Data(*decay_data(5, seed=1), 0.01)
    key, fusion = jax.random.key(7), decay()
    with compilations() as compiled:
        bmx.fit(fusion, other, seed=3, warmup=150)
        again = bmx.fit(fusion, bmx.Data(*decay_data(5), 0.3), seed=key, method="nuts")
        changed = bmx.fit(fusion, bmx.Data(*decay_data(5), 0.3), seed=8, method="nuts")
    assert compiled == []
    np.testing.assert_array_equal(again.draws["k"], first.draws["k"])
    assert not np.any(changed.draws["k"] == first.draws["k"])


@pytest.mark.slow
def test_parameters_on_a_simplex_and_in_a_matrix(fit):
    counts = np.array([[3, 1, 6], [2, 2, 6]])
    model = bmx.Model.from_distribution(lambda x, p: dist.Multinomial(10, p["share"]))
    prior = {"share": dist.Dirichlet(jnp.ones(3)), "unread": dist.Beta(2, 6).expand([2, 2])}
    posterior = fit(bmx.Average({"m": model}, prior), bmx.Data([0, 1], counts))
    exact = stats.dirichlet(1 + counts.sum(axis=0))
    orders = np.sum(special.gammaln(11) - special.gammaln(counts + 1).sum(axis=1))
    log_evidence = orders + np.log(2) + special.gammaln(exact.alpha).sum() - special.gammaln(23)
    answer = Quadrature(
        log_evidence, np.append(exact.mean(), 0.25), np.append(exact.var(), 1 / 48) ** 0.5
    )
    assert_matches(posterior, ["share[0]", "share[1]", "share[2]", "unread[1, 0]"], answer)
    assert posterior.draws["unread"].shape == (4, 1000, 2, 2)


@pytest.mark.parametrize("center", [1.0, 3.0])
@pytest.mark.slow
def test_two_modes_get_their_shares_for_every_seed(fit, center):
    fusion = single(lambda x, p: p["a"] ** 2, {"a": dist.Normal(center, 1.5)})
    answer = integrate(
        lambda a: stats.norm.logpdf(1, a[:, 0] ** 2, 0.1) + stats.norm.logpdf(a[:, 0], center, 1.5),
        (-3, 3),
    )
    for seed in range(15):
        posterior = fit(fusion, bmx.Data([0.0], [1.0], 0.1), seed=seed)
        assert posterior.log_evidence == pytest.approx(answer.log_evidence, abs=0.03)
        assert posterior.draws["a"].mean() == pytest.approx(answer.mean[0], abs=0.08)


@pytest.mark.parametrize(("sigma", "prior_sd"), [(0.21, 1e4), (0.175, 1e7)])
def test_a_plateau_and_a_narrow_mode_under_a_vague_prior_both_count(fit, sigma, prior_sd):
    fusion = single(lambda x, p: jnp.tanh(p["a"]), {"a": dist.Normal(0, prior_sd)})
    posterior = fit(fusion, bmx.Data([1.0], [0.0], sigma))
    plateau = stats.norm.logpdf(1, 0, sigma)
    peak = integrate(lambda a: stats.norm.logpdf(np.tanh(a[:, 0]), 0, sigma), (-10, 10))
    log_evidence = np.logaddexp(plateau, peak.log_evidence + stats.norm.logpdf(0, 0, prior_sd))
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.03)
    share = np.mean(np.abs(posterior.draws["a"]) > 10)
    assert share == pytest.approx(np.exp(plateau - log_evidence), abs=0.04)


def test_evidence_at_a_support_boundary(fit):
    y = np.tile([1.0, 5, 3, 2, 4.5, 0.5, 2.5, 3.5], 4)
    model = bmx.Model.from_distribution(lambda x, p: dist.Uniform(0, p["top"]))
    posterior = fit(bmx.Average({"m": model}, {"top": dist.Exponential(0.2)}), bmx.Data(y, y))
    answer = integrate(lambda top: np.log(0.2) - (32 * np.log(top) + 0.2 * top)[:, 0], (5, 12))
    assert_matches(posterior, ["top"], answer)


@pytest.mark.parametrize(
    ("base", "top"), [(dist.Uniform(0, 1), 3), (dist.HalfNormal(1), 15)], ids=["uniform", "half"]
)
@pytest.mark.slow
def test_a_transformed_prior_keeps_its_support(fit, base, top):
    prior = dist.TransformedDistribution(base, dist.transforms.AffineTransform(1.0, 2.0))
    fusion = single(lambda x, p: p["a"], {"a": prior})
    assert jax.jit(fusion.log_prior)({"a": 0.5}) == -np.inf
    answer = integrate(
        lambda a: (
            stats.norm.logpdf(a[:, 0]) + np.array(base.log_prob((a[:, 0] - 1) / 2)) - np.log(2)
        ),
        (1, top),
    )
    assert_matches(fit(fusion, bmx.Data([0.0], [0.0], 1.0)), ["a"], answer)


@pytest.mark.parametrize("center", [0.4, 3.0])
@pytest.mark.slow
def test_modes_that_nuts_cannot_cross_are_sampled_apart(fit, center):
    fusion = single(lambda x, p: p["a"] ** 2, {"a": dist.Normal(center, 1.5)})
    posterior = fit(fusion, bmx.Data([0.0], [4.0], 0.1), method="nuts")
    answer = integrate(
        lambda a: stats.norm.logpdf(4, a[:, 0] ** 2, 0.1) + stats.norm.logpdf(a[:, 0], center, 1.5),
        (-3, 3),
    )
    assert posterior.converged
    assert posterior.log_evidence == pytest.approx(answer.log_evidence, abs=0.03)
    share = (2 - answer.mean[0]) / 4
    assert np.mean(posterior.draws["a"] < 0) == pytest.approx(share, abs=4 * (share / 4000) ** 0.5)


def test_modes_that_nuts_crosses_are_not_counted_twice(fit):
    fusion = single(lambda x, p: p["a"] ** 2, {"a": dist.Normal(0.4, 1.5)})
    answer = integrate(
        lambda a: stats.norm.logpdf(1, a[:, 0] ** 2, 0.6) + stats.norm.logpdf(a[:, 0], 0.4, 1.5),
        (-4, 4),
    )
    assert_matches(fit(fusion, bmx.Data([0.0], [1.0], 0.6), method="nuts"), ["a"], answer)


@pytest.mark.slow
def test_the_global_mode_of_a_rough_surface_is_found(fit):
    x = np.linspace(0, 10, 60)
    y = np.sin(7.3 * x) + 0.3 * np.random.default_rng(0).normal(size=60)
    fusion = single(lambda x, p: jnp.sin(p["w"] * x), {"w": dist.Uniform(0, 15)})
    answer = integrate(
        lambda w: stats.norm.logpdf(y, np.sin(w * x), 0.3).sum(axis=1) - np.log(15), (0, 15)
    )
    for seed in range(4):
        assert_matches(fit(fusion, bmx.Data(x, y, 0.3), seed=seed), ["w"], answer)


def test_a_model_that_is_nan_on_part_of_its_prior_has_no_mass_there(fit):
    fusion = single(lambda x, p: jnp.where(p["a"] > 0, p["a"], jnp.nan), {"a": dist.Normal(0, 1)})
    answer = integrate(
        lambda a: stats.norm.logpdf(0.5, a[:, 0], 1) + stats.norm.logpdf(a[:, 0]), (0, 8)
    )
    assert_matches(fit(fusion, bmx.Data([0.0], [0.5], 1.0)), ["a"], answer)


@pytest.mark.parametrize("n", [30, 3000])
@pytest.mark.slow_after(1)
def test_a_fusion_in_which_one_model_is_nan_where_it_has_no_weight(fit, n):
    x = np.linspace(-1, 1, n)
    y = np.sqrt(np.maximum(x, 0)) + np.random.default_rng(0).normal(0, 0.2, n)
    root = bmx.Model(lambda x, p: jnp.sqrt(p["a"] * x), lambda x, p: jnp.where(x > 0, 0.0, jnp.inf))
    fusion = bmx.Fusion(
        {"flat": bmx.Model(lambda x, p: 0.0, 0.01), "root": root}, {"a": dist.Exponential(1)}
    )

    def density(a):
        terms = stats.norm.logpdf(y, np.sqrt(a * np.maximum(x, 0)), np.where(x > 0, 0.2, 0.05**0.5))
        return terms.sum(axis=1) - a[:, 0]

    assert_matches(fit(fusion, bmx.Data(x, y, 0.2)), ["a"], integrate(density, (0, 3), points=1000))


def test_a_large_offset_in_x_survives_fast_math(fit, fast_math_flags):
    x = 1e15 + np.arange(4096.0) % 8
    y = 0.3 + x - 1e15 + np.random.default_rng(0).normal(size=len(x))
    fusion = single(
        lambda x, p: p["b"] * (x - 1e15) + p["a"] ** 3,
        {"a": dist.Uniform(0, 2), "b": dist.Normal(1, 1)},
    )
    posterior = fit(fusion, bmx.Data(x, y, 1.0))
    assert fast_math_flags == [fit is bmx.fit]
    slope, intercept = np.polyfit(x - 1e15, y, 1)
    np.testing.assert_allclose(
        posterior.expect(lambda p: [p["b"], p["a"] ** 3]), [slope, intercept], atol=0.005
    )


@pytest.mark.slow
def test_fit_falls_back_if_fast_math_disagrees(fast_math_flags, monkeypatch):
    monkeypatch.setattr("bmxjax.inference.preparation.is_same_sum", lambda *_: False)
    x, y = decay_data(9001)
    posterior = bmx.fit(decay(), bmx.Data(x, y, 0.3))
    assert fast_math_flags == [False]
    assert_matches(posterior, ["a", "k"], decay_answer(x, y, [(1.9, 2.1), (0.93, 1.07)], 40))


def test_fit_retries_after_low_ess(monkeypatch):
    convergence_reports, check_convergence = [], runs.check_convergence
    monkeypatch.setattr(
        runs,
        "check_convergence",
        lambda *a: convergence_reports.append(check_convergence(*a)) or convergence_reports[-1],
    )
    x, y = decay_data(5)
    posterior = bmx.fit(decay(), bmx.Data(x, y, 0.3), draws=150, warmup=8, method="nuts")
    assert convergence_reports[0].smallest_ess < 400 <= convergence_reports[-1].smallest_ess
    assert posterior.converged
    assert posterior.draws["a"].shape == (4, 150)


def test_too_few_draws_give_a_warning_and_a_bar_can_be_shown(capsys):
    with pytest.warns(bmx.ConvergenceWarning, match=r"ESS.*Raise draws="):
        posterior = bmx.fit(decay(), bmx.Data(*decay_data(5), 0.3), draws=20, progress=True)
    assert "NOT converged" in repr(posterior)
    assert "it/s" in capsys.readouterr().err


def test_init_reaches_a_narrow_domain(fit):
    fusion = single(
        lambda x, p: jnp.where(abs(p["a"] - 7) < 0.5, p["a"], jnp.nan), {"a": dist.Normal(0, 1)}
    )
    data = bmx.Data([0.0], [7.0], 0.01)
    with pytest.raises(ValueError, match="init="):
        fit(fusion, data)
    assert fit(fusion, data, init={"a": 7.2}).expect(lambda p: p["a"]) == pytest.approx(
        7, abs=0.005
    )


@pytest.mark.slow
def test_float32_mode():
    program = """
import jax.numpy as jnp, numpy as np, numpyro.distributions as dist, bmxjax as bmx
x = np.linspace(0, 3, 3000)
data = bmx.Data(x, 2 * np.exp(-x) + 0.3 * np.random.default_rng(0).normal(size=3000), 0.3)
models = {"decay": bmx.Model(lambda x, p: p["a"] * jnp.exp(-p["k"] * x))}
models["fixed"] = bmx.Model(lambda x, p: p["a"] * jnp.exp(-x))
post = bmx.fit(bmx.Average(models, {"a": dist.Normal(0, 3), "k": dist.HalfNormal(2)}), data)
post = post.given("decay")
print(jnp.ones(1).itemsize, post.log_evidence, post.predict([0.0]).interval()[0][0])
"""
    environment = os.environ | {"JAX_ENABLE_X64": "0"}
    result = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", program],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    size, log_evidence, low = map(float, result.stdout.split())
    answer = decay_answer(*decay_data(3000), [(1.8, 2.2), (0.85, 1.15)], 60)
    assert size == 4
    assert log_evidence == pytest.approx(answer.log_evidence, abs=0.03)
    assert low == pytest.approx(answer.mean[0] - 1.96 * answer.sd[0], abs=0.3 * answer.sd[0])
