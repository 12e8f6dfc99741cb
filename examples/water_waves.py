"""Average, and fuse, the formulas for the speed of waves in shallow and in deep water."""

from pathlib import Path

import jax.numpy as jnp
import numpyro.distributions as dist
import pandas as pd

import bmxjax as bmx

# The water is 1 m deep. Each error is the size of the first term left out, with g about 10.
MODELS = {
    "shallow": bmx.Model(lambda k, p: p["g"] * (1 - k**2 / 3), lambda k, p: (4 / 3 * k**4) ** 2),
    "deep": bmx.Model(lambda k, p: p["g"] / k, lambda k, p: (20 * jnp.exp(-2 * k) / k) ** 2),
}
PRIOR = {"g": dist.Normal(10, 3)}


def main():
    table = pd.read_csv(Path(__file__).with_suffix(".csv"))
    data = bmx.Data(table["k"], table["c2"], sigma=table["error"])
    fits = {
        "Average (BMA)": bmx.fit(bmx.Average(MODELS, PRIOR), data),
        "Fusion (BMM)": bmx.fit(bmx.Fusion(MODELS, PRIOR), data),
    }
    print("Posteriors of g, whose true value is 9.81:")
    rows = {name.split()[0]: post.summary().loc["g", ["mean", "sd"]] for name, post in fits.items()}
    print(pd.DataFrame(rows).T.round(3).to_string())

    axes = bmx.plots.side_by_side(fits)
    for panel in axes:
        panel.set(xlabel="wavenumber (1/m)", ylim=(0, 15))
    axes[0].set_ylabel("speed² (m²/s²)")
    axes[0].figure.savefig("water_waves.png", dpi=90)


if __name__ == "__main__":
    main()
