"""Effective draws per second on 1,000 data sets of 50 points, beside NumPyro.

Every sampler gives 4 chains of 1,000 draws for each data set, and its time covers the diagnostics.
The ESS is each data set's smallest bulk or tail ESS, summed. NumPyro starts at the truth, with a
dense mass matrix and the fusion weights computed once. By hand, its NUTS is vmapped over chains
and data sets, and on a CPU each core takes a share. Its loop is timed on a few data sets and
scaled, with a process for each core and in the quicker of its two modes: without a progress bar
it compiles on every call, and with one it steps in Python.
"""

import argparse
import contextlib
import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import CORE_COUNT, call_in_new_process, describe_machine, print_table, timed
from problems import PROBLEMS, SIGMA, bmx_combination, fusion_terms, numpyro_model, simulate

CHAINS, DRAWS, WARMUP, POINTS = 4, 1000, 500, 50
LOOPED = 6


def total_ess(draws):
    from bmxjax._runtime.threads import map_batches
    from bmxjax.results.diagnostics import check_convergence

    def of_some(rows):
        report = check_convergence({name: values[rows] for name, values in draws.items()}, 0 * rows)
        return np.column_stack([report.smallest_ess, ~report.problems.astype(bool)])

    sets = np.arange(len(next(iter(draws.values()))))
    return np.concatenate(map_batches(True, of_some, sets, 16)).sum(axis=0)


def bmxjax_sampler(problem, datasets):
    import bmxjax as bmx

    def sample(seed):
        batch = bmx.Data.stack([bmx.Data(x, y, SIGMA) for x, y in datasets])
        fits = bmx.fit_batch(bmx_combination(problem), batch, seed=seed, progress=False)
        assert fits.converged.any()
        return lambda: (fits.draws, total_ess(fits.draws))

    return sample


def numpyro_kernel(problem, n):
    from numpyro.infer import NUTS, init_to_value

    start = init_to_value(values=problem.truth)
    # With much data, the default regularisation swamps the variances and is many times slower.
    needed = n <= POINTS or sum(map(np.size, problem.truth.values())) >= 25
    return NUTS(
        numpyro_model(problem), dense_mass=True, regularize_mass_matrix=needed, init_strategy=start
    )


def vmapped_sampler(problem, datasets):
    import jax

    def chain(key, x, y):
        kernel, arguments = numpyro_kernel(problem, len(y)), (x, y, fusion_terms(x))

        def step(state, _):
            state = kernel.sample(state, arguments, {})
            return state, state.z

        state = kernel.init(key, WARMUP, None, arguments, {})
        positions = jax.lax.scan(step, state, length=WARMUP + DRAWS)[1]
        kept = jax.tree.map(lambda values: values[WARMUP:], positions)
        return jax.vmap(kernel.postprocess_fn(arguments, {}))(kept)

    run = jax.jit(jax.vmap(jax.vmap(chain, (0, None, None))))
    x, y = jax.tree.map(lambda *columns: np.array(columns), *datasets)
    # On a CPU, small groups stay in cache and wait less for their longest tree.
    on_cpu = jax.default_backend() == "cpu"
    groups = np.array_split(np.arange(len(y)), max(1, len(y) // 10) if on_cpu else 1)

    def sample(seed):
        inputs = jax.random.split(jax.random.key(seed), (len(y), CHAINS)), x, y

        def of_group(rows):
            return jax.device_get(run(*jax.tree.map(lambda values: values[rows], inputs)))

        with ThreadPoolExecutor(CORE_COUNT) as pool:
            draws = jax.tree.map(lambda *parts: np.concatenate(parts), *pool.map(of_group, groups))
        ess = total_ess(draws)
        return lambda: (draws, ess)

    return sample


def measure(sampler, name, sets):
    import bmxjax  # noqa: F401  Turns on float64, and is no part of the time.

    problem = PROBLEMS[name]
    sample = sampler(problem, [simulate(problem, POINTS, seed) for seed in range(sets)])
    first = timed(sample, 0)[0]
    seconds, result = timed(sample, 1)
    draws, (ess, converged) = result()
    moments = [[f(draws[k], axis=(1, 2)) for k in problem.truth] for f in (np.mean, np.std)]
    return {"first": first, "later": seconds, "ess": ess, "converged": converged, "at": moments}


def measure_loop(name, sets, progress):
    import jax
    from numpyro.infer import MCMC

    import bmxjax  # noqa: F401

    problem, times, draws = PROBLEMS[name], [], []
    mcmc = MCMC(
        numpyro_kernel(problem, POINTS),
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=CHAINS,
        chain_method="vectorized",
        progress_bar=progress,
        jit_model_args=True,
    )
    for seed in range(LOOPED):
        (x, y), began = simulate(problem, POINTS, seed), time.perf_counter()
        with contextlib.redirect_stderr(io.StringIO()):
            mcmc.run(jax.random.key(seed), x, y, fusion_terms(x))
        draws.append(jax.device_get(mcmc.get_samples(group_by_chain=True)))
        times.append(time.perf_counter() - began)
    ess = total_ess(jax.tree.map(lambda *each: np.array(each), *draws))[0]
    seconds = times[0] + np.mean(times[1:]) * (sets / CORE_COUNT - 1)
    return seconds, ess * sets / LOOPED, np.mean(times[1:])


def compare(name, sets):
    ours, theirs = (
        call_in_new_process(measure, s, name, sets) for s in (bmxjax_sampler, vmapped_sampler)
    )
    errors = (np.array(ours["at"][0]) - theirs["at"][0]) / theirs["at"][1]
    print_table(
        {
            "problem": name,
            "sampler": sampler,
            "first call (s)": result["first"],
            "later call (s)": result["later"],
            "converged": result["converged"],
            "ESS/s": result["ess"] / result["later"],
            "bmxjax's lead": ours["ess"] / ours["later"] * result["later"] / result["ess"],
        }
        for sampler, result in [("fit_batch", ours), ("NumPyro, vmapped", theirs)]
    )
    print(f"The means differ by {np.median(np.abs(errors)):.3f} sd at the median.\n")
    return ours


def compare_with_loop(name, sets, ours):
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        for progress in False, True:
            calls = [(measure_loop, name, sets, progress)] * CORE_COUNT
            seconds, ess, each = np.mean([*pool.map(lambda c: call_in_new_process(*c), calls)], 0)
            lead = ours["ess"] / ours["first"] * seconds / ess
            print(
                f"A loop of MCMC.run, progress_bar={progress}: {each:.2f} s a data set, "
                f"{seconds:.0f} s in all, {ess / seconds:.0f} ESS/s. With compilation, "
                f"fit_batch leads by {lead:.0f}."
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=["rational"], help=str(list(PROBLEMS)))
    parser.add_argument("--sets", type=int, default=1000)
    options = parser.parse_args()
    print(describe_machine())
    for name in options.problems:
        compare_with_loop(name, options.sets, compare(name, options.sets))
