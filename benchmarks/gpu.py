"""On a GPU: the kernel's share of the memory bandwidth, and fit and fit_batch beside NumPyro.

The bandwidth is the better of a copy and a sum of 3.2 GB. NumPyro's chains are vmapped in one
compiled program, from the truth, with a dense mass matrix and the fusion weights computed once.
"""

import argparse

import batches
from harness import call_in_new_process, describe_machine, median_times, print_table, timed
from problems import PROBLEMS, simulate
from sampling import bmxjax_sampler
from scaling import kernel

ROWS = 10**8


def bandwidth():
    import jax

    import bmxjax  # noqa: F401  Turns on float64.

    if jax.default_backend() == "cpu":
        raise SystemExit("JAX found no GPU. Install bmxjax[cuda].")
    values, speeds = jax.numpy.ones(4 * ROWS), []
    for function, passes in [(jax.jit(lambda v: v + 1), 2), (jax.jit(jax.numpy.sum), 1)]:
        calls = [lambda f=function: jax.block_until_ready([f(values) for _ in range(5)])]
        speeds.append(5 * passes * values.nbytes / median_times(calls, 9)[0])
    seconds, size = kernel("rational", ROWS)
    return {
        "card": jax.devices()[0].device_kind,
        "bandwidth (GB/s)": max(speeds) / 1e9,
        "kernel at n = 1e8 (ms)": 1e3 * seconds,
        "kernel (GB/s)": size / seconds / 1e9,
        "share": size / seconds / max(speeds),
    }


def measure_fit(sampler, name, n):
    import bmxjax  # noqa: F401

    problem = PROBLEMS[name]
    x, y = simulate(problem, n, 11)
    if sampler == "NumPyro":
        vmapped = batches.vmapped_sampler(problem, [(x, y)])
        first, (seconds, result) = timed(vmapped, 0)[0], timed(vmapped, 1)
        return first, seconds, result()[1][0]
    sample = bmxjax_sampler(problem, x, y, method=sampler)
    first, (seconds, draws) = timed(sample, 0)[0], timed(sample, 1)
    return first, seconds, batches.total_ess({k: v[None] for k, v in draws.items()})[0]


def compare_fits(name, n):
    results = {s: call_in_new_process(measure_fit, s, name, n) for s in ("auto", "nuts", "NumPyro")}
    rates = {sampler: ess / seconds for sampler, (_, seconds, ess) in results.items()}
    print_table(
        {
            "problem": f"{name}, n = {n:,}",
            "sampler": sampler if sampler == "NumPyro" else f"fit, {sampler}",
            "first call (s)": first,
            "later call (s)": seconds,
            "ESS/s": rates[sampler],
            "lead on NumPyro": rates[sampler] / rates["NumPyro"],
        }
        for sampler, (first, seconds, _) in results.items()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=["rational"], help=str(list(PROBLEMS)))
    parser.add_argument("-n", type=int, nargs="+", default=[200_000, 10**7])
    options = parser.parse_args()
    print(describe_machine())
    print_table([call_in_new_process(bandwidth)])
    for name in options.problems:
        for n in options.n:
            compare_fits(name, n)
        batches.compare(name, 1000)
