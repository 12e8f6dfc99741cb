"""The record of a `Selection`, which holds its whole problem, so that `given` can solve parts."""

import sys
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from bmxjax.selection.conjugate.posterior import Ensemble
from bmxjax.selection.design.matrix import Design
from bmxjax.selection.design.reading import Table
from bmxjax.selection.design.response import Extras
from bmxjax.selection.estimates import Coefficients, Sample, SelectionEstimates
from bmxjax.selection.families import Observations
from bmxjax.selection.gibbs.chains import Settings
from bmxjax.selection.pooling import Pooled
from bmxjax.selection.regression import Regression
from bmxjax.selection.results.draws import Drawn
from bmxjax.selection.results.selection import Selection
from bmxjax.selection.space import Models, Space, Terms
from bmxjax.storage import keys
from bmxjax.storage.encoding import Record, storable
from bmxjax.storage.records import codings, schemas, slabs

# A loaded enumeration is run again if more models than this are asked for.
_LISTED_MODELS = 1000


def pack(selection: Selection) -> Record:
    return {
        "table": pack_table(selection._regression.table),
        "slab": slabs.pack(selection._regression.slab),
        "space": keys.SPACE.pack(selection._space),
        "settings": keys.SETTINGS.pack(selection._settings),
        "entropy": selection._entropy,
        "findings": pack_estimates(selection._estimates),
    }


def unpack(record: Record, model: Any) -> Selection:
    regression = Regression(unpack_table(record["table"], model), slabs.unpack(record["slab"]))
    space = Space(regression.table.terms, **keys.SPACE.unpack(record["space"]))
    settings = Settings(**keys.SETTINGS.unpack(record["settings"]))
    estimates = unpack_estimates(record["findings"], regression, space, settings)
    selection = object.__new__(Selection)
    selection._hold(regression, space, settings, record["entropy"], estimates)
    return selection


def pack_table(table: Table) -> Record:
    terms, observations, kept = table.terms, table.observations, table.kept
    names = {"names": storable(terms.names), "columns": storable(terms.columns)}
    return schemas.pack(table.schema) | {
        "design": keys.DESIGN.pack(table.design),
        "terms": keys.TERMS.pack(terms) | names,
        "coding": codings.pack(table.encode),
        "family": table.family,
        "extras": keys.EXTRAS.pack(table.extras),
        "observations": observations and keys.OBSERVATIONS.pack(observations),
        "mean_weight": table.mean_weight,
        "kept": kept and (kept[0], keys.OBSERVATIONS.pack(kept[1])),
    }


def unpack_table(record: Record, model: Any) -> Table:
    observations, kept = record["observations"], record["kept"]
    return Table(
        Design(**keys.DESIGN.unpack(record["design"])),
        Terms(**keys.TERMS.unpack(record["terms"])),
        codings.unpack(record["coding"], model),
        record["family"],
        Extras(**keys.EXTRAS.unpack(record["extras"])),
        observations and Observations(**keys.OBSERVATIONS.unpack(observations)),
        record["mean_weight"],
        kept and (kept[0], Observations(**keys.OBSERVATIONS.unpack(kept[1]))),
        schemas.unpack(record),
    )


def pack_estimates(estimates: SelectionEstimates) -> Record:
    top = estimates.top(_LISTED_MODELS if estimates.method == "enumerate" else sys.maxsize)
    coefficients = _pack_posterior(estimates.coefficients)
    return keys.ESTIMATES.pack(estimates) | {"top": top, "coefficients": coefficients}


def unpack_estimates(
    record: Record, regression: Regression, space: Space, settings: Settings
) -> SelectionEstimates:
    models, probabilities = record["top"]
    is_cut = record["method"] == "enumerate" and len(models) == _LISTED_MODELS

    @cache
    def enumerated() -> SelectionEstimates:
        return regression.solve(space, "enumerate", settings, np.random.default_rng(0))

    def top(count: int) -> tuple[Models, np.ndarray]:
        if is_cut and count > len(models):
            return enumerated().top(count)
        return models[:count], probabilities[:count]

    coefficients = _unpack_posterior(record["coefficients"], regression)
    return SelectionEstimates(**keys.ESTIMATES.unpack(record), top=top, coefficients=coefficients)


def _pack_posterior(coefficients: Coefficients) -> Record:
    record: Record = {"sample": keys.SAMPLE.pack(coefficients.sample)}
    if isinstance(coefficients, Ensemble):
        pooled, second = coefficients._pooled, coefficients._pooled.second
        record["pooled"] = keys.POOLED.pack(pooled) | {
            "second": (second.data, second.indices, second.indptr)
        }
        record["moments"] = coefficients.moments
    return record


def _unpack_posterior(record: Record, regression: Regression) -> Coefficients:
    sample, p = Sample(**keys.SAMPLE.unpack(record["sample"])), regression.table.design.p
    if "pooled" not in record:
        return Drawn(sample, p)
    assert regression.conjugate is not None
    second = sparse.csr_array(record["pooled"]["second"], shape=(p, p))
    pooled = Pooled(**keys.POOLED.unpack(record["pooled"]), second=second)
    rng = np.random.default_rng(0)
    ensemble = Ensemble(regression.conjugate, lambda: sample.models, rng, pooled)
    ensemble.sample, ensemble.moments = sample, record["moments"]
    return ensemble
