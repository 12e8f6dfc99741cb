"""Calibration: whether held-out values and simulated truths fall where the posterior says."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import binom

from bmxjax.models.data.validation import as_numbers, refuse, require_count
from bmxjax.models.prediction import Prediction
from bmxjax.plots import canvas
from bmxjax.results.summary import element_names

_BAND: canvas.Style = {"facecolor": "0.88", "linewidth": 0, "zorder": 0}
_MAX_PANELS = 36


def calibration(
    prediction: Prediction | Mapping[str, Prediction], y: Any, *, ax: Axes | None = None
) -> Axes:
    """Draw the share of held-out `y` inside each central interval, against its probability.

    A curve below the diagonal is overconfident. At each probability, a calibrated prediction of
    independent values is in the band 95% of the time. For measurements, predict with
    kind="observed".
    """
    named = canvas.by_name(prediction, "prediction", Prediction)
    pits = [prediction.score(y).pit for prediction in named.values()]
    for pit in pits:
        refuse(np.isnan, pit, "The predictive CDF", "drop the rows at which no model predicts")
    axes, levels, n = canvas.one_axes(ax, (3.8, 3.7)), np.linspace(0, 1, 101), pits[0].size
    axes.plot([0, 1], [0, 1], color="0.4", linewidth=0.8, linestyle="--")
    for pit, style in zip(pits, canvas.overlay_styles(named)):
        needed = np.sort(np.abs(2 * pit.ravel() - 1))
        # A value so far out that its CDF rounds to 0 or 1 is in no interval.
        axes.plot(levels, np.searchsorted(needed, levels) / n, **style)
    band = np.array(binom.interval(0.95, n, levels)) / n
    axes.fill_between(levels, *band, label=canvas.text("95% if calibrated"), **_BAND)
    axes.set(xlim=(0, 1), ylim=(0, 1), box_aspect=1)
    axes.set(xlabel="probability of the central interval", ylabel="share of values inside")
    canvas.legend(axes, widen=ax is None)
    return axes


def ranks(ranks: Any, draws: int, *, bins: int | None = None, ax: Any = None) -> np.ndarray:
    """Draw histograms of the ranks from simulation-based calibration, which should be flat.

    A U means that the posterior is too narrow, a hump too wide, and a slope biased. Each bar of a
    right posterior is in the band 99% of the time.

    Args:
        ranks: For each simulation, how many draws were below the truth: an array of shape
            (simulations, ...), or a dict or data frame of them by parameter.
        draws: How many draws each rank counts among, so that it runs from 0 to `draws`.
        bins: By default one for every 20 simulations, from 5 to 20.
        ax: One axes for each number that was ranked.
    """
    require_count("draws", draws, 1)
    if bins is not None:
        require_count("bins", bins, 1)
    columns = _columns(ranks if hasattr(ranks, "items") else {"parameter": ranks}, draws)
    axes = canvas.panels(ax, len(columns), (2.6, 1.9), 4)
    for panel, (name, values) in zip(axes, columns.items()):
        n = len(values)
        count = min(bins or np.clip(n // 20, 5, 20), draws + 1)
        edges = np.linspace(0, draws + 1, count + 1).round() - 0.5
        # Bins may hold unequal numbers of ranks, so each is shown against its own expectation.
        shares = np.diff(edges) / (draws + 1)
        low, high = np.array(binom.interval(0.99, n, shares)) / (n * shares)
        panel.stairs(high, edges, baseline=low, fill=True, **_BAND)
        panel.axhline(1, color="0.4", linewidth=0.8, linestyle="--")
        panel.stairs(np.histogram(values, edges)[0] / (n * shares), edges, color="C0", lw=1.5)
        panel.set(xlim=edges[[0, -1]], xlabel=canvas.text(f"rank of {name}", 28))
        panel.set_ylim(0, 1.05 * panel.dataLim.y1)
    axes[0].set_ylabel("count / expected")
    return axes


def _columns(ranks: Any, draws: int) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {}
    for name, given in ranks.items():
        values = np.asarray(as_numbers(given, "ranks"), float)
        if not values.ndim or not values.size:
            raise ValueError(f"ranks has shape {values.shape}; it needs a row for each simulation.")
        rule = f"a rank is a whole number from 0 to draws, which is {draws}"
        refuse(lambda r: ~((r >= 0) & (r <= draws) & (r == r.round())), values, "ranks", rule)
        flat = values.reshape(len(values), -1).T
        columns.update(zip(element_names(str(name), values.shape[1:]), flat))
    if not 0 < len(columns) <= _MAX_PANELS:
        raise ValueError(f"ranks has {len(columns)} columns; pass 1 to {_MAX_PANELS} at a time.")
    return columns
