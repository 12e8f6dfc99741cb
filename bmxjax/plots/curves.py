"""Predictions along one input, with their bands, the data and each model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D

from bmxjax.comparison.stacking import Stack
from bmxjax.likelihoods.base import Kind
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.prediction import Prediction, predict
from bmxjax.plots import canvas
from bmxjax.plots.inputs import (
    Column,
    Result,
    coordinate,
    fitted_data,
    one_output,
    points,
    predicted,
)
from bmxjax.plots.weighting import importance
from bmxjax.results.metadata import require_model
from bmxjax.results.posterior import Posterior

# Past this many points, error bars hide one another.
_MAX_ERROR_BARS = 200
_MODEL_STYLE: canvas.Style = {"linestyle": "--", "linewidth": 1.2, "zorder": 2.6}
# A band this many times its median width runs off the axes, if it would stretch them so many times.
_WILD_WIDTH, _WILD_SPAN = 20, 5


def prediction(result: Result, x: Any = None, *, ax: Axes | None = None, **options: Any) -> Axes:
    """Draw the predictive mean and its bands, the data, and each model's mean curve.

    Args:
        result: A `Posterior`, a `Stack`, or a `Prediction` that was made at `x`.
        x: Where to predict. By default a grid over the data's one real input, or else their rows.
        ax: The axes to draw on.
        **options: Those of `side_by_side`.
    """
    axes = canvas.one_axes(ax)
    _draw({None: result}, x, np.array([axes]), **options)
    canvas.legend(axes, widen=ax is None)
    return axes


def side_by_side(
    results: Mapping[str, Result], x: Any = None, *, ax: Any = None, **options: Any
) -> np.ndarray:
    """Draw a `prediction` for each result, such as {"BMA": bma, "BMM": bmm}, on common scales.

    Options:
        along: The column of x for the horizontal axis, by name or position.
        kind, sigma: As for `Posterior.predict`.
        levels: The probability in each band.
        data: Whether to show the fitted data, or another `Data` to show.
        models: Whether to show the models, or the names of some. They do not set the axes' limits.
        output: The element of vector observations to show.
        color, label: Those of the mean and its bands.
    """
    canvas.require(results, "results", Mapping)
    results = canvas.by_name(results, "results", Posterior, Stack, Prediction)
    axes = canvas.panels(ax, len(results), (3.3, 2.8), sharex=True, sharey=True)
    _draw(results, x, axes, **options)
    for panel, name in zip(axes, results):
        panel.set_title(canvas.text(name, 32))
        if ax is None and not panel.get_subplotspec().is_first_col():
            panel.set_ylabel("")
    canvas.legend(axes, widen=ax is None)
    return axes


def _draw(
    results: Mapping[Any, Result],
    x: Any,
    axes: np.ndarray,
    *,
    along: Any = None,
    kind: Kind = "latent",
    sigma: Any = None,
    levels: Sequence[float] | float = (0.68, 0.95),
    data: Data | bool = True,
    models: Iterable[str] | bool = True,
    output: int | None = None,
    color: Any = canvas.INK,
    label: str = "mean",
) -> None:
    canvas.require(data, "data", Data, bool)
    x = points(next(iter(results.values())), x)
    positions, name = coordinate(x, along)
    order = np.argsort(positions, kind="stable")
    made = [predicted(result, x, kind=kind, sigma=sigma) for result in results.values()]
    weights = importance(made)
    if not isinstance(models, bool):
        weights = {model: weights[model] for model in canvas.chosen(models, weights, "model")}

    def line(values: Any) -> Column:
        return one_output(values, output)[order]

    curves = [_model_means(result, x, weights if models else ()) for result in results.values()]
    styles = canvas.model_styles({m: w for m, w in weights.items() if any(m in c for c in curves)})
    envelopes, seen = [], []
    for ax, result, whole, model_curves in zip(axes, results.values(), made, curves):
        bands = {
            level: [*map(line, whole.interval(level))] for level in np.sort(np.ravel(levels))[::-1]
        }
        envelopes.append(_draw_bands(ax, positions[order], line(whole.mean), bands, color, label))
        for model in filter(model_curves.__contains__, styles):
            # Unlike plot, this does not let a model that diverges take over the limits.
            ax.add_artist(
                Line2D(positions[order], line(model_curves[model]), **_MODEL_STYLE | styles[model])
            )
        if isinstance(shown := fitted_data(result) if data is True else data, Data):
            if (fitted := fitted_data(result)) is not None:
                fitted.schema.require_compatible(shown.schema, "data", "result")
            seen.append(_draw_data(ax, shown.gathered(), along, output))
        ax.set(xlabel=name, ylabel="y" if whole.mean.ndim == 1 else f"y[{output}]")
        ax.margins(x=0.02)
    if limits := _tamed_limits(envelopes, seen):
        for ax in [panel for panel in axes if panel.get_autoscaley_on()]:
            ax.set_ylim(limits)


def _draw_bands(
    ax: Axes,
    positions: Column,
    mean: Column,
    bands: dict[float, list[Column]],
    color: Any,
    label: str,
) -> Float[np.ndarray, "lines n"]:
    """Draw the mean and the bands, widest first. Return the lines that were drawn."""
    ax.plot(positions, mean, color=color, label=label, zorder=2.5)
    for depth, (level, (low, high)) in enumerate(bands.items()):
        shade = to_rgba(color, 0.12 + 0.1 * min(depth, 3))
        name = canvas.text(f"{100 * level:.4g}% interval")
        ax.fill_between(positions, low, high, facecolor=shade, label=name)
    return np.vstack([mean, *bands.values()])


def _tamed_limits(envelopes: list[np.ndarray], seen: list[Column]) -> tuple[float, float] | None:
    """Return limits for the data and the bands' narrow parts, if the rest would dwarf them."""
    envelopes = [envelope[:, ~np.isnan(envelope).any(axis=0)] for envelope in envelopes]
    if not (envelopes := [envelope for envelope in envelopes if envelope.size]):
        return None
    core = list(seen)
    for band in envelopes:
        widths = np.ptp(band, axis=0)
        core.append(band[:, widths <= _WILD_WIDTH * np.median(widths)].ravel())
    low, high = np.concatenate(core).min(), np.concatenate(core).max()
    if not np.ptp(np.hstack(envelopes)) > _WILD_SPAN * (high - low) > 0:
        return None
    return low - (high - low) / 8, high + (high - low) / 8


def _draw_data(ax: Axes, data: Data, along: Any, output: int | None) -> Column:
    y, few = one_output(data.y, output), len(data) <= _MAX_ERROR_BARS
    sigma = np.broadcast_to(one_output(data.sigma, output), y.shape)
    ax.errorbar(
        coordinate(data.x, along)[0],
        y,
        sigma if few and sigma.any() else None,
        fmt="o",
        color=canvas.INK,
        markerfacecolor="white" if few else canvas.INK,
        markersize=3.5 if few else 1,
        markeredgewidth=0.8 if few else 0,
        elinewidth=0.8,
        label="data",
        zorder=3 if few else 1.4,
        rasterized=len(data) > 10_000,
    )
    return y


def _model_means(result: Result, x: Inputs, requested: Iterable[Any]) -> dict[Any, np.ndarray]:
    """Return each model's mean: in an Average if it is right, and otherwise within the mix."""
    if isinstance(result, Stack):
        fits = {name: fit for name, fit in result.fits.items() if name in requested}
        return {name: np.asarray(fit.predict(x, kind="mean").mean) for name, fit in fits.items()}
    if isinstance(result, Prediction) or len(result.methods) == 1 or not requested:
        return {}
    components = result._components
    if not require_model(result._combination, "A plot").has_candidates:
        alone = components[0].likelihood.split_models()
        components = [replace(components[0], likelihood=single, weighted=None) for single in alone]
    return {
        name: np.asarray(predict((), [component.predictive(x)], np.ones(1), x, "mean", None).mean)
        for component in components
        if (name := component.likelihood.names[0]) in requested
    }
