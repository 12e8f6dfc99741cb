"""A network learns where each of two models fails, by gradient descent through their fusion.

The truth is arctan(x). Its series about 0 fails at large x and its series about infinity at small
x, and neither says where. The network gives each a variance along x, and is trained on the
fusion's likelihood.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd

import bmxjax as bmx

SIGMA, STEPS = 0.02, 1500
SERIES = {
    "small": lambda x: x - x**3 / 3 + x**5 / 5,
    "large": lambda x: np.pi / 2 - 1 / x + 1 / (3 * x**3),
}


def fuse(network):
    def model(k, series):
        return bmx.Model(
            lambda x, p: series(x),
            lambda x, p: SIGMA**2 * jnp.exp(5 * network(jnp.log(x)[None])[k]),
        )

    return bmx.Fusion({name: model(k, series) for k, (name, series) in enumerate(SERIES.items())})


def train(data):
    network = eqx.nn.MLP(1, 2, 16, 1, activation=jnp.tanh, key=jax.random.key(0))
    weights, rest = eqx.partition(network, eqx.is_array)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, STEPS))

    def loss(weights):
        return -fuse(eqx.combine(weights, rest)).log_likelihood({}, data) / len(data)

    def step(carry, _):
        weights, state = carry
        updates, state = optimizer.update(jax.grad(loss)(weights), state)
        return (optax.apply_updates(weights, updates), state), None

    (weights, _), _ = jax.lax.scan(step, (weights, optimizer.init(weights)), length=STEPS)
    return eqx.combine(weights, rest)


def main():
    rng = np.random.default_rng(0)
    x = np.exp(rng.uniform(-1, 1, 400))
    data = bmx.Data(x, np.arctan(x) + SIGMA * rng.normal(size=len(x)), SIGMA)
    network = train(data)

    grid = np.exp(np.linspace(-1, 1, 201))
    fused, truth = fuse(network).predict({}, grid), np.arctan(grid)
    table = pd.DataFrame({"x": grid, "weight of small": fused.weights["small"]})
    curves = {name: series(grid) for name, series in SERIES.items()} | {"fused": fused.mean}
    for name, curve in curves.items():
        table[f"error of {name}"] = curve - truth
    print("The learned weight, and each curve's distance from the truth:")
    print(table[::25].to_string(index=False, float_format="{:.3g}".format))

    figure, (fit, weights) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    fit.plot(x, data.y, ".", color="0.7", markersize=3, label="data")
    for name, curve in curves.items():
        fit.plot(grid, curve, label=name)
    fit.set(xlabel="x", ylabel="y", ylim=(0.2, 1.4), title="Two series and their fusion")
    fit.legend()
    for name, weight in fused.weights.items():
        weights.plot(grid, weight, label=name)
    weights.set(xlabel="x", ylabel="weight", title="Learned weights")
    weights.legend()
    figure.savefig("learn_where_models_fail.png", dpi=110)
    print("Saved learn_where_models_fail.png")


if __name__ == "__main__":
    main()
