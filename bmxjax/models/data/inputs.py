"""The inputs x of a data set or a prediction: an array, or a table of columns."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bmxjax.models.data.tables import is_table, read_array, read_columns
from bmxjax.models.data.validation import Numbers, is_traced, not_finite, refuse

# Models read few columns of a wider table, so its columns stay on the host until they are read.
MAX_NARROW_COLUMNS = 32


@jax.tree_util.register_static
@dataclass(frozen=True)
class NotNumbers:
    """Stands for a column, such as one of names, that is an error only if a model reads it."""

    reason: str = field(compare=False)


# A table is an OrderedDict. JAX keeps its order, and would sort the keys of a dict.
Inputs = Array | dict[Hashable, Any]


def as_inputs(x: Any) -> tuple[Inputs, int]:
    """Return `x` as an array or an ordered dict of arrays, and its number of rows."""
    if not is_table(x):
        array = on_device(_read_input(x, "x"))
        rule = "it must be finite. Drop such rows, or pass a dict if x tabulates models"
        refuse(not_finite, array, "x", rule)
        return array, len(array)

    given = read_columns(x, "x")
    copy = on_device if len(given) <= MAX_NARROW_COLUMNS else _copy_for_device
    columns = OrderedDict[Hashable, Any]()
    for name, column in given.items():
        try:
            is_text = isinstance(column, NotNumbers)
            columns[name] = column if is_text else copy(_read_input(column, f"x[{name!r}]"))
        except TypeError as error:
            columns[name] = NotNumbers(str(error))
    lengths = {name: len(column) for name, column in get_numeric_columns(columns).items()}
    if not lengths:
        reasons = " ".join(column.reason for column in columns.values())
        raise ValueError(f"x has no column of numbers. {reasons}".strip())
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of x have lengths {lengths}; they must be equal.")
    return columns, next(iter(lengths.values()))


def on_device(values: Numbers) -> Array:
    """Return a copy. From NumPy, `jnp.array` would compile a program for each new shape."""
    copied = _copy_for_device(values)
    return copied if isinstance(copied, jax.Array) else jax.device_put(copied)


def find_large_integers(x: Inputs) -> frozenset[Hashable]:
    """Return the integer columns that floats would round, such as timestamps; None for an array."""
    columns = get_numeric_columns(x) if isinstance(x, dict) else {None: x}
    limit = 2 ** (jnp.finfo(jnp.result_type(float)).nmant + 1)
    integers = {k: c for k, c in columns.items() if c.dtype.kind in "iu" and not is_traced(c)}
    extremes = {
        k: (int(np.min(c)), int(np.max(c)))
        for k, c in jax.device_get(OrderedDict(integers)).items()
    }
    return frozenset(name for name, (low, high) in extremes.items() if max(-low, high) > limit)


def get_numeric_columns(x: Any) -> dict[Hashable, Any]:
    return OrderedDict((k, column) for k, column in x.items() if not isinstance(column, NotNumbers))


def select_columns(x: Inputs, names: Collection[Hashable]) -> Inputs:
    """Return the named columns of a table, on the device."""
    if not isinstance(x, dict):
        return x
    columns = ((name, x[name]) for name in list_selected_columns(x, names))
    return OrderedDict(
        (k, jax.device_put(c) if isinstance(c, np.ndarray) else c) for k, c in columns
    )


def select_accessed_columns(
    x: Inputs, call: Callable[[dict[Hashable, Any]], Any], one_row: bool = False
) -> Inputs:
    """Return those columns of a wide table that `call(x)` looks up, or all if it does more.

    With `one_row`, `call` gets zeros with the shapes of one row.
    """
    if not isinstance(x, dict) or len(x) <= MAX_NARROW_COLUMNS:
        return x
    recorder = _AccessRecorder(x, one_row)
    try:
        call(recorder)
    except Exception:  # Any error comes again, with its explanation, for the whole table.
        return x
    return OrderedDict((name, x[name]) for name in list_selected_columns(x, recorder.names))


def get_row_shapes(x: Inputs) -> Any:
    """Return the shape of one row, or for a table a dict of those."""
    if not isinstance(x, dict):
        return x.shape[1:]
    return {name: column.shape[1:] for name, column in get_numeric_columns(x).items()}


def list_selected_columns(x: dict[Hashable, Any], names: Collection[Hashable]) -> list[Hashable]:
    """Without a named column of numbers, the first one is kept to count the rows."""
    selected = [name for name in x if name in names and not isinstance(x[name], NotNumbers)]
    return selected or [next(name for name in x if not isinstance(x[name], NotNumbers))]


class _AccessRecorder(dict):
    """A table that records the names that are looked up, and allows nothing else."""

    def __init__(self, columns: dict[Hashable, Any], one_row: bool) -> None:
        self.columns, self.one_row, self.names = columns, one_row, set[Hashable]()

    def __getitem__(self, name: Hashable) -> Array:
        self.names.add(name)
        column = self.columns[name]
        dtype = jax.dtypes.canonicalize_dtype(column.dtype)
        return jnp.zeros(column.shape[1:], dtype) if self.one_row else jnp.asarray(column)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("The function may read any column.")

    __iter__ = __reversed__ = __len__ = __contains__ = __or__ = __ror__ = __reduce_ex__ = _refuse
    get = keys = values = items = copy = pop = _refuse


def _read_input(values: Any, label: str) -> Numbers:
    array = read_array(values, label)
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(
            f"{label} has shape {array.shape}; it needs a first axis of one or more rows."
        )
    return array


def _copy_for_device(values: Numbers) -> Numbers:
    """Integers that JAX's default integer type cannot hold become floats, instead of wrapping."""
    if isinstance(values, jax.Array):
        return jnp.array(values)
    if values.dtype.kind in "iu" and not np.can_cast(values.dtype, dtype := jnp.result_type(int)):
        limits = np.iinfo(dtype)
        if values.size and not limits.min <= int(values.min()) <= int(values.max()) <= limits.max:
            return values.astype(float)
    return np.array(values)
