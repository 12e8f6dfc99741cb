import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import optimize, special, stats

from bmxjax import kernels

INF = np.inf


@pytest.mark.slow
def test_gaussian_matches_scipy_with_derivatives_to_second_order():
    y, mean, variance = np.random.default_rng(0).uniform(0.1, 3, (3, 20))
    found = kernels.gaussian_log_density(y, mean, variance)
    np.testing.assert_allclose(found, stats.norm.logpdf(y, mean, np.sqrt(variance)), rtol=1e-13)
    check_grads(kernels.gaussian_log_density, (0.3, 1.1, 0.7), order=2)


@pytest.mark.parametrize(("mean", "variance"), [(2.0, 0.0), (1.0, 0.0), (2.0, INF), (np.nan, INF)])
def test_gaussian_has_no_density_at_degenerate_variances(mean, variance):
    value, gradient = jax.value_and_grad(kernels.gaussian_log_density, (0, 1, 2))(
        1.0, mean, variance
    )
    assert value == -INF
    assert gradient == (0, 0, 0)


@pytest.mark.parametrize(
    ("means", "variances", "expected"),
    [
        ((1.0, 5.0), (2.0, 6.0), (2.0, 1.5)),
        ((1.0, 5.0), (2.0, 0.0), (5.0, 0.0)),
        ((np.nan, 5.0), (2.0, 0.0), (5.0, 0.0)),
        ((1.0, np.nan), (2.0, INF), (1.0, 2.0)),
        ((1.0, 5.0), (0.0, 0.0), (3.0, 0.0)),
        ((1.0, INF), (0.0, INF), (1.0, 0.0)),
        ((1.0, 5.0), (INF, INF), (0.0, INF)),
        ((1.0, 5.0), (2e-300, 6e-300), (2.0, 1.5e-300)),
        ((1.0, 5.0), (2e300, 6e300), (2.0, 1.5e300)),
    ],
)
def test_fusion_has_its_limits_and_finite_gradients(means, variances, expected):
    arguments = jnp.array(means), jnp.array(variances)
    np.testing.assert_allclose(kernels.fuse(*arguments), expected, rtol=1e-14)
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert np.isfinite(jax.jit(jacobian(kernels.fuse, (0, 1)))(*arguments)).all()


@pytest.mark.parametrize("first", [0.0, 1e-30, 0.5, 2.0, 7.0])
def test_fusion_gradient_is_the_closed_form_even_at_zero_and_at_ties(first):
    second, gap = 2.0, 4.0
    by_mean, by_variance = jax.jacrev(kernels.fuse, 1)(
        jnp.array([1.0, 5.0]), jnp.array([first, second])
    )
    total = (first + second) ** 2
    np.testing.assert_allclose(by_mean, [gap * second / total, -gap * first / total], atol=1e-15)
    np.testing.assert_allclose(by_variance, [second**2 / total, first**2 / total], atol=1e-15)


@pytest.mark.parametrize("seed", range(5))
def test_fusion_ignores_order_stages_and_units(seed):
    rng = np.random.default_rng(seed)
    means, variances = rng.normal(size=(5, 50)), 10 ** rng.uniform(-8, 8, (5, 50))
    variances[rng.integers(5), :10], variances[rng.integers(5), 5:20] = 0, INF
    whole = np.array(kernels.fuse(means, variances))
    order = rng.permutation(5)
    np.testing.assert_allclose(kernels.fuse(means[order], variances[order]), whole, rtol=1e-11)
    stages = zip(kernels.fuse(means[:2], variances[:2]), kernels.fuse(means[2:], variances[2:]))
    np.testing.assert_allclose(kernels.fuse(*stages), whole, rtol=1e-11)
    rescaled = kernels.fuse(1e-9 * means, 1e-18 * variances)
    np.testing.assert_allclose(rescaled, whole * [[1e-9], [1e-18]], rtol=1e-11)


def test_fusion_log_density_matches_scipy_and_finite_differences():
    arguments = 0.4, jnp.array([0.1, 0.9, -1.0]), jnp.array([0.5, 0.3, 2.0]), 0.2
    variance = 1 / np.sum(1 / arguments[2])
    expected = stats.norm.logpdf(
        0.4, variance * np.sum(arguments[1] / arguments[2]), (variance + 0.2) ** 0.5
    )
    np.testing.assert_allclose(kernels.fusion_log_density(*arguments), expected, rtol=1e-13)
    check_grads(jax.jit(kernels.fusion_log_density), arguments, order=2)


def test_negative_variances_give_nan():
    assert np.isnan(kernels.fuse([1.0, 2.0], [-3.0, 1.0])).all()
    assert np.isnan(kernels.gaussian_log_density(0.0, 1.0, -1.0))


def test_a_nan_component_gives_a_nan_quantile():
    means, ones = jnp.array([0.0, np.nan]), jnp.ones(2)
    assert np.isnan(jax.jit(kernels.normal_mixture_quantile)(0.1, means, ones, ones / 2))


def test_kernels_keep_float32():
    pair = jnp.array([1, 2], jnp.float32)
    assert kernels.fusion_log_density(pair[0], pair, pair).dtype == jnp.float32
    assert kernels.average_log_density(pair, pair / 3).dtype == jnp.float32


def test_average_matches_logsumexp_far_from_zero():
    logs, probabilities = jnp.array([-3e5, -3e5 - 2, -INF]), jnp.array([0.2, 0.5, 0.3])
    value, gradient = jax.value_and_grad(kernels.average_log_density)(logs, probabilities)
    np.testing.assert_allclose(value, special.logsumexp(logs, b=probabilities), rtol=1e-15)
    expected = special.softmax(np.array(logs) + 3e5 + np.log(probabilities))
    np.testing.assert_allclose(gradient, expected, rtol=1e-13)
    np.testing.assert_allclose(
        kernels.model_probabilities(logs, probabilities), expected, rtol=1e-13
    )


def test_average_drops_impossible_models_with_right_gradients():
    both = jax.value_and_grad(kernels.average_log_density, (0, 1))
    value, (by_log, by_probability) = both(jnp.array([-1.0, 0.0, 5e3]), jnp.array([1.0, 0.0, 0.0]))
    assert value == -1
    np.testing.assert_allclose(by_log, [1, 0, 0])
    np.testing.assert_allclose(by_probability[:2], [1, np.e])
    value, gradients = both(jnp.full(2, -INF), jnp.full(2, 0.5))
    assert value == -INF
    assert not np.any(gradients)


@pytest.mark.parametrize("probability", [0.001, 0.025, 0.3, 0.5, 0.975])
def test_quantiles_match_root_finding_and_sorting(probability):
    rng = np.random.default_rng(1)
    means, sds = np.append(rng.normal(size=100), rng.normal(40, 1, 101)), rng.uniform(0.1, 2, 201)
    weights = rng.dirichlet(np.ones(201))
    quantile = jax.jit(kernels.normal_mixture_quantile)
    root = optimize.brentq(lambda t: weights @ stats.norm.cdf(t, means, sds) - probability, -50, 90)
    np.testing.assert_allclose(quantile(probability, means, sds, weights), root, atol=1e-9)
    expected = np.quantile(means, probability, weights=weights, method="inverted_cdf")
    assert quantile(probability, means, 0 * sds, weights) == expected


@pytest.mark.parametrize(
    ("probability", "expected"),
    [(0.04, -INF), (0.1, stats.norm.ppf(0.1)), (0.6, 0.5), (0.9, stats.norm.ppf(0.9)), (0.96, INF)],
)
def test_quantiles_with_a_point_mass_and_an_infinite_sd(probability, expected):
    mixture = jnp.array([0.0, 0.5, np.nan]), jnp.array([1.0, 0.0, INF]), jnp.array([0.5, 0.4, 0.1])
    np.testing.assert_allclose(
        kernels.normal_mixture_quantile(probability, *mixture), expected, atol=1e-9
    )
