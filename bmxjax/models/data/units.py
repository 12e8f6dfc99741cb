"""Physical units of users' arrays: astropy's, pint's, and xarray's `units` attribute.

bmxjax computes with plain numbers. It compares units and never converts them, since a conversion
with an offset, as of a temperature or a magnitude, is wrong for a standard deviation.
"""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from bmxjax.models.data.libraries import is_astropy_table, is_pandas, is_xarray

Unit = Hashable  # A library's unit object, its text, or None for plain numbers.

# What tells pint's delta_degC from degC, and astropy's mag(AB) from mag.
_ZERO_POINT = re.compile(r"delta_|(?<=mag)\(.*\)")


def get_unit(values: Any) -> Unit:
    """Return the unit of an array or a column."""
    if type(values) is np.ndarray:
        return None
    if is_pandas(values):  # In pandas, any attribute may be a column or a label.
        return getattr(values.dtype, "units", None) if values.ndim == 1 else None
    if is_xarray(values):
        text = values.attrs.get("units")
        unit = get_unit(values.variable.data)
        return text if unit is None and isinstance(text, str) and text else unit
    if not hasattr(values, "ndim"):
        return None
    unit = getattr(values, "unit", None)
    unit = getattr(values, "units", None) if unit is None else unit
    # A file's column with a blank unit has none, unlike a dimensionless quantity.
    return None if hasattr(type(values), "quantity") and is_dimensionless(unit) else unit


def is_dimensionless(unit: Unit) -> bool:
    return str(unit) in ("", "dimensionless")


def get_column_units(table: Any) -> dict[Hashable, Unit]:
    """Return the units of a table's columns by name. An array's unit has the key None."""
    if isinstance(table, Mapping) or is_astropy_table(table):
        units = {name: get_unit(table[name]) for name in table.keys()}  # noqa: SIM118
    elif is_pandas(table) and table.ndim == 2:
        units = {name: getattr(dtype, "units", None) for name, dtype in table.dtypes.items()}
    else:
        units = {None: get_unit(table)}
    return {name: unit for name, unit in units.items() if unit is not None}


def strip_unit(values: Any) -> Any:
    """Return the numbers of `values`, with any mask."""
    if get_unit(values) is None:
        return values
    if is_pandas(values):
        return values.pint.magnitude
    if is_xarray(values):
        return strip_unit(values.variable.data)
    return values.magnitude if hasattr(values, "magnitude") else values.value


def square_unit(unit: Any) -> Unit:
    """Return the unit of a variance, or None if `unit` is known only as text."""
    if unit is None or isinstance(unit, str):
        return None
    return getattr(unit, "function_unit", unit) ** 2


def require_unit(
    actual: Unit, expected: Unit, label: str, reference: str, is_difference: bool = False
) -> None:
    """Raise if both units are known and differ. Plain numbers take the unit of their context."""
    if actual is None or expected is None:
        return
    texts = {_ZERO_POINT.sub("", str(u)) if is_difference else str(u) for u in (actual, expected)}
    if len(texts) == 1 or actual == expected:
        return
    scaling = ", by a factor alone, since it measures a difference" if is_difference else ""
    raise ValueError(
        f"{label} has the unit '{actual}', but {reference} has the unit '{expected}'. Pass its "
        f"plain numbers after converting them to that unit{scaling}."
    )
