"""Draw y from one likelihood, for many values of its parameters."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bmxjax._runtime.chunking import map_chunks_on_host
from bmxjax.kernels.gaussian import is_degenerate
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.black_box import outputs
from bmxjax.likelihoods.correlated import Joint, is_correlated, require_joint
from bmxjax.likelihoods.densities import DensityMixture, DistributionLikelihood, leave_simplex
from bmxjax.models.data.dataset import Data, Row
from bmxjax.models.data.matrices import ROUNDING
from bmxjax.models.input_validation import require_columns, require_valid
from bmxjax.models.priors.distributions import has_valid_arguments
from bmxjax.models.priors.prior import Params


def draw_responses(
    key: PRNGKeyArray, likelihood: Likelihood, draws: Params, design: Data, count: int, block: int
) -> Float[np.ndarray, "count n *shape"]:
    """Return y at the design's x and errors, for each draw. It is not finite where it has no law.

    The draws go `block` at a time, so that their `count` is no part of the compiled code.
    """
    require_columns(likelihood, design.x)
    require_joint(likelihood, design)
    draws = {name: draws[name] for name in likelihood.parameters}
    draws |= outputs(likelihood.host_functions, draws, design.x, count)
    require_valid(likelihood, {name: values[0] for name, values in draws.items()}, design.x)
    design = design.select_columns(likelihood.columns)

    def draw_chunk(chunk: tuple[np.ndarray, Params], _: int) -> Array:
        return _responses(key, chunk[0], likelihood, chunk[1], design)

    return np.array(map_chunks_on_host(draw_chunk, (np.arange(count), draws), block))


@jax.jit
def _responses(
    key: PRNGKeyArray,
    numbers: Int[Array, " block"],
    likelihood: Likelihood,
    draws: Params,
    design: Data,
) -> Float[Array, "block n *shape"]:
    draw = _correlated if is_correlated(likelihood, design) else _independent

    def of_draw(pair: tuple[Array, Params]) -> Array:
        return draw(jax.random.fold_in(key, pair[0]), pair[1], likelihood, design)

    return jax.lax.map(of_draw, (numbers, draws))


def _independent(
    key: PRNGKeyArray, params: Params, likelihood: Likelihood, design: Data
) -> Float[Array, " n *shape"]:
    def of_row(key: PRNGKeyArray, row: Row) -> Array:
        local = likelihood.local(params, row.number)
        return _observation(key, likelihood, local, design.complete(row))

    return jax.vmap(of_row)(jax.random.split(key, len(design)), likelihood.rows(design))


def _observation(
    key: PRNGKeyArray, likelihood: Likelihood, params: Params, row: Row
) -> Float[Array, "*shape"]:
    if isinstance(likelihood, DensityMixture):
        choosing, *keys = jax.random.split(key, 1 + len(likelihood.members))
        values = list(
            map(
                partial(_observation, params=params, row=row),
                keys,
                likelihood.members,
            )
        )
        weights = jnp.stack(likelihood.pieces(params, row.x, "observed"))
        chosen = jnp.stack(values)[jax.random.categorical(choosing, jnp.log(weights))]
        unsound = leave_simplex(likelihood.weights(params, row.x)) | jnp.isnan(weights).any()
        return jnp.where(unsound, jnp.nan, chosen)
    if isinstance(likelihood, DistributionLikelihood):
        valid = has_valid_arguments(likelihood.distribution(params, row.x))
        return jnp.where(valid, likelihood.sample(key, params, row.x, 1)[0], jnp.nan)
    mean, variance, *_ = likelihood.moments(params, row.x, row.sigma, "observed")
    return mean + jnp.sqrt(variance) * jax.random.normal(key, mean.shape, mean.dtype)


def _correlated(
    key: PRNGKeyArray, params: Params, likelihood: Likelihood, design: Data
) -> Float[Array, " n *shape"]:
    def of_row(row: Row) -> tuple[Array, Array]:
        local, row = likelihood.local(params, row.number), design.complete(row)
        return likelihood.moments(local, row.x, row.sigma, "observed")[:2]

    means, variances = map(jnp.ravel, jax.vmap(of_row)(likelihood.rows(design)))
    covariance = Joint.of(likelihood, design).covariance(params)
    sds = jnp.sqrt(jnp.diag(covariance))
    # A smooth kernel with no noise is singular, which Cholesky's method cannot take.
    values, vectors = jnp.linalg.eigh(covariance / sds[:, None] / sds[None, :])
    roots = jnp.sqrt(jnp.where(values < -ROUNDING * values[-1], jnp.nan, jnp.maximum(values, 0)))
    standard = roots * jax.random.normal(key, roots.shape, roots.dtype)
    noise = sds * jnp.dot(vectors, standard, precision="highest")
    return (means + jnp.where(is_degenerate(variances), variances, noise)).reshape(design.y.shape)
