"""Calibrate two models in the fit that mixes them, and see what calibrating each alone does.

Each model is right on one side and wrong on the other. Fitted alone to all the data, it bends its
parameter to cover the side where it is wrong. The second is a black box, like a physics code.
"""

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import bmxjax as bmx

TRUTH = {"rising.slope": 0.8, "falling.rate": 0.5}
MODELS = {
    "rising": bmx.Model(lambda x, p: p["slope"] * x, prior={"slope": dist.HalfNormal(2)}),
    "falling": bmx.Model.from_numpy(
        lambda x, p: 10 * np.exp(-p["rate"] * x), prior={"rate": dist.HalfNormal(2)}
    ),
}


def truth(x):
    return np.minimum(TRUTH["rising.slope"] * x, 10 * np.exp(-TRUTH["falling.rate"] * x))


def main():
    x, grid = np.linspace(0.2, 8, 25), np.linspace(0.2, 8, 120)
    data = bmx.Data(x, truth(x) + 0.1 * np.random.default_rng(0).normal(size=25), 0.1)
    alone = bmx.fit(bmx.Average(MODELS), data)
    mixed = bmx.fit(bmx.Mixture(MODELS, weights=bmx.weights.Switch(x), of="densities"), data)

    table = {"truth": pd.Series(TRUTH)}
    for name, post in [("alone", alone), ("mixed", mixed)]:
        summary = post.summary().loc[list(TRUTH)]
        table |= {name: summary["mean"], f"{name}-sd": summary["sd"]}
    print("Parameters, calibrated alone and while mixing:")
    print(pd.DataFrame(table).round(3).to_string())

    figure, (curve, weight) = plt.subplots(2, sharex=True, figsize=(7, 5), layout="constrained")
    for style, name in zip(["C0:", "C1:"], MODELS):
        curve.plot(grid, alone.given(name).predict(grid).mean, style, label=f"{name}, alone")
    bmx.plots.prediction(mixed, grid, levels=0.68, ax=curve).set(ylim=(0, 3.5), xlabel="")
    bmx.plots.weights(mixed, grid, ax=weight)
    figure.savefig("calibrate_while_mixing.png", dpi=110)


if __name__ == "__main__":
    main()
