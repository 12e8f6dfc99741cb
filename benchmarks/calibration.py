"""Simulation-based calibration of every sampler, and of two that are broken on purpose.

Run `python benchmarks/calibration.py`. Name cases to run only those. It exits with 1 unless every
sound sampler passes and every broken one fails.
"""

import argparse
import sys
import time
from functools import partial
from unittest import mock

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from harness import describe_machine, print_table
from scipy import stats
from scipy.special import logsumexp

import bmxjax as bmx

# Each model is a normal amplitude times a curve with a log-normal rate, so that its evidence is a
# one-dimensional integral. A small amplitude leaves the rate open, which bends the posterior.
CURVES = {"exponential": lambda t, xp: xp.exp(-t), "rational": lambda t, xp: 1 / (1 + t**2)}
X = np.linspace(0, 3, 12)
NODES = np.linspace(-9, 9, 3001)


def decays(amplitude, log_rate_sd):
    """Return the average of the curves, and the function that gives their exact evidences."""
    models = {
        name: bmx.Model(lambda x, p, curve=curve: p["a"] * curve(p["rate"] * x, jnp))
        for name, curve in CURVES.items()
    }
    prior = {"a": dist.Normal(*amplitude), "rate": dist.LogNormal(0, log_rate_sd)}
    times = np.exp(log_rate_sd * NODES)[:, None] * X
    log_masses = stats.norm.logpdf(NODES) + np.log(NODES[1] - NODES[0])

    def exact(curves, y, sigma):
        residuals, ratio = (y - amplitude[0] * curves) / sigma, (amplitude[1] / sigma) ** 2
        growth = 1 + ratio * np.vecdot(curves, curves)
        squares = (
            np.vecdot(residuals, residuals) - ratio * np.vecdot(residuals, curves) ** 2 / growth
        )
        normaliser = len(y) * np.log(2 * np.pi * sigma**2) + np.log(growth)
        return logsumexp(log_masses - (squares + normaliser) / 2)

    return bmx.Average(models, prior), lambda data: {
        name: exact(curve(times, np), np.asarray(data.y), float(data.sigma))
        for name, curve in CURVES.items()
    }


def fitting(amplitude=(1.0, 1.0), log_rate_sd=1.0, sigma=0.15, **options):
    average, exact = decays(amplitude, log_rate_sd)
    options = {"chains": 2, "draws": 500} | options
    return partial(bmx.calibrate, average, X, sigma=sigma, exact_evidence=exact, **options)


def selecting(**options):
    rng = np.random.default_rng(0)
    columns = 1 + rng.normal(size=(25, 4)) + rng.normal(size=(25, 1))  # Correlations near 1/2.
    options = {"method": "gibbs", "tolerance": 0.05, "chains": 8, "draws": 64} | options
    return partial(bmx.calibrate_selection, columns, **options)


def broken(case, target, replacement):
    def run(**options):
        with mock.patch(target, replacement):
            return case(**options)

    return run


def always_accept(backend, key, log_weights):
    return np.arange(log_weights.size).reshape(log_weights.shape)[1:].T


def extra_freedom(self, rng, chains, n):
    """Draw the noise as if there were half as many rows again."""
    return rng.chisquare(1.5 * n, chains)


NEARLY_NORMAL = {"amplitude": (2.0, 0.3), "log_rate_sd": 0.4, "sigma": 0.2}
LAPLACE = selecting(slab=dist.Laplace(0, 0.5))
SOUND = {
    "nuts": fitting(method="nuts"),
    "smc": fitting(method="smc"),
    "auto": fitting(),
    "auto-normal": fitting(**NEARLY_NORMAL),
    "batch": fitting(fit=bmx.fit_batch),
    "batch-normal": fitting(fit=bmx.fit_batch, **NEARLY_NORMAL),
    "batch-nuts": fitting(fit=bmx.fit_batch, method="nuts"),
    "collapsed": selecting(),
    "joint-laplace": LAPLACE,
    "joint-binomial": selecting(family="binomial", trials=20, slab=bmx.slabs.Normal(0.3)),
}
BROKEN = {
    "broken-metropolis": broken(
        fitting(**NEARLY_NORMAL),
        "bmxjax.inference.samplers.independence.accept_in_order",
        always_accept,
    ),
    "broken-gibbs": broken(
        LAPLACE, "bmxjax.selection.families.Gaussian.dispersion_noise", extra_freedom
    ),
}
# A gross fault needs fewer data sets.
SHARES = {"broken-metropolis": 0.4, "broken-gibbs": 0.1}


def row(name, result, seconds):
    table = result.summary()

    def spreads(check):
        values = table["spread"].get(check)
        return "" if values is None else f"{values.min():.2f} to {values.max():.2f}"

    return {
        "Case": name,
        "Posteriors": ", ".join(f"{count} {method}" for method, count in result.methods.items()),
        "Data sets": str(len(result.converged)),
        "Unconverged": np.sum(~result.converged),
        "Ranks": spreads("rank"),
        "Probabilities": spreads("probability"),
        "Evidence": spreads("evidence"),
        "Least p": f"{table['p_value'].min():.2g}",
        "Verdict": "passed" if result.passed else "FAILED",
        "CPU s": round(seconds),
    }


def main():
    cases, parser = SOUND | BROKEN, argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(cases)}")
    parser.add_argument("--simulations", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments, rows, wrong = parser.parse_args(), [], []
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()!r}; the cases are {', '.join(cases)}")
    print(describe_machine(), end="\n\n")
    for name in arguments.cases or cases:
        count, began = round(arguments.simulations * SHARES.get(name, 1)), time.process_time()
        # The sound samplers share a false-alarm rate of 1%.
        result = cases[name](simulations=count, seed=arguments.seed, false_alarm=0.01 / len(SOUND))
        rows.append(row(name, result, time.process_time() - began))
        print(name, result, result.summary(), sep="\n", end="\n\n", flush=True)
        wrong += [name] if result.passed != (name in SOUND) else []
    print_table(rows)
    sys.exit(f"Not as they should be: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
