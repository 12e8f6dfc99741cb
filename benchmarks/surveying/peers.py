"""Peers and floors outside JAX. Each imports its package itself, to keep the others small."""

import io
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
from harness import CORE_COUNT
from scipy.linalg import solve_triangular
from scipy.special import logsumexp, ndtr, softmax

from . import answers
from .problems import (
    FITTED_ROWS,
    INCLUSION,
    NESTED,
    PRIOR_SD,
    PROBLEMS,
    REGRESSION_ROWS,
    SIGMA,
    TRIALS,
    enumerable,
    fused_mean,
    fusion_terms,
    log_normal,
    prepared,
    regression,
)

DRAWS = 4000
SATURATION = PROBLEMS["saturation"]
BENCHMARKS = Path(__file__).resolve().parents[1]


@cache
def nutpie_model(name, n):
    import nutpie
    import pymc as pm
    import pytensor.tensor as pt

    problem, ((x, y),) = PROBLEMS[name], prepared(name, n, 0)
    with pm.Model() as model:
        b = pm.Normal("b", 0, PRIOR_SD, shape=len(problem.truth))
        columns = {name: pt.as_tensor(column) for name, column in x.items()}
        pm.Potential("y", problem.log_likelihood(pt, columns, pt.as_tensor(y), b))
    start = {"b": problem.truth}
    return nutpie.compile_pymc_model(model, initial_points=start, jitter_rvs=set())


def nutpie(name, n, seed):
    """The data stay those of seed 0, as constants, which is how PyMC's code is quickest."""
    import nutpie

    def call():
        options = {"draws": 1000, "chains": 2, "adaptation": "low_rank", "progress_bar": False}
        trace = nutpie.sample(nutpie_model(name, n), seed=seed + 1, **options)
        return {"draws": trace.posterior["b"].to_numpy()}

    return call


def normal_draws(rng, mean, root, count):
    return mean + solve_triangular(root.T, rng.normal(size=(len(mean), count))).T


def resample(rng, models, count):
    counts = rng.multinomial(count, softmax([evidence for evidence, *_ in models]))
    return [normal_draws(rng, *model[1:], count) for model, count in zip(models, counts)]


def linear(problem, n, seed):
    data, rng = problem.data(n, seed), np.random.default_rng(seed)

    def call():
        models = [*answers.solve_linear(problem.widths, *data)]
        resample(rng, models, DRAWS)
        return {"log evidence": logsumexp([model[0] for model in models]) - np.log(len(models))}

    return call


def average_draws(draws, seed):
    data, rng = NESTED.data(FITTED_ROWS, seed), np.random.default_rng(seed)

    def call():
        each = resample(rng, [*answers.solve_linear(NESTED.widths, *data)], 4 * draws)
        return {"coefficient": np.concatenate([b[:, 0] for b in each]).mean()}

    return call


def log_density(n, seed):
    x, y = SATURATION.data(n, seed)
    return lambda: {
        "log density": SATURATION.log_density(np, SATURATION.prepare(x, y), y, SATURATION.truth)
    }


def posterior_draws(count, seed):
    posterior = answers.quadrature("saturation", FITTED_ROWS)
    return np.random.default_rng(seed).choice(posterior["nodes"], count, p=posterior["weights"])


def predict(what, points, seed):
    b, (x, y) = posterior_draws(DRAWS, seed).T[..., None], SATURATION.data(points, seed)

    def call():
        terms = fusion_terms(x)
        means, sd = fused_mean(SATURATION.means, np, terms, b), terms["sd"]
        if what == "interval":
            values = np.random.default_rng(seed).normal(means, sd)
            return {"quantile": np.quantile(values, [0.025, 0.975], axis=0)[1]}
        if what == "score":
            densities = np.exp(log_normal(np, y, means, sd)).mean(axis=0)
            return {"log score": np.log(densities).mean(), "pit": ndtr((y - means) / sd).mean(0)}
        return {"prediction": means.mean(axis=0), "sd": np.sqrt(means.var(axis=0) + sd**2)}

    return call


def simulate(n, seed):
    x, rng = SATURATION.data(n, seed)[0], np.random.default_rng(seed)

    def call():
        terms, b = fusion_terms(x), rng.normal(0, PRIOR_SD, (2, 1000, 1))
        return {"shape": rng.normal(fused_mean(SATURATION.means, np, terms, b), terms["sd"]).shape}

    return call


def summary(draws, seed):
    from arviz_base import from_dict
    from arviz_stats import summary

    tree = from_dict({"posterior": {"b": posterior_draws((4, draws), seed)}})
    return lambda: {"mean": summary(tree, kind="stats", round_to="none")["mean"].to_numpy()}


def nested_draws(n, seed):
    (X, y, _), rng = NESTED.data(n, seed), np.random.default_rng(seed)
    models = answers.solve_linear(NESTED.widths, X, y)
    return X, y, [normal_draws(rng, *model[1:], DRAWS).reshape(4, 1000, -1) for model in models]


def as_tree(X, y, b, log_likelihood=True):
    import xarray as xr

    groups = {
        "posterior": xr.Dataset({"b": (("chain", "draw", "column"), b)}),
        "observed_data": xr.Dataset({"y": ("row", y)}),
        "constant_data": xr.Dataset({"x": (("row", "input"), X)}),
    }
    if log_likelihood:
        pointwise = log_normal(np, y, b @ X[:, : b.shape[2]].T, SIGMA)
        groups["log_likelihood"] = xr.Dataset({"y": (("chain", "draw", "row"), pointwise)})
    return xr.DataTree.from_dict(groups)


def compare(n, seed):
    from arviz_stats import compare

    X, y, draws = nested_draws(n, seed)

    def call():
        trees = {str(k): as_tree(X, y, b) for k, b in enumerate(draws)}
        table = compare(trees, round_to="none").sort_index()
        return {name: table[name].to_numpy(float) for name in ("elpd", "weight")}

    return call


def store(what, n, seed):
    import xarray as xr

    (X, y, (*_, b)), path = nested_draws(n, seed), f"{n}-{seed}.nc"
    if what == "to_arviz":
        return lambda: {"groups": len(as_tree(X, y, b).groups)}
    if what == "save":
        return lambda: {"saved": as_tree(X, y, b).to_netcdf(path, engine="h5netcdf")}
    as_tree(X, y, b, log_likelihood=False).to_netcdf(path, engine="h5netcdf")
    return lambda: {"groups": len(xr.load_datatree(path, engine="h5netcdf").groups)}


def bare_figures(count, size, seed):
    def call():
        import matplotlib.pyplot as plt

        plt.switch_backend("agg")
        for _ in range(count):
            plt.plot([0, 1])
            plt.savefig(io.BytesIO(), format="png")
            plt.close("all")
        return {}

    return call


def shared_among_cores(seconds, probabilities):
    """These peers use one core, and are credited with perfect scaling to the rest."""
    return {"seconds": seconds / CORE_COUNT, "probability": probabilities}


def bms(models, seed):
    from selection_peers import run_peer

    X, y = enumerable(models, seed)
    steps = 2 ** X.shape[1] - 1
    return lambda: shared_among_cores(
        *run_peer("BMS enumeration", X, y, len(y), INCLUSION, steps, 3)
    )


def bms_loop(responses, seed):
    """One response is timed, and the time is scaled."""
    from selection_peers import run_peer

    X, Y = regression(REGRESSION_ROWS, 8, seed, responses=(responses,))

    def call():
        seconds, found = run_peer("BMS enumeration", X, Y[:, 0], len(X), INCLUSION, 255, 6)
        return shared_among_cores(seconds * responses, found)

    return call


def boom(family, steps, p, n, seed):
    from selection_peers import run_peer

    X, y = regression(n, p, 0, family)
    y = np.column_stack([y, TRIALS - y]) if family == "binomial" else y
    suffix = {"gaussian": "", "poisson": " poisson"}.get(family, " logistic")
    return lambda: shared_among_cores(
        *run_peer(f"BoomSpikeSlab{suffix}", X, y, n, INCLUSION, steps, 4)
    )


def discrete_hmc_gibbs(p, n, seed):
    import numpyro
    from selection_peers import run_discrete_hmc_gibbs

    numpyro.enable_x64()
    (X, y), slab = regression(n, p, 0), numpyro.distributions.StudentT(4.0, 0.0, 0.5)
    return lambda: shared_among_cores(*run_discrete_hmc_gibbs(X, y, slab, INCLUSION, 4000, 3))


def enumeration(models, seed):
    X, y = enumerable(models, seed)
    return lambda: answers.enumerate_models("GPrior", X, y)


def selection_draws(draws, seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(12, 12))
    return lambda: {"shape": (rng.normal(size=(32 * draws, 12)) @ root).shape}


def selection_predict(points, seed):
    X, root = regression(points, 12, seed)[0], np.random.default_rng(seed).normal(size=(12, 12))
    return lambda: {"curve": X @ root[0], "sd": np.linalg.norm(X @ root, axis=1)}


def new_process(code, size, seed):
    """Time some code from the start of its process. "README" is that page's first example."""
    if code == "README":
        page = (BENCHMARKS.parent / "README.md").read_text(encoding="utf-8")
        code = re.search(r"```python\n(.*?)```", page, flags=re.DOTALL)[1]
    command = [sys.executable, "-c", code]
    return lambda: {
        "status": subprocess.check_call(command, cwd=BENCHMARKS, stdout=subprocess.DEVNULL)
    }
