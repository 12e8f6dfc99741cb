"""A likelihood on a whole data set, whether or not the observations are independent."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bmxjax._runtime.chunking import chunk_size
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.correlated import Joint, is_correlated
from bmxjax.likelihoods.imported import WholeLikelihood
from bmxjax.models.data.dataset import Data
from bmxjax.models.priors.prior import Params


def total(likelihood: Likelihood, params: Params, data: Data) -> Callable[[Params], Array]:
    """Return the log likelihood, as a function of parameters shaped like `params`."""
    if is_correlated(likelihood, data):
        return Joint.of(likelihood, data)
    return likelihood.total(params, data)


@jax.jit
def each(likelihoods: list[Likelihood], params: Params, data: Data) -> Float[Array, " submodels"]:
    return jnp.stack([total(likelihood, params, data)(params) for likelihood in likelihoods])


def pointwise(likelihood: Likelihood, params: Params, data: Data) -> Float[Array, " n"]:
    """Return the log likelihood of each observation, given the others."""
    if isinstance(likelihood, WholeLikelihood):
        return likelihood.pointwise(params)
    if is_correlated(likelihood, data):
        return Joint.of(likelihood, data).conditionals(params)
    term, size = partial(likelihood.term, data, params), chunk_size(likelihood.row_width)
    return data.row_layout.strip(data.row_layout.map(term, likelihood.rows(data), size))
