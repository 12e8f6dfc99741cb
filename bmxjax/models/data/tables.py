"""Read users' tables, of any library, as ordered columns."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from bmxjax.models.data.labels import require_aligned_rows
from bmxjax.models.data.libraries import is_astropy_table, is_pandas, is_xarray
from bmxjax.models.data.units import strip_unit
from bmxjax.models.data.validation import Numbers, as_numbers

# Arrow stores the unnamed index of a pandas frame in such columns.
_INDEX_COLUMN = re.compile(r"__index_level_\d+__")


def is_table(value: Any) -> bool:
    """Return whether `value` has named columns."""
    has_fields = isinstance(value, np.ndarray) and value.dtype.names is not None
    return (
        has_fields
        or isinstance(value, Mapping)
        or hasattr(type(value), "columns")
        or (is_astropy_table(value))
    )


def read_columns(table: Any, label: str) -> dict[Hashable, Any]:
    """Return the columns of a table in its own order, each as `read_column` gives it."""
    if is_pandas(table):
        return _read_pandas_columns(table, label)
    if isinstance(table, np.ndarray):
        table = {name: table[name] for name in table.dtype.names or ()}
    if isinstance(table, Mapping) or is_astropy_table(table):
        require_aligned_rows({label: table})
        return {name: read_column(table[name]) for name in table.keys()}  # noqa: SIM118

    import narwhals as nw  # Slow to import, and needless for arrays and dicts.

    if hasattr(table, "column_names"):
        require_unique_names(table.column_names, label)
    frame = nw.from_native(table, pass_through=True)
    if frame is table and hasattr(table, "__arrow_c_stream__"):
        frame = nw.from_arrow(table, backend="pyarrow")
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(f"{label} is a {type(table).__name__}; pass a dict of its columns.")
    columns = {series.name: series for series in frame.iter_columns()}
    return {k: _read_series(v) for k, v in columns.items() if not _INDEX_COLUMN.fullmatch(str(k))}


def read_column(values: Any) -> Any:
    """Return an array, a list, or a pandas column, without a unit. Categories keep their order."""
    values = strip_unit(values)
    if is_pandas(values) or is_xarray(values):
        return values
    if not (hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__")):
        return values
    import narwhals as nw

    series = nw.from_native(values, series_only=True, pass_through=True)
    return values.to_pandas().array if series is values else _read_series(series)


def read_array(values: Any, label: str) -> Numbers:
    """Return an array or the columns of a table as numbers, without their unit."""
    if is_table(values) and not isinstance(values, Mapping | np.ndarray):
        columns = read_columns(values, label).values()
        arrays = [as_numbers(column, label) for column in columns]
        return np.column_stack(arrays) if arrays else np.zeros((len(values), 0))
    return as_numbers(read_column(values), label)


def require_unique_names(names: Sequence[Hashable], label: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(
                f"{label} has more than one column named {name!r}; rename or drop one."
            )


def _read_pandas_columns(frame: Any, label: str) -> dict[Hashable, Any]:
    """Plain numbers are read a dtype at a time, since building a Series for each is slow."""
    names, dtypes = frame.columns.tolist(), frame.dtypes.tolist()
    require_unique_names(names, label)
    columns: list[Any] = [None] * len(names)
    for dtype in {
        dtype for dtype in dtypes if isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    }:
        indices = [index for index, column_dtype in enumerate(dtypes) if column_dtype == dtype]
        for index, column in zip(indices, frame.iloc[:, indices].to_numpy().T):
            columns[index] = column
    return {
        name: read_column(frame.iloc[:, index]) if column is None else column
        for index, (name, column) in enumerate(zip(names, columns))
    }


def _read_series(series: Any) -> Any:
    import narwhals as nw

    if series.dtype in (nw.Categorical, nw.Enum):
        import pandas as pd

        if series.dtype == nw.Enum:
            return pd.Categorical(series.to_list(), list(series.dtype.categories))
        # An Arrow dictionary has an order of its own, and a polars Categorical has none.
        is_arrow = series.implementation.is_pyarrow()
        return pd.Categorical(series.to_native().to_pandas() if is_arrow else series.to_list())
    is_matrix = series.dtype == nw.List and series.list.len().n_unique() == 1
    return np.array(series.to_list()) if is_matrix else series.to_numpy()
