"""From the arguments of `select` to a design, its terms and its observations."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from bmxjax.models.data.labels import UNLABELLED, get_column_labels, require_aligned_rows
from bmxjax.models.data.schema import Schema
from bmxjax.models.data.tables import read_array
from bmxjax.models.data.units import get_column_units
from bmxjax.selection.design import predictors, tables
from bmxjax.selection.design.matrix import MIN_ROWS, Design, from_statistics, standardise
from bmxjax.selection.design.predictors import Coding, Matrix, Predictors
from bmxjax.selection.design.response import Extras, read_response
from bmxjax.selection.design.sufficient import SufficientStatistics
from bmxjax.selection.families import Observations
from bmxjax.selection.space import Terms

_MAX_KEPT_NUMBERS = 2**21


class Table(NamedTuple):
    """The data of a fit. `extras` are as the user gave them, and a Gaussian fit needs no rows.

    If they are few it has them in `kept`, for the pointwise log likelihood.
    """

    design: Design
    terms: Terms
    encode: Callable[[Any], Matrix]
    family: str
    extras: Extras
    observations: Observations | None
    mean_weight: float
    kept: tuple[Matrix, Observations] | None = None
    schema: Schema = Schema()


class Setting(NamedTuple):
    """All of a fit's data but the response. Only the rows that are `kept` have any weight.

    Attributes:
        rows: Where named columns are looked up.
        extras: As the user gave them.
        values: The weights, offsets and trials of all rows, or None.
        counted: What each kept row counts for, or None for 1. Gaussian ones have a mean of 1.
    """

    predictors: Predictors
    rows: Any
    family: str
    extras: Extras
    values: Extras
    n: int
    kept: Bool[np.ndarray, " n"] | slice
    counted: Float[np.ndarray, " kept"] | None
    mean_weight: float
    schema: Schema

    @classmethod
    def of(
        cls, found: Predictors, rows: Any, family: str, extras: Extras, schema: Schema
    ) -> Setting:
        n, columns = len(found.matrix), found.terms.columns
        _require_size(n, len(columns), family)
        predictors.require_finite(found.matrix, columns)
        values = extras.read(rows, n, family, schema)
        # A row of many trials standardises the columns as that many rows of one trial would.
        factors = [factor for factor in (values.weights, values.trials) if factor is not None]
        counted, mean_weight = np.prod(factors, axis=0) if factors else None, 1.0
        kept: Any = slice(None)
        if counted is not None and not counted.all():
            kept = counted > 0
            found, counted = found._replace(matrix=found.matrix[kept]), counted[kept]
            _require_size(len(counted), len(columns), family)
        if counted is not None and family == "gaussian":
            mean_weight = float(counted.mean())
            counted = counted / mean_weight
        return cls(
            found, rows, family, _named(extras), values, n, kept, counted, mean_weight, schema
        )

    def observations(self, y: Any) -> Observations:
        """Return a response and what goes with it, in the kept rows."""
        weights, offset, trials = self.values
        y, ones = read_response(y, self.rows, self.n, self.family, trials), np.ones(self.n)
        columns = zip((y, weights, offset, trials), (ones, ones, 0 * ones, ones))
        return Observations(*((usual if a is None else a)[self.kept] for a, usual in columns))

    def table(self, y: Any) -> Table:
        rows, gaussian = self.observations(y), self.family == "gaussian"
        matrix, terms, _ = self.predictors
        y = rows.y - rows.offset if gaussian else rows.y
        design = standardise(matrix, y, self.counted, terms.columns, gaussian)
        if not gaussian and design.weight < 2:
            raise ValueError(
                f"The weights sum to {design.weight:.3g}. With family={self.family!r} a weight "
                "counts repeats of its row; rescale them to sum to the number of observations."
            )
        table = self.with_design(design, None if gaussian else rows)
        if gaussian and matrix.size <= _MAX_KEPT_NUMBERS:
            return table._replace(kept=(matrix.copy(), Observations(*map(np.array, rows))))
        return table

    def with_design(self, design: Design, observations: Observations | None = None) -> Table:
        _, terms, encode = self.predictors
        return Table(
            design,
            terms,
            encode,
            self.family,
            self.extras,
            observations,
            self.mean_weight,
            schema=self.schema,
        )


def read(source: Any, y: Any, data: Any, family: str, extras: Extras) -> Table:
    if data is not None and not isinstance(source, str):
        raise TypeError("data= goes with a formula, such as select('y ~ a + b', data=frame).")
    if isinstance(source, SufficientStatistics):
        return _read_statistics(source, y, family, extras)
    setting, y = _read_single(source, y, data, family, extras)
    return setting.table(y)


def _read_single(
    source: Any, y: Any, data: Any, family: str, extras: Extras
) -> tuple[Setting, Any]:
    """Return the setting and the response."""
    found, response, rows = _split(source, y, data, extras)
    require_aligned_rows({"X": rows, "y": response} | extras._asdict())
    if isinstance(source, str):
        source, y = y if data is None else data, getattr(response, "name", None)
    return Setting.of(found, rows, family, extras, _read_schema(source, y)), response


def _read_schema(source: Any, y: Any) -> Schema:
    # Labelled columns are matched by name, so their order is no part of the schema.
    if not (isinstance(y, str) or _names_columns(source, y)):
        return replace(Schema.of(source, y), x_labels=None)
    schema, names = replace(Schema.of(source), x_labels=None), [y] if isinstance(y, str) else y
    y_units = tuple((name, unit) for name, unit in schema.x_units if name in names)
    return replace(schema, y_units=y_units, y_labels=tuple(names))


def contents(source: Any, y: Any, data: Any, family: str, extras: Extras) -> Any:
    """Return the numbers of valid data before any arithmetic, whose rounding varies by machine."""
    if isinstance(source, SufficientStatistics):
        return source.n, source.arranged(y)[1:]
    if is_many(source, y, data):
        setting, frame = read_many(source, y, family, extras)
        hashes = pd.util.hash_pandas_object(frame, index=False, categorize=False).to_numpy()
        # The order of a response's categories says which is a success.
        orders = [repr(dtype) for dtype in frame.dtypes if isinstance(dtype, pd.CategoricalDtype)]
        return setting.predictors.matrix, setting.values, hashes, orders
    setting, y = _read_single(source, y, data, family, extras)
    return setting.predictors.matrix, setting.observations(y)


def is_many(source: Any, y: Any, data: Any) -> bool:
    """Return whether y is several responses: a matrix, a table, or a list of names of columns."""
    if data is not None or isinstance(source, str | SufficientStatistics):
        return False
    if isinstance(y, Mapping) or _names_columns(source, y):
        return True
    if tables.is_table(y):
        return len(get_column_labels(y) or tables.as_frame(y, "y").columns) > 1
    shape: Any = getattr(y, "shape", None) or (np.shape(y[:1]) if isinstance(y, list) else ())
    return len(shape) == 2 and shape[1] > 1


def read_many(source: Any, y: Any, family: str, extras: Extras) -> tuple[Setting, pd.DataFrame]:
    """Return what the responses share, and a frame of them that is still unchecked."""
    schema = _read_schema(source, y)
    if _names_columns(source, y):
        rows = tables.as_frame(source, "X")
        tables.require_columns(rows, [*y, *extras.names], "X")
        found, y = predictors.from_frame(rows.drop(columns=[*y, *extras.names])), rows[y]
        require_aligned_rows({"X": rows} | extras._asdict())
    else:
        found, _, rows = _split(source, y, None, extras)
        require_aligned_rows({"X": rows, "y": y} | extras._asdict())
        if not tables.is_table(y):
            y = pd.DataFrame(np.asarray(read_array(y, "y")), copy=False).rename_axis(UNLABELLED)
        y = tables.as_frame(y, "y")
        # Its rows are matched by index from here on.
        y = y.set_axis(pd.RangeIndex(len(y), name=UNLABELLED))
        for name in y.columns.intersection(getattr(rows, "columns", [])):
            if rows[name].tolist() == y[name].tolist():
                raise ValueError(f"The response {name!r} is also a column of X; drop it from X.")
    if len(y) != len(found.matrix) or y.empty:
        raise ValueError(
            f"y has shape {y.shape}; it needs {len(found.matrix)} rows, and a column for each "
            "response."
        )
    schema = replace(schema, y_labels=tuple(y.columns.tolist()))
    return Setting.of(found, rows, family, extras, schema), y


def _names_columns(source: Any, y: Any) -> bool:
    """Tell a list of responses' names from a list of outcomes such as "yes" and "no"."""
    if not (tables.is_table(source) and isinstance(y, list) and all(isinstance(k, str) for k in y)):
        return False
    return len(set(y)) == len(y) and tables.as_frame(source, "X").columns.isin(y).any()


def _split(source: Any, y: Any, data: Any, extras: Extras) -> tuple[Predictors, Any, Any]:
    """Return the predictors, the response, and the rows in which to look up named columns."""
    if isinstance(source, str):
        from bmxjax.selection.design.formulas import from_formula  # Slow to import.

        table = y if data is None else data
        if (data is None) == (y is None) or not tables.is_table(table):
            raise TypeError("A formula needs data=, a data frame, and names its own response.")
        frame = tables.as_frame(table, "data")
        return *from_formula(source, frame, extras.names, get_column_units(table)), frame
    if y is None:
        raise TypeError("select needs y, the response: an array, or the name of a column of X.")
    if not tables.is_table(source):
        return predictors.from_array(source), y, source
    frame = tables.as_frame(source, "X")
    reserved = [*extras.names, *([y] if isinstance(y, str) else [])]
    tables.require_columns(frame, reserved, "X")
    name = getattr(y, "name", None)
    if name in frame.columns and frame[name].tolist() == tables.as_series(y).tolist():
        remedy = f"pass y={name!r} instead" if isinstance(name, str) else "drop it from X"
        raise ValueError(f"The response {name!r} is also a column of X; {remedy}.")
    return predictors.from_frame(frame.drop(columns=reserved) if reserved else frame), y, frame


def _read_statistics(
    statistics: SufficientStatistics, y: Hashable, family: str, extras: Extras
) -> Table:
    if family != "gaussian" or any(value is not None for value in extras):
        raise ValueError(
            "SufficientStatistics are for family='gaussian', without weights, offset or trials. "
            "Pass the rows instead."
        )
    names, mean, covariance = statistics.arranged(y)
    _require_size(statistics.n, len(names) - 1, family)
    coding = Coding(names[:-1], {}, by_name=statistics._labels is not None)
    design = from_statistics(int(statistics.n), mean, covariance, names)
    return Table(design, coding.terms(), coding, family, extras, None, 1.0)


def _named(extras: Extras) -> Extras:
    """Keep the names and single numbers, which apply to new rows too. True marks the others."""
    return Extras(*(value if value is None or np.ndim(value) == 0 else True for value in extras))


def _require_size(n: int, p: int, family: str) -> None:
    least = MIN_ROWS if family == "gaussian" else 1
    if p == 0:
        raise ValueError("There are no predictors to select from; give at least one.")
    if n < least:
        raise ValueError(f"There are {n} rows with any weight; at least {least} are needed.")
