"""Posterior moments and quantiles of parameters, weighted over the models that have them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import ndtri, softmax

from bmxjax._runtime.chunking import map_chunks_on_host, over_batch
from bmxjax.kernels.quantiles import normal_mixture_quantile
from bmxjax.results.submodel import SubmodelPosterior

# A model carries weight, and so must converge, above this probability.
MIN_WEIGHT = 1e-4
_SHOWN_LINES = 12
_MIXTURE_CHUNK_SIZE = 16


class Marginal(NamedTuple):
    """One parameter, given that it exists: the components that have it, and their weights."""

    name: str
    components: Sequence[SubmodelPosterior]
    weights: Float[np.ndarray, " components"]

    @classmethod
    def of(
        cls, name: str, components: Sequence[SubmodelPosterior], log_weights: np.ndarray
    ) -> Marginal | None:
        having = [index for index, component in enumerate(components) if name in component.draws]
        if len(having) <= 1:
            return cls(name, [components[having[0]]], np.ones(1)) if having else None
        return cls(name, [components[index] for index in having], softmax(log_weights[having]))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, sds, weights = self._mixture()
        mean = weights @ means
        return mean, np.sqrt(weights @ (sds**2 + (means - mean) ** 2))

    def quantiles(self, levels: Sequence[float]) -> Float[np.ndarray, "elements levels"]:
        means, sds, weights = self._mixture()
        if len(means) == 1:
            return means.T + sds.T * ndtri(levels)
        if sds.any():
            return mixture_quantiles(levels, means.T, sds.T, weights[None])
        if len(self.components) == 1:
            ranks = np.ceil(np.multiply(levels, len(means)) - 1e-9).astype(int) - 1
            return np.sort(means.T)[:, np.maximum(ranks, 0)]
        return np.quantile(means, levels, axis=0, weights=weights, method="inverted_cdf").T

    def diagnostics(self) -> dict[str, np.ndarray]:
        """Return the mean's error, and the worst diagnostics among models that carry weight."""
        each = np.array([c.diagnostics(self.name) for c in self.components]).reshape(
            len(self.weights), 4, -1
        )
        variance = self.weights**2 @ each[:, 0] ** 2
        if len(self.components) > 1:
            means = np.array(
                [c.marginal(self.name)[0].mean(axis=0).ravel() for c in self.components]
            )
            errors = np.array(
                [c.evidence().error if w else 0 for c, w in zip(self.components, self.weights)]
            )
            variance += (self.weights * errors) ** 2 @ (means - self.weights @ means) ** 2
        _, bulk, tail, r_hat = np.moveaxis(each[self.weights > MIN_WEIGHT], 1, 0)
        return {
            "mcse": np.sqrt(variance),
            "ess_bulk": bulk.min(axis=0),
            "ess_tail": tail.min(axis=0),
            "r_hat": r_hat.max(axis=0),
        }

    def _mixture(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        parts = [component.marginal(self.name) for component in self.components]
        means, sds = (
            np.concatenate([a.reshape(len(a), -1) for a in arrays]) for arrays in zip(*parts)
        )
        weights = [np.full(len(m), w / len(m)) for (m, _), w in zip(parts, self.weights)]
        return means, sds, np.concatenate(weights)


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """Return "a" for a scalar, and "b[0]", "b[1]", ... for an array."""
    return [
        f"{name}[{', '.join(map(str, index))}]" if shape else name for index in np.ndindex(shape)
    ]


def shortened(lines: list[str]) -> list[str]:
    """Return the first of a repr's lines, and say how many more there are."""
    rest = len(lines) - _SHOWN_LINES
    return lines if rest <= 0 else [*lines[:_SHOWN_LINES], f"  and {rest} more; see summary()"]


def mixture_quantiles(
    levels: Sequence[float],
    means: Float[np.ndarray, "m normals"],
    sds: Float[np.ndarray, "m normals"],
    weights: Float[np.ndarray, "#m normals"],
) -> Float[np.ndarray, "m levels"]:
    """Return quantiles of m mixtures of normals, in batches that compile once."""

    def solve_chunk(chunk: list[np.ndarray], count: int) -> np.ndarray:
        return np.column_stack([_quantiles(level, chunk, count) for level in levels]).astype(float)

    return map_chunks_on_host(
        solve_chunk, list(np.broadcast_arrays(means, sds, weights)), _MIXTURE_CHUNK_SIZE
    )


@jax.jit
def _quantiles(level: float, mixtures: list[jax.Array], count: int) -> jax.Array:
    return over_batch(lambda mixture: normal_mixture_quantile(level, *mixture), mixtures, count)
