"""The tale of two models, after Phillips et al. (2021, J. Phys. G 48, 072001).

The first is mediocre everywhere. The second is exact, except at the first point, where its
variance is v2. As v2 grows, averaging throws the second model away for that one flaw. Fusion
uses the first model at that point, and the second everywhere else.
"""

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import bmxjax as bmx

TRUE_THETA, SIGMA, V1 = 1.0, 0.05, 0.3**2
T = np.linspace(0.1, 2, 12)
PRIOR = {"theta": dist.Normal(0, 2)}
MODELS = {
    "f1": bmx.Model(lambda x, p: p["theta"] * x["t"], variance=V1),
    "f2": bmx.Model(lambda x, p: p["theta"] * x["t"] * (1 + x["t"] / 8), lambda x, p: x["v2"]),
}


def main():
    y = TRUE_THETA * T * (1 + T / 8) + SIGMA * np.random.default_rng(0).normal(size=len(T))

    rows = []
    for v2 in [*np.logspace(0, 24, 9), np.inf]:
        x = {"t": T, "v2": np.where(T[0] == T, v2, 0.0)}
        data = bmx.Data(x, y, SIGMA)
        bma = bmx.fit(bmx.Average(MODELS, PRIOR), data)
        bmm = bmx.fit(bmx.Fusion(MODELS, PRIOR), data)
        row = {"v2": v2, "BMA weight of f2": bma.model_probabilities["f2"]}
        for name, posterior in [("BMA", bma), ("BMM", bmm)]:
            theta = posterior.summary().loc["theta"]
            row |= {f"{name} mean": theta["mean"], f"{name} sd": theta["sd"]}
        rows.append(row)
    table = pd.DataFrame(rows)
    print(f"Posteriors of theta, whose true value is {TRUE_THETA}:")
    print(table.to_string(index=False, float_format="{:.4g}".format))

    figure, (density, weights, limit) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    bmx.plots.marginals({"BMA": bma, "BMM": bmm}, truth={"theta": TRUE_THETA}, ax=density)
    density.set_title("Posteriors at infinite v2")
    bmx.plots.weights(bmm, along="t", ax=weights).set_title("BMM weights at infinite v2")
    limit.semilogx(table["v2"][:-1], table["BMA weight of f2"][:-1], "o-")
    limit.set(xlabel="v2", ylabel="probability of f2", title="BMA weight as v2 grows")
    figure.savefig("two_models.png", dpi=110)
    print("Saved two_models.png")


if __name__ == "__main__":
    main()
