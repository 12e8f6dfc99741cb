"""A few stored predictions, by which `load` knows the models that were fitted."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from bmxjax._runtime.backends import take
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.densities import DistributionLikelihood
from bmxjax.likelihoods.imported import WholeLikelihood
from bmxjax.models.combination import Combination
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.validation import listing
from bmxjax.models.prediction import predict
from bmxjax.results.leave_one_out import log_likelihoods
from bmxjax.results.metadata import ModelMetadata, Named
from bmxjax.results.submodel import SubmodelPosterior
from bmxjax.storage.encoding import Record
from bmxjax.storage.records import parts

_DRAWS, _ROWS = 3, 16
# Wide enough for another machine's rounding, or a black box's solver.
_TOLERANCES = {"float64": 1e-6, "float32": 2e-3}
_REMEDY = "Pass the declaration that was fitted, or leave model= out for all but predictions."


def of(component: SubmodelPosterior, data: Data) -> Record:
    """Return a few draws, and what they predict. A probe that adds "data" is for those instead."""
    likelihood: Likelihood | Named = component.likelihood
    if isinstance(likelihood, Named):
        assert likelihood.probe is not None
        return likelihood.probe
    chosen, rows = np.zeros(component.shape, bool), _spaced(len(data), _ROWS)
    chosen.flat[_spaced(chosen.size, _DRAWS)] = True
    few = component.take(chosen)
    return {
        "fit": parts.pack_fit(few),
        "rows": rows,
        "dtype": jnp.result_type(float).name,
        "values": _values(few, data, rows),
    }


def declaration(model: Any, metadata: ModelMetadata, data: Data) -> Combination | ModelMetadata:
    """Return `model` for these data, if it has the stored metadata; or with no model, that."""
    if model is None:
        return metadata
    if not isinstance(model, Combination):
        raise TypeError(
            f"model must be the {metadata.kind} that was fitted; got {type(model).__name__}."
        )
    model = model.for_data(data)
    _require_metadata(ModelMetadata.of(model), metadata)
    return model


def likelihoods(
    model: Combination | ModelMetadata, data: Data, probes: list[Record | None]
) -> Sequence[Likelihood | Named]:
    """Return each submodel's likelihood, after checking it; or with no model, its names."""
    if isinstance(model, ModelMetadata):
        names = [[name] for name in model.names] if model.has_candidates else [[*model.names]]
        return [*map(Named, names, probes)]
    traced = model.likelihoods(data, jnp.result_type(float))
    for index, (likelihood, probe) in enumerate(zip(traced, probes)):
        if probe is not None:
            probed = parts.unpack_data(probe["data"]) if "data" in probe else data
            if (reread := model.for_data(probed)) is not model:  # A NumPyro model holds its data.
                likelihood = reread.likelihoods(probed, jnp.result_type(float))[index]
            _require_same(parts.unpack_fit(probe["fit"], likelihood), probed, probe)
    return traced


def _require_metadata(given: ModelMetadata, stored: ModelMetadata) -> None:
    for label, ours, theirs in [
        ("kind", given.kind, stored.kind),
        ("models", given.names, stored.names),
        ("parameters' shapes", given.shapes, stored.shapes),
    ]:
        if ours != theirs:
            raise ValueError(f"model= has the {label} {ours}, but the file has {theirs}. {_REMEDY}")
    if not np.allclose(given.probabilities, stored.probabilities, rtol=1e-6, atol=0):
        raise ValueError(
            f"model= has the prior probabilities {given.probabilities}, but the file has "
            f"{stored.probabilities}. {_REMEDY}"
        )


def _require_same(component: SubmodelPosterior, data: Data, probe: Record) -> None:
    tolerance = max(_TOLERANCES[probe["dtype"]], _TOLERANCES[jnp.result_type(float).name])
    found = _values(component, data, probe["rows"])
    for label, stored in probe["values"].items():
        now, finite = found.get(label, np.full_like(stored, np.nan)), stored[np.isfinite(stored)]
        unit = np.median(np.abs(finite)) if label in ("mean", "sd") and finite.size else 1
        differs = ~np.isclose(now, stored, tolerance, tolerance * unit, equal_nan=True)
        if differs.any():
            index = tuple(np.argwhere(differs)[0])
            where = f"at row {probe['rows'][index[0]]}" if index else "over the data"
            raise ValueError(
                f"model= is not what was fitted. For {listing(component.likelihood.names)}, its "
                f"{label} {where} is {now[index]:.8g}, but the file has {stored[index]:.8g}. "
                f"{_REMEDY}"
            )


def _values(few: SubmodelPosterior, data: Data, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Every row is evaluated, since a black box or a covariance may need them all."""
    likelihood, values = few.likelihood, dict[str, Any]()
    if isinstance(likelihood, WholeLikelihood) and likelihood.row is None:
        draws = few.flat_draws
        totals = [likelihood.program(take(draws, i), None)[0] for i in range(few.shape[1])]
        return {"log likelihood": np.array(np.mean(totals, dtype=float))}
    # A distribution may have no mean, and its density says all there is to say.
    if not any(isinstance(part, DistributionLikelihood) for part in likelihood.parts("latent")):
        predictives = [few.predictive(data.x)]
        made = predict(
            likelihood.names, predictives, np.ones(1), data.x, "latent", None, on_host=True
        )
        values = {"mean": made.mean, "sd": made.sd}
        values |= {f"weight of {name!r}": weight for name, weight in made.weights.items()}
    pointwise = log_likelihoods(few, data)[0].T
    values = {label: np.asarray(array, float)[rows] for label, array in values.items()}
    return values | {"log density": pointwise[rows], "mean log density": np.array(pointwise.mean())}


def _spaced(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
