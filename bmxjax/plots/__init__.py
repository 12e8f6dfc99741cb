"""Matplotlib views of results.

Each function draws on the axes in `ax=`, or on a new figure, and returns the axes. None changes
matplotlib's settings, and each follows the style in force.
"""

from bmxjax.plots.curves import prediction, side_by_side
from bmxjax.plots.parameters import marginals, pairs, traces
from bmxjax.plots.probabilities import inclusion_probabilities, model_probabilities, top_models
from bmxjax.plots.regressions import coefficients, spike_and_slab
from bmxjax.plots.uniformity import calibration, ranks
from bmxjax.plots.weighting import weight_map, weights

__all__ = [
    "calibration",
    "coefficients",
    "inclusion_probabilities",
    "marginals",
    "model_probabilities",
    "pairs",
    "prediction",
    "ranks",
    "side_by_side",
    "spike_and_slab",
    "top_models",
    "traces",
    "weight_map",
    "weights",
]
