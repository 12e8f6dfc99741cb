"""Measurements: one data set, or a batch of them."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Real

from bmxjax._runtime.meshes import refuse_ambient_mesh
from bmxjax._runtime.pytree import HostOnly, Pytree
from bmxjax._runtime.row_layouts import DenseRows, PaddedRows, RowSlice, ShardedRows
from bmxjax.models.data import sharding
from bmxjax.models.data.inputs import (
    MAX_NARROW_COLUMNS,
    Inputs,
    as_inputs,
    find_large_integers,
    get_numeric_columns,
    get_row_shapes,
    list_selected_columns,
    on_device,
    select_columns,
)
from bmxjax.models.data.labels import (
    require_aligned_matrix,
    require_aligned_rows,
    require_same_dimension_order,
)
from bmxjax.models.data.matrices import as_covariance
from bmxjax.models.data.schema import Schema
from bmxjax.models.data.tables import read_array
from bmxjax.models.data.units import get_unit
from bmxjax.models.data.validation import (
    array_module,
    not_finite,
    refuse,
)


class Row(NamedTuple):
    """One observation, or all of them along a first axis."""

    x: Inputs
    y: Any  # An array, or None in a prediction.
    sigma: Array | None
    number: Any = None  # Its index in the data, where a black box needs that.


class Data(Pytree):
    """Measurements `y` at inputs `x`, with normal errors.

    Args:
        x: An array, a dict of arrays or a table of any library, with first axis n. An array must be
            finite. A table may also hold text, infinite variances, and NaN where a model has no
            weight.
        y: Shape (n,), or (n, d) for vector observations.
        sigma: The sd of independent errors: a number, one for each observation, or shaped like `y`.
        covariance: In place of `sigma`, the (n, n) covariance of correlated errors. For vector
            observations it is that of `y.ravel()`.
    """

    x: Inputs
    y: Real[Array, " n *shape"]
    sigma: Float[Array, "*#shape"]
    covariance: Float[Array, "size size"] | None
    layout: ShardedRows | PaddedRows | None
    schema: Schema
    _all_inputs: HostOnly[Inputs]

    def __init__(self, x: Any, y: Any, sigma: Any = 0.0, *, covariance: Any = None) -> None:
        self.layout, mesh = None, sharding.mesh_of(y)
        self.schema, self._all_inputs = Schema.of(x, y), HostOnly()
        row_labels = require_aligned_rows({"x": x, "y": y, "sigma": sigma})
        require_same_dimension_order(sigma, y, "sigma", "y")
        self.schema.require_like_sigma(sigma, "y")
        y = read_array(y, "y")
        if y.ndim not in (1, 2) or y.size == 0:
            raise ValueError(f"y has shape {y.shape}; it must be (n,) or (n, d), and not empty.")
        refuse(not_finite, y, "y", "it must be finite. Drop or correct such rows")
        self.y = on_device(y.astype(int) if y.dtype == bool else y)
        self.x, n = as_inputs(x)
        self.schema = replace(self.schema, large_integers=find_large_integers(self.x))
        if n != len(y):
            raise ValueError(f"x has {n} rows but y has {len(y)}; their lengths must match.")
        self.sigma, self.covariance = as_sigma(sigma, y.shape), None
        if covariance is not None:
            rule = "give sigma or covariance, not both. Add sigma ** 2 to the covariance's diagonal"
            refuse(lambda sd: sd != 0, self.sigma, "sigma", rule)
            self.schema.require_variance_unit(get_unit(covariance), "covariance")
            require_aligned_matrix(covariance, "covariance", row_labels)
            matrix = as_covariance(covariance, y.size)
            xp = array_module(matrix)
            self.covariance = on_device(matrix)
            self.sigma = on_device(xp.sqrt(xp.diag(matrix)).reshape(y.shape))
        elif mesh is not None:
            vars(self).update(vars(self.shard(mesh)))

    @staticmethod
    def stack(datasets: Iterable[Data] | Mapping[Hashable, Data]) -> DataBatch:
        """Return a batch for `fit_batch`. The data sets may differ in length, and have labels."""
        return DataBatch(datasets)

    def shard(self, mesh: Mesh) -> Data:
        """Return these data with their rows divided among the devices of a mesh.

        If the mesh spans several hosts, each calls this on its own rows, and the result stands
        for them all. Its arrays are padded; `gathered` undoes that.
        """
        if self.covariance is not None:
            raise ValueError("Data with a covariance cannot be sharded; their rows are not apart.")
        data = copy.copy(self.gathered())
        (data.x, data.y, data.sigma), data.layout = sharding.shard(data.x, data.y, data.sigma, mesh)
        return data

    def gathered(self) -> Data:
        """Return all the rows of sharded data, on every host."""
        if self.shards is None:
            return self
        data = jax.tree.map(partial(sharding.gather, self.shards), self)
        data.layout = None
        return data

    def select_columns(self, names: Collection[Hashable]) -> Data:
        """Return the data with only the named columns of x, so that the others cost nothing."""
        data = copy.copy(self)
        data.x, data._all_inputs = select_columns(self.x, names), HostOnly(self.all_inputs)
        return data

    @property
    def all_inputs(self) -> Inputs:
        """x as it was before `select_columns`, for black boxes, which may read any column."""
        return self.x if self._all_inputs.value is None else self._all_inputs.value

    def counting(self, n: int) -> Data:
        """Return data of which only the first `n` rows count. The others must repeat those."""
        data = copy.copy(self)
        data.layout = PaddedRows(np.asarray(n))
        return data

    def __len__(self) -> int:
        return int(self.row_layout.n)

    def __repr__(self) -> str:
        x = list(self.x) if isinstance(self.x, dict) else (len(self), *self.x.shape[1:])
        errors = f"sigma: {self.sigma.shape}" if self.covariance is None else "with a covariance"
        placement = f", on {self.shards.pieces} devices" if self.shards else ""
        return f"Data(x: {x}, y: {(len(self), *self.y.shape[1:])}, {errors}{placement})"

    @property
    def row_layout(self) -> DenseRows | ShardedRows | PaddedRows:
        return self.layout or DenseRows(len(self.y))

    @property
    def shards(self) -> ShardedRows | None:
        return self.layout if isinstance(self.layout, ShardedRows) else None

    @property
    def rows(self) -> Row:
        """The arrays that have one entry for each observation."""
        if self.shards:
            refuse_ambient_mesh()
        return Row(self.x, self.y, self.sigma if self.sigma.ndim else None)

    def take(self, rows: slice) -> Data:
        """Return some of the rows of independent observations."""
        return jax.tree.map(lambda column: column[rows] if column.ndim else column, self.gathered())

    def complete(self, row: Row) -> Row:
        """Return one of `rows` with the common sigma, if there is one, filled in."""
        return row._replace(sigma=self.sigma) if row.sigma is None else row


def as_sigma(sigma: Any, shape: tuple[int, ...]) -> Float[Array, "*#shape"]:
    """Return the measurement sd for observations of the given shape."""
    sigma = read_array(sigma, "sigma")
    allowed = dict.fromkeys([(), shape[:1], shape])
    if sigma.shape not in allowed:
        shapes = " or ".join(map(str, list(allowed)[1:]))
        raise ValueError(
            f"sigma has shape {sigma.shape}; it must be a number or have shape {shapes}."
        )
    refuse(not_finite, sigma, "sigma", "it must be finite. Drop or correct such rows")
    refuse(lambda sd: sd < 0, sigma, "sigma", "a standard deviation cannot be negative")
    return on_device(sigma if jnp.issubdtype(sigma.dtype, jnp.floating) else sigma.astype(float))


def default_sigma(datasets: Sequence[Data]) -> float:
    """Return the measurement sd that new observations have unless it is given."""
    sigmas = [(data.gathered() if data.sigma.ndim else data).sigma for data in datasets]
    sigma = np.unique(np.concatenate([np.ravel(sigma) for sigma in sigmas]))
    if len(sigma) > 1:
        raise ValueError(
            "The data's sigma varies, so kind='observed' needs sigma= for the new points."
        )
    return sigma[0]


class DataBatch:
    """Data sets with the same columns and any lengths, from `Data.stack`.

    Attributes:
        labels: The keys of a dict of data sets, or else their indices from 0.
    """

    def __init__(self, datasets: Iterable[Data] | Mapping[Hashable, Data]) -> None:
        if not isinstance(datasets, Iterable):
            raise TypeError(
                f"datasets must be a list or dict of Data; got {type(datasets).__name__}."
            )
        given = dict(datasets if isinstance(datasets, Mapping) else enumerate(datasets))
        if not given:
            raise ValueError("datasets is empty; give at least one Data.")
        self.labels, first = list(given), None
        for label, data in given.items():
            if not isinstance(data, Data):
                raise TypeError(
                    f"Data set {label!r} is a {type(data).__name__}, not a Data(x, y, sigma)."
                )
            if (layout := _layout(data)) != (first := first or layout):
                raise ValueError(
                    f"Data set {label!r} has rows shaped {layout}, but data set {self.labels[0]!r} "
                    f"has {first}. Only the number of rows may differ."
                )
        schemas = {data.schema: label for label, data in reversed(given.items())}
        for schema, other in combinations(reversed(schemas), 2):
            schema.require_compatible(other, schemas[other], schemas[schema])
        self._datasets = [data.gathered() for data in given.values()]
        if isinstance(order := self._datasets[0].x, dict):
            self._datasets = [_reorder_columns(data, list(order)) for data in self._datasets]

    def __len__(self) -> int:
        return len(self._datasets)

    def __getitem__(self, index: int) -> Data:
        return self._datasets[index]

    def __iter__(self) -> Iterator[Data]:
        return iter(self._datasets)

    def __repr__(self) -> str:
        lengths = self.row_slices.n
        return f"DataBatch({len(self)} data sets of {lengths.min()} to {lengths.max()} rows)"

    @cached_property
    def row_slices(self) -> RowSlice:
        """Where each data set lies in `joined`."""
        lengths = np.array([len(data) for data in self])
        return RowSlice(lengths.cumsum() - lengths, lengths)

    @cached_property
    def joined(self) -> Data:
        """All the rows, with independent errors."""
        x: Any = self[0].x
        if isinstance(x, dict):  # Their columns of text may differ.
            x = x | {name: _join(*(d.x[name] for d in self)) for name in get_numeric_columns(x)}
        else:
            x = _join(*(data.x for data in self))
        sigmas = [np.asarray(data.sigma) for data in self]
        rank = max(sigma.ndim for sigma in sigmas)
        if not rank and len(set(map(float, sigmas))) == 1:
            sigma = sigmas[0]
        else:
            shapes = (data.y.shape[: max(rank, 1)][::-1] for data in self)
            sigma = _join(*(np.broadcast_to(s.T, shape).T for s, shape in zip(sigmas, shapes)))
        return Data(x, _join(*(data.y for data in self)), sigma)

    def select_columns(self, names: Collection[Hashable]) -> DataBatch:
        """Return the batch with only the named columns of x."""
        if not isinstance(x := self[0].x, dict) or len(x) <= MAX_NARROW_COLUMNS:
            return self
        names = list_selected_columns(x, names)
        return DataBatch({k: data.select_columns(names) for k, data in zip(self.labels, self)})

    def aligned(self, index: int, length: int | None = None) -> Data:
        """Return one data set in the dtypes of `joined`, repeating its rows up to a `length`."""
        start, n = self.row_slices.start[index], self.row_slices.n[index]
        rows = start + np.arange(length or n) % n
        return jax.tree.map(lambda c: on_device(c[rows] if c.ndim else c), self._on_host)

    def padded(self, index: int) -> Data:
        """Return one data set with one of a few lengths, for which compiled code is reused."""
        n = len(self[index])
        return self.aligned(index, max(64, 1 << (n - 1).bit_length())).counting(n)

    @cached_property
    def _on_host(self) -> Data:
        return jax.device_get(self.joined)


def require_data(data: Any) -> None:
    if not isinstance(data, Data):
        remedy = " For a batch, use fit_batch." if isinstance(data, DataBatch) else ""
        raise TypeError(f"data must be a Data(x, y, sigma); got {type(data).__name__}.{remedy}")


def _reorder_columns(data: Data, order: list[Hashable]) -> Data:
    x: Any = data.x
    if list(x) == order:
        return data
    data = copy.copy(data)
    data.x = OrderedDict((name, x[name]) for name in order if name in x) | x
    return data


def _layout(data: Data) -> dict[str, Any]:
    return {"x": get_row_shapes(data.x), "y": data.y.shape[1:]}


def _join(*columns: Any) -> np.ndarray:
    return np.concatenate(jax.device_get(columns))
