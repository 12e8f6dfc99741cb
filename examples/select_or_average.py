"""Select-then-infer against averaging, when the data barely prefer one model.

Moving one measurement by a fraction of its error flips the selected model, and the extrapolation
jumps. The average moves smoothly, and its interval admits both answers.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import bmxjax as bmx

SIGMA, TARGET = 0.1, 6.0
X = np.linspace(0.5, 3, 8)
Y = np.array([1.02, 1.37, 1.43, 1.74, 1.79, 2.02, 2.08, 2.27])
PRIOR = {"beta": dist.Normal(0, 2).expand([2])}
MODELS = {
    "straight": bmx.Model.linear(lambda x: jnp.array([1, x]), prior=PRIOR),
    "logarithmic": bmx.Model.linear(lambda x: jnp.array([1, jnp.log(x)]), prior=PRIOR),
}


def main():
    rows = []
    for shift in np.linspace(-1, 1, 21):
        y = Y + SIGMA * shift * (X[0] == X)
        average = bmx.fit(bmx.Average(MODELS), bmx.Data(X, y, SIGMA))
        row = {"shift": shift, "P(straight)": average.model_probabilities["straight"]}
        row["selected model"] = average.best_model
        for name, posterior in [
            ("selected", average.given(average.best_model)),
            ("averaged", average),
        ]:
            prediction = posterior.predict([TARGET], kind="mean")
            (low,), (high,) = prediction.interval(0.95)
            row |= {name: prediction.mean[0], f"{name} low": low, f"{name} high": high}
        rows.append(row)
    table = pd.DataFrame(rows)
    print(f"The curve at x = {TARGET}, as the first measurement shifts (in units of its sigma):")
    print(table[::2].round(2).to_string(index=False))

    figure, axes = plt.subplots(1, 2, sharey=True, figsize=(8, 3.4), layout="constrained")
    for panel, name in zip(axes, ["selected", "averaged"]):
        panel.fill_between(table["shift"], table[f"{name} low"], table[f"{name} high"], alpha=0.25)
        panel.plot(table["shift"], table[name], ".-")
        panel.set(
            xlabel="shift of the first measurement / sigma", title=f"{name}: mean and 95% interval"
        )
    axes[0].set_ylabel(f"curve at x = {TARGET}")
    figure.savefig("select_or_average.png", dpi=110)
    print("Saved select_or_average.png")


if __name__ == "__main__":
    main()
