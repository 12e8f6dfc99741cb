"""Peers that run on JAX: NumPyro's NUTS, and SciPy's optimisers with compiled gradients."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from harness import CORE_COUNT
from numpyro.infer import NUTS
from scipy.optimize import minimize
from scipy.special import logsumexp

from .answers import whiten
from .problems import LOG_2PI, PROBLEMS, log_normal, prepared

jax.config.update("jax_enable_x64", True)
CHAINS, WARMUP, DRAWS = 2, 400, 2000


def chain(log_density, key, start, data):
    # Regularisation swamps small variances, but a wide matrix is singular without it.
    kernel = NUTS(
        potential_fn=lambda position: -log_density(data, position),
        dense_mass=len(start) < 100,  # Past that, the warm-up is too short to learn one.
        regularize_mass_matrix=len(start) >= 25,
    )

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, state.z

    return jax.lax.scan(step, kernel.init(key, WARMUP, start), length=WARMUP + DRAWS)[1][WARMUP:]


def on_threads(run, seed, start, data):
    """Run a chain on each core."""
    keys = jax.random.split(jax.random.key(seed), CHAINS)
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        return np.array([*pool.map(lambda key: np.asarray(run(key, start, data)), keys)])


def by_hand(name):
    return lambda data, b: PROBLEMS[name].log_density(jnp, *data, b)


@cache
def sampler(name):
    return jax.jit(partial(chain, by_hand(name)))


def nuts(name, models, n, seed):
    run = partial(on_threads, sampler(name), seed, PROBLEMS[name].truth)
    datasets = prepared(name, n, seed, models)
    return lambda: {"draws": next(iter([*map(run, datasets)]))}


sample_declared = jax.jit(partial(chain, lambda density, position: density.log_density(position)))


def nuts_on_declaration(name, n, seed):
    """Built-in weights have their own priors, so NumPyro takes the density from bmxjax."""
    import bmxjax as bmx

    from .declarations import declare, side_by_side

    density = bmx.unconstrained(*declare(name, n, seed))

    def call():
        positions = on_threads(sample_declared, seed, np.zeros(density.size), density)
        return {"draws": side_by_side(density.constrain(positions))}

    return call


sample_group = jax.jit(jax.vmap(partial(chain, by_hand("saturation")), (None, None, 0)))


def nuts_batch(rows, sets, seed):
    datasets = [prepared("saturation", rows, seed * sets + k)[0] for k in range(sets)]
    run = partial(on_threads, sample_group, seed, PROBLEMS["saturation"].truth)

    def call():
        # Small groups stay in cache, and wait less for their longest tree.
        groups = (datasets[start : start + 10] for start in range(0, sets, 10))
        draws = [run(jax.tree.map(lambda *each: np.array(each), *group)) for group in groups]
        return {"draws": np.concatenate(draws, axis=1).swapaxes(0, 1)}

    return call


@cache
def compiled(name):
    """Return the negative log density with its gradient, and its Hessian."""

    def height(b, data):
        return -by_hand(name)(data, b)

    return jax.jit(jax.value_and_grad(height)), jax.jit(jax.hessian(height))


def log_density(n, seed):
    data, b = jax.device_put(prepared("saturation", n, seed)[0]), PROBLEMS["saturation"].truth
    return lambda: {"log density": -float(compiled("saturation")[0](b, data)[0])}


def climb(name, evidence, n, seed):
    data, width = jax.device_put(prepared(name, n, seed)[0]), len(PROBLEMS[name].truth)
    slope, curvature = compiled(name)

    def call():
        best = minimize(
            lambda b: jax.device_get(slope(b, data)), np.zeros(width), jac=True, method="L-BFGS-B"
        )
        if not evidence:
            return {"log density": -best.fun}
        log_determinant = np.linalg.slogdet(np.asarray(curvature(best.x, data)))[1]
        return {"log evidence": (width * LOG_2PI - log_determinant) / 2 - best.fun}

    return call


densities = jax.jit(jax.vmap(by_hand("saturation"), (None, 0)))


def importance_sampling(n, seed):
    problem, (data,) = PROBLEMS["saturation"], prepared("saturation", n, seed)
    mode, root = whiten(partial(problem.log_density, np, *data), problem.truth)

    def call():
        z = np.random.default_rng(seed).normal(size=(4000, 2))
        logs = np.asarray(densities(data, mode + z @ root.T)) - log_normal(np, z, 0, 1.0).sum(1)
        return {"log evidence": logsumexp(logs) + np.log(abs(np.linalg.det(root)) / len(z))}

    return call
