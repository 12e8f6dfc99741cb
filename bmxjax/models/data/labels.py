"""The row and column labels of pandas and xarray objects.

Values are matched by position. That is ambiguous if two objects share a label and yet have
different labels at some position, as they do after separate calls of `sort_values` or `dropna`.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from bmxjax.models.data.libraries import is_pandas, is_xarray
from bmxjax.models.data.validation import listing

# The name of the index of a frame that was built from a table with no row labels.
UNLABELLED = "\0"


class RowLabels(NamedTuple):
    """A pandas index, the argument that it came from, and whether that is a pandas object."""

    values: Any
    source: str
    is_pandas: bool


def get_labels(values: Any, axis: int) -> Any:
    """Return the pandas index along an axis of `values`, or None if it has none."""
    if is_pandas(values):
        labels = values.axes[axis] if axis < values.ndim else None
        return None if labels is None or labels.name == UNLABELLED else labels
    if is_xarray(values) and axis < values.ndim:
        return values.indexes.get(values.dims[axis])
    return None


def require_aligned_rows(
    arguments: Mapping[str, Any], known: Sequence[RowLabels] = ()
) -> list[RowLabels]:
    """Raise if the arguments' row labels conflict with each other or `known`; return them all."""
    distinct = list(known)
    for name, argument in arguments.items():
        parts = argument.items() if isinstance(argument, Mapping) else [(None, argument)]
        for key, values in parts:
            if (index := get_labels(values, 0)) is None:
                continue
            if not any(index.equals(other.values) for other in distinct):
                source = name if key is None else f"{name}[{key!r}]"
                labels = RowLabels(index, source, is_pandas(values))
                for other in distinct:
                    _require_aligned(labels, other)
                distinct.append(labels)
    return distinct


def get_column_labels(values: Any) -> tuple[Hashable, ...] | None:
    """Return the labels along the second axis of an array or a table of any library."""
    if (index := get_labels(values, 1)) is not None:
        return tuple(index.tolist())
    for attribute in ("colnames", "column_names", "columns"):
        if isinstance(names := getattr(values, attribute, None), list):
            return tuple(names)
    return None


def require_aligned_columns(
    actual: Sequence[Hashable] | None, expected: Sequence[Hashable] | None, label: str, other: str
) -> None:
    """Raise if two sequences of labels differ, but have a label in common."""
    if actual is None or expected is None or len(actual) != len(expected):
        return
    if tuple(actual) != tuple(expected) and not set(actual).isdisjoint(expected):
        raise ValueError(
            f"{label} has the columns {listing(actual)}, but {other} has {listing(expected)}. Put "
            f"them in that order, or pass numpy.asarray({label}) to match them by position."
        )


def require_aligned_matrix(matrix: Any, label: str, known: Sequence[RowLabels]) -> None:
    """Raise if the labels of a square matrix conflict with each other, or with `known` rows."""
    axes = [index for axis in range(2) if (index := get_labels(matrix, axis)) is not None]
    references = [*known, *(RowLabels(index, "its first axis", False) for index in axes[:1])]
    for index, (expected, source, _) in product(axes, references):
        is_different = len(index) == len(expected) and not index.equals(expected)
        if is_different and not set(index).isdisjoint(expected):
            raise ValueError(
                f"{label} has the labels {listing(index.tolist())}, but {source} has "
                f"{listing(expected.tolist())}. Put its rows and columns in that order, or pass "
                f"numpy.asarray({label}) to match them by position."
            )


def require_same_dimension_order(values: Any, reference: Any, label: str, other: str) -> None:
    """Raise if one xarray object is the transpose of the other."""
    if is_xarray(values) and is_xarray(reference):
        actual, expected = tuple(values.dims), tuple(reference.dims)
        if actual != expected[: len(actual)] and actual[0] in expected:
            raise ValueError(
                f"{label} has the dimensions {actual}, but {other} has {expected}. Give it the "
                f"same ones, as with {label}.broadcast_like({other}).transpose(*{other}.dims)."
            )


def _require_aligned(labels: RowLabels, other: RowLabels) -> None:
    ours, theirs = labels.values, other.values
    if len(ours) != len(theirs) or ours.nlevels != theirs.nlevels:
        return
    if not (is_shared := ours.isin(theirs)).any():
        return
    positional = f"pass numpy.asarray({labels.source}) to match them by position."
    if is_shared.all() and theirs.isin(ours).all():
        can_reindex = labels.is_pandas and other.is_pandas and ours.is_unique
        by_label = f"Pass {labels.source}.loc[{other.source}.index] to match the rows by label"
        raise ValueError(
            f"{labels.source} has the same index as {other.source}, in another order. "
            f"{by_label if can_reindex else 'Put the rows of both in one order'}, or {positional}"
        )
    row = int(np.argmax(np.asarray(ours, object) != np.asarray(theirs, object)))
    raise ValueError(
        f"Row {row} has the label {ours.tolist()[row]!r} in {labels.source}, but "
        f"{theirs.tolist()[row]!r} in {other.source}. Drop or select the same rows of both, as "
        f"with dropna() on the whole frame, or {positional}"
    )
