"""Two processes on this machine fit one model, each holding only its own rows.

On a cluster, start `work` once on each host, and give it the first host's address.
"""

import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import bmxjax as bmx


def work(process, address):
    jax.config.update("jax_platforms", "cpu")  # Two processes cannot each have all of one GPU.
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    rng = np.random.default_rng(process)
    x = rng.uniform(0, 3, [30_000, 20_001][process])
    own = bmx.Data(x, 2 * np.exp(-1.2 * x) + 0.2 * rng.normal(size=len(x)), sigma=0.2)

    data = own.shard(jax.make_mesh((jax.device_count(),), ("rows",)))
    decay = bmx.Model(lambda x, p: p["a"] * jnp.exp(-p["rate"] * x))
    prior = {"a": dist.Normal(0, 3), "rate": dist.HalfNormal(2)}
    rate = bmx.fit(bmx.Average({"decay": decay}, prior), data, progress=False).draws["rate"]
    jax.distributed.shutdown()
    return (
        f"Process {process}, with {len(own):,} of {len(data):,} rows: "
        f"rate = {rate.mean():.4f} +- {rate.std():.4f}"
    )


def main():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        print(*pool.map(work, (0, 1), [address] * 2), sep="\n")


if __name__ == "__main__":
    main()
