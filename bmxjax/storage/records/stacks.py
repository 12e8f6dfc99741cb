"""The record of a `Stack`."""

from collections.abc import Mapping
from typing import Any

from bmxjax.comparison.stacking import Stack, mixture_of_fits
from bmxjax.models.data.validation import listing
from bmxjax.results.posterior import Posterior
from bmxjax.storage.encoding import Record, storable
from bmxjax.storage.records import posteriors


def pack(stack: Stack) -> Record:
    weights = stack.weights
    return {
        "names": storable(stack.fits),
        "fits": [posteriors.pack(fit) for fit in stack.fits.values()],
        "weights": posteriors.pack(weights)
        if isinstance(weights, Posterior)
        else [weights[name] for name in stack.fits],
    }


def unpack(record: Record, model: Any) -> Stack:
    names, weights = record["names"], record["weights"]
    models, *weighting = model if isinstance(model, tuple) and model else (model,)
    varies = isinstance(weights, dict)
    if model is not None and len(weighting) not in ((1, 2) if varies else (0,)):
        raise TypeError(
            "This Stack's weights depend on x, so model= must be (models, weights) or (models, "
            "weights, prior), with the weights and the prior that stack was given."
            if varies
            else "This Stack's weights are constant, so model= takes only the fits' declarations."
        )
    if not isinstance(models, Mapping):
        models = dict.fromkeys(names, models)
    if set(models) != set(names):
        raise ValueError(f"model= has {listing(models)}, but the Stack has {listing(names)}.")
    fits = {name: posteriors.unpack(fit, models[name]) for name, fit in zip(names, record["fits"])}
    if not varies:
        return Stack(fits, dict(zip(names, weights)))
    mixture = mixture_of_fits(names, *weighting) if weighting else None
    return Stack(fits, posteriors.unpack(weights, mixture))
