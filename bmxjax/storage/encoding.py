"""A record, which is plain values and arrays in nested dicts, as JSON and a few flat arrays."""

import datetime
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

import jax
import numpy as np
import pandas as pd

Record = dict[str, Any]

# What else may name a column or a level: for each tag, its type, and the ways there and back.
_NAMES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "timestamp": (datetime.datetime, lambda time: time.isoformat(), pd.Timestamp),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "timedelta": (datetime.timedelta, lambda span: pd.Timedelta(span).value, pd.Timedelta),
    "period": (pd.Period, lambda p: [str(p), p.freqstr], lambda parts: pd.Period(*parts)),
    "interval": (pd.Interval, lambda i: [i.left, i.right, i.closed], lambda i: pd.Interval(*i)),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}
_SCALARS: tuple[type, ...] = str, int, float, type(None), np.number, np.bool_
_PLAIN = _SCALARS + tuple(kind for kind, _, _ in _NAMES.values())


def storable(names: Iterable[Any]) -> list[Any]:
    """Return users' names, with the text of any that is an object of their own."""
    return [
        tuple(storable(name))
        if isinstance(name, tuple)
        else (name if isinstance(name, _PLAIN) else str(name))
        for name in names
    ]


def encode(record: Record) -> dict[str, np.ndarray]:
    """Return the UTF-8 of the JSON as "record", and all arrays of each dtype joined as one.

    A netCDF variable for each array would take seconds for an average of many models.
    """
    encoder = _Encoder()
    text = json.dumps(encoder.encode(record), allow_nan=False, separators=(",", ":"))
    arrays = {dtype: np.concatenate(parts) for dtype, parts in encoder.parts.items()}
    return {"record": np.frombuffer(text.encode(), np.uint8)} | {
        dtype: values.view(np.uint8) if dtype == "bool" else values
        for dtype, values in arrays.items()
        if values.size
    }


def decode(variables: Mapping[str, np.ndarray]) -> Record:
    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(decoded, value)]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag == "dict":
            return {decoded(key): decoded(entry) for key, entry in content}
        if tag == "array":
            dtype, start, shape = content
            flat: Any = variables[dtype][start : start + math.prod(shape)] if all(shape) else []
            return np.array(flat, dtype).reshape(shape)
        build = {"tuple": tuple, "float": float}.get(tag) or _NAMES[tag][2]
        return build(decoded(content))

    return decoded(json.loads(variables["record"].tobytes()))


class _Encoder:
    def __init__(self) -> None:
        self.parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self._ends: Counter[str] = Counter()
        # An array that fits share is stored once. Holding it keeps its id from being reused.
        self._seen: dict[int, tuple[Any, list[Any]]] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | jax.Array):
            return {"array": self._append_array(value)}
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return [*map(self.encode, value)]
        if isinstance(value, tuple):
            return {"tuple": [*map(self.encode, value)]}
        if isinstance(value, Mapping):
            return {"dict": [[self.encode(key), self.encode(v)] for key, v in value.items()]}
        for tag, (kind, plain, _) in _NAMES.items():
            if isinstance(value, kind):
                return {tag: self.encode(plain(value))}
        raise TypeError(f"A file cannot hold {value!r}, which is a {type(value).__name__}.")

    def _append_array(self, value: np.ndarray | jax.Array) -> list[Any]:
        if id(value) not in self._seen:
            array = np.asarray(value)
            # netCDF has no floats of 16 bits.
            array = array.astype(np.float32) if array.dtype.name.endswith("float16") else array
            if array.dtype.kind not in "biuf":
                raise TypeError(f"A file cannot hold an array of dtype {array.dtype}.")
            dtype = array.dtype.name
            self._seen[id(value)] = value, [dtype, self._ends[dtype], array.shape]
            self.parts[dtype].append(array.ravel())
            self._ends[dtype] += array.size
        return self._seen[id(value)][1]
