"""`select` of many responses at once, beside a loop of `select` and loops of BAS and BMS in R.

Every method enumerates, with g = n and a uniform model prior. Rates are in responses for each CPU
second, after compilation, and a loop's rate comes from its first few responses. The R peers are
left out unless Rscript, or the environment variable RSCRIPT, finds them.
"""

import argparse
import os
import shutil
import subprocess

import numpy as np
from harness import describe_machine, print_table, timed
from selection import correlated, cpu_timed
from selection_peers import run_peer

import bmxjax as bmx

ROWS, LOOPED, PEER_LOOPED = 200, 20, 3
SIZES = [(5, 20_000), (10, 10_000), (15, 1_000), (20, 40)]
OPTIONS = {"slab": bmx.slabs.GPrior(), "model_prior": bmx.model_priors.Uniform(), "progress": False}


def simulate(p, count):
    X, rng = correlated(ROWS, p, 0.5, seed=0), np.random.default_rng(1)
    effects = rng.normal(0, 0.3, (p, count)) * (rng.random((p, count)) < 0.3)
    return X, X @ effects + rng.normal(size=(ROWS, count))


def together(X, Y):
    return bmx.select(X, Y, **OPTIONS).inclusion_probabilities.to_numpy()


def in_a_loop(X, Y):
    return np.array([bmx.select(X, y, **OPTIONS).inclusion_probabilities for y in Y.T])


def installed(package):
    rscript = shutil.which(os.environ.get("RSCRIPT", "Rscript"))
    command = [rscript, "-e", f"library({package})"]
    return rscript and subprocess.run(command, capture_output=True).returncode == 0


def compare(p, count, peers):
    X, Y = simulate(p, count)
    first, _ = timed(together, X, Y)
    seconds, batched = cpu_timed(together, X, Y)
    in_a_loop(X, Y[:, :1])
    others = {"Loop of select": cpu_timed(in_a_loop, X, Y[:, :LOOPED])}
    for peer in peers:
        runs = [
            run_peer(f"{peer} enumeration", X, y, ROWS, 0.5, 2**p - 1, 1) for y in Y.T[:PEER_LOOPED]
        ]
        times, inclusion = map(np.concatenate, zip(*runs))
        others[peer] = max(times.sum(), 1e-3), inclusion  # R's clock counts milliseconds.
    row = {"Terms": p, "Responses": count, "First call, s": first, "Together": count / seconds}
    row |= {name: len(found) / spent for name, (spent, found) in others.items()}
    gaps = [np.abs(found - batched[: len(found)]).max() for _, found in others.values()]
    return row | {"Largest difference": f"{max(gaps):.0e}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of the usual number of responses")
    share, peers = parser.parse_args().share, [*filter(installed, ["BAS", "BMS"])]
    print(describe_machine(), end="\n\n")
    print_table(compare(p, max(2, int(count * share)), peers) for p, count in SIZES)
