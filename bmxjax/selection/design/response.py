"""The response, and the weights, offsets and numbers of trials that go with its rows."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from bmxjax.models.data.schema import Schema
from bmxjax.models.data.tables import read_array, read_column
from bmxjax.models.data.units import get_column_units, get_unit, require_unit
from bmxjax.models.data.validation import listing, not_finite, refuse
from bmxjax.selection.design import tables

Column = Float[np.ndarray, " n"]

_PLAIN_OUTCOMES = [("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("0", "1")]


class Extras(NamedTuple):
    """Each is None, a number, one value for each row, or the name of a column."""

    weights: Any = None
    offset: Any = None
    trials: Any = None

    @property
    def names(self) -> list[str]:
        return [value for value in self if isinstance(value, str)]

    def read(self, rows: Any, n: int, family: str, schema: Schema) -> Extras:
        """Return arrays of length n, or None."""
        if family == "gaussian":
            units = dict(schema.x_units) | get_column_units(rows)
            unit = units.get(self.offset) if isinstance(self.offset, str) else get_unit(self.offset)
            require_unit(unit, schema.y_unit, "offset", "y")
        weights, offset, trials = (
            None if value is None else as_column(value, label, rows, n, repeat=True)
            for label, value in self._asdict().items()
        )
        if weights is not None:
            refuse(lambda w: w < 0, weights, "weights", "a weight cannot be negative")
        if trials is not None:
            if family != "binomial":
                raise ValueError(f"trials= is for family='binomial'; the family is {family!r}.")
            trials = as_counts(trials, "trials")
        return Extras(weights, offset, trials)


def as_column(values: Any, label: str, rows: Any, n: int, repeat: bool = False) -> Column:
    """Return finite numbers, one for each of the n `rows`, in the order of those."""
    values = get_column(values, label, rows)
    values = read_column(values)
    if isinstance(values, pd.Series) and tables.holds_numbers(values):
        values = values.to_numpy(float, na_value=np.nan)
    values = np.asarray(read_array(values, label), float)
    if values.shape not in [(n,), (n, 1)] and not (repeat and values.ndim == 0):
        raise ValueError(
            f"{label} has shape {values.shape}; it needs one value for each of {n} rows."
        )
    refuse(not_finite, values, label, tables.MISSING)
    return np.broadcast_to(values.ravel(), n)


def get_column(values: Any, label: str, rows: Any) -> Any:
    """Return a column that is given by its name, or as a frame of one."""
    if isinstance(values, str):
        frame = tables.as_frame(rows, f"With {label} given by name, X")
        tables.require_columns(frame, [values], label)
        return frame[values]
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    return values


def read_response(values: Any, rows: Any, n: int, family: str, trials: Column | None) -> Column:
    values = get_column(values, "y", rows)
    if family == "bernoulli" and np.ndim(values) == 1:
        values = _binary(tables.as_series(values))
    y = as_column(values, "y", rows, n)
    if family == "bernoulli":
        rule = "family='bernoulli' takes 0 and 1. For counts, use family='binomial' and trials="
        refuse(lambda y: (y != 0) & (y != 1), y, "y", rule)
    elif family != "gaussian":
        y = as_counts(y, "y")
    if family == "binomial":
        if trials is None:
            raise ValueError("family='binomial' needs trials=, the number of trials in each row.")
        refuse(lambda y: y > trials, y, "y", "successes cannot outnumber trials")
    return y


def _binary(column: pd.Series) -> Any:
    """Return whether each outcome is the second of two categories, or the yes of a yes or no."""
    if tables.holds_numbers(column):
        return column
    found = tables.levels(column, "y", declared=True)
    words = found.astype(str).str.strip().str.lower()
    for no, yes in _PLAIN_OUTCOMES:
        if set(words) == {no, yes}:
            return column.isin(found[words == yes])
    if len(found) > 2 or not isinstance(column.dtype, pd.CategoricalDtype):
        raise ValueError(
            f"y holds {listing(found.tolist())}, so which outcome is a success is unclear. Give "
            f"0 and 1, such as y == {found.tolist()[-1]!r}."
        )
    return column == found[1]


def as_counts(values: Column, label: str) -> Column:
    """Return whole numbers, from values that are so up to rounding."""
    rule = "it must be a count: a whole number, 0 or more"
    refuse(lambda v: (v < 0) | (np.abs(v - np.round(v)) > 1e-6), values, label, rule)
    return np.round(values)
