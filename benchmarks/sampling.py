"""Effective draws per second of a compiled fit, beside nutpie and NumPyro.

Each sampler has a process of its own. Chains have 1,000 draws: bmxjax runs 4, nutpie one a core.
NumPyro exhausts the memory with more devices than cores, so it runs one chain and is credited
with perfect scaling: its time is its CPU time divided by the cores.

The time covers optimisation, warm-up and sampling, and for bmxjax its checks and diagnostics too.
The ESS is the smallest bulk or tail ESS of any parameter, from ArviZ. The error is the largest
distance of a posterior mean from nutpie's, in posterior sds.
"""

import argparse
import sys
import time
import warnings

import numpy as np
from harness import CORE_COUNT, call_in_new_process, describe_machine, print_table, timed
from problems import (
    PROBLEMS,
    SIGMA,
    bmx_combination,
    fusion_terms,
    numpyro_model,
    pymc_model,
    simulate,
)

DRAWS = 1000


def bmxjax_sampler(problem, x, y, method="auto"):
    import bmxjax as bmx

    fusion = bmx_combination(problem)

    def sample(seed, **options):
        data = bmx.Data(x, y, SIGMA)
        return bmx.fit(fusion, data, seed=seed, method=method, progress=False, **options).draws

    return sample


def nutpie_sampler(problem, x, y):
    import nutpie

    # From its default starts, a chain can stick in a light mode.
    start = {name: np.asarray(value) for name, value in problem.truth.items()}
    compiled = nutpie.compile_pymc_model(
        pymc_model(problem, x, y), backend="numba", initial_points=start, jitter_rvs=set()
    )

    def sample(seed):
        trace = nutpie.sample(
            compiled,
            draws=DRAWS,
            chains=CORE_COUNT,
            seed=seed,
            adaptation="low_rank",
            progress_bar=False,
        )
        return {name: trace.posterior[name].to_numpy() for name in problem.truth}

    return sample


def numpyro_sampler(problem, x, y):
    """One chain, with a dense mass matrix, a start at the truth, and weights computed once."""
    import jax
    import numpyro
    from numpyro.infer import MCMC, NUTS, init_to_value

    numpyro.enable_x64()
    start = init_to_value(values=problem.truth)
    # The default regularisation swamps variances this small, and is many times slower. Without
    # it, though, more parameters than the first window's 25 draws make the matrix singular.
    needed = sum(map(np.size, problem.truth.values())) >= 25
    kernel = NUTS(
        numpyro_model(problem), dense_mass=True, regularize_mass_matrix=needed, init_strategy=start
    )
    mcmc = MCMC(kernel, num_warmup=500, num_samples=DRAWS, progress_bar=False)

    def sample(seed):
        mcmc.run(jax.random.key(seed), x, y, fusion_terms(x))
        return jax.device_get(mcmc.get_samples(group_by_chain=True))

    return sample


SAMPLERS = {
    "bmxjax": bmxjax_sampler,
    "bmxjax, NUTS only": lambda *problem: bmxjax_sampler(*problem, method="nuts"),
    "nutpie": nutpie_sampler,
    "NumPyro": numpyro_sampler,
}


def measure(sampler, name, n, seed):
    import jax
    from arviz_stats.base import array_stats

    # JAX compiles inside the call, and NumPyro does so on every call. Its reports time that.
    compiling = []

    def listener(event, seconds, **_):
        if event.startswith("/jax/core/compile/") and "trace" not in event:
            compiling.append(seconds)

    problem = PROBLEMS[name]
    x, y = simulate(problem, n, seed)
    began = time.perf_counter()
    sample = SAMPLERS[sampler](problem, x, y)
    setup = time.perf_counter() - began
    jax.monitoring.register_event_duration_secs_listener(listener)
    if sampler.startswith("bmxjax"):
        # Its compilation overlaps its other work, so a token fit gets that out of the way.
        with warnings.catch_warnings(action="ignore"):
            sample(seed, draws=4, warmup=0)
        setup, compiling[:] = sum(compiling), []
    began = time.process_time()
    seconds, draws = timed(sample, seed + 1)
    seconds -= sum(compiling)
    if sampler == "NumPyro":
        seconds = min(seconds, (time.process_time() - began - sum(compiling)) / CORE_COUNT)
    draws = np.concatenate(
        [draws[k].reshape(len(draws[k]), DRAWS, -1) for k in problem.truth], axis=2
    )
    draws = np.moveaxis(draws, 2, 0)
    assert np.ptp(draws, axis=2).all(), f"A chain of {sampler} never moved."
    ess = (
        array_stats.ess(draws, method="bulk"),
        array_stats.ess(draws, method="tail", prob=(0.05, 0.95)),
    )
    print(f"{name}, {sampler}: ESS {np.min(ess):.0f} in {seconds:.2f} s", file=sys.stderr)
    return {
        "compile": setup + sum(compiling),
        "seconds": seconds,
        "ess": np.min(ess),
        "mean": draws.mean(axis=(1, 2)),
        "sd": draws.std(axis=(1, 2)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS)[:3], help=str(list(PROBLEMS)))
    parser.add_argument("--samplers", nargs="+", default=list(SAMPLERS), choices=SAMPLERS)
    parser.add_argument("-n", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=11)
    options = parser.parse_args()
    print(describe_machine(), f"n = {options.n}")
    for name in options.problems:
        results = {
            sampler: call_in_new_process(measure, sampler, name, options.n, options.seed)
            for sampler in options.samplers
        }
        ours = next(iter(results.values()))
        reference = results.get("nutpie", ours)
        print_table(
            {
                "problem": name,
                "sampler": sampler,
                "compile (s)": result["compile"],
                "run (s)": result["seconds"],
                "ESS": result["ess"],
                "ESS/s": result["ess"] / result["seconds"],
                "bmxjax's lead": ours["ess"] / ours["seconds"] * result["seconds"] / result["ess"],
                "error": np.max(np.abs(result["mean"] - reference["mean"]) / reference["sd"]),
            }
            for sampler, result in results.items()
        )


if __name__ == "__main__":
    main()
