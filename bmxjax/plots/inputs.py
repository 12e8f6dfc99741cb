"""The inputs at which a plot predicts, and the coordinates along which it draws."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from bmxjax.comparison.stacking import Stack
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.inputs import Inputs, NotNumbers, as_inputs
from bmxjax.models.data.validation import listing, unknown_name
from bmxjax.models.prediction import Prediction
from bmxjax.plots.canvas import require, text
from bmxjax.results.posterior import Posterior

Result = Posterior | Stack | Prediction
Column = Float[np.ndarray, " n"]

_GRID = 200


def fitted_data(result: Result) -> Data | None:
    if isinstance(result, Stack):
        return next(iter(result.fits.values()))._data.gathered()
    return result._data.gathered() if isinstance(result, Posterior) else None


def points(result: Result, x: Any) -> Inputs:
    """Return `x`; by default a grid over the data's one real input, or else the data's rows."""
    require(result, "result", Posterior, Stack, Prediction)
    data = fitted_data(result)
    if x is not None:
        if data is not None:
            data.schema.require_like_x(x, "x")
        return as_inputs(x)[0]
    if data is None:
        raise TypeError("A Prediction does not hold its inputs; pass them as x.")
    columns = jax.tree.leaves(data.x)
    if len(columns) > 1 or columns[0].ndim > 1 or columns[0].dtype.kind != "f":
        return data.x
    return jax.tree.map(
        lambda c: np.linspace(float(c.min()), float(c.max()), _GRID), jax.device_get(data.x)
    )


def predicted(result: Result, x: Inputs, **options: Any) -> Prediction:
    if not isinstance(result, Prediction):
        return result.predict(x, **options)
    if (n := len(jax.tree.leaves(x)[0])) != len(result.mean):
        raise ValueError(f"x has {n} rows, but the Prediction has {len(result.mean)}.")
    return result


def columns_of(x: Inputs) -> dict[Any, Column]:
    """Return the inputs that can be an axis, by name or by position."""
    if not isinstance(x, dict):
        return dict(enumerate(np.asarray(x, float).reshape(len(x), -1).T))
    usable = {name: c for name, c in x.items() if not isinstance(c, NotNumbers) and c.ndim == 1}
    return {name: np.asarray(column, float) for name, column in usable.items()}


def coordinate(x: Inputs, along: Any) -> tuple[Column, str]:
    """Return one column of x, and its label."""
    columns = columns_of(x)
    if along is None and len(columns) != 1:
        raise ValueError(f"x has the columns {listing(columns)}; choose one with along=.")
    along = next(iter(columns)) if along is None else along
    if along not in list(columns):
        raise ValueError(f"In along: {unknown_name(along, 'column', columns)}")
    return columns[along], text(
        along if isinstance(x, dict) else f"x[{along}]" if x.ndim > 1 else "x"
    )


def one_output(values: Any, output: int | None) -> Column:
    """Return one element of vector observations. Infinities become gaps."""
    values = np.asarray(values, float)
    if values.ndim > 1:
        if output not in range(size := values.shape[1]):
            raise ValueError(
                f"Each observation has {size} values; choose one with output=, from 0."
            )
        values = values[:, output]
    return np.where(np.isfinite(values), values, np.nan)
