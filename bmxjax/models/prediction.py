"""Predictions at new inputs, streamed over points and draws."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Protocol, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from bmxjax._runtime.chunking import chunk_size, map_in_chunks, row_count
from bmxjax._runtime.pytree import HostOnly
from bmxjax.kernels.gaussian import root
from bmxjax.kernels.quantiles import normal_mixture_quantile
from bmxjax.kernels.scores import Outcome, normal_mixture_scores, point_mass_scores
from bmxjax.likelihoods.base import Kind, collect_columns
from bmxjax.models.data.dataset import Row, as_sigma
from bmxjax.models.data.inputs import Inputs, select_columns
from bmxjax.models.data.schema import PredictionSchema
from bmxjax.models.data.tables import read_array
from bmxjax.models.data.validation import (
    Numbers,
    is_traced,
    not_finite,
    refuse,
    require_choice,
)
from bmxjax.models.predictive_distribution import PredictiveDistribution
from bmxjax.models.scores import Scores


class Distribution(Protocol):
    """A pytree that knows more of a prediction than its moments."""

    def quantiles(self, levels: tuple[float, ...]) -> Float[Numbers, "n levels *shape"]: ...

    def outcomes(self, y: Float[Numbers, " n *shape"]) -> Outcome: ...


class Prediction(eqx.Module):
    """The predictive distribution at each of n new inputs.

    Attributes:
        mean: Shape (n,), or (n, d) for vector observations.
        sd: The same shape.
        weights: For each model, its mean weight at each input.
        conflict: For a Fusion, the root of the models' reduced chi-squared about their fused mean.
            It is near 1 where they agree as well as their variances say. Where it is far above,
            the band is too narrow by about that factor. None for other combinations.
    """

    mean: Float[Numbers, " n *shape"]
    sd: Float[Numbers, " n *shape"]
    weights: OrderedDict[str, Float[Array, "n *#shape"]]
    kind: str = eqx.field(static=True)
    _distribution: Distribution
    conflict: Float[Numbers, " n *shape"] | None = None
    _schema: HostOnly[PredictionSchema] = eqx.field(default_factory=HostOnly)

    def interval(self, level: float = 0.95) -> tuple[Numbers, Numbers]:
        """Return the lower and upper quantiles that enclose `level` of the distribution."""
        bounds = self._distribution.quantiles(tail_probabilities(level))
        bounds = np.array(bounds) if isinstance(self.mean, np.ndarray) else bounds
        return bounds[:, 0], bounds[:, 1]

    def score(self, y: Any, level: float = 0.95) -> Scores:
        """Score held-out values: measurements if the kind is "observed", or else the truth."""
        if (schema := self._schema.value) is not None:
            schema.require_like_y(y, "y")
        tails, y = tail_probabilities(level), read_array(y, "y")
        if y.shape != self.mean.shape:
            raise ValueError(f"y has shape {y.shape}, but the prediction has {self.mean.shape}.")
        refuse(not_finite, y, "y", "it must be finite. Drop such rows before predicting")
        y = np.asarray(y, self.mean.dtype)
        return Scores.of(y - np.asarray(self.mean), self._distribution.outcomes(y), tails)

    def __repr__(self) -> str:
        return (
            f"Prediction(kind={self.kind!r}, shape={self.mean.shape}, models={list(self.weights)})"
        )


def tail_probabilities(level: float) -> tuple[float, float]:
    """Return the probabilities at the ends of a central interval."""
    if np.ndim(level) or not (is_traced(level) or 0 < level < 1):
        raise ValueError(f"level is {level}; it must be one number between 0 and 1, such as 0.95.")
    return (1 - level) / 2, (1 + level) / 2


class _Request(eqx.Module):
    predictives: Sequence[PredictiveDistribution]
    probabilities: Float[Numbers, "*n predictives"]
    x: Inputs
    sigma: Array
    kind: Kind = eqx.field(static=True)

    def quantiles(self, levels: tuple[float, ...]) -> Float[Array, "n levels *shape"]:
        return _quantiles(self, levels)

    def outcomes(self, y: Float[Numbers, " n *shape"]) -> Outcome:
        return _outcomes(self, y)

    def over_points(
        self, at: Callable[[list[PredictiveDistribution], Row], PyTree], y: Any = None
    ) -> PyTree:
        """Map a function of one row and its predictives, which have masses that sum to 1."""
        n, width = (
            row_count(self.x),
            sum(predictive.width(self.kind) for predictive in self.predictives),
        )
        sigma = self.sigma if self.sigma.ndim else jnp.broadcast_to(self.sigma, (n,))
        varying = self.probabilities if self.probabilities.ndim == 2 else None

        def of_point(point: tuple[Row, Any]) -> PyTree:
            row, chances = point[0], self.probabilities if varying is None else point[1]
            pairs = zip(self.predictives, chances)
            return at(
                [part for predictive, p in pairs for part in predictive.split(row, self.kind, p)],
                row,
            )

        points = Row(self.x, y, sigma, jnp.arange(n)), varying
        return map_in_chunks(of_point, points, chunk_size(width))


def predict(
    names: Sequence[str],
    predictives: Sequence[PredictiveDistribution],
    probabilities: Float[Numbers, "*n predictives"],
    x: Inputs,
    kind: Kind,
    sigma: Any,
    schema: PredictionSchema | None = None,
    on_host: bool = False,
) -> Prediction:
    """Return the prediction of a mixture of predictives, with a weight for each of `names`."""
    require_choice("kind", kind, get_args(Kind))
    if sigma is not None and kind != "observed":
        raise ValueError(
            f"sigma does not enter kind={kind!r}; use kind='observed' or leave it out."
        )
    x = select_columns(x, collect_columns(predictive.likelihood for predictive in predictives))
    shape = (row_count(x), *predictives[0].likelihood.shape)
    request = _Request(
        predictives, probabilities, x, as_sigma(0.0 if sigma is None else sigma, shape), kind
    )
    result = _moments(request, tuple(names))
    mean, sd, weights, conflict = (
        jax.tree.map(np.array, result) if on_host and not is_traced(result[0]) else result
    )
    request = dataclasses.replace(request, predictives=[f.without_tails() for f in predictives])
    named_weights = OrderedDict(zip(names, weights))
    return Prediction(mean, sd, named_weights, kind, request, conflict, HostOnly(schema))


@partial(jax.jit, static_argnums=1)
def _moments(request: _Request, names: tuple[str, ...]) -> tuple[Array, Array, list[Array], Any]:
    def at(parts: list[PredictiveDistribution], row: Row) -> tuple[Array, Array, list[Array], Any]:
        moments = [part.moments(row.x, row.sigma, request.kind) for part in parts]

        def average(values: list[Array]) -> Array:
            return reduce(jnp.add, (part.total(value) for part, value in zip(parts, values)))

        mean = average([moment.mean for moment in moments])
        # Where no model has weight the mean is NaN, yet the variance is plainly infinite.
        variance = average(
            [m.variance + jnp.where(m.variance == jnp.inf, 0, m.mean - mean) ** 2 for m in moments]
        )
        weights = {
            name: part.total(weight)
            for part, moment in zip(parts, moments)
            for name, weight in moment.weights.items()
        }
        squares = moments[0].residuals if len(parts) == 1 else None
        return (
            mean,
            root(variance),
            [weights.get(name, jnp.zeros((), mean.dtype)) for name in names],
            None if squares is None else root(average([squares])),
        )

    return request.over_points(at)


@jax.jit
def _quantiles(request: _Request, levels: tuple[float, ...]) -> Float[Array, "n levels *shape"]:
    def at(parts: list[PredictiveDistribution], row: Row) -> Array:
        means, sds, masses = _components(parts, row, request.kind)
        quantile = jnp.vectorize(normal_mixture_quantile, signature="(),(c),(c),(c)->()")
        probabilities = jnp.array(levels, means.dtype).reshape(-1, *[1] * (means.ndim - 1))
        with jax.numpy_rank_promotion("allow"):
            return quantile(probabilities, means, sds, masses)

    return request.over_points(at)


@jax.jit
def _outcomes(request: _Request, y: Float[Array, " n *shape"]) -> Outcome:
    def at(parts: list[PredictiveDistribution], row: Row) -> Outcome:
        simulated = [part for part in parts if part.simulates(request.kind)]
        means, sds, masses = _components(parts, row, request.kind)
        with jax.numpy_rank_promotion("allow"):
            if len(simulated) == len(parts):
                scores = jnp.vectorize(point_mass_scores, signature="(),(c),(c)->(),(),(),()")
                outcome = Outcome(*scores(row.y, means, masses))
            else:
                signature = "(),(c),(c),(c)->(),(),(),()"
                scores = jnp.vectorize(normal_mixture_scores, signature=signature)
                outcome = Outcome(*scores(row.y, means, sds, masses))
        if not simulated:
            return outcome
        # Simulated values have no density, but their distributions do: one for all of a vector.
        terms = jnp.concatenate([part.log_densities(row) for part in simulated])
        total = jax.nn.logsumexp(terms) / row.y.size
        rest = jnp.where(jnp.isnan(outcome.log_density), -jnp.inf, outcome.log_density)
        return outcome._replace(log_density=jnp.logaddexp(total, rest))

    return request.over_points(at, y)


def _components(parts: list[PredictiveDistribution], row: Row, kind: Kind) -> list[Array]:
    """Return the means, sds and masses of every normal, along a last axis."""
    each = [part.components(row.x, row.sigma, kind) for part in parts]
    return [jnp.moveaxis(jnp.concatenate(arrays), 0, -1) for arrays in zip(*each)]
