"""Mix two series for one integral, in g and in 1 / g. Each fails where the other works.

The problem and the error model are those of Semposki, Furnstahl and Phillips (2022). Fusion needs
no data, since each series states its own error. A mixture learns from data where to switch.
"""

import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import kve

import bmxjax as bmx

SMALL = [2**0.5 * math.gamma(2 * j + 0.5) * (-4) ** j / math.factorial(j) for j in range(2)]
LARGE = [math.gamma(k / 2 + 0.25) * (-0.5) ** k / (2 * math.factorial(k)) for k in range(3)]
MODELS = {
    "small-g": bmx.Model(
        lambda g, p: SMALL[0] + SMALL[1] * g**2,
        lambda g, p: (SMALL[0] ** 2 + SMALL[1] ** 2 / 4) / 2 * (24 * g**4) ** 2,
    ),
    "large-g": bmx.Model(
        lambda g, p: sum(term * g ** (-k - 0.5) for k, term in enumerate(LARGE)),
        lambda g, p: (LARGE[2] / 3 * g**-3.5) ** 2,
    ),
}


def integral(g):
    """The integral of exp(-t^2 / 2 - g^2 t^4) over t."""
    return kve(0.25, 1 / (32 * g**2)) / (8**0.5 * g)


def main():
    measured, g = np.linspace(0.05, 0.6, 12), np.linspace(0.05, 0.6, 100)
    y = integral(measured) * (1 + 0.01 * np.random.default_rng(0).normal(size=12))
    data, switch = bmx.Data(measured, y, 0.01 * y), bmx.weights.Switch(measured, shape="probit")
    predictions = {"fusion": bmx.Fusion(MODELS).predict({}, g)} | {
        of: bmx.fit(bmx.Mixture(MODELS, weights=switch, of=of), data).predict(g)
        for of in ("densities", "means")
    }

    figure, axes = plt.subplots(
        2, 3, sharex=True, sharey="row", figsize=(11, 5), layout="constrained"
    )
    rows = {}
    for (curve, weight), (name, prediction) in zip(axes.T, predictions.items()):
        scores, first = prediction.score(integral(g)), prediction.weights["small-g"]
        rows[name] = {"RMSE": scores.rmse, "CRPS": scores.crps, "coverage": scores.coverage}
        rows[name]["handover"] = g[np.argmax(first < 0.5)]
        curve.plot(g, integral(g), "C3:", label="truth")
        bmx.plots.prediction(prediction, {"g": g}, levels=0.68, ax=curve)
        curve.set(title=name if name == "fusion" else f"mixture of {name}", ylim=(1.6, 2.8))
        bmx.plots.weights(prediction, {"g": g}, ax=weight).label_outer()
        curve.label_outer()
    figure.savefig("two_expansions.png", dpi=110)
    print("Scores against the true curve:")
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
