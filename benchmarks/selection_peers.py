"""Other packages' inclusion probabilities under the same posterior, and their CPU time.

R and millipede run in their own processes, on one thread. The environment variables RSCRIPT and
MILLIPEDE_PYTHON say where they are installed.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS, DiscreteHMCGibbs
from scipy.linalg import helmert

SCRIPTS = Path(__file__).parent / "peers"
# Many of BoomSpikeSlab's seeds give one and the same chain; these differ.
SEEDS = (1, 8, 11, 12, 16, 18)


def run_peer(peer, X, y, g, probability, steps, repeats):
    """Return the CPU seconds and the inclusion probabilities of each run."""
    X = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1)
    if not peer.startswith(("BMS", "BAS")) and not peer.endswith(("logistic", "poisson")):
        # These have no flat intercept, so it is rotated out of the rows.
        rotation = helmert(len(y))
        X, y = rotation @ X, rotation @ y / y.std()
    command = (
        [os.environ["MILLIPEDE_PYTHON"], SCRIPTS / "run_millipede.py"]
        if peer.startswith("millipede")
        else [os.environ.get("RSCRIPT", "Rscript"), SCRIPTS / "run.R"]
    )
    with tempfile.TemporaryDirectory() as directory:
        X.tofile(f"{directory}/X")
        y.astype(float).tofile(f"{directory}/y")
        arguments = [directory, peer, len(y), g, probability, steps, *SEEDS[:repeats]]
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        subprocess.run([*command, *map(str, arguments)], check=True, env=os.environ | threads)
        results = np.loadtxt(f"{directory}/results", ndmin=2)
    return results[:, 0], results[:, 1:]


def run_discrete_hmc_gibbs(X, y, slab, probability, steps, repeats):
    """The same for NumPyro, compiled beforehand, and given the rows' triangular factor alone."""
    n, p = X.shape
    root = np.linalg.qr(np.column_stack([X - X.mean(axis=0), y - y.mean()]), mode="r")

    def model():
        z = numpyro.sample("z", dist.Bernoulli(probability).expand([p]))
        theta = numpyro.sample("theta", slab.expand([p]))
        log_sd = numpyro.sample("log_sd", dist.ImproperUniform(dist.constraints.real, (), ()))
        residuals = (root[:, -1] - root[:, :-1] @ (z * theta)) * jax.numpy.exp(-log_sd)
        numpyro.factor("y", -(n - 1) * log_sd - residuals @ residuals / 2)

    kernel, warmup = DiscreteHMCGibbs(NUTS(model), modified=True), steps // 10

    @jax.jit
    def chain(state):
        def step(state, _):
            state = kernel.sample(state, (), {})
            return state, state.z["z"]

        return jax.lax.scan(step, state, length=steps)[1][warmup:].mean(axis=0)

    starts = [kernel.init(jax.random.key(seed), warmup, None, (), {}) for seed in SEEDS[:repeats]]
    compiled, seconds, estimates = chain.lower(starts[0]).compile(), [], []
    for start in starts:
        began = time.process_time()
        estimates.append(np.asarray(compiled(start)))
        seconds.append(time.process_time() - began)
    return np.array(seconds), np.array(estimates)
