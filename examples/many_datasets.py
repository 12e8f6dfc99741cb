"""10,000 decay curves of unequal length, fitted in one call.

Half of them decay exponentially and half as a power. Of the curves that are given a probability q
of being exponential, about q should be.
"""

import sys

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import bmxjax as bmx

SIGMA = 0.15
PRIOR = {"a": dist.Normal(2, 0.5), "rate": dist.LogNormal(0, 0.5)}
MODELS = {
    "exponential": bmx.Model(lambda t, p: p["a"] * jnp.exp(-p["rate"] * t)),
    "power": bmx.Model(lambda t, p: p["a"] / (1 + p["rate"] * t / 2) ** 2),
}


def simulate(rng, is_exponential):
    t, a, rate = rng.uniform(0, 3, rng.integers(10, 60)), rng.normal(2, 0.5), rng.lognormal(0, 0.5)
    curve = a * np.exp(-rate * t) if is_exponential else a / (1 + rate * t / 2) ** 2
    return bmx.Data(t, curve + SIGMA * rng.normal(size=len(t)), SIGMA)


def main(count=10_000):
    rng = np.random.default_rng(0)
    truth = rng.random(count) < 0.5
    batch = bmx.Data.stack([simulate(rng, is_exponential) for is_exponential in truth])
    fits = bmx.fit_batch(bmx.Average(MODELS, PRIOR), batch)

    results = pd.DataFrame({"stated": fits.model_probabilities["exponential"], "true": truth})
    groups = results.groupby(np.minimum(results["stated"] // 0.2, 4).astype(int).rename(None))
    table = groups.mean().assign(curves=groups.size())
    print(f"{fits.converged.sum():,} of {count:,} fits converged. The chance of an exponential:")
    print(table.to_string(float_format="{:.3f}".format))

    figure, axes = plt.subplots(figsize=(4, 4), layout="constrained")
    axes.plot([0, 1], [0, 1], "k:")
    axes.plot(table["stated"], table["true"], "o")
    axes.set(xlabel="stated probability of an exponential", ylabel="share that are exponential")
    figure.savefig("many_datasets.png", dpi=110)
    print("Saved many_datasets.png")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
