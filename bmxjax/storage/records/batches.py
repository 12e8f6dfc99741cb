"""The record of a `PosteriorBatch`."""

from typing import Any

import jax.numpy as jnp

from bmxjax.models.data.dataset import DataBatch
from bmxjax.models.model import NumPyroModel
from bmxjax.results.batch import PosteriorBatch
from bmxjax.results.metadata import ModelMetadata
from bmxjax.results.submodel import SubmodelPosterior
from bmxjax.storage import keys, reference_predictions
from bmxjax.storage.encoding import Record, storable
from bmxjax.storage.records import parts


def pack(batch: PosteriorBatch) -> Record:
    fits = [posterior._fits for posterior in batch]
    return {
        "outline": keys.METADATA.pack(batch._metadata),
        "labels": storable(batch.labels),
        "data": [*map(parts.pack_data, batch._batch)],
        "fits": [[*map(parts.pack_fit, fit)] for fit in fits],
        "probes": [_probe(dataset_fits, batch._batch) for dataset_fits in zip(*fits)],
        "entropy": batch._entropy,
    }


def unpack(record: Record, model: Any) -> PosteriorBatch:
    metadata = ModelMetadata(**keys.METADATA.unpack(record["outline"]))
    batch = DataBatch(dict(zip(record["labels"], map(parts.unpack_data, record["data"]))))
    is_fitted = [
        not isinstance(fit, dict) or fit["method"] != "failed" for fit, *_ in record["fits"]
    ]
    first = is_fitted.index(True)
    declared = reference_predictions.declaration(model, metadata, batch[first])
    shared = reference_predictions.likelihoods(declared, batch.aligned(first), record["probes"])
    fits = []
    for index, data in enumerate(batch):
        likelihoods = shared
        if is_fitted[index] and any(
            isinstance(member, NumPyroModel) for member in getattr(model, "models", ())
        ):
            likelihoods = model.for_data(data).likelihoods(data, jnp.result_type(float))
        fits.append(parts.unpack_fits(record["fits"][index], likelihoods, data))
    return PosteriorBatch(declared, list(zip(*fits)), batch, record["entropy"])


def _probe(fits: tuple[SubmodelPosterior | str, ...], batch: DataBatch) -> Record | None:
    """One data set vouches for a submodel in them all, since each length would compile anew."""
    for index, fit in enumerate(fits):
        if isinstance(fit, SubmodelPosterior) and fit.method != "failed":
            data = batch.aligned(index)
            return {"data": parts.pack_data(data)} | reference_predictions.of(fit, data)
    return None
