"""What `select` compiles on an accelerator: that it lowers there, and gives the right answers."""

import re

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from regressions import UNIFORM, assert_within_errors, brute_force, simulate

import bmxjax as bmx
from bmxjax.selection import bic
from bmxjax.selection.enumeration import block_sums
from bmxjax.selection.gibbs import collapsed, joint_sampler

X, Y = simulate(n=40, p=4)
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "site": [*"nesw"] * 10})
FRAME["y"] = np.round(np.exp(Y / 2))


class Reached(Exception):
    """Ends a call of `select` at the kernel that was asked for."""


@pytest.fixture(autouse=True, scope="module")
def accelerator():
    """Traces are cached with the strategy of the backend that made them."""
    with pytest.MonkeyPatch.context() as patch:
        jax.clear_caches()
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield
    jax.clear_caches()


def assert_lowers(function):
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])().mlir_module()
    assert "callback" not in text
    # By default an accelerator rounds the factors of a product to a few digits.
    products = re.findall(r"stablehlo\.dot_general.*xf(?:32|64)>.*", text)
    assert [line for line in products if "HIGHEST" not in line] == []
    return text


@pytest.mark.parametrize(
    ("module", "kernel", "options"),
    [
        (block_sums, "totals_of", {}),
        (block_sums, "log_weights_of", {"slab": bmx.slabs.Normal()}),
        (collapsed, "_stays", {"method": "gibbs"}),
        (bic, "_maxima", {"family": "poisson", "slab": bmx.slabs.BIC()}),
        (joint_sampler, "_sweeps", {"family": "negative_binomial", "slab": dist.HalfNormal()}),
    ],
    ids=["totals", "weights", "collapsed", "bic", "joint"],
)
@pytest.mark.slow
def test_kernels_lower_for_cuda_and_tpu(module, kernel, options, monkeypatch):
    original = getattr(module, kernel)

    def intercept(*arguments):
        raise Reached(*arguments)

    monkeypatch.setattr(module, kernel, intercept)
    with pytest.raises(Reached) as reached:
        bmx.select("y ~ a * b + site", data=FRAME, **options).top_models()
    text = assert_lowers(lambda: original(*reached.value.args))
    if module is block_sums:
        assert "stablehlo.while" not in text  # A CPU loops over the blocks.


@pytest.mark.slow
def test_derivatives_of_inclusion_probabilities_lower():
    def first(a, y):
        return bmx.inclusion_probabilities(X, y, slab=bmx.slabs.HyperG(a))[0]

    assert_lowers(lambda: jax.grad(first, (0, 1))(3.0, Y))


@pytest.mark.slow
def test_the_accelerators_strategy_gives_the_right_answers():
    exact = brute_force(X, Y, bmx.slabs.ZellnerSiow())
    result = bmx.select(X, np.c_[Y, -Y], model_prior=UNIFORM)
    assert_allclose(result.coefficients["mean"], [exact.mean, -exact.mean], atol=1e-7)
    assert_within_errors(bmx.select(X, Y, model_prior=UNIFORM, method="gibbs"), exact.inclusion)
