"""Asserts that a mesh gives what one device does. With arguments, this is one of two hosts."""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import bmxjax as bmx
from bmxjax.comparison.candidates import CandidateModels

if len(sys.argv) > 1:
    address, host = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    jax.distributed.initialize(address, 2, host, coordinator_bind_address=address)
    own = [np.s_[:700], np.s_[700:]][host]
else:
    own = np.s_[:]

mesh = jax.make_mesh((jax.device_count(),), ("devices",))
rng = np.random.default_rng(0)
x = {"t": rng.uniform(0, 3, 2501), "v": np.where(np.arange(2501) % 7, 0.01, np.inf)}
sigma = np.where(np.arange(2501) < 700, 0.2, 0.3)
y = 2 * np.exp(-x["t"]) + sigma * rng.normal(size=2501)
whole = bmx.Data(x, y, sigma)
own_sigma = sigma[own] if own == np.s_[:] else sigma[own][0]
sharded = bmx.Data({k: v[own] for k, v in x.items()}, y[own], own_sigma).shard(mesh)
assert len(sharded) == 2501
assert all(len(shard.data) < 1000 for shard in sharded.y.addressable_shards)

prior = {"a": dist.Normal(0, 3), "k": dist.HalfNormal(2)}
decay = bmx.Model(lambda x, p: p["a"] * jnp.exp(-p["k"] * x["t"]), 0.01)
fixed = bmx.Model(lambda x, p: p["a"] * jnp.exp(-x["t"]), lambda x, p: x["v"])
fusion, params = bmx.Fusion({"decay": decay, "fixed": fixed}, prior), {"a": 1.9, "k": 1.1}


def assert_same(found, expected, rtol=1e-10):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol), found, expected)


for function in jax.value_and_grad(fusion.log_density), fusion.pointwise_log_likelihood:
    assert_same(jax.jit(function)(params, sharded), function(params, whole))

# Padding repeats rows, which must not count in the scales of weights.
process = bmx.weights.GaussianProcess(sharded, "t", constraint="sum")
assert_same([process.coordinates.mean[0], process.spread], [x["t"].mean(), y.std()])

linear = bmx.Fusion({"fixed": bmx.Model(lambda x, p: p["a"] * jnp.exp(-x["t"]))}, prior)
solved, single = (bmx.fit(linear, data) for data in (sharded, whole))
assert_same(solved.log_evidence, single.log_evidence)
assert_same(solved.summary().to_numpy(), single.summary().to_numpy())
candidates = {"sharded": solved, "whole": single}
assert_same(*bmx.compare(candidates)["log_evidence"])
assert_same(CandidateModels(candidates | {"whole": solved}).x, whole.x)

# Across hosts each gradient waits for a message, so NUTS runs just long enough to be compared.
warnings.simplefilter("ignore", bmx.ConvergenceWarning)
short = {"method": "nuts", "draws": 10, "warmup": 4}
single = bmx.fit(fusion, whole, **short)
for data, options in [(sharded, {}), (whole, {"mesh": mesh})]:
    assert_same(bmx.fit(fusion, data, **short, **options).draws, single.draws, 1e-6)

x["v"][2400] = -1
with pytest.raises(ValueError, match="negative variance at row 2400"):
    bmx.fit(fusion, bmx.Data({k: v[own] for k, v in x.items()}, y[own], 0.2).shard(mesh))

if own == np.s_[:]:
    few = whole.take(np.s_[:2])  # Fewer rows than devices.
    assert_same(fusion.log_density(params, few.shard(mesh)), fusion.log_density(params, few))
    even = whole.take(np.s_[:2400])
    rows = jax.NamedSharding(mesh, jax.P("devices"))
    adopted = bmx.Data(*jax.device_put((even.x, even.y, even.sigma), rows))
    assert "3 devices" in repr(adopted)
    assert_same(fusion.log_density(params, adopted), fusion.log_density(params, even))
    slopes = jax.grad(fusion.log_likelihood, 1)
    assert_same(slopes(params, sharded).gathered().y, slopes(params, whole).y)

batch = bmx.Data.stack([whole.take(np.s_[50 * i : 51 * i + 20]) for i in range(5)])
spread, plain = bmx.fit_batch(fusion, batch, mesh=mesh), bmx.fit_batch(fusion, batch)
assert_same(spread.draws, plain.draws, 1e-7)
print("agreed")
