"""Prints log evidences at an n where float32 rounds the log likelihood to about 0.1."""

import json
import sys

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import bmxjax as bmx

N = 10**6
PRIOR = {"a": dist.Normal(0, 3), "noise": dist.HalfNormal(1)}


def simulate():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, N).astype(np.float32)
    return x, (2 * x + 0.125 * rng.normal(size=N)).astype(np.float32)


def levels():
    """Data sets far from the prior's mean, each with a sigma of its own."""
    rng, sizes = np.random.default_rng(0), {0.1: 10_000, 0.03: 500}
    return {sd: np.float32(300 + sd * rng.normal(size=n)) for sd, n in sizes.items()}


def of_levels():
    models = {
        "fixed": bmx.Model(lambda x, p: 300.0),
        "solved": bmx.Model(lambda x, p: p["a"]),
        "sampled": bmx.Model(lambda x, p: jnp.maximum(p["a"], -1e9)),
    }
    prior = {"a": dist.Normal(0, 1000)}
    batch = bmx.Data.stack([bmx.Data(y, y, sd) for sd, y in levels().items()])
    found = {
        name: bmx.fit_batch(bmx.Average({name: model}, prior), batch).log_evidence.tolist()
        for name, model in models.items()
    }
    solved = bmx.Average({"solved": models["solved"]}, prior)
    return found | {"alone": [bmx.fit(solved, data).log_evidence for data in batch]}


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(of_levels()))
elif __name__ == "__main__":
    x, y = simulate()
    known = {"line": bmx.Model(lambda x, p: p["a"] * x), "fixed": bmx.Model(lambda x, p: 2 * x)}
    unknown = {"any": bmx.Model.from_distribution(lambda x, p: dist.Normal(p["a"] * x, p["noise"]))}
    solved = bmx.fit(bmx.Average(known, PRIOR), bmx.Data(x, y, 0.125))
    sampled = bmx.fit(bmx.Average(unknown, PRIOR), bmx.Data(x, y))
    results = {name: solved.given(name).log_evidence for name in known}
    results |= {"any": sampled.log_evidence, "method": sampled.methods["any"]}
    print(json.dumps(results | {"bytes": jnp.ones(1).itemsize}))
