"""Average and fuse three nuclear mass formulas, and score them on nuclei that they have not seen.

The masses are the measured ones of AME2020 (Wang et al. 2021, Chinese Physics C 45, 030003), from
the periodictable package. A random fifth of the nuclei is held out.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from periodictable.constants import neutron_mass
from periodictable.mass import isotope_mass
from periodictable.util import parse_uncertainty

import bmxjax as bmx

MEV_PER_U = 931.49410242
HYDROGEN_MASS = 1.00782503190
MAGIC = np.array([2, 8, 20, 28, 50, 82, 126, 184])


def load_nuclei():
    """Return Z, N, A, and the binding energy and its error in MeV, for Z and N from 8."""
    rows = []
    for line in isotope_mass.splitlines():
        isotope, mass = line.split(",")[:2]
        protons, _, nucleons = isotope.split("-")
        z, n = int(protons), int(nucleons) - int(protons)
        if min(z, n) >= 8 and "#" not in mass:  # A '#' marks an estimate, not a measurement.
            value, error = parse_uncertainty(mass)
            energy = (z * HYDROGEN_MASS + n * neutron_mass - value) * MEV_PER_U
            rows.append({"Z": z, "N": n, "A": z + n, "energy": energy, "error": error * MEV_PER_U})
    return pd.DataFrame(rows)


def liquid_drop(x):
    """Volume, surface, Coulomb, symmetry and pairing terms (Bethe and Weizsaecker)."""
    z, n, a = x["Z"], x["N"], x["A"]
    pairing = (1 - z % 2 - n % 2) / jnp.sqrt(a)
    return [a, -(a ** (2 / 3)), -z * (z - 1) / a ** (1 / 3), -((n - z) ** 2) / a, pairing]


def surface_symmetry(x):
    return (x["N"] - x["Z"]) ** 2 / x["A"] ** (4 / 3)


def light_formula(x):
    """Adds what matters in a small drop: its curvature, and the Wigner cusp at N = Z."""
    wigner = -jnp.abs(x["N"] - x["Z"]) / x["A"]
    return [*liquid_drop(x), surface_symmetry(x), x["A"] ** (1 / 3), wigner]


def shell_formula(x):
    """Adds the cost of nucleons outside closed shells, which are clearest in heavy nuclei."""

    def valence(count):
        below = jnp.max(jnp.where(count >= MAGIC, MAGIC, 0))
        above = jnp.min(jnp.where(count < MAGIC, MAGIC, MAGIC[-1]))
        return (count - below) * (above - count) / (above - below)

    neutrons, protons = valence(x["N"]), valence(x["Z"])
    shells = [-(neutrons + protons), neutrons**2, protons**2, neutrons * protons]
    return [*liquid_drop(x), surface_symmetry(x), *shells]


def formula(features, terms, relative_variance):
    """Return a model whose variance has a stated trend in A and an unknown scale, in MeV."""
    return bmx.Model.linear(
        features,
        variance=lambda x, p: p["scale"] ** 2 * relative_variance(x["A"]),
        prior={"beta": dist.Normal(0, 30).expand([terms])},
    )


PRIOR = {"scale": dist.LogNormal(1, 1)}
MODELS = {
    "liquid-drop": formula(liquid_drop, 5, lambda a: 4.0),
    "light": formula(light_formula, 8, lambda a: 1 + (a / 60) ** 2),
    "shell": formula(shell_formula, 10, lambda a: 1 + (60 / a) ** 2),
}


def scores(prediction, nuclei):
    residual = nuclei.energy.to_numpy() - prediction.mean
    low, high = prediction.interval(0.95)
    light = nuclei.A.to_numpy() < 60
    return {
        "RMSE (MeV)": np.sqrt(np.mean(residual**2)),
        "A < 60": np.sqrt(np.mean(residual[light] ** 2)),
        "A >= 60": np.sqrt(np.mean(residual[~light] ** 2)),
        "95% coverage": np.mean((low <= nuclei.energy) & (nuclei.energy <= high)),
        "95% width (MeV)": np.mean(high - low),
    }


def plot(predictions, nuclei):
    figure, axes = plt.subplots(3, sharex=True, figsize=(7.5, 7), layout="constrained")
    for panel, name in zip(axes, ["BMA", "BMM"]):
        prediction = predictions[name]
        low, high = prediction.interval(0.95) - prediction.mean
        panel.fill_between(nuclei.A, low, high, color="0.85", label="95% interval")
        panel.plot(nuclei.A, nuclei.energy - prediction.mean, "k.", ms=3, label="held-out nuclei")
        panel.set(ylabel=f"measured - {name} (MeV)", ylim=(-12, 12))
    bmx.plots.weights(predictions["BMM"], nuclei.A, ax=axes[2])
    axes[2].set(xlabel="mass number A", ylabel="weight in BMM")
    axes[0].legend(ncols=2)
    axes[0].set_title("Nuclear binding energies: averaging (BMA) and fusing (BMM) three formulas")
    figure.savefig("nuclear_masses.png", dpi=110)


def main():
    nuclei = load_nuclei().sort_values("A", kind="stable")
    held_out = np.random.default_rng(0).random(len(nuclei)) < 0.2
    train, test = nuclei[~held_out], nuclei[held_out]
    data = bmx.Data(train[["Z", "N", "A"]], train.energy, sigma=train.error)
    print(f"Fitting {len(train)} nuclei, holding out {len(test)}.")

    bma = bmx.fit(bmx.Average(MODELS, PRIOR), data)
    bmm = bmx.fit(bmx.Fusion(MODELS, PRIOR), data)

    posteriors = {name: bma.given(name) for name in MODELS} | {"BMA": bma, "BMM": bmm}
    predictions = {
        name: posterior.predict(test, kind="observed", sigma=test.error)
        for name, posterior in posteriors.items()
    }
    table = pd.DataFrame({name: scores(each, test) for name, each in predictions.items()}).T
    table["log evidence"] = [posterior.log_evidence for posterior in posteriors.values()]
    print(table.round(2).to_string())
    print("BMA probabilities:", {name: round(p, 3) for name, p in bma.model_probabilities.items()})
    plot(predictions, test)
    print("Saved nuclear_masses.png")


if __name__ == "__main__":
    main()
