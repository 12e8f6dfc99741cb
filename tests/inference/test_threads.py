"""Work on other threads follows the caller's JAX settings, and stops when the caller does."""

import threading
from concurrent.futures import CancelledError

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.stats import multivariate_normal

import bmxjax as bmx
from bmxjax._runtime.threads import Pool, Threads, map_batches


def test_tasks_have_the_settings_of_the_caller():
    def settings():
        return jnp.zeros(1).dtype, jax.default_device.value, jax.default_matmul_precision.value

    device = jax.devices()[-1]
    with Pool(1) as pool:
        precise = jax.default_matmul_precision("highest")
        with jax.enable_x64(False), jax.default_device(device), precise:
            assert pool.submit(settings).result() == (np.float32, device, "highest")
        assert pool.submit(settings).result() == settings()


def test_an_average_has_the_precision_of_its_with_block(fit):
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    covariances = [np.eye(20) + sd**2 * np.outer(x, x) for sd in (1.0, 3.0)]
    expected = np.log(np.mean([multivariate_normal(cov=each).pdf(y) for each in covariances]))
    before = jax.enable_x64.value
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            models = {
                name: bmx.Model(lambda x, p: p["b"] * x, prior={"b": dist.Normal(0.0, sd)})
                for name, sd in [("narrow", 1.0), ("wide", 3.0)]
            }
            found = fit(bmx.Average(models), bmx.Data(x, y, 1.0)).log_evidence
    finally:
        jax.config.update("jax_enable_x64", before)
    assert found == pytest.approx(expected, abs=1e-10)


def test_an_abandoned_search_stops_at_its_next_batch():
    started, left = threading.Event(), threading.Event()

    def search():
        started.set()
        left.wait(10)
        with Pool(1) as inner:
            return inner.submit(map_batches, False, len, np.zeros(4), 2).result()

    with Threads(1) as pool:
        searching = pool.submit(search)
        started.wait(10)
    left.set()
    assert isinstance(searching.exception(10), CancelledError)
