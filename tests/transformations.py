"""Hold a function's derivatives, however they are taken, to finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

# These functions are tiny, and take far longer to optimise than to run.
QUICK = {"xla_backend_optimization_level": 0}
STEP = 1e-5


def assert_transforms(function, point, every_order=False):
    """Check `function(point)`, a pytree of a pytree, under jit, scan and two derivatives.

    It is followed along two random directions, and its results are summed with random weights.
    `every_order` takes vmap for scan, and adds the other nestings of the two modes.
    """
    flat, unravel = ravel_pytree(point)
    ways = np.random.default_rng(0).normal(size=(2, len(flat))) / 4

    def along(move):
        results = ravel_pytree(function(unravel(flat + move @ ways)))[0]
        return results @ np.random.default_rng(1).uniform(0.5, 1.5, len(results))

    def slope(move):
        value, gradient = jax.value_and_grad(along)(move)
        return gradient, (value, gradient)

    def at(_, move):
        hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(move)
        orders = [(jax.jacfwd, jax.jacfwd), (jax.jacrev, jax.jacfwd)] if every_order else []
        return None, (value, gradient, [hessian, *(a(b(along))(move) for a, b in orders)])

    def everything(moves):
        if every_order:
            return jax.vmap(lambda move: at(None, move)[1])(moves)
        return jax.lax.scan(at, None, moves)[1]

    moves = STEP * jnp.concatenate([jnp.zeros((1, 2)), jnp.eye(2), -jnp.eye(2)])
    values, gradients, hessians = jax.device_get(jax.jit(everything, compiler_options=QUICK)(moves))
    assert np.isfinite(values).all()
    assert np.all(gradients[0] != 0)
    close = {"rtol": 1e-5, "atol": 1e-7, "equal_nan": False}
    np.testing.assert_allclose(gradients[0], (values[1:3] - values[3:]) / (2 * STEP), **close)
    for hessian in hessians:
        np.testing.assert_allclose(
            hessian[0], (gradients[1:3] - gradients[3:]) / (2 * STEP), **close
        )
