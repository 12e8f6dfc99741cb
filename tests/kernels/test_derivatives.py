"""Every public kernel has two derivatives, at its limits too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm
from transformations import assert_transforms

from bmxjax import kernels

POINT = {"y": 0.3, "m": np.array([0.1, 0.9, -0.4]), "v": np.array([0.5, 0.8, 1.7]), "r": 0.3}
T = np.linspace(0.1, 1, 5)


def correlation(r):
    return (1 - r) * jnp.eye(3) + r


def shares(p):
    return jax.nn.softmax(p["r"] * p["m"])


def term(p, row):
    return kernels.fusion_log_density(row, p["m"] * row, p["v"], p["r"])


KERNELS = {
    "average_log_density": lambda p: (p["m"], shares(p)),
    "model_probabilities": lambda p: (p["m"], shares(p)),
    "fusion_weights": lambda p: (p["v"],),
    "correlated_fusion_weights": lambda p: (p["v"], correlation(p["r"])),
    "fuse": lambda p: (p["m"], p["v"]),
    "fusion_log_density": lambda p: (p["y"], p["m"], p["v"], p["r"]),
    "gaussian_log_density": lambda p: (p["y"], p["m"], p["v"]),
    "joint_log_density": lambda p: (p["m"], correlation(p["r"]) + jnp.diag(p["v"])),
    "mix_means": lambda p: (shares(p), p["m"], p["v"]),
    "normal_mixture_quantile": lambda p: (p["y"], p["m"], p["v"], shares(p)),
    "normal_mixture_scores": lambda p: (p["y"], p["m"], p["v"], shares(p)),
    "sum_observations": lambda p: (term, p, p["y"] * T),
}
# Between them, these use every derivative that is written by hand.
OWN_RULES = {"joint_log_density", "normal_mixture_quantile", "sum_observations"}


@pytest.mark.parametrize("name", kernels.__all__)
@pytest.mark.slow
def test_kernel_under_every_transformation(name):
    def call(p):
        return getattr(kernels, name)(*KERNELS[name](p))

    assert_transforms(call, POINT, every_order=name in OWN_RULES)


def last(values, limit):
    return values.at[-1].set(limit)


LIMITS = {
    "useless model": lambda p: kernels.fuse(last(p["m"], np.nan), last(p["v"], np.inf)),
    "exact model": lambda p: kernels.fusion_log_density(p["y"], p["m"], last(p["v"], 0), p["r"]),
    "useless correlated model": lambda p: kernels.correlated_fusion_weights(
        last(p["v"], np.inf), correlation(p["r"])
    ),
    "impossible model": lambda p: kernels.average_log_density(last(p["m"], -np.inf), shares(p)),
    "quantile beside an atom": lambda p: kernels.normal_mixture_quantile(
        0.8, p["m"], last(p["v"], 0), shares(p)
    ),
    "quantile on an atom": lambda p: kernels.normal_mixture_quantile(
        0.2, p["m"] ** 3, last(p["v"], 0), shares(p)
    ),
    "quantile with a vague part": lambda p: kernels.normal_mixture_quantile(
        0.4, p["m"], last(p["v"], np.inf), shares(p)
    ),
    "scores with an atom": lambda p: kernels.normal_mixture_scores(
        p["y"], p["m"], last(p["v"], 0), shares(p)
    ),
    "scores with no weight": lambda p: kernels.normal_mixture_scores(
        p["y"], last(p["m"], np.nan), p["v"], jnp.array([p["r"], 1 - p["r"], 0])
    ),
}


@pytest.mark.parametrize("name", LIMITS)
@pytest.mark.slow_after(2)
def test_limits_keep_both_derivatives(name):
    assert_transforms(LIMITS[name], POINT)


def test_quantile_of_one_normal_has_the_closed_form_gradient():
    slopes = jax.jit(jax.grad(kernels.normal_mixture_quantile, argnums=(0, 1, 2)))
    by_level, by_mean, by_sd = slopes(0.9, jnp.array([1.0]), jnp.array([2.0]), jnp.ones(1))
    z = norm.ppf(0.9)
    np.testing.assert_allclose([by_level, by_mean[0], by_sd[0]], [2 / norm.pdf(z), 1, z])
