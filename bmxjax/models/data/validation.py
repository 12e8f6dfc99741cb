"""Checks and wording shared by everything that takes users' input."""

import difflib
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from bmxjax.models.data.units import get_unit, is_dimensionless

Numbers = np.ndarray | jax.Array

_LISTED = 30


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def array_module(*values: Any) -> Any:
    """Return jax.numpy if a value is traced, and otherwise NumPy, which is always 64-bit."""
    return jax.numpy if any(map(is_traced, values)) else np


def as_numbers(value: Any, label: str) -> Numbers:
    """Return `value` as an array of reals, integers or booleans; missing entries become NaN."""
    if not isinstance(unit := get_unit(value), str | None) and not is_dimensionless(unit):
        raise TypeError(
            f"{label} has the unit '{unit}', which cannot be checked here. Express it in the "
            "data's units, and pass the plain numbers."
        )
    if isinstance(value, jax.Array) and not (is_traced(value) or value.is_fully_replicated):
        if not value.is_fully_addressable:
            raise ValueError(
                f"{label} is divided among hosts. Give each host's own rows, as in "
                "Data(x, y, sigma).shard(mesh)."
            )
        value = np.asarray(value)
    if isinstance(value, jax.Array):
        array: Numbers = value
    else:
        try:
            array = np.asarray(fill_masked(value))
        except ValueError as error:
            raise ValueError(
                f"{label} has rows of unequal length; it must be rectangular."
            ) from error
    if array.dtype.kind in "OUST":
        return _parse(np.asarray(array, dtype=object), label)
    if array.dtype.kind in "cmM":
        raise TypeError(f"{label} has dtype {array.dtype}; convert it to real numbers.")
    # JAX takes neither long doubles nor the big-endian numbers of a FITS file.
    if array.dtype.kind == "f" and array.dtype.itemsize > 8:
        return array.astype(float)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def fill_masked(value: Any) -> Any:
    """Return `value` with NaN for the masked entries of NumPy's and astropy's masked arrays."""
    if isinstance(value, list | tuple):
        is_plain = set(map(type, value)) <= {float, int, bool, str, np.float64, np.ndarray}
        return value if is_plain else [fill_masked(entry) for entry in value]
    if not (isinstance(value, np.ndarray) and hasattr(value, "mask")):
        return value
    data = np.asarray(value.unmasked if hasattr(value, "unmasked") else value)
    if not np.any(value.mask):
        return data
    return np.where(value.mask, np.nan, data if data.dtype.kind in "biuf" else data.astype(object))[
        ()
    ]


def _parse(entries: np.ndarray, label: str) -> np.ndarray:
    numbers = np.empty(entries.shape)
    for index, entry in np.ndenumerate(entries):
        try:
            is_missing = entry is None or type(entry).__name__ == "NAType"
            numbers[index] = np.nan if is_missing and index else float(entry)
        except TypeError, ValueError:
            where = f" at row {index[0]}" if index else ""
            raise TypeError(f"{label} holds {entry!r}{where}; it must hold numbers.") from None
    return numbers


def refuse(bad: Any, values: Numbers, label: str, rule: str) -> None:
    """Raise an error that names the first entry of `values` for which `bad(values)` holds."""
    if is_traced(values):
        return
    values = np.asarray(values)
    wrong = bad(values)
    if np.any(wrong):
        index = np.unravel_index(np.argmax(wrong), values.shape)
        value = "NaN" if np.isnan(values[index]) else values[index]
        where = f" at row {index[0]}" if index else ""
        others = f" (one of {np.sum(wrong)} such entries)" if np.sum(wrong) > 1 else ""
        raise ValueError(f"{label} is {value}{where}{others}; {rule}.")


def require_count(label: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{label} must be an integer; got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{label} is {value}; it must be at least {least}.")


def require_number(label: str, value: Any, above: float) -> None:
    array = value if is_traced(value) else np.asarray(value)
    if array.ndim or array.dtype.kind not in "iuf":
        raise TypeError(f"{label} must be one number; got {value!r}.")
    if not is_traced(value) and not above < array < np.inf:
        raise ValueError(f"{label} is {value}; it must be finite and above {above}.")


def require_choice(label: str, value: object, choices: tuple[str, ...]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{label} is {value!r}; it must be one of {choices}.")


def not_finite(values: np.ndarray) -> np.ndarray:
    return ~np.isfinite(values)


def listing(names: Iterable[Any]) -> str:
    names = list(names)
    rest = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(map(repr, names[:_LISTED])) + rest or "none"


def shown(params: Mapping[str, Any]) -> str:
    with np.printoptions(precision=3, threshold=6):
        return ", ".join(f"{name} = {np.array2string(np.asarray(v))}" for name, v in params.items())


def unknown_name(name: Any, kind: str, known: Iterable[Any]) -> str:
    """Say that there is no `kind` called `name`, and what may have been meant."""
    known = list(known)
    close = difflib.get_close_matches(str(name), [str(other) for other in known], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"There is no {kind} named {name!r}; the {kind}s are: {listing(known)}.{hint}"


class Explaining(dict):
    """A dict that raises a helpful error for a missing key."""

    def __init__(self, entries: Mapping[Any, Any], explain: Callable[[Any], Exception]) -> None:
        super().__init__(entries)
        self.explain = explain

    def __missing__(self, key: Hashable) -> Any:
        raise self.explain(key) from None
