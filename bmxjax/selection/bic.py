"""Generalised linear models weighted by BIC, each with a normal posterior at its maximum."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.special import softmax

from bmxjax._runtime.chunking import map_chunks_on_host, over_batch
from bmxjax.inference.options import progress_bar
from bmxjax.kernels.resampling import resample
from bmxjax.models.data.validation import listing
from bmxjax.selection.conjugate.least_squares import fits_in_parts, scale_by_model
from bmxjax.selection.design.matrix import Design
from bmxjax.selection.enumeration.planning import MAX_COLUMNS, list_models
from bmxjax.selection.estimates import Sample, SelectionEstimates
from bmxjax.selection.families import Family, Observations
from bmxjax.selection.gibbs.chains import Settings
from bmxjax.selection.results.draws import Drawn
from bmxjax.selection.space import Models, Space, rounded_up, widened

_MAX_MODELS = 2**16
_BATCH = 128
_MAX_STEPS = 200


class _Maximum(NamedTuple):
    """The intercept is last. `is_separated` says that the likelihood still rises far away."""

    values: Float[Any, " width+1"]
    log_likelihood: Float[Any, ""]
    scale: Float[Any, "width+1 width+1"]
    is_separated: Bool[Any, ""]


def weigh_by_bic(
    design: Design,
    family: Family,
    rows: Observations,
    space: Space,
    settings: Settings,
    rng: np.random.Generator,
) -> SelectionEstimates:
    models = (
        None if design.p > MAX_COLUMNS else list_models(space, space.optional, np.inf, _MAX_MODELS)
    )
    if models is None:
        raise ValueError(
            f"Outside family='gaussian', slabs.BIC() takes at most {_MAX_MODELS:,} models of "
            f"{MAX_COLUMNS} columns. Use slabs.Normal(), or give the model prior a max_size."
        )
    root = np.transpose(np.linalg.qr((design.root * np.sqrt(rows.weights * rows.trials)).T, "r"))
    models = models[
        np.concatenate([f.log_weights == 0 for _, f in fits_in_parts(root, None, models)])
    ]
    if not len(models):
        raise ValueError("The terms that are always in have linearly dependent columns; drop one.")
    padded, rows = widened(models, rounded_up(models.shape[1])), jax.device_put(rows)

    def maximize_chunk(chunk: np.ndarray, count: int) -> _Maximum:
        compute = partial(_maxima, family, design.device_root, rows, chunk, count)
        maxima = settings.checkpoint_store.load_or_compute(
            chunk[:count], compute, _Maximum._make(range(4))
        )
        _require_finite(_Maximum(*(part[:count] for part in maxima)), chunk[:count], space)
        bar.update(count)
        return maxima

    with progress_bar("models", settings.progress) as bar:
        bar.total = len(models)
        values, log_likelihoods, scales, _ = map_chunks_on_host(maximize_chunk, padded, _BATCH)

    penalties = np.sum(models >= 0, axis=1) * np.log(design.weight) / 2
    weights = softmax(log_likelihoods - penalties + space.log_prior(models))
    order, inclusion = np.argsort(-weights, kind="stable"), weights @ space.terms.included(models)
    drawn = resample(weights, settings.normals, 0.5)[rng.permutation(settings.normals)]
    normals = np.asarray(rng.standard_normal(values[drawn].shape))
    values = values[drawn] + scale_by_model(scales, drawn, normals)
    sample = Sample(
        padded[drawn], values[:, :-1] * (padded[drawn] >= 0), values[:, -1], np.ones(len(drawn))
    )
    return SelectionEstimates(
        "enumerate",
        np.where(space.always, 1, np.minimum(inclusion, 1)),
        0 * inclusion,
        np.bincount(space.count(models), weights, space.largest + 1),
        lambda count: (models[order[:count]], weights[order[:count]]),
        Drawn(sample, design.p),
        [],
    )


def _require_finite(maxima: _Maximum, models: Models, space: Space) -> None:
    for model in models[maxima.is_separated][:1]:
        names = listing(space.terms.columns[column] for column in model[model >= 0])
        raise ValueError(
            f"The likelihood of the model with columns {names} has no maximum, as when they "
            "separate the outcomes, so BIC gives it no posterior. Use slabs.Normal()."
        )


@partial(jax.jit, static_argnums=0)
def _maxima(family: Family, root: Array, rows: Observations, models: Array, count: int) -> _Maximum:
    return over_batch(partial(_maximise, family, root, rows), models, count)


def _maximise(family: Family, root: Array, rows: Observations, model: Array) -> _Maximum:
    """Newton's method, with a step halved until it gains."""
    matrix = jnp.vstack([jnp.where(model[:, None] >= 0, root[model], 0), jnp.ones(root.shape[1])])
    padding, dot = jnp.diag(jnp.append(model < 0, False)), partial(jnp.dot, precision="highest")
    rounding = 64 * jnp.finfo(root.dtype).eps

    def attempt(state: Any) -> Any:
        values, best, _, step, _, count = state
        value, slope, curvature = family.derivatives(rows, dot(values + step, matrix), 0.0)
        factor = jnp.linalg.cholesky(dot(matrix * curvature[None], matrix.T) + padding)
        gradient = dot(matrix, slope)
        following = jax.scipy.linalg.cho_solve((factor, True), gradient)
        better = value >= best - rounding * jnp.abs(best)
        accepted = values + step, value, factor, following, dot(gradient, following), count + 1
        halved = *state[:3], step / 2, state[4], count + 1
        return jax.tree.map(partial(jnp.where, better), accepted, halved)

    zero, infinity = jnp.zeros(len(matrix)), jnp.array(jnp.inf, root.dtype)
    start = zero, -infinity, jnp.eye(len(matrix)), zero, infinity, 0
    values, value, factor, step, gain, _ = jax.lax.while_loop(
        lambda state: (state[4] > rounding**0.75) & (state[5] < _MAX_STEPS), attempt, start
    )
    # Toward a bound at infinity, the gains vanish while the steps do not.
    is_separated = ~((jnp.abs(dot(step, matrix)).max() < 0.1) & (gain < 0.01))
    scale = jax.scipy.linalg.solve_triangular(factor.T, jnp.eye(len(matrix)))
    return _Maximum(values, value, scale, is_separated)
