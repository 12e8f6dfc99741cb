"""Axes, labels, colours and legends, as every plot has them."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from bmxjax.models.data.validation import unknown_name
from bmxjax.results.posterior import Posterior

Style = dict[str, Any]

INK, FAINT = "0.1", "0.72"
# The eighth colour of matplotlib's cycle is the grey of the rest.
_MAX_COLOURS = 7
_MAX_NAME_LENGTH = 36
_FINE_BINS = 100
_TEX = {letter: f"\\{letter}" for letter in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\^{}",
    "~": r"\~{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
}


def text(name: Any, width: int | None = None) -> str:
    """Return a user's name so that matplotlib shows it as it is, wrapped to any `width`."""
    plain = str(name) if width is None else textwrap.fill(str(name), width)
    if mpl.rcParams["text.usetex"]:
        return plain.translate(str.maketrans(_TEX))
    plain = plain.replace("$", r"\$") if mpl.rcParams["text.parse_math"] else plain
    # A legend drops a label that starts with an underscore.
    return f"\N{ZERO WIDTH SPACE}{plain}" if plain.startswith("_") else plain


def labels(names: Iterable[Any]) -> list[str]:
    """Return names as `text`. A long one loses its middle, unless that is what tells it apart."""
    full, half = [str(name) for name in names], _MAX_NAME_LENGTH // 2
    short = [f"{n[: half - 1]}…{n[-half:]}" if len(n) > _MAX_NAME_LENGTH else n for n in full]
    counts = Counter(short)
    return [text(cut if counts[cut] == 1 else name) for name, cut in zip(full, short)]


def share_shown(shown: int, total: int, kind: str) -> str:
    """Return what an axis label adds if some things were left out."""
    return f" ({shown} of {total} {kind})" if shown < total else ""


def one_axes(ax: Axes | None, size: tuple[float, float] = (5.2, 3.5)) -> Axes:
    if ax is None:
        return plt.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes; got {type(ax).__name__}.")
    return ax


def panels(
    ax: Any, count: int, size: tuple[float, float], most_columns: int = 3, **shared: Any
) -> np.ndarray:
    """Return `count` axes in a flat array. A new figure gives each this `size`."""
    if ax is not None:
        axes = np.ravel(ax)
        if len(axes) != count or not all(isinstance(item, Axes) for item in axes):
            raise ValueError(
                f"ax has {len(axes)} entries; this plot needs {count} matplotlib Axes."
            )
        return axes
    rows = math.ceil(count / most_columns)
    columns = math.ceil(count / rows)
    whole = size[0] * columns + 0.5, size[1] * rows + 0.4
    _, grid = plt.subplots(
        rows, columns, figsize=whole, squeeze=False, layout="constrained", **shared
    )
    for index in range(count, grid.size):
        grid.flat[index].remove()
        grid.flat[index - columns].tick_params(labelbottom=True)
    return grid.ravel()[:count]


def named_rows(ax: Axes | None, names: Iterable[Any], height: float = 0.22) -> Axes:
    """Return axes with the names from top to bottom, at 0, 1, 2, ..."""
    shown = labels(names)
    ax = one_axes(ax, (4.2 + 0.075 * max(map(len, shown)), 1.1 + height * max(len(shown), 4)))
    ax.set_yticks(range(len(shown)), shown)
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    return ax


def model_styles(importance: Mapping[Any, float]) -> dict[Any, Style]:
    """Return a line style for each model: colours for the weightiest, and grey for the rest."""
    leading = sorted(importance, key=lambda name: -importance[name])[:_MAX_COLOURS]
    leading = [name for name in importance if name in leading]
    styles: dict[Any, Style] = {
        name: {"color": f"C{index}", "label": label}
        for index, (name, label) in enumerate(zip(leading, labels(leading)))
    }
    rest = [name for name in importance if name not in styles]
    for name, label in zip(rest, [f"{len(rest)} more", *[None] * len(rest)]):
        styles[name] = {"color": FAINT, "label": label, "linewidth": 0.6, "zorder": 1.5}
    return styles


def draw_density(ax: Axes, edges: np.ndarray, masses: np.ndarray, **style: Any) -> None:
    """Draw the density of some bins: as a curve if they are fine, and otherwise as steps."""
    positions, density = (edges[1:] + edges[:-1]) / 2, masses / np.diff(edges)
    if len(masses) < _FINE_BINS:
        positions, density = np.repeat(edges, 2), np.pad(np.repeat(density, 2), 1)
    ax.plot(positions, density, linewidth=1.3, **style)
    shade = ax.fill_between(positions, density, facecolor=style["color"], alpha=0.2)
    shade.sticky_edges.y.append(0)


def legend_entries(axes: Iterable[Axes]) -> dict[str, Any]:
    """Return a handle for each different label."""
    found = [pair for ax in axes for pair in zip(*ax.get_legend_handles_labels())]
    return {label: handle for handle, label in found}


def legend(axes: Any, widen: bool) -> None:
    """Add one legend: at the side if it is large or serves several axes.

    `widen` says that the figure is ours, and may grow to hold it.
    """
    axes = np.ravel(axes)
    if not (entries := legend_entries(axes)):
        return
    corner = max(axes, key=lambda ax: (ax.get_position().x1, ax.get_position().y1))
    longest = max(map(len, entries))
    outside = len(axes) > 1 or len(entries) > 6 or longest > 24
    location = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if outside else {}
    corner.legend(entries.values(), entries, frameon=False, fontsize="small", **location)
    if outside and widen:
        corner.figure.set_figwidth(corner.figure.get_figwidth() + 0.5 + 0.065 * longest)


def require(value: Any, label: str, *kinds: type) -> None:
    if isinstance(value, Posterior) and value.failed:
        raise ValueError(f"{label} is a data set that was not fitted. {' '.join(value.problems)}")
    if not isinstance(value, kinds):
        requested = " or a ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{label} must be a {requested}; got {type(value).__name__}.")


def by_name(results: Any, label: str, *kinds: type) -> dict[Any, Any]:
    """Return one result, under the name None, or several in a dict."""
    named = dict(results) if isinstance(results, Mapping) else {None: results}
    if not named:
        raise ValueError(f"{label} is empty; give at least one.")
    for name, result in named.items():
        require(result, label if name is None else f"{label}[{name!r}]", *kinds)
    return named


def overlay_styles(names: Iterable[Any]) -> list[Style]:
    """Return a colour and a label for each of the results that `by_name` gave."""
    names = list(names)
    return [
        {"color": f"C{index}", "label": None if name is None else label}
        for index, (name, label) in enumerate(zip(names, labels(names)))
    ]


def chosen(names: Any, known: Iterable[Any], kind: str) -> list[Any]:
    """Return a name or several as a list, after checking that each is `known`."""
    names, known = [names] if isinstance(names, str) else list(names), list(known)
    if not names:
        raise ValueError(f"{kind}s is empty; name at least one.")
    for name in names:
        if name not in known:
            raise ValueError(unknown_name(name, kind, known))
    return names
