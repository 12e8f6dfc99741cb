"""The records of what posteriors are made of: data, and the fit of one submodel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bmxjax.likelihoods.base import Likelihood
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.inputs import NotNumbers
from bmxjax.results.diagnostics import ConvergenceReport, Diagnostics
from bmxjax.results.submodel import Evidence, ExactNormal, SubmodelPosterior
from bmxjax.storage import keys
from bmxjax.storage.encoding import Record, storable
from bmxjax.storage.records import schemas


def pack_fit(fit: SubmodelPosterior | str | None) -> Record | str | None:
    if not isinstance(fit, SubmodelPosterior):
        return fit
    record = {
        "method": fit.method,
        "draws": fit.draws,
        "evidence": keys.EVIDENCE.pack(fit.evidence()),
        "shape": fit.shape,
        "normal": fit.normal and keys.EXACT_NORMAL.pack(fit.normal),
        "verdict": None,
        "weighted": fit.weighted and fit.weighted(),
    }
    if convergence := fit.convergence:
        record["verdict"] = {
            "diagnostics": {
                k: keys.DIAGNOSTICS.pack(v) for k, v in convergence.diagnostics.items()
            },
            "smallest_ess": convergence.smallest_ess,
            "problems": convergence.problems,
        }
    return record


def unpack_fit(record: Any, likelihood: Any) -> Any:
    """Return what `pack_fit` was given. The likelihood may be only `Named`."""
    if not isinstance(record, dict):
        return record
    draws, normal, weighted = record["draws"], record["normal"], record["weighted"]
    if convergence := record["verdict"]:
        diagnostics = {
            name: Diagnostics(**keys.DIAGNOSTICS.unpack(diagnostics))
            for name, diagnostics in convergence["diagnostics"].items()
        }
        convergence = ConvergenceReport(
            diagnostics, convergence["smallest_ess"], convergence["problems"]
        )
    return SubmodelPosterior(
        likelihood,
        record["method"],
        draws,
        partial(Evidence, **keys.EVIDENCE.unpack(record["evidence"])),
        record["shape"],
        normal and ExactNormal(**keys.EXACT_NORMAL.unpack(normal)),
        convergence,
        weighted and (lambda: weighted),
    )


def unpack_fits(records: list[Any], likelihoods: Sequence[Any], data: Data) -> list[Any]:
    """Return the fits of one data set, which detect a later change in their black boxes."""
    fits = map(unpack_fit, records, likelihoods)
    return [
        fit.with_host_references(data.x)
        if isinstance(fit, SubmodelPosterior) and isinstance(fit.likelihood, Likelihood)
        else fit
        for fit in fits
    ]


def pack_data(data: Data) -> Record:
    data = data.gathered()
    x: Any = data.x
    if isinstance(x, dict):
        columns = [
            column.reason if isinstance(column, NotNumbers) else column for column in x.values()
        ]
        x = dict(zip(storable(x), columns))
    sigma = data.sigma if data.covariance is None else 0.0
    record = {"x": x, "y": data.y, "sigma": sigma, "covariance": data.covariance}
    return record | schemas.pack(data.schema)


def unpack_data(record: Record) -> Data:
    if isinstance(x := record["x"], dict):
        x = {
            name: NotNumbers(column) if isinstance(column, str) else column
            for name, column in x.items()
        }
    data = Data(x, record["y"], record["sigma"], covariance=record["covariance"])
    data.schema = replace(schemas.unpack(record), large_integers=data.schema.large_integers)
    return data
