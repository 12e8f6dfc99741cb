"""Bayesian model averaging and model mixing on JAX."""

import importlib
import os
from typing import TYPE_CHECKING, Any

import jax

# A TPU has no float64. JAX names the platform on import, so no backend has to be initialised here.
if "JAX_ENABLE_X64" not in os.environ and not (jax.config.jax_platforms or "").startswith("tpu"):
    jax.config.update("jax_enable_x64", True)

from bmxjax import kernels
from bmxjax.comparison.compare import compare
from bmxjax.comparison.stacking import Stack, stack
from bmxjax.inference.fit import fit
from bmxjax.inference.fit_batch import fit_batch
from bmxjax.inference.unconstrained import Unconstrained, unconstrained
from bmxjax.models import weights
from bmxjax.models.average import Average
from bmxjax.models.data.dataset import Data, DataBatch
from bmxjax.models.fusion import Fusion
from bmxjax.models.mixture import Mixture
from bmxjax.models.model import Model
from bmxjax.models.prediction import Prediction
from bmxjax.models.scores import Scores
from bmxjax.results.batch import PosteriorBatch
from bmxjax.results.diagnostics import ConvergenceWarning
from bmxjax.results.posterior import Posterior

if TYPE_CHECKING:
    from bmxjax import plots
    from bmxjax.calibration.combinations import calibrate
    from bmxjax.calibration.result import Calibration
    from bmxjax.calibration.selections import calibrate_selection
    from bmxjax.calibration.simulation import Simulations, simulate
    from bmxjax.inference.optimize import Optimum, laplace_evidence, optimize
    from bmxjax.selection import model_priors, slabs
    from bmxjax.selection.design.sufficient import SufficientStatistics
    from bmxjax.selection.differentiable import inclusion_probabilities
    from bmxjax.selection.results.selection import Selection
    from bmxjax.selection.results.selections import Selections
    from bmxjax.selection.select import select
    from bmxjax.storage.files import load, save

__all__ = [
    "Average",
    "Calibration",
    "ConvergenceWarning",
    "Data",
    "DataBatch",
    "Fusion",
    "Mixture",
    "Model",
    "Optimum",
    "Posterior",
    "PosteriorBatch",
    "Prediction",
    "Scores",
    "Selection",
    "Selections",
    "Simulations",
    "Stack",
    "SufficientStatistics",
    "Unconstrained",
    "calibrate",
    "calibrate_selection",
    "compare",
    "fit",
    "fit_batch",
    "inclusion_probabilities",
    "kernels",
    "laplace_evidence",
    "load",
    "model_priors",
    "optimize",
    "plots",
    "save",
    "select",
    "simulate",
    "slabs",
    "stack",
    "unconstrained",
    "weights",
]


# What a first fit does not need is imported on first use, from these modules.
_DEFERRED_IMPORTS = {
    "calibration.combinations": ["calibrate"],
    "calibration.result": ["Calibration"],
    "calibration.selections": ["calibrate_selection"],
    "calibration.simulation": ["Simulations", "simulate"],
    "inference.optimize": ["Optimum", "laplace_evidence", "optimize"],
    "selection.design.sufficient": ["SufficientStatistics"],
    "selection.differentiable": ["inclusion_probabilities"],
    "selection.results.selection": ["Selection"],
    "selection.results.selections": ["Selections"],
    "selection.select": ["select"],
    "storage.files": ["load", "save"],
}
_DEFERRED_MODULES = {
    "model_priors": "selection.model_priors",
    "plots": "plots",
    "slabs": "selection.slabs",
}


def __getattr__(name: str) -> Any:
    if name in _DEFERRED_MODULES:
        return importlib.import_module(f"bmxjax.{_DEFERRED_MODULES[name]}")
    for module, names in _DEFERRED_IMPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"bmxjax.{module}"), name)
    raise AttributeError(f"module 'bmxjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
