"""Nanoseconds per observation for the log density and its gradient, at n = 1,000,000.

Inside `fit`, beside a hand-written Numba loop on one thread; and under a user's own `jax.jit`,
beside the same model in NumPyro.
"""

import jax
import jax.numpy as jnp
import numba
import numpy as np
from harness import describe_machine, median_times, print_table
from numpyro.infer.util import log_density
from problems import PROBLEMS, SIGMA, bmx_combination, fusion_terms, numpyro_model, simulate

import bmxjax as bmx
from bmxjax.inference.engine.evaluation import compile_for_problem
from bmxjax.inference.engine.problem import Problem

N = 1_000_000


@numba.njit(fastmath=True, error_model="numpy")
def rational_loop(a, b, c, d, e, inputs, y, first, second):
    """The gradient of the log likelihood, given y and the weights divided by the sd."""
    value = by_a = by_b = by_c = by_d = by_e = 0.0
    for i in range(len(y)):
        t = inputs[i]
        fraction = 1 / (1 + e * t * t)
        residual = y[i] - first[i] * (a + b * t + c * t * t) - second[i] * d * fraction
        near, far = residual * first[i], residual * second[i] * fraction
        value -= 0.5 * residual * residual
        by_a += near
        by_b += near * t
        by_c += near * t * t
        by_d += far
        by_e -= far * d * fraction * t * t
    return value, by_a, by_b, by_c, by_d, by_e


def inside_fit():
    problem = PROBLEMS["rational"]
    x, y = simulate(problem, N)
    fusion, data = bmx_combination(problem), bmx.Data(x, y, SIGMA)
    likelihood = fusion.likelihoods(data, jnp.float64)[0]
    target = Problem.build(fusion.prior, likelihood, data, use_fast_math=True, mask_gradients=False)
    position = fusion.prior.unconstrain({k: jnp.array(v) for k, v in problem.truth.items()})
    ours = compile_for_problem(lambda density, position: jax.value_and_grad(density)(position))
    first, second, sd = fusion_terms(x)
    arguments = *problem.truth.values(), x["t"], y / sd, first / sd, second / sd
    by_a = ours(target, position)[1][0] + problem.truth["a"] / 4  # Less the prior's part.
    np.testing.assert_allclose(by_a, rational_loop(*arguments)[1], rtol=1e-8)

    # NUTS calls the gradient again and again, so each is timed over a stretch of calls.
    times = median_times(
        [
            lambda: [jax.block_until_ready(ours(target, position)) for _ in range(20)],
            lambda: [rational_loop(*arguments) for _ in range(20)],
        ],
        repeats=25,
    )
    mine, theirs = times / 20 / N * 1e9
    return {
        "inside fit": "rational",
        "bmxjax": mine,
        "Numba": theirs,
        "bmxjax / Numba": mine / theirs,
    }


def under_users_jit(name):
    problem = PROBLEMS[name]
    data, model = bmx.Data(*simulate(problem, N), SIGMA), numpyro_model(problem)
    params = {k: jnp.array(v) for k, v in problem.truth.items()}
    ours = jax.jit(jax.value_and_grad(bmx_combination(problem).log_density))
    theirs = jax.jit(jax.value_and_grad(lambda p, x, y: log_density(model, (x, y), {}, p)[0]))
    calls = [
        lambda: jax.block_until_ready(ours(params, data)),
        lambda: jax.block_until_ready(theirs(params, data.x, data.y)),
    ]
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-8), *(call() for call in calls)
    )
    mine, peer = median_times(calls, repeats=25) / N * 1e9
    return {"under jit": name, "bmxjax": mine, "NumPyro": peer, "bmxjax's lead": peer / mine}


if __name__ == "__main__":
    print(describe_machine())
    print_table([inside_fit()])
    print_table(map(under_users_jit, list(PROBLEMS)[:3]))
