"""Two expansions of arctan, fused on 10,000,000 observations.

Run it with JAX_ENABLE_X64=0 too: float32 gives the same answer.
"""

import sys
import time

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import bmxjax as bmx

SIGMA, A, B = 0.5, 2.0, 0.8


def near(x, p):
    return p["a"] * (p["b"] * x - (p["b"] * x) ** 3 / 3)


def far(x, p):
    return p["a"] * (np.pi / 2 - 1 / (p["b"] * x) + 1 / (3 * (p["b"] * x) ** 3))


def main(n=10_000_000):
    models = {
        "near": bmx.Model(near, lambda x, p: (A / 5 * (B * x) ** 5) ** 2),
        "far": bmx.Model(far, lambda x, p: (A / 5 / (B * x) ** 5) ** 2),
    }
    fusion = bmx.Fusion(models, {"a": dist.Normal(0, 5), "b": dist.LogNormal(0, 0.5)})
    rng = np.random.default_rng(0)
    x = rng.uniform(0.2, 4, n)
    truth = fusion.predict({"a": A, "b": B}, x, kind="observed", sigma=SIGMA)
    data = bmx.Data(x, truth.mean + truth.sd * rng.normal(size=n), SIGMA)

    began = time.perf_counter()
    post = bmx.fit(fusion, data)
    print(f"Fitted {n:,} observations in {time.perf_counter() - began:.0f} s:")
    print(post.summary()[["mean", "sd"]].assign(truth=[A, B]).to_string())

    figure, axes = plt.subplots(figsize=(4.5, 4), layout="constrained")
    axes.plot(post.draws["a"].ravel(), post.draws["b"].ravel(), ".", markersize=2, label="draws")
    axes.plot(A, B, "k+", markersize=12, label="truth")
    axes.set(xlabel="a", ylabel="b")
    axes.legend()
    figure.savefig("ten_million.png", dpi=110)
    print("Saved ten_million.png")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
