"""Marginals, pairs and traces of a posterior's parameters."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from scipy import ndimage
from scipy.special import ndtr, softmax

from bmxjax.kernels.resampling import resample
from bmxjax.plots import canvas
from bmxjax.results.posterior import Posterior
from bmxjax.results.submodel import SubmodelPosterior
from bmxjax.results.summary import element_names

Posteriors = Posterior | Mapping[str, Posterior]

_MAX_PANELS, _MAX_PAIRED = 12, 6
_LEVELS = 0.95, 0.68
_DOTS = 1000
_EDGES = np.linspace(-5, 5, 81)


class _Element(NamedTuple):
    """One number in a parameter."""

    parameter: str
    indices: tuple[int, ...]

    def of(self, values: np.ndarray) -> np.ndarray:
        index: Any = ..., *self.indices
        return values[index]


def marginals(
    posterior: Posteriors,
    parameters: Iterable[str] | None = None,
    *,
    truth: Mapping[str, Any] | None = None,
    ax: Any = None,
) -> np.ndarray:
    """Draw each parameter's density, given that it exists: exactly if possible, or as a histogram.

    Args:
        posterior: One, or a dict of several to overlay.
        parameters: Names such as "a", "beta" or "beta[0]". By default the first 12 numbers.
        truth: Values to mark, by parameter.
        ax: One axes for each number.
    """
    named = canvas.by_name(posterior, "posterior", Posterior)
    elements = _elements(named.values(), parameters, _MAX_PANELS)
    axes = canvas.panels(ax, len(elements), (2.6, 1.9), 4)
    for panel, (name, element), true in zip(
        axes, elements.items(), _truths(truth, named, elements)
    ):
        _draw_marginal(panel, named, element, true)
        panel.set_xlabel(canvas.text(name, 28))
    axes[0].set_ylabel("posterior density")
    canvas.legend(axes, widen=ax is None)
    return axes


def pairs(
    posterior: Posteriors,
    parameters: Iterable[str] | None = None,
    *,
    truth: Mapping[str, Any] | None = None,
    ax: Any = None,
) -> np.ndarray:
    """Draw a corner plot, whose contours hold 68% and 95%. By default it has the first 6 numbers.

    The arguments are those of `marginals`, and the axes are a square array. A panel stays empty
    if no model has both its parameters.
    """
    named = canvas.by_name(posterior, "posterior", Posterior)
    elements = _elements(named.values(), parameters, _MAX_PAIRED)
    size, names, truths = len(elements), list(elements), _truths(truth, named, elements)
    side = 1.7 if size > 2 else 2.2
    axes: Any = canvas.panels(ax, size**2, (side, side), size).reshape(size, size)
    for index, element in enumerate(elements.values()):
        _draw_marginal(axes[index, index], named, element, truths[index])
    for (row, column), panel in np.ndenumerate(axes):
        if column > row:
            panel.set_axis_off()
            continue
        if column < row:
            for result, style in zip(named.values(), canvas.overlay_styles(named)):
                _draw_pair(
                    panel, result, elements[names[column]], elements[names[row]], style["color"]
                )
            panel.plot(truths[column], truths[row], "+", color=canvas.INK, markersize=9)
            panel.set(xlim=axes[column, column].get_xlim(), ylim=axes[row, row].get_xlim())
            panel.yaxis.set_major_locator(plt.MaxNLocator(3))
            panel.set_ylabel(canvas.text(names[row], 18) if column == 0 else "")
        panel.xaxis.set_major_locator(plt.MaxNLocator(3))
        panel.set_xlabel(canvas.text(names[column], 18) if row == size - 1 else "")
        panel.tick_params(
            labelbottom=row == size - 1, labelleft=column == 0 < row, labelsize="small"
        )
    if entries := canvas.legend_entries(axes.diagonal()):
        made = axes[0, -1].legend(entries.values(), entries, frameon=False, loc="upper right")
        made.set_in_layout(False)
    return axes


def traces(
    posterior: Posterior, parameters: Iterable[str] | None = None, *, ax: Any = None
) -> np.ndarray:
    """Draw the chains of each parameter. The arguments are those of `marginals`.

    An Average shows the most probable model that has the parameter, since its resampled `draws`
    would hide a chain that is stuck.
    """
    canvas.require(posterior, "posterior", Posterior)
    elements = _elements([posterior], parameters, _MAX_PANELS)
    columns = 1 if len(elements) <= 4 else 2
    axes = canvas.panels(ax, len(elements), (5 / columns**0.5, 1.4), columns, sharex=True)
    for panel, (name, element) in zip(axes, elements.items()):
        component = max(_having(posterior, element), key=lambda pair: pair[1])[0]
        is_shared = (
            sum(element.parameter in component.draws for component in posterior._components) > 1
        )
        panel.plot(element.of(component.draws[element.parameter]).T, linewidth=0.5, alpha=0.8)
        given = f", given {component.likelihood.names[0]}" if is_shared else ""
        panel.set_title(canvas.text(name + given, 56), loc="left", fontsize="small")
        panel.margins(x=0)
        if panel.xaxis.get_tick_params().get("labelbottom", True):
            panel.set_xlabel("draw")
    return axes


def _elements(
    posteriors: Iterable[Posterior], requested: Iterable[str] | None, most: int
) -> dict[str, _Element]:
    known = {
        label: _Element(name, index)
        for posterior in posteriors
        for name, shape in posterior._shapes.items()
        if any(name in component.draws for component in posterior._components)
        for label, index in zip(element_names(name, shape), np.ndindex(shape))
    }
    if not known:
        raise ValueError("This posterior has no parameters to draw.")
    if requested is None:
        return dict(list(known.items())[:most])
    whole = dict.fromkeys([*(element.parameter for element in known.values()), *known])
    return {
        label: element
        for name in canvas.chosen(requested, whole, "parameter")
        for label, element in known.items()
        if name in (label, element.parameter)
    }


def _truths(
    truth: Mapping[str, Any] | None, named: dict[Any, Posterior], elements: dict[str, _Element]
) -> list[float]:
    shapes = {name: shape for result in named.values() for name, shape in result._shapes.items()}
    known = {name: np.asarray(value, float) for name, value in (truth or {}).items()}
    for name in canvas.chosen(known, shapes, "parameter") if known else ():
        if known[name].shape != shapes[name]:
            raise ValueError(f"truth[{name!r}] has shape {known[name].shape}, not {shapes[name]}.")
    return [
        float(element.of(known[element.parameter])) if element.parameter in known else np.nan
        for element in elements.values()
    ]


def _having(posterior: Posterior, *elements: _Element) -> list[tuple[SubmodelPosterior, float]]:
    """Return the components that have these parameters, and their shares among themselves."""
    pairs = [
        (component, log_weight)
        for component, log_weight in zip(posterior._components, posterior._shares.log_weights)
        if all(element.parameter in component.draws for element in elements)
    ]
    # Models whose prior probability is 0 still have posteriors.
    shares = softmax(np.nan_to_num([log_weight for _, log_weight in pairs])) if pairs else []
    return [(component, share) for (component, _), share in zip(pairs, shares) if share > 0]


def _draw_marginal(ax: Axes, named: dict[Any, Posterior], element: _Element, true: float) -> None:
    for posterior, style in zip(named.values(), canvas.overlay_styles(named)):
        parts: list[Any] = [
            (*map(element.of, component.marginal(element.parameter)), share)
            for component, share in _having(posterior, element)
        ]
        if parts:
            means, sds, masses = map(
                np.concatenate, zip(*[(m, s, np.full(len(m), w / len(m))) for m, s, w in parts])
            )
            canvas.draw_density(ax, *_density(means, sds, masses), **style)
    if np.isfinite(true):
        ax.axvline(true, color=canvas.INK, linestyle=":", linewidth=1, label="truth")
    ax.set_yticks([])
    ax.margins(x=0.02)
    ax.locator_params(axis="x", nbins=4)


def _density(means: np.ndarray, sds: np.ndarray, masses: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the edges and masses of bins, for a mixture of normals and points."""
    low, high = (
        np.quantile(means + sign * 4 * sds, level, weights=masses, method="inverted_cdf")
        for sign, level in [(-1, 0.001), (1, 0.999)]
    )
    exact = sds > 0
    edges = np.histogram_bin_edges([low, high], 300 if exact.all() else 40)
    smooth = np.diff(ndtr((edges[:, None] - means[exact]) / sds[exact]) @ masses[exact])
    return edges, smooth + np.histogram(means[~exact], edges, weights=masses[~exact])[0]


def _draw_pair(ax: Axes, posterior: Posterior, across: _Element, up: _Element, color: str) -> None:
    if not (parts := _having(posterior, across, up)):
        return
    points = np.hstack([[e.of(c.flat_draws[e.parameter]) for e in (across, up)] for c, _ in parts])
    count = points.shape[1] // len(parts)
    masses = np.repeat([share / count for _, share in parts], count)
    dots = resample(masses, _DOTS, 0.5)
    ax.plot(*points[:, dots], ".", color=color, markersize=2, alpha=0.3, mew=0, rasterized=True)
    if contours := _contours(points, masses):
        *surface, heights = contours
        shades = [to_rgba(color, 0.15), to_rgba(color, 0.35)]
        ax.contourf(*surface, [*heights, np.inf], colors=shades)
        ax.contour(*surface, heights, colors=color, linewidths=0.9)


def _contours(
    points: Float[np.ndarray, "2 n"], masses: Float[np.ndarray, " n"]
) -> tuple[np.ndarray, ...] | None:
    """Return a grid, a smoothed density on it, and the heights that enclose the `_LEVELS`."""
    centre, covariance = points @ masses, np.cov(points, aweights=masses, ddof=0)
    if not np.linalg.det(covariance) > 1e-10 * covariance[0, 0] * covariance[1, 1]:
        return None  # The points lie on a line.
    # Smoothing where the points are uncorrelated keeps a narrow ridge narrow.
    root, step = np.linalg.cholesky(covariance), _EDGES[1] - _EDGES[0]
    white, middles = np.linalg.solve(root, points - centre[:, None]), _EDGES[1:] - step / 2
    binned = np.histogram2d(white[0], white[1], _EDGES, weights=masses)[0]
    density = ndimage.gaussian_filter(binned, 2.0)
    at_points = ndimage.map_coordinates(density, (white - middles[0]) / step, order=1)
    heights = np.quantile(at_points, 1 - np.array(_LEVELS), weights=masses, method="inverted_cdf")
    grid = np.tensordot(root, np.meshgrid(middles, middles, indexing="ij"), 1)
    return (
        (*grid + centre[:, None, None], density, heights) if 0 < heights[0] < heights[1] else None
    )
