"""Predictions from the posteriors of a batch, a chunk of data sets in each compiled call."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from bmxjax._compiler.platform import on_cpu
from bmxjax._runtime.chunking import chunk_size, map_chunks_on_host, over_batch, row_count
from bmxjax.kernels.scores import Outcome
from bmxjax.likelihoods.base import Kind, collect_columns
from bmxjax.models.data.dataset import as_sigma
from bmxjax.models.data.inputs import Inputs, select_columns
from bmxjax.models.prediction import Prediction, predict
from bmxjax.models.predictive_distribution import PredictiveDistribution
from bmxjax.results.posterior import Posterior
from bmxjax.results.submodel import SubmodelPosterior

_IN_TURN = 64


def predict_each(
    names: tuple[str, ...], posteriors: Sequence[Posterior], x: Inputs, kind: Kind, sigma: Any
) -> Prediction:
    """Return a prediction whose arrays have the posteriors along a first axis."""
    batch = _Batch(names, posteriors, x, kind, sigma)
    mean, sd, weights, conflict = batch.map(_moments, np.zeros(len(posteriors)))
    return Prediction(mean, sd, OrderedDict(zip(names, weights)), kind, batch, conflict)


class _Batch:
    """Each submodel's predictive and probability for each data set, made as they are needed."""

    def __init__(
        self,
        names: tuple[str, ...],
        posteriors: Sequence[Posterior],
        x: Inputs,
        kind: Kind,
        sigma: Any,
    ) -> None:
        self.names, self.x, self.kind = names, x, kind
        self.fits = [{} if post.failed else post.weighted_components for post in posteriors]
        # A model that a data set rules out borrows another's draws, with probability 0.
        self.spares = {
            key: pair[0] for dataset_fits in self.fits[::-1] for key, pair in dataset_fits.items()
        }
        self.templates = [self._predictive(spare) for spare in self.spares.values()]
        self.selected = select_columns(x, collect_columns(t.likelihood for t in self.templates))
        shape = (row_count(x), *self.templates[0].likelihood.shape)
        self.sigma = None if sigma is None else as_sigma(sigma, shape)

    def quantiles(self, levels: tuple[float, ...]) -> Float[np.ndarray, "sets levels n *shape"]:
        return self.map(_quantiles, np.tile(levels, (len(self.fits), 1))).swapaxes(1, 2)

    def outcomes(self, y: Float[Any, "sets n *shape"]) -> Outcome:
        return self.map(_outcomes, y)

    def map(self, function: Callable[[Prediction, Any], PyTree], arguments: np.ndarray) -> PyTree:
        width = sum(template.width(self.kind) for template in self.templates) * row_count(self.x)
        sets = len(self.fits)
        size = min(sets, _IN_TURN if on_cpu() else max(1, chunk_size(width) // 16))
        shared = [dataclasses.replace(t, draws={}, directions=None) for t in self.templates]

        def map_chunk(indices: np.ndarray, count: int) -> PyTree:
            rows = [(*self._of_set(index), arguments[index]) for index in indices[:count]]
            chunk = jax.tree.map(lambda *values: np.stack(values), *(rows * size)[:size])
            return _over_sets(
                function, self.names, self.kind, shared, self.selected, self.sigma, chunk, count
            )

        results = jax.tree.map(np.array, map_chunks_on_host(map_chunk, np.arange(sets), size))
        for values in jax.tree.leaves(results):
            values[[not dataset_fits for dataset_fits in self.fits]] = np.nan
        return results

    def _of_set(self, index: int) -> tuple[list[tuple[Any, Any]], np.ndarray]:
        pairs = [self.fits[index].get(key, (spare, 0.0)) for key, spare in self.spares.items()]
        predictives = [self._predictive(component) for component, _ in pairs]
        chances = np.array([weight if self.fits[index] else 1 / len(pairs) for _, weight in pairs])
        return [(predictive.draws, predictive.directions) for predictive in predictives], chances

    def _predictive(self, component: SubmodelPosterior) -> PredictiveDistribution:
        return dataclasses.replace(component, weighted=None).predictive(self.x)


def _moments(prediction: Prediction, _: Any) -> PyTree:
    return prediction.mean, prediction.sd, list(prediction.weights.values()), prediction.conflict


def _quantiles(prediction: Prediction, levels: Any) -> PyTree:
    return prediction._distribution.quantiles(tuple(levels))


def _outcomes(prediction: Prediction, y: Any) -> Outcome:
    return prediction._distribution.outcomes(y)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _over_sets(
    function: Callable[[Prediction, Any], PyTree],
    names: tuple[str, ...],
    kind: Kind,
    templates: list[PredictiveDistribution],
    x: Inputs,
    sigma: Any,
    chunk: PyTree,
    count: int,
) -> PyTree:
    def of_set(own: PyTree) -> PyTree:
        arrays, chances, argument = own
        predictives = [
            dataclasses.replace(template, draws=draws, directions=directions)
            for template, (draws, directions) in zip(templates, arrays)
        ]
        return function(predict(names, predictives, chances, x, kind, sigma), argument)

    return over_batch(of_set, chunk, count)
