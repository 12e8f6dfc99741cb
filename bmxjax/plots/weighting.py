"""The models' weights, along one input or over two."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm, Normalize

from bmxjax.models.data.inputs import Inputs
from bmxjax.models.data.validation import listing
from bmxjax.models.prediction import Prediction
from bmxjax.plots import canvas
from bmxjax.plots.inputs import (
    Column,
    Result,
    columns_of,
    coordinate,
    one_output,
    points,
    predicted,
)

_MAX_MAPS = 9
_ROUNDING = 1e-6
# A scale runs to 1 if some weight passes this.
_FILLS = 0.5


def weights(
    result: Result,
    x: Any = None,
    *,
    along: Any = None,
    models: Iterable[str] | None = None,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each model's mean weight along one input. The arguments are those of `prediction`.

    Rows of several columns that are not in order along that input are drawn as dots.
    """
    x = points(result, x)
    positions, name = coordinate(x, along)
    values, ranking = _weights(result, x, models, output)
    order, steps = np.argsort(positions, kind="stable"), np.diff(positions)
    is_curve = len(columns_of(x)) == 1 or all(steps > 0) or all(steps < 0)
    dots: canvas.Style = {} if is_curve else {"linestyle": "none", "marker": ".", "markersize": 3}
    axes = canvas.one_axes(ax)
    for model, style in canvas.model_styles(ranking).items():
        axes.plot(positions[order], values[model][order], **style | dots)
    axes.update_datalim([(positions[0], 0), (positions[0], axes.dataLim.y1 > _FILLS)])
    axes.margins(0.02, 0.03)
    axes.set(xlabel=name, ylabel="weight")
    canvas.legend(axes, widen=ax is None)
    return axes


def weight_map(
    result: Result,
    x: Any = None,
    *,
    along: Sequence[Any] | None = None,
    models: Iterable[str] | None = None,
    output: int | None = None,
    ax: Any = None,
) -> np.ndarray:
    """Map the weights over two inputs, with a panel for each of `models`, or the weightiest nine.

    `along` names the horizontal and the vertical column. Rows on a lattice, which may have holes,
    are drawn as cells, and others as dots.
    """
    x = points(result, x)
    along = list(columns_of(x)) if along is None else along
    if isinstance(along, str) or not isinstance(along, Sequence) or len(along) != 2:
        raise ValueError(f"along must be a pair from the columns of x: {listing(columns_of(x))}.")
    (across, bottom), (up, left) = (coordinate(x, column) for column in along)
    values, ranking = _weights(result, x, models, output)
    if models is None:
        leading = sorted(ranking, key=lambda model: -ranking[model])[:_MAX_MAPS]
        values = {model: value for model, value in values.items() if model in leading}
    every = np.nan_to_num([*values.values()])
    # Weights that can leave [0, 1] get a scale that shows their sign.
    colours = (
        ScalarMappable(Normalize(0, 1 if every.max() > _FILLS else every.max()), "viridis")
        if every.min() > -_ROUNDING and every.max() < 1 + _ROUNDING
        else ScalarMappable(CenteredNorm(0, np.abs(every).max()), "RdBu_r")
    )
    axes = canvas.panels(ax, len(values), (2.8, 2.4), sharex=True, sharey=True)
    for panel, (model, weight) in zip(axes, values.items()):
        _draw_map(panel, across, up, weight, cmap=colours.cmap, norm=colours.norm, rasterized=True)
        panel.set_title(canvas.text(model, 28), fontsize="medium")
        if panel.xaxis.get_tick_params().get("labelbottom", True):
            panel.set_xlabel(bottom)
        if panel.yaxis.get_tick_params().get("labelleft", True):
            panel.set_ylabel(left)
    label = "weight" + canvas.share_shown(len(values), len(ranking), "models")
    axes[0].figure.colorbar(colours, ax=list(axes), label=label, aspect=18 * (len(axes) + 2) // 3)
    return axes


def importance(predictions: Iterable[Prediction]) -> dict[Any, float]:
    """Return each model's largest weight anywhere, relative to the largest in its prediction."""
    largest: dict[Any, float] = {}
    for prediction in predictions:
        maxima = {model: np.abs(np.nan_to_num(w)).max() for model, w in prediction.weights.items()}
        top = max(maxima.values(), default=0) or 1
        for model, maximum in maxima.items():
            largest[model] = max(largest.get(model, 0), maximum / top)
    return largest


def _weights(
    result: Result, x: Inputs, models: Iterable[str] | None, output: int | None
) -> tuple[dict[Any, Column], dict[Any, float]]:
    made = predicted(result, x, kind="mean")
    if not made.weights:
        raise ValueError("This Prediction has no weights, since it does not combine models.")
    names = made.weights if models is None else canvas.chosen(models, made.weights, "model")
    ranking = importance([made])
    return {m: one_output(made.weights[m], output) for m in names}, {m: ranking[m] for m in names}


def _draw_map(ax: Axes, across: Column, up: Column, weight: Column, **style: Any) -> None:
    (columns, column), (rows, row) = (np.unique(c, return_inverse=True) for c in (across, up))
    n, cells = len(weight), len(columns) * len(rows)
    if cells > min(50 * n, max(n, n**2 / 4)) or min(len(columns), len(rows)) < 2:
        ax.scatter(across, up, c=weight, s=np.clip(6000 / n, 2, 30), linewidths=0, **style)
        return
    # Rows that differ only in other inputs share a cell, which shows their mean.
    indices = row * len(columns) + column
    counts = np.ma.masked_equal(np.bincount(indices, minlength=cells), 0)
    means = np.bincount(indices, weight, cells) / counts
    ax.pcolormesh(columns, rows, means.reshape(len(rows), -1), shading="nearest", **style)
