"""Checks of the covariance and correlation matrices that users give."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bmxjax.models.data.labels import get_column_labels, get_labels
from bmxjax.models.data.tables import read_array
from bmxjax.models.data.validation import (
    Numbers,
    as_numbers,
    is_traced,
    not_finite,
    refuse,
    unknown_name,
)

MAX_CORRELATED = 10_000
# Entries that were typed or printed with five digits are off by this share.
ROUNDING = 1e-5


def require_few_enough(size: int) -> None:
    if size > MAX_CORRELATED:
        raise ValueError(
            f"There are {size} correlated values, and a dense covariance takes at most "
            f"{MAX_CORRELATED}. Write a common error as a parameter of the mean, or bin the data."
        )


def as_covariance(value: Any, size: int) -> Float[Numbers, "size size"]:
    """Return a symmetric matrix with no negative eigenvalue."""
    require_few_enough(size)
    matrix = _symmetric(value, "covariance", size, "value of y")
    if not is_traced(matrix):
        refuse(lambda v: v < 0, np.diag(matrix), "The diagonal of covariance", "it holds variances")
        slack = 8 * size * np.finfo(matrix.dtype).eps
        if not is_positive_definite(matrix, slack):
            raise ValueError(
                "covariance is not positive semi-definite: scaled to a unit diagonal, its smallest "
                f"eigenvalue is {_least_eigenvalue(matrix):.3g}. Correct its entries, or give them "
                "with more digits."
            )
    return matrix


def as_correlation(value: Any, names: Sequence[str]) -> Float[Numbers, "models models"]:
    """Return a positive definite matrix from a matrix, a frame, a dict of pairs or one number."""
    label, count = "model_correlation", len(names)
    if isinstance(value, Mapping):
        value = _from_pairs(value, names)
    elif (columns := get_column_labels(value)) and not all(isinstance(k, int) for k in columns):
        rows = columns if (index := get_labels(value, 0)) is None else tuple(index)
        for name in (*rows, *columns):
            _require_model(name, names)
        value = read_array(value, label)
        if value.shape == (count, count) and len(set(rows)) == len(set(columns)) == count:
            value = value[np.ix_(*([axis.index(k) for k in names] for axis in (rows, columns)))]
    elif np.ndim(value) == 0:
        value = np.eye(count) + (1 - np.eye(count)) * as_numbers(value, label)
    matrix = _symmetric(value, label, count, "model")
    if not is_traced(matrix):
        rule = "it must be 1. Variances belong to the models"
        refuse(lambda d: abs(d - 1) > ROUNDING, np.diag(matrix), f"The diagonal of {label}", rule)
        rule = "a correlation lies strictly between -1 and 1. Of two exact copies, drop one"
        refuse(lambda r: abs(r) >= 1, matrix - np.diag(np.diag(matrix)), label, rule)
        if not is_positive_definite(matrix, -1e-10):
            raise ValueError(
                f"{label} is not positive definite: its smallest eigenvalue is "
                f"{_least_eigenvalue(matrix):.3g}, so no errors can have all these correlations at "
                "once. Bring them closer to 0, or to each other."
            )
    return matrix


def require_valid_kernel(covariances: Iterable[Numbers], subject: str) -> None:
    """Raise if any of the data's total covariances is indefinite, or if all are singular."""
    usable = []
    for matrix in map(np.asarray, covariances):
        if not np.isfinite(matrix).all():
            continue
        if _asymmetries(matrix).any():
            raise ValueError(
                f"The covariance of {subject} is not symmetric; it must not change when x1 and x2 "
                "are swapped."
            )
        usable.append(is_positive_definite(matrix, -64 * np.finfo(matrix.dtype).eps))
        if not (usable[-1] or is_positive_definite(matrix, ROUNDING)):
            raise ValueError(
                f"The covariance of {subject} is not positive definite: scaled to a unit diagonal, "
                f"its smallest eigenvalue is {_least_eigenvalue(matrix):.3g}. Use a valid kernel, "
                "such as a ** 2 * jnp.exp(-((x1 - x2) / length) ** 2 / 2)."
            )
    if usable and not any(usable):
        raise ValueError(
            f"Under {subject} the covariance of the data is singular, so some combination of them "
            "has no error at all. Give the model a variance, or the combination a noise_variance."
        )


def is_positive_definite(matrix: Numbers, slack: float) -> bool:
    """Return whether, scaled to a unit diagonal, every eigenvalue is above -slack."""
    try:
        factor = np.linalg.cholesky(_standardised(matrix) + slack * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return False
    return bool(np.isfinite(factor).all())


def _least_eigenvalue(matrix: Numbers) -> float:
    return np.linalg.eigvalsh(_standardised(matrix))[0]


def _standardised(matrix: Numbers) -> np.ndarray:
    sd = np.sqrt(np.diag(np.asarray(matrix, float)))
    sd[sd == 0] = 1.0
    return np.asarray(matrix, float) / sd / sd[:, None]


def _asymmetries(matrix: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.abs(np.diag(matrix)))
    return np.abs(matrix - matrix.T) > ROUNDING * scale * scale[:, None]


def _symmetric(value: Any, label: str, size: int, unit: str) -> Numbers:
    matrix = read_array(value, label)
    if matrix.shape != (size, size):
        raise ValueError(
            f"{label} has shape {matrix.shape}; it must be {(size, size)}, with a row and a column "
            f"for each {unit}."
        )
    matrix = matrix if jnp.issubdtype(matrix.dtype, jnp.floating) else matrix.astype(float)
    if not is_traced(matrix):
        refuse(not_finite, matrix, label, "it must be finite")
        matrix = np.asarray(matrix)
        if (uneven := _asymmetries(matrix)).any():
            i, j = np.argwhere(uneven)[0]
            raise ValueError(
                f"{label} is not symmetric: row {i}, column {j} holds {matrix[i, j]}, but row {j}, "
                f"column {i} holds {matrix[j, i]}. Fill in both triangles."
            )
    return (matrix + matrix.T) / 2


def _from_pairs(pairs: Mapping[Any, Any], names: Sequence[str]) -> Numbers:
    matrix, seen = np.eye(len(names)), set()
    for pair, value in pairs.items():
        if not (isinstance(pair, tuple) and len(set(pair)) == len(pair) == 2):
            raise TypeError(
                f"model_correlation has the key {pair!r}; each must be a pair of two models' "
                "names, as in {('f1', 'f2'): 0.9}."
            )
        if frozenset(pair) in seen:
            raise ValueError(f"model_correlation has the pair {pair!r} twice; give it once.")
        seen.add(frozenset(pair))
        first, second = (_require_model(name, names) for name in pair)
        mask = np.zeros(matrix.shape)
        mask[first, second] = mask[second, first] = 1
        matrix = matrix + mask * as_numbers(value, f"model_correlation[{pair!r}]")
    return matrix


def _require_model(name: Any, names: Sequence[str]) -> int:
    if name not in names:
        raise ValueError(f"In model_correlation: {unknown_name(name, 'model', names)}")
    return list(names).index(name)
