"""The record of `Selections`: its tables, what the responses share, and those fitted alone."""

from dataclasses import replace
from typing import Any

import pandas as pd

from bmxjax.selection.design.projections import Projections
from bmxjax.selection.enumeration.batched import Sums
from bmxjax.selection.enumeration.multi_response import MultiResponseEnumeration
from bmxjax.selection.gibbs.chains import Settings
from bmxjax.selection.regression import Regression
from bmxjax.selection.results.selections import Selections
from bmxjax.selection.space import Space
from bmxjax.storage import keys
from bmxjax.storage.encoding import Record, storable
from bmxjax.storage.records import schemas, selections, slabs


def pack(many: Selections) -> Record:
    record = keys.SELECTIONS.pack(many) | {
        "names": storable(many._names),
        "levels": storable(many._names.names),
        "slab": slabs.pack(many._slab),
        "space": keys.SPACE.pack(many._space),
        "settings": keys.SETTINGS.pack(many._settings),
        "alone": {
            index: selections.pack(selection) for index, selection in many._individual_fits.items()
        },
        "sums": [],
    }
    if many._batched.any():
        together = many._enumeration
        record["sums"] = [(indices, keys.SUMS.pack(sums)) for indices, sums in together.stored]
        record["table"] = selections.pack_table(together.regression.table)
        record["projections"] = keys.PROJECTIONS.pack(together.projections)
    return record | schemas.pack(many._schema)


def unpack(record: Record, model: Any) -> Selections:
    many = object.__new__(Selections)
    for name, value in keys.SELECTIONS.unpack(record).items():
        setattr(many, name, value)
    levels = record["levels"]
    many._names = pd.Index(record["names"], tupleize_cols=len(levels) > 1).set_names(levels)
    many._schema = replace(schemas.unpack(record), y_labels=tuple(many._names.tolist()))
    many._slab, space = slabs.unpack(record["slab"]), keys.SPACE.unpack(record["space"])
    many._settings = Settings(**keys.SETTINGS.unpack(record["settings"]))
    many._individual_fits = {
        index: selections.unpack(packed, model) for index, packed in record["alone"].items()
    }
    if "table" in record:
        table = selections.unpack_table(record["table"], model)
        many._space = Space(table.terms, **space)
        many._enumeration = MultiResponseEnumeration(
            Regression(table, many._slab, is_validated=True),
            Projections(table.design, **keys.PROJECTIONS.unpack(record["projections"])),
            many._space,
            many._method,
            many._settings.checkpoint_store,
            [(indices, Sums(**keys.SUMS.unpack(packed))) for indices, packed in record["sums"]],
        )
    else:
        many._space = Space(next(iter(many._individual_fits.values()))._terms, **space)
    return many
