"""The inputs that weights vary along, and their scale in the data."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bmxjax._compiler.graph import Source
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.inputs import (
    NotNumbers,
    as_inputs,
    get_numeric_columns,
    select_accessed_columns,
    select_columns,
)
from bmxjax.models.data.schema import Schema
from bmxjax.models.data.validation import Numbers, listing, not_finite, refuse
from bmxjax.models.model import Function
from bmxjax.models.tracing import Signature, trace

_MAX_CANDIDATES = 20_000


class Coordinates(eqx.Module):
    """A vector that is read from one observation's x, with each element's range and moments."""

    read: Callable[[Any], Any]
    low: Float[Numbers, " size"]
    high: Float[Numbers, " size"]
    mean: Float[Numbers, " size"]
    sd: Float[Numbers, " size"]
    schema: Schema = eqx.field(static=True)
    # The order of the table that set the scale, for a function that reads it by position.
    order: tuple[Hashable, ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls, x: Any, columns: Any, label: str
    ) -> tuple[Coordinates, Float[np.ndarray, "n size"]]:
        """Return the coordinates, and their standardised values in `x`."""
        if isinstance(x, str):
            raise TypeError(
                f"The first argument must be the data's x, which sets the scale; got {x!r}. Name "
                f"columns with {label}=."
            )
        schema = Schema(x.schema.x_units if isinstance(x, Data) else Schema.of(x).x_units)
        x = x.gathered().x if isinstance(x, Data) else as_inputs(x)[0]
        if columns is None and isinstance(x, dict):
            columns = [name for name, column in x.items() if not isinstance(column, NotNumbers)]
            if len(columns) > 1:
                raise ValueError(
                    f"x has the columns {listing(columns)}; say with {label}= which of them the "
                    "weights depend on."
                )
        order: tuple[Hashable, ...] = ()
        if callable(columns) and isinstance(x, dict):
            order = tuple(get_numeric_columns(select_accessed_columns(x, columns, one_row=True)))
        if not callable(columns):
            several = isinstance(columns, list | tuple | np.ndarray) or hasattr(columns, "tolist")
            columns = _Columns(tuple(columns) if several and np.ndim(columns) else (columns,))
        function = Function.of(lambda row, _: _flat(columns(row)))
        program = trace(function, label, {}, Signature({}, x, jnp.result_type(float)))
        x = select_columns(x, {path[0].key for path in program.inputs(Source.ROW) if path})
        points = np.asarray(jax.vmap(lambda row: program({}, row))(x), float)
        refuse(not_finite, points, label, "the weights need finite inputs")
        low, high = points.min(axis=0), points.max(axis=0)
        if np.any(low == high):
            raise ValueError(
                f"Element {np.argmax(low == high)} of {label} is {low[np.argmax(low == high)]} at "
                "every row, which gives it no scale. Leave it out; the weights have an intercept."
            )
        mean, sd = points.mean(axis=0), points.std(axis=0)
        return cls(columns, low, high, mean, sd, schema, order), (points - mean) / sd

    @property
    def size(self) -> int:
        return len(self.low)

    def raw(self, x: Any) -> Float[Array, " size"]:
        if self.order and isinstance(x, dict):
            columns = OrderedDict[Hashable, Any]()
            for name in self.order:
                with suppress(KeyError):  # New rows may lack a column that is not read.
                    columns[name] = x[name]
            x = columns
        return _flat(self.read(x))

    def standard(self, x: Any) -> Float[Array, " size"]:
        raw = self.raw(x)
        return (raw - jnp.asarray(self.mean, raw.dtype)) / jnp.asarray(self.sd, raw.dtype)


def spread_out(points: Float[np.ndarray, "n size"], count: int) -> Float[np.ndarray, "count size"]:
    """Return up to `count` of the points, each the farthest from those before it."""
    points = np.unique(points, axis=0)  # Sorted, so that the order of the rows does not matter.
    points = points[:: 1 + len(points) // _MAX_CANDIDATES]
    chosen, gaps = [np.argmin(np.sum(points**2, axis=1))], np.full(len(points), np.inf)
    for _ in range(min(count, len(points)) - 1):
        gaps = np.minimum(gaps, np.sum((points - points[chosen[-1]]) ** 2, axis=1))
        chosen.append(gaps.round(9).argmax())
    return points[chosen]


class _Columns(eqx.Module):
    names: tuple[Hashable, ...] = eqx.field(static=True)  # None stands for the whole of x.

    def __call__(self, x: Any) -> list[Array]:
        for name in self.names:
            if isinstance(name, str) and not isinstance(x, dict):
                raise TypeError(f"The weights read the column {name!r}, but x is an array.")
        return [x if name is None else x[name] for name in self.names]


def _flat(values: Any) -> Float[Array, " size"]:
    flat = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(values)])
    return flat if jnp.issubdtype(flat.dtype, jnp.floating) else flat.astype(float)
