"""The record of an `Optimum`."""

from typing import Any

import jax.numpy as jnp

from bmxjax.inference.optimize import Optimum
from bmxjax.storage import keys
from bmxjax.storage.encoding import Record


def pack(optimum: Optimum) -> Record:
    return keys.OPTIMUM.pack(optimum)


def unpack(record: Record, model: Any) -> Optimum:
    params = {name: jnp.asarray(value) for name, value in record["params"].items()}
    return Optimum(params, jnp.asarray(record["log_density"]), jnp.asarray(record["converged"]))
