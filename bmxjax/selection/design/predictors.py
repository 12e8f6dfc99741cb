"""Arrays and data frames of predictors, as a matrix and its terms."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Real

from bmxjax.models.data.labels import require_aligned_columns
from bmxjax.models.data.tables import read_array
from bmxjax.models.data.validation import not_finite, refuse
from bmxjax.selection.design import tables
from bmxjax.selection.space import Terms

Matrix = Real[np.ndarray, "n columns"]


class Predictors(NamedTuple):
    """`encode` turns new rows into the columns of `matrix`."""

    matrix: Matrix
    terms: Terms
    encode: Callable[[Any], Matrix]


def from_array(values: Any) -> Predictors:
    matrix = _as_matrix(values, "X")
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    names = [f"x{index}" for index in range(matrix.shape[1])]
    name = getattr(values, "name", None)
    named = isinstance(name, str) and bool(name) and len(names) == 1
    coding = Coding([name] if named else names, {}, by_name=named)
    return Predictors(matrix, coding.terms(), coding)


def from_frame(frame: pd.DataFrame) -> Predictors:
    others = frame.columns[[dtype.kind not in "biuf" for dtype in frame.dtypes]]
    factors = {
        name: tables.levels(frame[name], f"Column {name!r}")
        for name in others
        if not tables.holds_numbers(frame[name])
    }
    coding = Coding(list(frame.columns), factors)
    return Predictors(coding.columns(frame), coding.terms(), coding)


def require_finite(matrix: Matrix, columns: Sequence[Hashable]) -> None:
    with np.errstate(all="ignore"):
        suspects = np.flatnonzero(not_finite(matrix.sum(axis=0)))
    for index in suspects:
        refuse(not_finite, matrix[:, index], f"Column {columns[int(index)]!r}", tables.MISSING)


@dataclass(frozen=True)
class Coding:
    """Each variable is a term. A factor has a 0/1 column for each level but its first."""

    names: list[Any]
    factors: Mapping[Hashable, pd.Index]
    by_name: bool = True

    def terms(self) -> Terms:
        groups = [
            [f"{name}[T.{level}]" for level in self.factors[name][1:]]
            if name in self.factors
            else [name]
            for name in self.names
        ]
        widths = np.array([len(group) for group in groups], int)
        return Terms(self.names, [column for group in groups for column in group], widths)

    def __call__(self, rows: Any) -> Matrix:
        if tables.is_table(rows) or (isinstance(rows, pd.Series) and len(self.names) > 1):
            frame = tables.as_frame(rows if tables.is_table(rows) else rows.to_frame().T, "X")
            if self.by_name or set(self.names) <= set(frame.columns):
                tables.require_columns(frame, self.names, "X")
                return self.columns(frame)
            if set(frame.columns) == set(positions := range(len(self.names))):
                require_aligned_columns(frame.columns, positions, "X", "the fitted X")
            rows = frame
        if self.factors:
            raise TypeError("The fit has factors, so X must be a data frame or a dict of columns.")
        matrix = _as_matrix(rows, "X")
        if matrix.ndim == 1:
            matrix = matrix[:, None] if len(self.names) == 1 else matrix[None]
        if matrix.shape[1] != len(self.names):
            raise ValueError(f"X has {matrix.shape[1]} columns; the fit has {len(self.names)}.")
        return matrix

    def columns(self, frame: pd.DataFrame) -> Matrix:
        frame = frame if list(frame.columns) == self.names else frame[self.names]
        if not self.factors and all(dtype.kind in "biuf" for dtype in frame.dtypes):
            return frame.to_numpy(float, na_value=np.nan)
        parts = []
        for name, column in frame.items():
            if (levels := self.factors.get(name)) is None:
                parts.append(tables.numbers(column, f"Column {name!r}"))
            else:
                indices = tables.codes(column, levels, f"Column {name!r}")
                parts.append(indices[:, None] == np.arange(1, len(levels)))
        return np.column_stack(parts)


def _as_matrix(values: Any, label: str) -> np.ndarray:
    matrix = np.asarray(
        read_array(values.toarray() if hasattr(values, "toarray") else values, label)
    )
    if matrix.ndim not in (1, 2):
        raise ValueError(f"{label} has shape {matrix.shape}; it must be (rows, columns).")
    return matrix
