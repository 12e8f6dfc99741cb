"""The record of a `Schema`. It is an optional entry, which data with no units or labels lack."""

from bmxjax.models.data.schema import Schema, Units
from bmxjax.storage.encoding import Record, storable


def pack(schema: Schema) -> Record:
    """Return the entries to add to the record of the data."""
    if schema == Schema():
        return {}
    record = {
        "x_units": _pack_units(schema.x_units),
        "x_labels": schema.x_labels and tuple(storable(schema.x_labels)),
        "y_units": _pack_units(schema.y_units),
        "y_labels": schema.y_labels and tuple(storable(schema.y_labels)),
    }
    return {"schema": record}


def unpack(parent: Record) -> Schema:
    if (record := parent.get("schema")) is None:
        return Schema()
    return Schema(
        x_units=record["x_units"],
        x_labels=record["x_labels"],
        y_units=record["y_units"],
        y_labels=record["y_labels"],
    )


def _pack_units(units: Units) -> Units:
    return tuple((storable([name])[0], str(unit)) for name, unit in units)
