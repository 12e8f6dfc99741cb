"""The evidence of hard posteriors: against quadrature, and beside two nested samplers.

usage: python evidence.py accuracy [--count 40] [--seed 0]
       python evidence.py peers [--seeds 3] [--timeout 60]

`accuracy` fits `count` problems of each kind in `hard_problems.py` at default settings. A fit is
wrong if it has converged, and its mean is off by 0.25 sd or its log evidence by both 0.1 and 4
reported errors.

`peers` fits one problem of each kind with several seeds, after a call that compiles. An error falls
as the square root of the time, so the cost at equal error is the CPU time times the mean squared
error. The peers get a compiled, vectorised likelihood.
"""

import argparse
import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from hard_problems import GENERATORS
from harness import describe_machine, print_table

import bmxjax as bmx


def measure_accuracy(kind, count, seed):
    rows = []
    for index in range(count):
        problem = GENERATORS[kind](np.random.default_rng([seed, index]))
        (log_evidence, mean, sd), start = problem.solve(), time.process_time()
        post = bmx.fit(problem.combination, problem.data, seed=index, progress=False)
        seconds, error = time.process_time() - start, post.log_evidence - log_evidence
        is_wrong = abs(error) > max(0.1, 4 * post.log_evidence_error)
        is_wrong |= abs(post.draws[problem.name].mean() - mean) > 0.25 * sd
        rows.append((post.converged, is_wrong, error, post.log_evidence_error, seconds))
        if is_wrong or not post.converged:
            print(f"{kind} {index}: error {error:+.3f}, {post.problems or 'wrong'}", flush=True)
    converged, is_wrong, errors, reported, seconds = np.array(rows).T
    return {
        "Kind": kind,
        "Converged": converged.sum(),
        "Wrong and converged": is_wrong @ converged,
        "RMS error": np.mean(errors**2) ** 0.5,
        "RMS of error / reported": np.mean((errors / reported) ** 2) ** 0.5,
        "Median CPU (s)": np.median(seconds),
    }


def build_unit_likelihood(problem):
    """Return the log likelihood on the unit cube, and that cube's dimension."""
    combination = problem.combination.for_data(problem.data)
    prior = combination.prior

    def compute_log_likelihood(quantiles):
        params = {}
        for name in prior.names:
            distribution = prior.conditional(name, params)
            part, quantiles = jnp.split(quantiles, [int(np.prod(distribution.shape()))])
            while not hasattr(distribution, "loc") and distribution.shape():
                distribution = distribution.base_dist
            params[name] = distribution.icdf(part).reshape(prior.shapes[name])
        return combination.log_likelihood(params, problem.data)

    return compute_log_likelihood, prior.size


def prepare_bmxjax(problem, timeout):
    fit = partial(bmx.fit, problem.combination, problem.data, progress=False)
    return lambda seed: fit(seed=seed).log_evidence


def prepare_blackjax(problem, timeout, live_count=1000, deleted_count=200):
    import blackjax

    log_likelihood, d = build_unit_likelihood(problem)
    sampler = blackjax.nss(
        lambda u: jnp.where(((u > 0) & (u < 1)).all(), 0.0, -jnp.inf),
        log_likelihood,
        num_inner_steps=max(5, 2 * d),
        num_delete=deleted_count,
    )
    initialize, step = jax.jit(sampler.init), jax.jit(sampler.step)

    def run(seed):
        key = jax.random.key(seed)
        state, dead = initialize(jax.random.uniform(key, (live_count, d))), []
        while not state.integrator.logZ_live - state.integrator.logZ < -5:
            state, info = step(jax.random.fold_in(key, len(dead)), state)
            dead.append(info)
        return float(jnp.logaddexp(state.integrator.logZ, state.integrator.logZ_live))

    return run


def prepare_nautilus(problem, timeout):
    from nautilus import Sampler

    log_likelihood, d = build_unit_likelihood(problem)
    compiled = jax.jit(jax.vmap(log_likelihood))

    def run(seed):
        options = {"n_dim": d, "vectorized": True, "seed": seed, "n_live": 1000, "n_networks": 1}
        sampler = Sampler(lambda u: u, lambda u: np.asarray(compiled(u)), **options)
        sampler.run(timeout=timeout if seed else 0.1)
        return sampler.log_z or np.nan

    return run


def measure_peers(kind, seed_count, timeout):
    problem = GENERATORS[kind](np.random.default_rng(7))
    expected, row, costs = problem.solve()[0], {"Kind": kind}, []
    samplers = {"bmxjax": prepare_bmxjax, "nss": prepare_blackjax, "nautilus": prepare_nautilus}
    for name, prepare in samplers.items():
        run = prepare(problem, timeout)
        run(0)
        start = time.process_time()
        errors = np.array([run(seed + 1) for seed in range(seed_count)]) - expected
        seconds, error = (time.process_time() - start) / seed_count, np.mean(errors**2) ** 0.5
        row |= {f"{name} (s)": seconds, f"{name} error": error}
        costs.append(seconds * error**2)
    return row | {"Lead at equal error": np.nanmin(costs[1:]) / costs[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["accuracy", "peers"])
    parser.add_argument("--kinds", nargs="+", default=list(GENERATORS))
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=60)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bmx.ConvergenceWarning)
    print(describe_machine())
    for kind in options.kinds:
        if options.task == "accuracy":
            print_table([measure_accuracy(kind, options.count, options.seed)])
        else:
            print_table([measure_peers(kind, options.seeds, options.timeout)])


if __name__ == "__main__":
    main()
