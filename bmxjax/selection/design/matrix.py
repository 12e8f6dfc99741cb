"""Centred columns of unit norm. For a Gaussian fit, few rows with the same products stand in."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Real
from scipy.linalg import lapack

from bmxjax.models.data.validation import listing

# With fewer, the posterior of a Gaussian fit has no variance.
MIN_ROWS = 4

_EPS = np.finfo(float).eps
_CHUNK = 2**17
# Products square the condition number, so QR takes over where a pivot is smaller than this.
_WELL_CONDITIONED = 1e-5
_MAX_STORED_COLUMNS = 2048
# Correlations that were stored as float32, or printed with 8 digits, are this far from consistent.
_MAX_INCONSISTENCY = 1e-6


@dataclass(frozen=True)
class Design:
    """`root` holds the predictors and then the response, one in each of its rows.

    Attributes:
        n: The number of observations.
        weight: Their total weight.
        means: The weighted mean of each variable.
        norms: The root of its weighted sum of squares about that mean.
        floor: The share of the response's variance that is rounding error.
    """

    root: Float[np.ndarray, "p+1 rows"]
    n: int
    weight: float
    means: Float[np.ndarray, " p+1"]
    norms: Float[np.ndarray, " p+1"]
    floor: float

    @property
    def p(self) -> int:
        return len(self.root) - 1

    @cached_property
    def gram(self) -> Float[np.ndarray, "p+1 p+1"] | None:
        """The products of all the variables, if there are few enough to store."""
        return self.root @ self.root.T if self.p <= _MAX_STORED_COLUMNS else None

    @cached_property
    def device_root(self) -> Float[Array, "p+1 rows"]:
        return jax.device_put(self.root)

    def standardised(self, rows: Real[np.ndarray, "m p"]) -> Float[np.ndarray, "m p"]:
        return (rows - self.means[:-1]) / self.norms[:-1]


def standardise(
    matrix: Real[np.ndarray, "n p"],
    y: Float[np.ndarray, " n"],
    weights: Float[np.ndarray, " n"] | None,
    names: Sequence[Hashable],
    gaussian: bool,
) -> Design:
    """Return the design. Only a `gaussian` one has the weights folded in, and may lose its rows."""
    n, width = len(y), matrix.shape[1] + 1
    weight = float(n if weights is None else weights.sum())

    def chunks(centre: np.ndarray, power: float) -> Iterator[np.ndarray]:
        size = max(_CHUNK // width, min(4 * width, _CHUNK * 32 // width), 1)
        for start in range(0, n, size):
            part = slice(start, start + size)
            chunk = np.empty((len(y[part]), width))
            np.subtract(matrix[part], centre[:-1], out=chunk[:, :-1])
            chunk[:, -1] = y[part] - centre[-1]
            yield chunk if weights is None or not power else chunk * weights[part, None] ** power

    # Measured from the first row, a constant column is exactly 0, and a large offset is gone.
    origin = np.append(matrix[0], y[0]).astype(float)
    means = origin + sum(np.ones(len(c)) @ c for c in chunks(origin, 1)) / weight
    with np.errstate(over="ignore"):
        if gaussian and n > 2 * width:
            products = sum(chunk.T @ chunk for chunk in chunks(means, 0.5))
            norms = checked_norms(np.sqrt(np.diag(products)), means, weight, names)
            root, failed = lapack.dpotrf(products / np.outer(norms, norms), lower=True)
            if failed or np.diag(root).min() ** 2 < _WELL_CONDITIONED:
                root = np.zeros((0, width))
                for chunk in chunks(means, 0.5):
                    root = np.linalg.qr(np.vstack([chunk / norms, root]), mode="r")
                root = root.T
        else:
            root, start = _aligned_empty(width, n), 0
            for chunk in chunks(means, 0.5 if gaussian else 0):
                root[:, start : (start := start + len(chunk))] = chunk.T
            counted = np.ones(n) if gaussian or weights is None else weights
            squares = np.einsum("ji,ji,i->j", root, root, counted)
            squares[-1] = squares[-1] if gaussian else 1 + weight * means[-1] ** 2
            norms = checked_norms(np.sqrt(squares), means, weight, names)
            root /= norms[:, None]
    floor = rounding_floor(width, weight, means[-1], norms[-1])
    return Design(np.ascontiguousarray(root), n, weight, means, norms, float(floor))


def rounding_floor(width: int, weight: float, mean: Any, norm: Any) -> Any:
    """Return the share of a response's variance that is rounding error."""
    return _EPS**2 * (1024 * width + weight * (mean / norm) ** 2)


def is_unusable(norms: np.ndarray, means: np.ndarray, weight: float) -> np.ndarray:
    """Return which variables are constant or not finite."""
    return ~np.isfinite(norms) | (norms <= _EPS * np.abs(means) * weight**0.5)


def from_statistics(
    n: int,
    means: Float[np.ndarray, " p+1"],
    covariance: Float[np.ndarray, "p+1 p+1"],
    names: Sequence[Hashable],
) -> Design:
    sds = np.sqrt(np.diag(covariance))
    norms = checked_norms(sds * np.sqrt(n - 1), means, n, names)
    correlation = covariance / np.outer(sds, sds)
    # The response is solved for, since clipping the joint eigenvalues can make its fit exact.
    values, vectors = np.linalg.eigh(correlation[:-1, :-1])
    products, floor = correlation[-1, :-1] @ vectors, 64 * _EPS * len(means)
    resolution = max(floor, -10 * values[0], _MAX_INCONSISTENCY / 4 * _is_rounded(covariance))
    is_resolved = values > resolution
    sds = np.sqrt(np.where(is_resolved, values, 0))
    coordinates = np.divide(products, sds, out=np.zeros_like(sds), where=is_resolved)
    unexplained = 1 - coordinates @ coordinates
    asymmetry = np.abs(correlation - correlation.T).max()
    if max(asymmetry, -values[0], -unexplained) > _MAX_INCONSISTENCY:
        raise ValueError(
            "covariance is not symmetric and positive semi-definite, so no data have it. Compute "
            "every entry from the same rows, and round none."
        )
    # The least that an unresolved direction could explain, as a squared t statistic.
    t_squared = np.where(is_resolved, 0, products**2) / resolution * n
    if t_squared.max() > 16 * max(unexplained, _MAX_INCONSISTENCY):
        loadings = np.abs(vectors[:, t_squared.argmax()])
        members = listing(names[int(k)] for k in np.flatnonzero(loadings > 0.1 * loadings.max()))
        raise ValueError(
            f"In covariance, {members} are linearly dependent, but their covariances with the "
            "response are not. Compute every entry from the same rows and round none, subtract a "
            "variable's mean before taking its powers, or drop one of those variables."
        )
    root = np.pad(np.vstack([vectors * sds, coordinates]), [(0, 0), (0, 1)])
    root[-1, -1] = np.sqrt(max(unexplained, 0))
    return Design(root, n, float(n), means, norms, float(max(floor, -unexplained)))


def _is_rounded(values: np.ndarray) -> bool:
    """Return whether every value was stored as float32, or printed with at most 9 digits."""
    with np.errstate(all="ignore"):
        scaled = values / 10 ** (np.floor(np.log10(np.abs(values))) - 8)
        is_printed = (values == 0) | (np.abs(scaled - np.round(scaled)) < 1e-5)
        return bool(is_printed.all() or (values == values.astype(np.float32)).all())


def checked_norms(
    norms: np.ndarray, means: np.ndarray, weight: float, names: Sequence[Hashable]
) -> np.ndarray:
    for index in np.flatnonzero(is_unusable(norms, means, weight)):
        label = "The response" if index == len(norms) - 1 else f"Column {names[int(index)]!r}"
        if not np.isfinite(norms[index]):
            raise ValueError(f"{label} has values whose squares overflow; rescale it.")
        remedy = "" if index == len(norms) - 1 else " Drop it: every model has an intercept."
        if remedy and means[index] == 0 and "[" in label:
            remedy = " No row with any weight has its levels. Merge levels, or drop the term."
        raise ValueError(f"{label} is constant: every row has {means[index]:.6g}.{remedy}")
    return norms


def _aligned_empty(rows: int, columns: int) -> np.ndarray:
    """JAX shares the memory of an array that starts on a cache line, and copies any other."""
    buffer = np.empty(rows * columns + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + rows * columns].reshape(rows, columns)
