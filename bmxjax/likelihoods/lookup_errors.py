"""The errors for a parameter or a column that a model reads and that does not exist."""

from collections.abc import Hashable, Mapping
from typing import Any

from bmxjax.models.data.inputs import NotNumbers
from bmxjax.models.data.validation import listing, unknown_name


def no_prior(label: str, name: str, visible: Mapping[str, str]) -> Exception:
    return ValueError(
        f"{label} reads the parameter {name!r}, which has no prior. Add it to the shared prior or "
        f"to the model's own prior=. It can see: {listing(visible)}."
    )


def no_column(label: str, name: Hashable, table: Any) -> Exception:
    if isinstance(table.get(name), NotNumbers):
        return TypeError(f"{label} reads the column {name!r}, but {table[name].reason}")
    return ValueError(f"{label} reads x[{name!r}]. {unknown_name(name, 'column', table)}")
