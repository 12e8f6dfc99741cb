"""Model probabilities and the efficiency of NUTS in float32, beside float64, at n = 10,000,000.

The models differ by a term that the data can barely see, so that every one keeps some probability.
"""

import argparse
import os

import numpy as np
from harness import call_in_new_process, describe_machine, print_table, timed


def measure(n, bits):
    os.environ["JAX_ENABLE_X64"] = str(int(bits == 64))
    import jax.numpy as jnp
    import numpyro.distributions as dist

    import bmxjax as bmx
    from bmxjax.inference.samplers import strata

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, n).astype(np.float32)
    y = (2 * np.exp(-x) + 0.1 * rng.normal(size=n)).astype(np.float32)
    prior = {"a": dist.Normal(0, 3), "noise": dist.HalfNormal(1)}
    slight = {"b": dist.Normal(0, n**-0.5)}
    models = {
        "fixed": bmx.Model(lambda x, p: p["a"] * jnp.exp(-x)),
        "rate": bmx.Model(lambda x, p: p["a"] * jnp.exp(-x - p["b"] * x), prior=slight),
        "offset": bmx.Model(lambda x, p: p["a"] * jnp.exp(-x) + p["b"], prior=slight),
    }
    unknown_noise = bmx.Average(models, prior, noise_variance=lambda x, p: p["noise"] ** 2)
    seconds, sampled = timed(lambda: bmx.fit(unknown_noise, bmx.Data(x, y), progress=False))
    linear = bmx.Average({name: models[name] for name in ("fixed", "offset")}, prior)
    solved = bmx.fit(linear, bmx.Data(x, y, 0.1))

    runs, draw = [], strata._run
    strata._run = lambda *arguments: runs.append(draw(*arguments)) or runs[-1]
    alone = bmx.Fusion({"rate": models["rate"]}, prior, noise_variance=lambda x, p: p["noise"] ** 2)
    summary = bmx.fit(alone, bmx.Data(x, y), method="nuts", draws=500, progress=False).summary()
    return {
        "float": bits,
        **{f"P({name})": p for name, p in sampled.model_probabilities.items()},
        "P(fixed), exact": solved.model_probabilities["fixed"],
        "ESS per gradient": summary["ess_bulk"].min() / runs[-1][0].evaluation_count[0],
        "fit (s)": seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=10**7)
    n = parser.parse_args().n
    print(describe_machine(), f"n = {n}")
    print_table(call_in_new_process(measure, n, bits) for bits in (64, 32))
