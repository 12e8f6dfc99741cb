"""Tell which library an object comes from, without importing it."""

from typing import Any


def is_pandas(value: Any) -> bool:
    """Return whether it is a pandas Series or frame. An astropy table has `iloc` too."""
    return hasattr(type(value), "iloc") and hasattr(type(value), "axes")


def is_xarray(value: Any) -> bool:
    """Return whether it is an xarray DataArray."""
    return hasattr(type(value), "indexes") and hasattr(type(value), "variable")


def is_astropy_table(value: Any) -> bool:
    return hasattr(type(value), "colnames")
