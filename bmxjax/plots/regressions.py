"""The coefficients of a spike-and-slab regression."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bmxjax.models.data.validation import require_count
from bmxjax.plots import canvas
from bmxjax.selection.results.selection import Selection


def coefficients(
    selection: Selection | Mapping[str, Selection],
    *,
    level: float = 0.95,
    count: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """Draw the means and central intervals, zeros included, of the `count` most probable columns.

    Of several selections, such as an average and its best model, the first sets the rows.
    """
    named = canvas.by_name(selection, "selection", Selection)
    require_count("count", count, 1)
    probabilities = next(iter(named.values())).coefficients["probability"]
    columns = probabilities.sort_values(ascending=False, kind="stable").index[:count]
    axes = canvas.named_rows(ax, columns, 0.14 + 0.08 * len(named))
    shifts = np.linspace(-0.5, 0.5, len(named) + 2)[1:-1]
    for result, shift, style in zip(named.values(), shifts, canvas.overlay_styles(named)):
        table = result.summary(level)[: len(result.coefficients)].reindex(columns)
        rows = np.arange(len(columns)) + shift
        axes.hlines(rows, table["low"], table["high"], color=style["color"], linewidth=1.2)
        axes.plot(table["mean"], rows, "o", markersize=4, **style)
    axes.axvline(0, color=canvas.FAINT, linewidth=0.8, zorder=0)
    axes.set_xlabel(canvas.text(f"coefficient: mean and {100 * level:.4g}% interval"))
    canvas.legend(axes, widen=ax is None)
    return axes


def spike_and_slab(
    selection: Selection, column: Hashable, *, prior: bool = False, ax: Axes | None = None
) -> Axes:
    """Draw one coefficient's posterior, and with `prior=True` its prior.

    The slab's area is the inclusion probability. The spike at 0 holds the rest, and has its own
    scale, on the right.
    """
    canvas.require(selection, "selection", Selection)
    table = selection.coefficients
    (column,) = canvas.chosen([column], table.index, "column")
    mean, sd, inclusion = table.iloc[list(table.index).index(column)]
    ax = canvas.one_axes(ax)
    spikes = ax.twinx()
    spikes.vlines(0, 0, 1 - inclusion, color="C1", linewidth=2)
    spikes.plot(0, 1 - inclusion, "o", color="C1", clip_on=False)
    ax.plot([], [], "o-", color="C1", label=f"spike: {1 - inclusion:.4g}")
    if inclusion > 0 and sd > 0:
        centre = mean / inclusion
        spread = np.sqrt(max((sd**2 - mean * centre * (1 - inclusion)) / inclusion, 0))
        bins = 300 if selection._regression.conjugate else 40
        edges = centre + spread * np.linspace(-4.5, 4.5, bins + 1)
        masses = _slab_masses(selection.posterior_cdf, column, edges)
        canvas.draw_density(ax, edges, masses, color="C0", label=f"slab: {inclusion:.4g}")
    if prior:
        edges = np.linspace(*ax.get_xlim(), 301)
        density = _slab_masses(selection.prior_cdf, column, edges) / np.diff(edges)
        ax.plot((edges[1:] + edges[:-1]) / 2, density, "--", color="0.4", label="prior slab")
        spikes.plot(0, _spike(selection.prior_cdf, column), "_", color="0.4", markersize=12)
        ax.plot([], [], "_", color="0.4", markersize=12, label="prior spike")
    ax.set(xlabel=canvas.text(f"coefficient of {column}", 50), ylabel="density of the slab")
    ax.set_ylim(0, 1.3 * ax.get_ylim()[1])
    spikes.set_ylim(0, 1.3)
    spikes.set_yticks([0, 0.25, 0.5, 0.75, 1])
    spikes.set_ylabel("probability of exactly 0", color="C1")
    ax.legend(frameon=False, fontsize="small", loc="upper center", ncols=2)
    return ax


def _spike(cdf: Callable[..., Any], column: Hashable) -> float:
    return np.diff(cdf(column, [-1e-200, 0]))[0]


def _slab_masses(cdf: Callable[..., Any], column: Hashable, edges: np.ndarray) -> np.ndarray:
    return np.maximum(np.diff(cdf(column, edges) - _spike(cdf, column) * (edges >= 0)), 0)
