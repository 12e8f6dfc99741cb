"""A repeated call, with new data and new functions, compiles nothing and leaves nothing behind."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import bmxjax as bmx
from bmxjax.selection.gibbs.slab_density import SlabDensity

X = np.random.default_rng(0).normal(size=(30, 3))


def fusion(declare, scale):
    return bmx.Fusion({"m": declare(lambda x, p: p["a"] * x * scale)}, {"a": dist.Normal()})


CALLS = {
    "fit": lambda data, s: bmx.fit(fusion(bmx.Model, s), data).predict([1.0]),
    "black box": lambda data, s: bmx.fit(fusion(bmx.Model.from_numpy, np.asarray(s)), data),
    "batch": lambda data, s: bmx.fit_batch(fusion(bmx.Model, s), bmx.Data.stack([data] * 2)),
    "select": lambda data, s: bmx.select(X, data.y, slab=bmx.slabs.GPrior(float(s))).summary(),
    "slab": lambda data, s: SlabDensity.of(dist.Laplace(0, float(s)), np.ones(3)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.slow
def test_nothing_accumulates(call, compilations):
    def run(value):
        data, scale = bmx.Data(X[:, 0], X[:, 1] + value * X[:, 0] ** 2, 1.0), jnp.array(value)
        call(data, scale)
        return weakref.ref(data), weakref.ref(scale)

    run(1.0)
    gc.collect()
    arrays = len(jax.live_arrays())
    with compilations() as compiled:
        references = [*run(1.1), *run(1.2)]
    gc.collect()
    assert not compiled
    assert all(reference() is None for reference in references)
    assert len(jax.live_arrays()) <= arrays


@pytest.mark.parametrize("link", [lambda value: value, jnp.exp], ids=["exact", "sampled"])
def test_names_are_no_part_of_compiled_code(link, compilations):
    def compute_evidence(name, slope, offset):
        prior = {slope: dist.Normal(), offset: dist.Normal(0, 2)}
        model = bmx.Model(lambda x, p: link(p[slope] * x) + p[offset], prior=prior)
        posterior = bmx.fit(bmx.Average({name: model}), bmx.Data(X[:, 0], X[:, 1] + 5, 1.0))
        assert (
            posterior.draws[f"{name}.{offset}"].mean()
            > 3
            > posterior.draws[f"{name}.{slope}"].mean()
        )
        return posterior.log_evidence

    first = compute_evidence("first", "a", "b")
    with compilations() as compiled:
        assert compute_evidence("second", "slope", "offset") == pytest.approx(first, abs=0.03)
    assert not compiled
