"""Many regressions at once, by QR, which stays accurate for near-copies and exact fits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax.kernels.sweep import least_pivot
from bmxjax.selection.space import Models

_ELEMENT_CHUNK_SIZE = 2**19


class Fits(NamedTuple):
    """Regressions of some other columns, and last the response, on each model's columns.

    Attributes:
        scale: A factor of (X'X + ridge)^-1, which is `scale @ scale.T`. Padding is 0.
        slopes: The coefficients.
        remainder: The products of the residuals, with the ridge on the other columns.
        log_weights: What the ridge adds to the log Bayes factor; -inf for a singular model.
    """

    scale: Float[np.ndarray, "models width width"]
    slopes: Float[np.ndarray, "models width others+1"]
    remainder: Float[np.ndarray, "models others+1 others+1"]
    log_weights: Float[np.ndarray, " models"]

    @property
    def coefficients(self) -> Float[np.ndarray, "models width"]:
        return self.slopes[..., -1]

    @property
    def unexplained(self) -> Float[np.ndarray, " models"]:
        return self.remainder[:, -1, -1]


def fit_models(
    root: Float[np.ndarray, "p+1 rows"],
    ridge: float | None,
    models: Models,
    others: Int[np.ndarray, " others"] | tuple[()] = (),
) -> Fits:
    (count, width), rows = models.shape, root.shape[1]
    present: Bool[np.ndarray, "models width"] = models >= 0
    targets = np.append(others, -1).astype(int)
    # Extra rows carry the ridge, and make each padding entry a column of its own.
    stacked = np.zeros((count, width + len(targets), rows + width))
    stacked[:, :width, :rows] = root[models] * present[..., None]
    stacked[:, width:, :rows] = root[targets]
    stacked[:, range(width), range(rows, rows + width)] = np.where(present, (ridge or 0) ** 0.5, 1)
    factor = np.asarray(np.linalg.qr(stacked.mT, mode="r"))

    leading, rest = factor[:, :width, :width], factor[:, width:, width:]
    pivots = np.diagonal(leading, axis1=1, axis2=2) ** 2
    remainder, log_weights = rest.mT @ rest, np.zeros(count)
    if ridge is None:
        singular = np.any(pivots <= least_pivot(np.dtype(float)), axis=1)
        log_weights[singular], leading[singular] = -np.inf, np.eye(width)
    else:
        log_weights += np.sum(np.log(ridge / pivots), axis=1, where=present) / 2
        remainder[:, range(len(others)), range(len(others))] += ridge
    scale = np.linalg.inv(leading) * present[..., None]
    return Fits(scale, scale @ factor[:, :width, width:], remainder, log_weights)


def fits_in_parts(
    root: Float[np.ndarray, "p+1 rows"], ridge: float | None, models: Models
) -> Iterator[tuple[slice, Fits]]:
    """Fit the models a few at a time, so that memory stays small."""
    size = min(256, models_at_once(root, models.shape[1] + 1))
    for start in range(0, len(models), size):
        yield slice(start, start + size), fit_models(root, ridge, models[start : start + size])


def scale_by_model(
    scales: Float[np.ndarray, "models width width"],
    indices: Int[np.ndarray, " draws"],
    vectors: Float[np.ndarray, "draws width"],
) -> Float[np.ndarray, "draws width"]:
    """Return `scales[indices[d]] @ vectors[d]`, with no copy of a matrix for each draw."""
    order, result = np.argsort(indices, kind="stable"), np.empty_like(vectors)
    models, starts = np.unique(indices[order], return_index=True)
    for model, draws in zip(models, np.split(order, starts[1:])):
        result[draws] = vectors[draws] @ scales[model].T
    return result


def models_at_once(root: np.ndarray, width: int) -> int:
    return max(1, _ELEMENT_CHUNK_SIZE // (width * (root.shape[1] + width)))
