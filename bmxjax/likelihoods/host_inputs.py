"""The inputs x as a NumPy function gets them: fresh copies, in which integers do not overflow."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations, islice
from typing import Any

import numpy as np

from bmxjax.models.data.inputs import Inputs, NotNumbers
from bmxjax.models.data.validation import Explaining

_MAX_ATTEMPTS = 16
_GROWING_UFUNCS = {np.multiply, np.power, np.square}


class HostInputs:
    """Integer columns are floats at first. A function that indexes with one needs it as it is."""

    def __init__(
        self, x: Inputs, order: Sequence[Hashable], explain: Callable[[Hashable], Exception]
    ) -> None:
        self._columns: dict[Hashable, Any] = x if isinstance(x, dict) else {None: x}
        self._is_table, self._order, self._explain = isinstance(x, dict), order, explain
        self.row_count = next(
            len(c) for c in self._columns.values() if not isinstance(c, NotNumbers)
        )
        self._converted: dict[Hashable, np.ndarray] = {}
        self._accessed: dict[Hashable, None] = {}
        self._integers: tuple[Hashable, ...] = ()
        self._attempts = islice(self._iterate_integer_sets(), _MAX_ATTEMPTS)

    def copy(self) -> Any:
        """Return x for one call. Old codes often work in place."""
        if not self._is_table:
            return self.copy_column(None)
        return _LazyTable(self, self._explain)

    def has_column(self, name: Hashable) -> bool:
        return name in self._columns and not isinstance(self._columns[name], NotNumbers)

    def list_columns(self) -> list[Hashable]:
        """Return the names of the columns of numbers, as the fitted table had them."""
        return list(filter(self.has_column, self._order or self._columns))

    def keep_more_integers(self) -> bool:
        """Choose other columns to keep as integers; return False if no choice is left."""
        integers = next(self._attempts, None)
        self._integers, self._converted = integers or (), {}
        return integers is not None

    def _iterate_integer_sets(self) -> Iterator[tuple[Hashable, ...]]:
        def list_integers(names: Any) -> list[Hashable]:
            return [name for name in names if self._columns[name].dtype.kind in "iu"]

        # A failed call may have looked up more columns, so the candidates are listed anew.
        tried: set[tuple[Hashable, ...]] = {()}
        while len(tried) < _MAX_ATTEMPTS:
            names = list_integers(self._accessed)
            candidates = (subset for count in (1, 2) for subset in combinations(names, count))
            if (integers := next((c for c in candidates if c not in tried), None)) is None:
                break
            tried.add(integers)
            yield integers
        if (integers := tuple(list_integers(self.list_columns()))) not in tried:
            yield integers

    def copy_column(self, name: Hashable) -> np.ndarray:
        if (column := self._converted.get(name)) is None:
            column, self._accessed[name] = np.asarray(self._columns[name]), None
            if name in self._integers:
                column = column.astype(np.int64).view(_SafeIntegers)
            elif column.dtype.kind in "iu":
                column = column.astype(float)
            self._converted[name] = column
        return column.copy()


class _LazyTable(Explaining):
    """Copies a column when it is looked up, and all of them before any other use."""

    def __init__(self, inputs: HostInputs, explain: Callable[[Hashable], Exception]) -> None:
        super().__init__({}, explain)
        self._pending: HostInputs | None = inputs

    def __missing__(self, name: Hashable) -> Any:
        if self._pending is None or not self._pending.has_column(name):
            return super().__missing__(name)
        self[name] = self._pending.copy_column(name)
        return self[name]

    def _load_all(self) -> None:
        if self._pending is not None:
            entries = {name: self[name] for name in self._pending.list_columns()}
            entries |= dict.items(self)
            self._pending = None
            dict.clear(self)
            dict.update(self, entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _load_before(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(table: _LazyTable, *arguments: Any) -> Any:
        table._load_all()
        return method(table, *arguments)

    return call


for _name in (
    *("__iter__", "__reversed__", "__len__", "__contains__", "__delitem__", "__repr__", "__or__"),
    *("__ror__", "get", "keys", "values", "items", "copy", "pop", "popitem", "setdefault"),
):
    setattr(_LazyTable, _name, _load_before(getattr(dict, _name)))


class _SafeIntegers(np.ndarray):
    """Integers that do not wrap around: a power becomes a float, and a product raises."""

    def __array_ufunc__(self, ufunc: Any, method: Any, /, *inputs: Any, **options: Any) -> Any:
        def unwrap(value: Any) -> Any:
            return np.asarray(value) if isinstance(value, _SafeIntegers) else value

        operands, apply = [*map(unwrap, inputs)], getattr(ufunc, method)
        targets = tuple(map(unwrap, options.pop("out", ())))
        if ufunc in _GROWING_UFUNCS and np.result_type(*map(np.asarray, operands)).kind == "i":
            untyped = {name: value for name, value in options.items() if name != "dtype"}
            floats = apply(np.asarray(operands[0], float), *operands[1:], **untyped)
            if np.any(np.abs(floats) >= 2.0**63):
                if ufunc is np.multiply:  # A hash would need the wrapped value.
                    raise ValueError(
                        "A product of integers from x overflows. Convert the column with "
                        ".astype(float), or with numpy.asarray to let it wrap around."
                    )
                return floats
        result = apply(*operands, **options, **({"out": targets} if targets else {}))
        is_integer = isinstance(result, np.ndarray) and result.dtype.kind == "i"
        return result.view(_SafeIntegers) if is_integer else result
