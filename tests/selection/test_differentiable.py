import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from regressions import simulate

import bmxjax as bmx
from bmxjax import model_priors, slabs

X, Y = simulate(n=30, p=3)
RNG = np.random.default_rng(2)


def selected(X, y, **options):
    return bmx.select(X, y, **options).inclusion_probabilities.to_numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"slab": slabs.BIC(), "always": [1]},
        {"model_prior": model_priors.Bernoulli([0.3, 1, 0, 0.6], max_size=1)},
    ],
    ids=str,
)
def test_values_are_those_of_select_even_with_a_copied_column(options):
    copied = np.c_[X, X[:, 0]]
    values = bmx.inclusion_probabilities(copied, Y, **options)
    assert_allclose(values, selected(copied, Y, **options), atol=1e-10)


@pytest.mark.parametrize(
    "options",
    [
        lambda t: {"slab": slabs.GPrior(9 + t), "model_prior": model_priors.Bernoulli(0.3 + t / 5)},
        lambda t: {
            "slab": slabs.HyperGN(3 + t),
            "model_prior": model_priors.BetaBinomial(1 + t, 2),
        },
        lambda t: {"slab": slabs.Normal(1 + t), "always": [2]},
        lambda t: {"slab": slabs.EmpiricalBayes()},
    ],
    ids=["g", "hyper-g", "normal", "empirical"],
)
@pytest.mark.slow
def test_two_derivatives_match_differences_of_select(options):
    """The data and the priors all move with t. At 0, the last column is orthogonal to y."""
    matrix, y = X.copy(), np.arange(30.0) % 2
    matrix[:, 0], matrix[:, 2] = X[:, 0] + y, np.arange(30) // 2 % 2
    ways = RNG.normal(size=X.shape), RNG.normal(size=30)

    def along(function, t):
        return function(matrix + t * ways[0], y + t * ways[1], **options(t))[1]

    step = 1e-4
    low, middle, high = (along(selected, t) for t in (-step, 0, step))
    first = jax.grad(lambda t: along(bmx.inclusion_probabilities, t))
    slope, curvature = jax.jit(lambda t: jax.jvp(first, (t,), (1.0,)))(0.0)
    assert_allclose(slope, (high - low) / (2 * step), rtol=1e-4)
    assert_allclose(curvature, (high - 2 * middle + low) / step**2, rtol=1e-3)


@pytest.mark.slow
def test_vmap_in_float32_with_a_singular_model_and_a_constant_response():
    copied, responses = np.float32(np.c_[X, X[:, 0]]), np.float32([Y, Y[::-1], 0 * Y + 0.1])
    function = jax.value_and_grad(lambda X, y: bmx.inclusion_probabilities(X, y)[1])
    values, slopes = jax.jit(jax.vmap(function, (None, 0)))(copied, responses)
    assert values.dtype == jnp.float32
    assert_allclose(values[:2], [selected(copied, y)[1] for y in responses[:2]], atol=1e-4)
    assert np.isfinite(slopes[:2]).all()
    assert np.isnan(values[2])


@pytest.mark.parametrize(
    ("matrix", "y", "message"),
    [
        (X, Y[:, None], "Use jax.vmap"),
        (np.c_[X, np.ones(30)], Y, "Column 'x3' is constant"),
        (X, np.where(np.arange(30) == 4, np.nan, Y), "y is NaN at row 4"),
        (RNG.normal(size=(30, 23)), Y, "Use select"),
    ],
)
def test_bad_input_is_named(matrix, y, message):
    with pytest.raises(ValueError, match=message):
        bmx.inclusion_probabilities(matrix, y)
