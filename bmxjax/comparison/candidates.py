"""Several fits to the same data."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from bmxjax.models.data.dataset import Data
from bmxjax.models.data.inputs import Inputs, NotNumbers
from bmxjax.models.data.validation import listing
from bmxjax.results.diagnostics import ConvergenceWarning
from bmxjax.results.posterior import Posterior

MAX_PARETO_K = 0.7


class CandidateModels:
    """Named posteriors that were checked to share their data, with their leave-one-out results."""

    def __init__(self, fits: Mapping[str, Posterior] | Posterior) -> None:
        if isinstance(fits, Posterior) and fits._is_average:
            fits = {name: fits.given(name) for name in fits.methods}
        if not isinstance(fits, Mapping) or not fits:
            raise TypeError(
                "fits must be a dict from names to results of fit, such as {'bma': post1, 'bmm': "
                f"post2}}, or the result for an Average; got {type(fits).__name__}."
            )
        self.fits = dict(fits)
        for name, posterior in self.fits.items():
            if not isinstance(posterior, Posterior):
                raise TypeError(
                    f"fits[{name!r}] is a {type(posterior).__name__}; it must come from fit."
                )
        # Sharded data have padded arrays.
        self._data = {name: posterior._data.gathered() for name, posterior in self.fits.items()}
        names = list(self.fits)
        for index, name in enumerate(names):
            for other in names[:index]:
                self._data[other].schema.require_compatible(self._data[name].schema, name, other)
                if difference := _difference(self._data[other], self._data[name]):
                    raise ValueError(
                        f"{other!r} and {name!r} were fitted to different data: {difference}. "
                        "Scores compare only on the same observations, in the same order and units."
                    )
        self.left_out = [posterior._left_out for posterior in self.fits.values()]
        self._warn()

    @property
    def log_densities(self) -> Float[np.ndarray, "n fits"]:
        return np.column_stack([scores.log_density for scores in self.left_out])

    @property
    def x(self) -> Inputs:
        """The inputs, with every column that any fit had."""
        inputs: list[Any] = [data.x for data in self._data.values()]
        if not isinstance(inputs[0], dict):
            return inputs[0]
        return OrderedDict(item for x in inputs for item in x.items())

    def _warn(self) -> None:
        counts = {
            name: int(np.sum(scores.pareto_k > MAX_PARETO_K))
            for name, scores in zip(self.fits, self.left_out)
        }
        if doubtful := [name for name, count in counts.items() if count]:
            warnings.warn(
                f"Pareto k is above {MAX_PARETO_K} at up to {max(counts.values())} rows for "
                f"{listing(doubtful)}. Such rows sway the fit, so its leave-one-out score is too "
                "hopeful. Refit without them, and score them with predict(x).score(y).",
                ConvergenceWarning,
                stacklevel=4,
            )


def _difference(first: Data, second: Data) -> str | None:
    if first.y.shape != second.y.shape:
        return f"y has shape {first.y.shape} in one and {second.y.shape} in the other"
    if isinstance(first.x, dict) != isinstance(second.x, dict):
        return "x is a table in one and an array in the other"
    pairs: dict[str, tuple[Any, Any]] = {"y": (first.y, second.y)}
    if isinstance(first.x, dict):
        pairs |= {f"x[{k!r}]": (first.x[k], second.x[k]) for k in first.x if k in second.x}
    else:
        pairs["x"] = first.x, second.x
    for label, (one, other) in pairs.items():
        if one is other or isinstance(one, NotNumbers) or isinstance(other, NotNumbers):
            continue
        if one.shape != other.shape:
            return f"{label} has shape {one.shape} in one and {other.shape} in the other"
        precision = max(np.finfo(a.dtype).eps if a.dtype.kind == "f" else 0 for a in (one, other))
        differs = ~np.isclose(one, other, rtol=4 * precision, atol=0, equal_nan=True)
        if differs.any():
            return f"{label} differs at row {np.argwhere(differs)[0, 0]}"
    return None
