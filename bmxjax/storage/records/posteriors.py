"""The record of a `Posterior`."""

from typing import Any

import numpy as np

from bmxjax.results.metadata import ModelMetadata
from bmxjax.results.posterior import Posterior
from bmxjax.storage import keys, reference_predictions
from bmxjax.storage.encoding import Record
from bmxjax.storage.records import parts


def pack(posterior: Posterior) -> Record:
    if posterior.failed:
        raise ValueError(f"This data set has no posterior to save. {' '.join(posterior.problems)}")
    data, components_by_index = (
        posterior._data.gathered(),
        dict(zip(posterior._indices, posterior._components)),
    )
    fits = [
        fit if isinstance(fit, str) else components_by_index.get(i)
        for i, fit in enumerate(posterior._fits)
    ]
    return {
        "outline": keys.METADATA.pack(posterior._metadata),
        "data": parts.pack_data(data),
        "fits": [*map(parts.pack_fit, fits)],
        "probes": [
            reference_predictions.of(components_by_index[i], data)
            if i in components_by_index
            else None
            for i in range(len(fits))
        ],
        "given": posterior._given,
        "choices": posterior._choices,
    }


def unpack(record: Record, model: Any) -> Posterior:
    metadata = ModelMetadata(**keys.METADATA.unpack(record["outline"]))
    data = parts.unpack_data(record["data"])
    declared = reference_predictions.declaration(model, metadata, data)
    likelihoods = reference_predictions.likelihoods(declared, data, record["probes"])
    fits = parts.unpack_fits(record["fits"], likelihoods, data)
    posterior = Posterior(declared, fits, data, np.random.default_rng(0), record["given"])
    posterior._choices = record["choices"]
    posterior._loaded_log_likelihood = record.get("log_likelihood")
    return posterior
