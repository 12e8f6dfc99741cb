"""The probabilities of models and of terms."""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from bmxjax.models.data.validation import require_count
from bmxjax.plots import canvas
from bmxjax.results.posterior import Posterior
from bmxjax.selection.results.selection import Selection

_MAX_ROWS = 40


def model_probabilities(posterior: Posterior, *, count: int = 30, ax: Axes | None = None) -> Axes:
    """Draw the `count` most probable models of an Average, with Monte Carlo errors and priors."""
    canvas.require(posterior, "posterior", Posterior)
    values, errors = posterior.model_probabilities, posterior.model_probability_errors
    ax, order = _bars(
        ax, [*values], np.array([*values.values()]), np.array([*errors.values()]), count
    )
    priors = np.array(posterior._metadata.probabilities)[order]
    ax.plot(priors, range(len(order)), "|", color=canvas.INK, markersize=9, label="prior")
    ax.set_xlabel("posterior probability" + canvas.share_shown(len(order), len(values), "models"))
    ax.set_xlim(0, min(1, 1.2 * max(*values.values(), *priors)))
    above: canvas.Style = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
    ax.legend(frameon=False, fontsize="small", handletextpad=0, **above)
    return ax


def inclusion_probabilities(
    selection: Selection, *, count: int = 30, ax: Axes | None = None
) -> Axes:
    """Draw the `count` most probable terms, with their Monte Carlo errors."""
    canvas.require(selection, "selection", Selection)
    values, errors = selection.inclusion_probabilities, selection.inclusion_error
    ax, order = _bars(ax, list(values.index), values.to_numpy(), errors.to_numpy(), count)
    ax.axvline(0.5, color=canvas.FAINT, linewidth=0.8, linestyle="--", zorder=0)
    ax.set_xlabel("inclusion probability" + canvas.share_shown(len(order), len(values), "terms"))
    return ax


def top_models(selection: Selection, *, count: int = 30, ax: Axes | None = None) -> Axes:
    """Draw which terms the `count` most probable models have. A model's width is its probability.

    The rows are the terms in any of these models, the most probable first, up to 40.
    """
    canvas.require(selection, "selection", Selection)
    top = selection.top_models(count)
    ranked = selection.inclusion_probabilities.sort_values(ascending=False, kind="stable").index
    used = set().union(*top["terms"]) or {ranked[0]}
    terms = [term for term in ranked if term in used][:_MAX_ROWS]
    members = np.array([[term in model for model in top["terms"]] for term in terms], float)
    edges, rows = np.append(0, top["probability"].cumsum()), np.arange(len(terms) + 1) - 0.5
    ax = canvas.named_rows(ax, terms)
    ax.pcolormesh(edges, rows, members, cmap=ListedColormap(["0.94", "C0"]), vmin=0, vmax=1)
    # Lines between very narrow models would paint over them.
    apart = edges[1:-1][np.diff(edges)[1:] > edges[-1] / 150]
    ax.vlines(apart, rows[0], rows[-1], color="white", linewidth=0.5)
    ax.hlines(rows[1:-1], 0, edges[-1], color="white", linewidth=1)
    ax.set(xlim=(0, edges[-1]), xlabel=f"cumulative probability of the top {len(top)} models")
    ax.set_ylabel(canvas.share_shown(len(terms), len(used), "terms").strip(" ()"))
    return ax


def _bars(
    ax: Axes | None,
    names: list[Any],
    values: Float[np.ndarray, " names"],
    errors: Float[np.ndarray, " names"],
    count: int,
) -> tuple[Axes, np.ndarray]:
    require_count("count", count, 1)
    order = np.argsort(-values, kind="stable")[:count]
    ax, rows = canvas.named_rows(ax, [names[index] for index in order]), range(len(order))
    ax.barh(rows, values[order], 0.7, xerr=errors[order] if errors.any() else None, color="C0")
    # In a column of their own, the numbers cover nothing and show what is too small to see.
    numbers = ax.secondary_yaxis("right")
    numbers.set_yticks(rows, [f"{v:.3f}" if v >= 1e-3 else f"{v:.1g}" for v in values[order]])
    numbers.tick_params(length=0, labelsize="small")
    ax.set_xlim(0, 1)
    return ax, order
