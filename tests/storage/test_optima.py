"""A loaded optimum is the one that was saved."""

import jax.numpy as jnp

import bmxjax as bmx


def test_an_optimum(again):
    params = {"z": jnp.float64(0.1), "f.b": jnp.array([[1.5, -2.0]], jnp.float32)}
    original = bmx.Optimum(params, jnp.float64(-jnp.inf), jnp.array(False))
    assert repr(again(original)) == repr(original)
