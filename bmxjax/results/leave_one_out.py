"""Leave-one-out densities, by Pareto-smoothed importance sampling (Vehtari et al. 2017)."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.special import logsumexp, softmax

from bmxjax._compiler.platform import on_cpu
from bmxjax._runtime.chunking import map_chunks_on_host, over_batch
from bmxjax.likelihoods import totals
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.black_box import outputs
from bmxjax.likelihoods.correlated import is_correlated
from bmxjax.likelihoods.imported import WholeLikelihood
from bmxjax.models.data.dataset import Data
from bmxjax.models.priors.prior import Params
from bmxjax.results.pareto import smoothed_tail, tail_length
from bmxjax.results.submodel import SubmodelPosterior

_ELEMENT_CHUNK_SIZE = 2**23
_DRAW_CHUNK_SIZE, _ROWS_IN_CACHE = 256, 64
# A model's Pareto k counts where it has this probability, given the other observations.
_MIN_SHARE = 0.01
_MIN_DRAWS = 100


class LeftOut(NamedTuple):
    """For each observation: its log density given the others, the same given all, and Pareto k."""

    log_density: Float[np.ndarray, " n"]
    log_density_in_sample: Float[np.ndarray, " n"]
    pareto_k: Float[np.ndarray, " n"]


def leave_one_out(
    components: Sequence[SubmodelPosterior],
    log_weights: Float[np.ndarray, " components"],
    data: Data,
) -> LeftOut:
    """Return the densities under an average, whose probabilities change with each row left out."""
    data = data.gathered()
    pairs = [
        (c, w) for c, w in zip(components, log_weights - logsumexp(log_weights)) if w > -np.inf
    ]
    left_out, in_sample, pareto_k = np.stack([_of_component(c, data) for c, _ in pairs], axis=1)
    log_weights = np.array([weight for _, weight in pairs])[:, None]
    shares = softmax(log_weights - left_out, axis=0)
    return LeftOut(
        -logsumexp(log_weights - left_out, axis=0),
        logsumexp(log_weights + in_sample, axis=0),
        np.where(shares >= np.minimum(_MIN_SHARE, shares.max(axis=0)), pareto_k, -np.inf).max(0),
    )


def log_likelihoods(component: SubmodelPosterior, data: Data) -> Float[np.ndarray, "chain draw n"]:
    """Return the log likelihood of each observation, given the others, under each draw."""
    values = np.concatenate([*_log_likelihoods(component, data.gathered())]).T
    count = math.prod(component.shape)
    return np.broadcast_to(values, (count, len(data))).reshape(*component.shape, len(data))


@np.errstate(all="ignore")
def reweighted(values: Float[np.ndarray, "rows draws"]) -> Float[np.ndarray, "3 rows"]:
    """Return the parts of a `LeftOut`, from each row's log likelihood under every draw."""
    draws, tail = values.shape[1], tail_length(values.shape[1])
    if not tail:  # With no parameters there is nothing to reweight.
        return np.stack([values[:, 0], values[:, 0], np.zeros(len(values))])
    values = np.partition(values, tail, axis=1)
    log_ratios = np.sort(-values[:, : tail + 1], axis=1)
    smoothed, pareto_k = smoothed_tail(log_ratios)
    # Outside the tail, a weight times its likelihood is 1.
    weighted = np.logaddexp(math.log(draws - tail), _log_sum(smoothed - log_ratios[:, 1:]))
    left_out = weighted - np.logaddexp(_log_sum(-values[:, tail:]), _log_sum(smoothed))
    left_out = np.where(log_ratios[:, -1] == np.inf, -np.inf, left_out)
    pareto_k = np.where(np.isnan(left_out), np.inf, pareto_k)
    return np.stack([left_out, _log_sum(values) - math.log(draws), pareto_k])


def _log_sum(values: Float[np.ndarray, "rows draws"]) -> Float[np.ndarray, " rows"]:
    """SciPy's logsumexp makes several more passes over its input."""
    maxima = np.nan_to_num(values.max(axis=1), posinf=0, neginf=0)
    return maxima + np.log(np.exp(values - maxima[:, None]).sum(axis=1))


def _of_component(component: SubmodelPosterior, data: Data) -> Float[np.ndarray, "3 n"]:
    if component.likelihood.parameters and (count := math.prod(component.shape)) < _MIN_DRAWS:
        raise ValueError(f"Leave-one-out needs at least {_MIN_DRAWS} draws; a fit has {count}.")
    results = [
        reweighted(block[start : start + _ROWS_IN_CACHE])
        for block in _log_likelihoods(component, data)
        for start in range(0, len(block), _ROWS_IN_CACHE)
    ]
    return np.concatenate(results, axis=1)


def _log_likelihoods(
    component: SubmodelPosterior, data: Data
) -> Iterator[Float[np.ndarray, "rows draws"]]:
    """Yield the pointwise log likelihoods of every draw, for a block of rows at a time."""
    likelihood = component.likelihood
    read = likelihood.parameters
    draws = {name: values for name, values in component.flat_draws.items() if name in read}
    count = math.prod(component.shape) if draws else 1
    results = outputs(likelihood.host_functions, draws, data.x, count)
    data = data.select_columns(likelihood.columns)
    whole = is_correlated(likelihood, data) or isinstance(likelihood, WholeLikelihood)
    size = len(data) if whole else max(1, _ELEMENT_CHUNK_SIZE // count)
    for start in range(0, len(data), size):
        rows = slice(start, start + size)
        chunk_draws = draws | {label: values[:, rows] for label, values in results.items()}
        part = data if size >= len(data) else data.take(rows)
        yield _in_blocks(likelihood.anonymous(), chunk_draws, count, part).T.copy()


def _in_blocks(
    likelihood: Likelihood, draws: Params, count: int, data: Data
) -> Float[np.ndarray, "count n"]:
    """A CPU skips a block's padding, so there one compiled size serves any number of draws."""
    size = max(1, min(_DRAW_CHUNK_SIZE, _ELEMENT_CHUNK_SIZE // len(data))) if on_cpu() else count
    compute = partial(_pointwise, likelihood, data)
    return map_chunks_on_host(compute, (draws, np.arange(count)), size).astype(float)


@jax.jit
def _pointwise(likelihood: Likelihood, data: Data, block: tuple[Params, Array], used: int) -> Array:
    return over_batch(lambda draw: totals.pointwise(likelihood, draw[0], data), block, used)
