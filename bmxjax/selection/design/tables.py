"""Tables as pandas frames whose columns are plainly numbers or plainly factors."""

import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from bmxjax.models.data import tables as readers
from bmxjax.models.data.labels import UNLABELLED, get_labels, require_aligned_rows
from bmxjax.models.data.units import get_column_units
from bmxjax.models.data.validation import fill_masked, listing, not_finite, refuse, unknown_name

_NUMBER = re.compile(r"[-+\u2212(<>$\u20ac\u00a3\s]*[.,]?\d[\d\s.,']*([eE][-+]?\d+)?[%)\u20ac\s]*")
_NUMERIC_OBJECTS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}
MISSING = "drop such rows, or fill them in"


def is_table(value: Any) -> bool:
    """Return whether `value` has named columns, as an xarray matrix with coordinates does too."""
    return readers.is_table(value) or (get_labels(value, 1) is not None and value.ndim == 2)


def as_frame(table: Any, label: str) -> pd.DataFrame:
    if not is_table(table):
        raise TypeError(f"{label} must be a data frame or a dict; got {type(table).__name__}.")
    if isinstance(table, pd.DataFrame) and not get_column_units(table):
        if table.columns.has_duplicates:
            readers.require_unique_names(table.columns, label)
        return table
    labels = require_aligned_rows({label: table})
    if not readers.is_table(table):
        frame = pd.DataFrame(readers.read_array(table, label), columns=get_labels(table, 1))
        readers.require_unique_names(frame.columns, label)
    else:
        columns = {k: _as_column(v) for k, v in readers.read_columns(table, label).items()}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of {label} have lengths {lengths}; they must be equal.")
        frame = pd.DataFrame(columns, copy=False)
    return frame.set_axis(labels[0].values if labels else frame.index.rename(UNLABELLED))


def as_series(values: Any) -> pd.Series:
    return pd.Series(_as_column(readers.read_column(values)))


def _as_column(values: Any) -> Any:
    """Return values with no labels, since pandas would join columns by them."""
    if isinstance(values, pd.Series | pd.Index):
        return values.array
    values = fill_masked(values)
    if isinstance(values, list | pd.api.extensions.ExtensionArray):
        return values
    values = np.atleast_1d(np.asarray(values))
    if values.ndim > 1 or values.dtype.names:  # An error only if it is read.
        return pd.Series(list(values), dtype=object).array
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


def require_columns(frame: pd.DataFrame, names: Iterable[Hashable], label: str) -> None:
    for name in names:
        if name not in frame.columns:
            raise ValueError(f"In {label}: {unknown_name(name, 'column', frame.columns)}")


def holds_numbers(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf" or pd.api.types.infer_dtype(column) in _NUMERIC_OBJECTS


def numbers(column: pd.Series, label: str) -> np.ndarray:
    """Return a column of finite numbers, or say which row is not one."""
    _require_present(column, label)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if not holds_numbers(column):
        row = _row_of_text(column)
        raise TypeError(f"{label} holds {column.iloc[row]!r} at row {row}; it must hold numbers.")
    values = column.to_numpy(float)
    refuse(not_finite, values, label, MISSING)
    return values


def levels(column: pd.Series, label: str, declared: bool = False) -> pd.Index:
    """Return the levels of a factor that occur. Unless `declared` one, it must look like one."""
    _require_present(column, label)
    if column.empty:
        raise ValueError(f"{label} has no rows.")
    declared |= isinstance(column.dtype, pd.CategoricalDtype)
    found = pd.Categorical(column).remove_unused_categories().categories
    if not declared:
        _require_text_factor(column, found, label)
    if len(found) < 2:
        raise ValueError(f"{label} is constant: every row has {found[0]!r}. Drop it.")
    return found


def codes(column: pd.Series, known: pd.Index, label: str) -> np.ndarray:
    """Return each row's index among the `known` levels."""
    _require_present(column, label)
    indices = known.get_indexer(pd.Index(column.to_numpy(object)))
    if np.any(indices < 0):
        row = int(np.argmin(indices))
        raise ValueError(
            f"{label} is {column.tolist()[row]!r} at row {row}, a level that the fitted data "
            f"lack; they have {listing(known.tolist())}."
        )
    return indices


def _row_of_text(column: pd.Series) -> int:
    """Return the first row that cannot be read as a number, or else the first that is text."""
    entries = column.astype(object)
    unreadable = pd.to_numeric(entries, errors="coerce").isna().to_numpy()
    return int(np.argmax(2 * unreadable + [isinstance(entry, str) for entry in entries]))


def _require_present(column: pd.Series, label: str) -> None:
    if (missing := column.isna().to_numpy()).any():
        others = f" (one of {missing.sum()} such entries)" if missing.sum() > 1 else ""
        raise ValueError(f"{label} is missing (NaN) at row {missing.argmax()}{others}; {MISSING}.")


def _require_text_factor(column: pd.Series, found: pd.Index, label: str) -> None:
    remedy = "If it is a factor, give it the category dtype, or write C(...) in a formula."
    if pd.api.types.infer_dtype(column) not in ("string", "mixed", "mixed-integer"):
        raise TypeError(f"{label} has dtype {column.dtype}; convert it to real numbers. {remedy}")
    numeric = [entry for entry in found if _NUMBER.fullmatch(str(entry))]
    if 2 * len(numeric) >= len(found) or 2 * column.isin(numeric).sum() >= len(column):
        row = _row_of_text(column)
        raise TypeError(
            f"{label} holds numbers as text, such as {column.iloc[row]!r} at row {row}. Convert "
            "it with pandas.to_numeric(errors='coerce') and drop the missing rows, or read the "
            f"file with decimal= and na_values=. {remedy}"
        )
    tidy = found.astype(str).str.strip().str.casefold()
    if (tidy == "").any():
        row = column.eq(found[tidy == ""][0]).to_numpy().argmax()
        raise ValueError(f"{label} is blank at row {row}; {MISSING}. {remedy}")
    if tidy.has_duplicates:
        alike = found[tidy == tidy[tidy.duplicated()][0]]
        raise ValueError(
            f"{label} has levels {listing(alike)}, which differ only in case or spaces. Make them "
            f"one. {remedy}"
        )
    if len(found) > max(2, len(column) * 0.9):
        raise ValueError(
            f"{label} has {len(found)} different texts in {len(column)} rows, like an identifier. "
            f"Drop it, or make it the index. {remedy}"
        )
