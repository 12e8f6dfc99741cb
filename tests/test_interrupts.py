"""Ctrl-C does not wait for compiled work that is under way on other threads."""

import os
import signal
import threading

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import bmxjax as bmx
from bmxjax.inference.engine import executor
from bmxjax.selection.enumeration import block_sums
from bmxjax.selection.gibbs import collapsed

X = np.random.default_rng(0).normal(size=(40, 4))
MODEL = bmx.Model(lambda x, p: jnp.exp(p["k"] * x))
FUSION, BATCH = bmx.Fusion({"m": MODEL}, {"k": dist.Normal()}), [bmx.Data(*X.T[:2], 1.0)] * 4
CALLS = {
    "gibbs": (collapsed, "_stays", lambda: bmx.select(X[:, 1:], X[:, 0], method="gibbs")),
    "enumeration": (block_sums, "totals_of", lambda: bmx.select(X[:, 1:], X[:, 0])),
    "batch": (
        executor,
        "_map_chunk",
        lambda: bmx.fit_batch(FUSION, bmx.Data.stack(BATCH), chunk_size=1),
    ),
}


@pytest.mark.parametrize(("module", "name", "call"), CALLS.values(), ids=CALLS)
def test_sigint_returns_while_a_worker_is_busy(module, name, call, monkeypatch):
    first, released, finished = threading.Lock(), threading.Event(), threading.Event()

    def busy(*_):
        if threading.current_thread() is threading.main_thread():
            return  # A batch compiles here first.
        # The pause lets the main thread finish handing out the work.
        if first.acquire(blocking=False) and not released.wait(0.2):
            os.kill(os.getpid(), signal.SIGINT)
        released.wait(10)
        finished.set()

    monkeypatch.setattr(module, name, busy)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
        assert not finished.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, previous)
