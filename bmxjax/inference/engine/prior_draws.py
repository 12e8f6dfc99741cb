"""Independent draws from a prior."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float

from bmxjax._runtime.checkpoints.store import CheckpointStore
from bmxjax.likelihoods.row_validation import UNOPTIMISED
from bmxjax.models.priors.prior import Params, Prior, list_aliases

# One compiled size serves every use on the host.
_CHUNK_SIZE = 64


def draw_parameters(prior: Prior, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """Return draws of each parameter along a first axis."""
    if not prior.names:
        return {}
    draws = jax.device_get(sample_prior(prior.anonymous(), draw_key(rng), count)[0])
    return {name: draws[alias] for name, alias in list_aliases(prior.names).items()}


def draw_trial_parameters(prior: Prior) -> list[Params]:
    """Return draws on which to check a model: the same for every seed, so that errors are too."""
    draws = draw_parameters(prior, np.random.default_rng(0), _CHUNK_SIZE)
    for name, values in draws.items():
        if values.size and not np.isfinite(values).any():
            raise ValueError(
                f"The prior of {name!r} gives NaN or infinite draws. It must be proper, with "
                "finite, valid arguments, such as dist.Normal(0, 100)."
            )
    return [{name: values[index] for name, values in draws.items()} for index in range(_CHUNK_SIZE)]


def draw_positions(
    prior: Prior, rng: np.random.Generator, count: int, checkpoint_store: CheckpointStore
) -> Float[np.ndarray, "d count"]:
    """Return draws in unconstrained space.

    Another processor would round them differently, and then find no later result in the checkpoint.
    """
    keys = [draw_key(rng) for _ in range(0, count, _CHUNK_SIZE)]

    def compute() -> np.ndarray:
        return np.hstack([sample_prior(prior, key, _CHUNK_SIZE)[1] for key in keys], dtype=float)

    return checkpoint_store.load_or_compute(("prior", keys), compute)[:, :count]


def draw_key(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2**32, size=2, dtype=np.uint32)


def trace_prior(prior: Prior, key: Array, count: int) -> tuple[Params, Float[Array, "d count"]]:
    """Return draws of the parameters, and their positions."""
    draws = prior.sample(jax.random.wrap_key_data(key, impl="threefry2x32"), (count,))
    return draws, jax.vmap(prior.unconstrain, out_axes=1)(draws)


sample_prior = partial(jax.jit, static_argnums=2, compiler_options=UNOPTIMISED)(trace_prior)
