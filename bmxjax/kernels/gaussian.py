"""The Gaussian term of one observation."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from bmxjax._compiler.rewrites import reciprocal


def gaussian_log_density(
    y: Float[ArrayLike, "*shape"],
    mean: Float[ArrayLike, "*shape"],
    variance: Float[ArrayLike, "*shape"],
) -> Float[Array, "*shape"]:
    """Return log N(y; mean, variance), element by element.

    A variance of 0 or infinity has no density: the result is -inf, with a zero gradient, whatever
    the mean. A negative variance gives NaN.
    """
    degenerate, variance, log_normaliser = _guarded(variance)
    residual = jnp.where(degenerate, 0.0, jnp.subtract(y, mean))
    return -0.5 * residual**2 * reciprocal(variance) + log_normaliser


def standardised_log_density(
    y: Float[ArrayLike, "*shape"],
    weights: Sequence[Float[ArrayLike, "*shape"]],
    means: Sequence[Float[ArrayLike, "*shape"]],
    variance: Float[ArrayLike, "*shape"],
) -> Float[Array, "*shape"]:
    """Return `gaussian_log_density` for a mean that is a weighted sum of finite means.

    This form takes a square root, but if the weights and the variance are fixed, all that has to
    be stored for an observation is y and each weight, divided by the sd.
    """
    scale, log_normaliser = standardiser(variance)
    residual = y * scale
    for weight, mean in zip(weights, means, strict=True):
        residual = residual - (weight * scale) * mean
    return -0.5 * residual**2 + log_normaliser


def standardiser(
    variance: Float[ArrayLike, "*shape"],
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """Return 1 / sd and the log of the normalising constant: 0 and -inf where degenerate."""
    degenerate, variance, log_normaliser = _guarded(variance)
    return jnp.where(degenerate, 0.0, jax.lax.rsqrt(variance)), log_normaliser


def _guarded(variance: Float[ArrayLike, "*shape"]) -> tuple[Array, Array, Array]:
    degenerate = is_degenerate(variance)
    variance = jnp.where(degenerate, 1.0, variance)  # Guard first, or the gradient is NaN.
    log_normaliser = jnp.where(degenerate, -jnp.inf, -0.5 * jnp.log(2 * math.pi * variance))
    return degenerate, variance, log_normaliser


def is_degenerate(variance: Float[ArrayLike, "*shape"]) -> Array:
    """Return where a variance is 0 or infinite."""
    return jnp.equal(variance, 0) | jnp.equal(variance, jnp.inf)


def root(variance: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the sd, with a derivative of 0 where it is 0 or infinite."""
    degenerate = is_degenerate(variance)
    sd = jnp.sqrt(jnp.where(degenerate, 1.0, variance))
    return jnp.where(degenerate, jax.lax.stop_gradient(variance), sd)
