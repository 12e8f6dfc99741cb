"""The mixture over models: of whole data sets in an average, of one observation in a mixture."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bmxjax.kernels.fusion import PerModel


def average_log_density(log_densities: PerModel, probabilities: PerModel) -> Float[Array, ""]:
    """Return log of the sum of probabilities * exp(log_densities).

    Log densities of the whole data set give Bayesian model averaging, and those of one observation
    a mixture of densities. A model with probability 0 or log density -inf drops out, and if all
    do the result is -inf with a zero gradient.
    """
    terms, shift = _shifted_terms(log_densities, probabilities)
    total = reduce(jnp.add, terms)
    return jnp.where(total == 0, -jnp.inf, shift + jnp.log(jnp.where(total == 0, 1.0, total)))


def model_probabilities(
    log_densities: PerModel, probabilities: PerModel
) -> Float[Array, " models"]:
    """Return probabilities * exp(log_densities), normalised; all 0 if every model drops out."""
    terms = jnp.stack(_shifted_terms(log_densities, probabilities)[0])
    total = terms.sum()
    return terms / jnp.where(total == 0, 1.0, total)


def _shifted_terms(log_densities: PerModel, probabilities: PerModel) -> tuple[list[Array], Array]:
    pairs: list[tuple[Any, Any]] = list(zip(log_densities, probabilities, strict=True))
    shift = reduce(jnp.maximum, (jnp.where(p > 0, value, -jnp.inf) for value, p in pairs))
    shift = jax.lax.stop_gradient(jnp.where(shift == -jnp.inf, 0.0, shift))
    # A model of probability 0 can lie far above the shift; keep its exponential finite.
    limit = 0.5 * jnp.log(jnp.finfo(shift.dtype).max)
    exponents = [jnp.where((p > 0) | (v - shift < limit), v - shift, -jnp.inf) for v, p in pairs]
    return [p * jnp.exp(exponent) for exponent, (_, p) in zip(exponents, pairs)], shift
