"""`select` beside BMS, BoomSpikeSlab, millipede and NumPyro's DiscreteHMCGibbs.

A sampler's efficiency is 1 / (mean squared error of the inclusion probabilities x CPU seconds),
over several seeds. bmxjax runs at its default settings, and its time covers the whole call on all
cores. The right answers for "fls" and "wide" are in the reference cases. For the others
they come from a run of bmxjax with a tenth of the tolerance and another seed.
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from harness import call_in_new_process, describe_machine, peak_gigabytes, print_table, timed
from scipy.special import expit
from selection_peers import run_discrete_hmc_gibbs, run_peer

import bmxjax as bmx

REPEATS = 12


def correlated(n, p, correlation, seed):
    """Columns that follow an autoregression."""
    X = np.random.default_rng(seed).normal(size=(n, p))
    for column in range(1, p if correlation else 0):
        X[:, column] = correlation * X[:, column - 1] + (1 - correlation**2) ** 0.5 * X[:, column]
    return X


def signal(X, effects):
    return X[:, np.linspace(0, X.shape[1] - 1, len(effects), dtype=int)] @ effects


def noisy(X, effects):
    return signal(X, effects) + np.random.default_rng(1).normal(size=len(X))


def cpu_timed(function, *arguments):
    began = time.process_time()
    result = function(*arguments)
    return time.process_time() - began, result


def enumerate_all(p, slab):
    X = correlated(100, p, 0.5, seed=0)
    y, prior = noisy(X, [0.4, 0.3, 0.2]), bmx.model_priors.Uniform()
    options = {"slab": slab, "model_prior": prior, "method": "enumerate", "progress": False}
    return bmx.select(X, y, **options).coefficients


def enumeration(_):
    """BMS takes 20 minutes at p = 25, so its rate is from p = 18, where it is no lower."""
    X = correlated(100, 18, 0.5, seed=0)
    seconds, (inclusion,) = run_peer(
        "BMS enumeration", X, noisy(X, [0.4, 0.3, 0.2]), 100, 0.5, 2**18 - 1, 1
    )
    rows, bms = [], 2**18 / seconds[0]
    for slab in (bmx.slabs.GPrior(), bmx.slabs.ZellnerSiow()):
        first = timed(enumerate_all, 25, slab)[0]
        rate = 2**25 / np.median([cpu_timed(enumerate_all, 25, slab)[0] for _ in range(5)])
        rows.append(
            {
                "slab": str(slab),
                "first call (s)": first,
                "models/CPU s": rate,
                "BMS": bms,
                "lead": rate / bms,
            }
        )
    np.testing.assert_allclose(
        enumerate_all(18, bmx.slabs.GPrior())["probability"], inclusion, atol=1e-6
    )
    print_table(rows)


def memory(_):
    seconds = timed(enumerate_all, 30, bmx.slabs.GPrior())[0]
    print_table([{"p": 30, "seconds": seconds, "peak (GB)": peak_gigabytes()}])


def compare(name, X, y, options, peers, reference=None, repeats=REPEATS):
    def ours(seed, **more):
        fit = bmx.select(X, y, seed=seed, progress=False, **options, **more)
        return fit.inclusion_probabilities.to_numpy()

    first = timed(ours, 100)[0]
    runs = {"bmxjax": map(np.array, zip(*(cpu_timed(ours, seed) for seed in range(repeats))))}
    peak = peak_gigabytes()
    if reference is None:
        reference = ours(101, tolerance=0.0005, draws=1024, max_sweeps=10**6)
    if "MILLIPEDE_PYTHON" not in os.environ:
        peers = {peer: run for peer, run in peers.items() if peer != "millipede"}
    rows = []
    for sampler, (seconds, estimates) in (
        runs | {name: run() for name, run in peers.items()}
    ).items():
        error = np.mean((estimates - reference) ** 2)
        efficiency = 1 / error / seconds.mean()
        rows.append(
            {
                "problem": name,
                "sampler": sampler,
                "CPU (s)": seconds.mean(),
                "worst error": np.abs(estimates - reference).max(),
                "efficiency": efficiency,
                "bmxjax's lead": rows[0]["efficiency"] / efficiency if rows else 1,
            }
        )
    print(f"{name}: first call {first:.1f} s, peak {peak:.2f} GB")
    print_table(rows)
    return reference


def conjugate(name, X, y, g, probability, steps, **more):
    options = {"slab": bmx.slabs.GPrior(g), "model_prior": bmx.model_priors.Bernoulli(probability)}
    peers = {
        peer: partial(run_peer, peer, X, y, g, probability, *run) for peer, run in steps.items()
    }
    return compare(name, X, y, options, peers, **more)


def fls(cases):
    frame, reference = (
        pd.read_csv(cases / "fls.csv", index_col=0),
        pd.read_csv(cases / "fls_reference.csv"),
    )
    X, y = frame.drop(columns="y").to_numpy(), frame["y"].to_numpy()
    steps = {"BoomSpikeSlab": (20_000, 6), "BMS": (100_000, 3), "millipede": (8000, 3)}
    conjugate("fls", X, y, 1681, 0.5, steps, reference=reference["pip"].to_numpy())


def wide(cases):
    data, reference = np.load(cases / "wide.npz"), pd.read_csv(cases / "wide_reference.csv")
    steps = {"BoomSpikeSlab": (1000, 3), "BMS": (200_000, 3), "millipede": (6000, 3)}
    X, y = data["X"].astype(float), data["y"].astype(float)
    conjugate("wide", X, y, 500, 0.01, steps, reference=reference["pip"].to_numpy())


def huge(_):
    X, effects = correlated(1000, 100_000, 0, seed=2), np.linspace(0.17, 0.4, 10)
    inclusion = conjugate(
        "huge", X, noisy(X, effects), 1000, 1e-4, {"millipede": (8000, 3)}, repeats=4
    )
    planted = np.linspace(0, 99_999, 10, dtype=int)
    print(
        "Planted:",
        inclusion[planted].round(3),
        "others at most",
        np.delete(inclusion, planted).max().round(3),
    )


def logistic(_):
    X = correlated(2000, 500, 0.5, seed=3)
    y = np.random.default_rng(1).random(2000) < expit(signal(X, np.linspace(0.15, 0.6, 8)) - 0.5)
    options = {"family": "bernoulli", "model_prior": bmx.model_priors.Bernoulli(0.02)}
    steps = {"millipede": 3000, "BoomSpikeSlab": 200}
    peers = {
        peer: partial(run_peer, f"{peer} logistic", X, y, 0, 0.02, count, 3)
        for peer, count in steps.items()
    }
    compare("logistic", X, y, options, peers, repeats=4)


def any_slab(_):
    X, slab = correlated(200, 50, 0.5, seed=4), dist.StudentT(4.0, 0.0, 0.5)
    y = noisy(X, np.linspace(0.15, 0.6, 5))
    options = {"slab": slab, "model_prior": bmx.model_priors.Bernoulli(0.1)}
    peers = {"DiscreteHMCGibbs": partial(run_discrete_hmc_gibbs, X, y, slab, 0.1, 10_000, 4)}
    compare("any_slab", X, y, options, peers)


BENCHMARKS = {f.__name__: f for f in (enumeration, memory, fls, wide, logistic, huge, any_slab)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS), help=str(list(BENCHMARKS)))
    parser.add_argument("--cases", type=Path, help="the directory that holds fls.csv and wide.npz")
    options = parser.parse_args()
    print(describe_machine(), flush=True)
    for name in options.names:
        if options.cases or name not in ("fls", "wide"):
            call_in_new_process(BENCHMARKS[name], options.cases)
