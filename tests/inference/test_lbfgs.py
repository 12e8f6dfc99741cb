"""L-BFGS reaches known maxima under both drivers, whatever other starts run beside one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bmxjax.inference.engine.evaluation import Points
from bmxjax.inference.optimization.lbfgs import maximize_lbfgs


@pytest.fixture(params=["eager", "traced"])
def maximize(request):
    def run(residuals, starts, steps):
        """Return the ends of L-BFGS on minus half the squared residuals, along a first axis."""
        objective = jax.value_and_grad(lambda b: -jnp.sum(residuals(b) ** 2) / 2)
        evaluate = jax.jit(jax.vmap(objective, 1, (0, 1)))
        convert = np.asarray if request.param == "eager" else jnp.asarray

        def compute_gradient(positions, active):
            return Points(positions, *map(convert, evaluate(positions)))

        call = partial(
            maximize_lbfgs, compute_gradient, scale=np.ones(starts.shape[1]), max_steps=steps
        )
        with np.errstate(all="ignore"):
            return np.asarray(
                (call if request.param == "eager" else jax.jit(call))(starts.T).position.T
            )

    return run


def test_rosenbrocks_valley_from_many_starts(maximize):
    def residuals(b):
        return jnp.array([100 * (b[1] - b[0] ** 2), 10 * (b[0] - 1)])

    starts = np.random.default_rng(0).normal(0, 2, (150, 2))
    ends = maximize(residuals, starts, 200)
    np.testing.assert_allclose(ends, 1, atol=0.005)
    np.testing.assert_allclose(maximize(residuals, starts[[7]], 200)[0], ends[7], atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_least_squares_in_more_dimensions_than_the_history(seed, maximize):
    rng = np.random.default_rng(seed)
    matrix, y = rng.normal(size=(50, 30)) * np.geomspace(3, 60, 30), rng.normal(size=50)
    ends = maximize(lambda b: matrix @ b - y, rng.normal(size=(3, 30)), 1000)
    errors = (ends - np.linalg.lstsq(matrix, y)[0]) @ matrix.T
    assert np.linalg.norm(errors, axis=1).max() < 0.03
