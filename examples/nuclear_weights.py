"""Averaging, fusion and learned weights, on the nuclear masses of nuclear_masses.py.

The fusion is told where each formula is good. Here the formulas are first fitted alone and
tabulated, as published mass tables are, and the data say how to weight them across the chart.
"""

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from nuclear_masses import MODELS, PRIOR, load_nuclei

import bmxjax as bmx


def main():
    nuclei = load_nuclei().sort_values("A", kind="stable")
    held_out = np.random.default_rng(0).random(len(nuclei)) < 0.2

    def training_data():
        train = nuclei[~held_out]
        return bmx.Data(train, train.energy, sigma=train.error)

    fits = {"BMA": bmx.fit(bmx.Average(MODELS, PRIOR), training_data())}
    fits["fusion"] = bmx.fit(bmx.Fusion(MODELS, PRIOR), training_data())
    for name in MODELS:
        nuclei[name] = fits["BMA"].given(name).predict(nuclei, kind="mean").mean

    data, test = training_data(), nuclei[held_out]
    learned = {
        "constant": bmx.weights.Constant("sum"),
        "softmax": bmx.weights.Softmax(data, ["Z", "N"]),
        "process": bmx.weights.GaussianProcess(data, ["Z", "N"], constraint="sum", knots=24),
    }
    for name, weights in learned.items():
        mixture = bmx.Mixture(
            {name: bmx.Model.from_columns(name) for name in MODELS},
            {"noise": dist.LogNormal(0, 1)},
            weights=weights,
            of="means",
            noise_variance=lambda x, p: p["noise"] ** 2,
        )
        fits[name] = bmx.fit(mixture, data)

    rows = {}
    for name, post in fits.items():
        scores = post.predict(test, kind="observed", sigma=test.error).score(test.energy)
        rows[name] = [scores.rmse, scores.log_score, scores.crps, scores.coverage]
    print(f"Scores on {len(test)} held-out nuclei, in MeV:")
    print(pd.DataFrame(rows, ["RMSE", "log-score", "CRPS", "coverage"]).T.round(2).to_string())

    figure = plt.figure(figsize=(11, 6), layout="constrained")
    for row, name in zip(figure.subfigures(2), ["fusion", "softmax"]):
        bmx.plots.weight_map(
            fits[name], nuclei, along=("N", "Z"), ax=row.subplots(1, 3, sharey=True)
        )
        row.suptitle(f"Weights in the {name}")
    figure.savefig("nuclear_weights.png", dpi=110)


if __name__ == "__main__":
    main()
