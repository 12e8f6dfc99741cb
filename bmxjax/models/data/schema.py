"""What a result remembers of its data's units and labels, to check new data against."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from bmxjax.models.data.labels import (
    RowLabels,
    get_column_labels,
    require_aligned_columns,
    require_aligned_rows,
)
from bmxjax.models.data.tables import is_table
from bmxjax.models.data.units import Unit, get_column_units, require_unit, square_unit

Units = tuple[tuple[Hashable, Unit], ...]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Schema:
    """The units of x and y by column, and the column labels of those that are read by position."""

    x_units: Units = ()
    x_labels: tuple[Hashable, ...] | None = None
    y_units: Units = ()
    y_labels: tuple[Hashable, ...] | None = None
    large_integers: frozenset[Hashable] = frozenset()  # Columns of x that floats would round.

    @classmethod
    def of(cls, x: Any = None, y: Any = None) -> Schema:
        x_units, y_units = (tuple(get_column_units(table).items()) for table in (x, y))
        x_labels = None if is_table(x) else get_column_labels(x)
        y_labels = tuple(y) if isinstance(y, Mapping) else get_column_labels(y)
        return cls(x_units, x_labels, y_units, y_labels)

    @property
    def y_unit(self) -> Unit:
        """The unit of all of y, if it has a single one."""
        units = set(self._list_y_units())
        return units.pop() if len(units) == 1 else None

    def require_compatible(self, other: Schema, other_name: Hashable, name: Hashable) -> None:
        """Raise if the data set `other_name` has other units or column labels than this one."""
        try:
            self._require_x(other, "x", "the other x")
            self._require_y(other, "y", "the other y")
        except ValueError as error:
            raise ValueError(f"The data of {other_name!r} and {name!r} differ. {error}") from None

    def require_like_x(self, x: Any, label: str) -> None:
        """Raise if the units or column labels of new inputs differ from the data's."""
        if self.x_units or self.x_labels:
            self._require_x(Schema.of(x), label, "the fitted x")

    def require_like_y(self, values: Any, label: str, reference: str) -> None:
        """Raise if the units or column labels of `values` differ from y's."""
        self._require_y(Schema.of(y=values), label, reference)

    def require_like_sigma(self, sigma: Any, reference: str) -> None:
        """As `require_like_y`, for sds, which have the unit of a difference."""
        self._require_y(Schema.of(y=sigma), "sigma", reference, is_difference=True)

    def require_variance_unit(self, unit: Unit, label: str) -> None:
        # The text of an xarray attribute survives arithmetic unchanged, and so says nothing.
        if not isinstance(unit, str):
            require_unit(
                unit, square_unit(self.y_unit), label, "the square of y", is_difference=True
            )

    def _require_x(self, other: Schema, label: str, reference: str) -> None:
        require_aligned_columns(other.x_labels, self.x_labels, label, reference)
        expected = dict(self.x_units)
        for name, unit in other.x_units:
            key = "" if name is None else f"[{name!r}]"
            # An array stands for every column of a table.
            for candidate in (
                expected.values() if name is None else [expected.get(name, expected.get(None))]
            ):
                require_unit(unit, candidate, label + key, reference + key)

    def _require_y(
        self, other: Schema, label: str, reference: str, is_difference: bool = False
    ) -> None:
        require_aligned_columns(other.y_labels, self.y_labels, label, reference)
        actual, expected = other._list_y_units(), self._list_y_units()
        for index in range(max(len(actual), len(expected))):
            pair = actual[index % len(actual)], expected[index % len(expected)]
            require_unit(*pair, label, reference, is_difference)

    def _list_y_units(self) -> list[Unit]:
        units = dict(self.y_units)
        return [units.get(name, units.get(None)) for name in self.y_labels or [None]]


@dataclass(frozen=True)
class PredictionSchema:
    """What held-out values must agree with: the fitted y, and the row labels of the new inputs."""

    schemas: Sequence[Schema] = ()
    row_labels: Sequence[RowLabels] = ()

    @classmethod
    def of(
        cls, schemas: Iterable[Schema], x: Any, label: str, others: Mapping[str, Any]
    ) -> PredictionSchema:
        """Check the new inputs `x`, and the `others` that have their rows, against the fits."""
        prediction = cls(list(dict.fromkeys(schemas)), require_aligned_rows({label: x, **others}))
        for schema in prediction.schemas:
            schema.require_like_x(x, label)
            schema.require_like_sigma(others.get("sigma"), "the fitted y")
        return prediction

    def require_like_y(self, values: Any, label: str) -> None:
        require_aligned_rows({label: values}, self.row_labels)
        for schema in self.schemas:
            schema.require_like_y(values, label, "the fitted y")
