"""`fit` of a Mixture beside Taweret, on the four small reference cases.

The ESS is the smallest bulk or tail ESS of any parameter, from ArviZ, and the error is the largest
distance of a mean from the right one, in posterior sds. A cold start is the wall time of a new
process, with imports and compilation. The environment variable TAWERET_PYTHON says where Taweret
is installed. Its sampler runs until it has about as many independent draws as bmxjax gives.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import call_in_new_process, describe_machine, print_table, timed

CASES = "probit", "step_densities", "step_means", "probit_densities"


def fit(directory, name, repeats):
    """Return the CPU seconds and the draws of each fit."""
    import mixing_cases

    import bmxjax as bmx

    case, results = mixing_cases.load(directory)[name], []
    for seed in range(repeats):
        began = time.process_time()
        post = bmx.fit(case.mixture, case.data, seed=seed, progress=False)
        draws = np.stack([post.draws[each] for each in case.reference["names"]], axis=2)
        results.append((time.process_time() - began, draws))
    return results


def taweret(name, data, temperatures):
    python, script = os.environ.get("TAWERET_PYTHON", sys.executable), "peers/run_taweret.py"
    with tempfile.TemporaryDirectory() as directory:
        paths = f"{directory}/data.npy", f"{directory}/draws.npy"
        np.save(paths[0], [data.x, data.y, data.sigma])
        command = [python, Path(__file__).parent / script, name, *paths, str(temperatures)]
        output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        return float(output.split()[-1]), np.load(paths[1])


def row(directory, name, temperatures):
    import mixing_cases
    from arviz_stats.base import array_stats

    case = mixing_cases.load(directory)[name]

    def rate_and_error(seconds, draws):
        error = (draws.mean(axis=(0, 1)) - case.reference["mean"]) / case.reference["sd"]
        draws = np.moveaxis(draws, 2, 0)
        bulk = array_stats.ess(draws, method="bulk")
        tail = array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
        return np.min([bulk, tail]) / seconds, np.abs(error).max()

    cold = np.median([timed(call_in_new_process, fit, directory, name, 1)[0] for _ in range(3)])
    runs = call_in_new_process(fit, directory, name, 6)[1:]
    rate, error = np.median([rate_and_error(*run) for run in runs], axis=0)
    peer_cold, peer = timed(taweret, name, case.data, temperatures)
    peer_rate, peer_error = rate_and_error(*peer)
    return {
        "case": name,
        "ESS/CPU s": rate,
        "Taweret's": peer_rate,
        "lead": rate / peer_rate,
        "cold start (s)": cold,
        "Taweret's (s)": peer_cold,
        "lead when cold": peer_cold / cold,
        "error": error,
        "Taweret's error": peer_error,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="it holds probit.json and calibration.json")
    parser.add_argument("names", nargs="*", default=CASES, help=str(CASES))
    parser.add_argument("--temperatures", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine(), flush=True)
    print_table(row(options.directory, name, options.temperatures) for name in options.names)
