"""Which rows of some columns are the data, and how to loop over them.

They are all the rows, padded shards on several devices, a prefix, or one data set of a batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, PyTree

from bmxjax._runtime.chunking import row_count, row_types
from bmxjax._runtime.meshes import replicated, split


class Chunk(NamedTuple):
    """Some rows and their indices in the data. Those not `counted` repeat a real row."""

    rows: PyTree
    numbers: Int[Array, "*size"]
    counted: Bool[Array, "*size"] | None = None

    def masked(self, value: Array) -> Array:
        """Return a value of one row, or 0 if that row is padding."""
        return value if self.counted is None else jnp.where(self.counted, value, 0)


type Update[Carry] = Callable[[Carry, Chunk], Carry]


def add_up(carries: PyTree) -> PyTree:
    return jax.tree.map(lambda values: values.sum(axis=0), carries)


class DenseRows(eqx.Module):
    """Every row."""

    n: int = eqx.field(static=True)
    pieces = 1

    def fold[Carry](
        self, update: Update[Carry], carry: Carry, rows: PyTree, size: int, merge: Any = add_up
    ) -> Carry:
        """Thread `carry` through `update` for every chunk of up to `size` rows.

        Each of the layout's `pieces` starts from `carry`, and `merge` joins their stacked results.
        """

        def step(carry: Carry, start: Array | int, length: int) -> Carry:
            part = jax.tree.map(lambda c: jax.lax.dynamic_slice_in_dim(c, start, length), rows)
            return update(carry, Chunk(part, start + jnp.arange(length)))

        if self.n <= size:
            return update(carry, Chunk(rows, jnp.arange(self.n)))
        whole, rest = divmod(self.n, size)
        carry = jax.lax.fori_loop(0, whole, lambda i, c: step(c, i * size, size), carry)
        return step(carry, self.n - rest, rest) if rest else carry

    def map(self, function: Callable[[PyTree], PyTree], rows: PyTree, size: int) -> PyTree:
        """Return the columns of `function(row)`, laid out as `rows` are."""
        if self.n <= size:
            return jax.vmap(function)(rows)

        def write(columns: PyTree, chunk: Chunk) -> PyTree:
            return jax.tree.map(
                lambda c, part: jax.lax.dynamic_update_slice_in_dim(c, part, chunk.numbers[0], 0),
                columns,
                jax.vmap(function)(chunk.rows),
            )

        types = jax.eval_shape(function, row_types(rows))
        empty = jax.tree.map(lambda t: jnp.zeros((self.n, *t.shape), t.dtype), types)
        return self.fold(write, empty, rows, size)

    def strip(self, column: Array) -> Array:
        """Return a column without its padding."""
        return column


class ShardedRows(eqx.Module):
    """An equal number of rows on each device of a mesh, of which the first `counts` are real."""

    mesh: Mesh = eqx.field(static=True)
    counts: tuple[int, ...] = eqx.field(static=True)

    @property
    def n(self) -> int:
        return sum(self.counts)

    @property
    def pieces(self) -> int:
        return len(self.counts)

    def fold[Carry](
        self, update: Update[Carry], carry: Carry, rows: PyTree, size: int, merge: Any = add_up
    ) -> Carry:
        def of_shard(rows: PyTree, first: Array, count: Array) -> Carry:
            def step(carry: Carry, chunk: Chunk) -> Carry:
                counted = chunk.numbers < count if min(self.counts) < max(self.counts) else None
                return update(carry, Chunk(chunk.rows, first + chunk.numbers, counted))

            return DenseRows(max(self.counts)).fold(step, carry, rows, size)

        # The compiler partitions a vmap without communication, and gets its derivatives right.
        counts = jnp.array(self.counts)
        carries = jax.vmap(of_shard)(self._stacked(rows), counts.cumsum() - counts, counts)
        return jax.lax.with_sharding_constraint(merge(carries), replicated(self.mesh))

    def map(self, function: Callable[[PyTree], PyTree], rows: PyTree, size: int) -> PyTree:
        shard = DenseRows(max(self.counts))
        results = jax.vmap(lambda rows: shard.map(function, rows, size))(self._stacked(rows))
        columns = jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:]), results)
        return jax.lax.with_sharding_constraint(columns, split(self.mesh))

    def strip(self, column: Array) -> Array:
        starts = max(self.counts) * np.arange(self.pieces)
        parts = [column[start : start + count] for start, count in zip(starts, self.counts)]
        return jax.lax.with_sharding_constraint(jnp.concatenate(parts), replicated(self.mesh))

    def _stacked(self, rows: PyTree) -> PyTree:
        stacked = jax.tree.map(lambda c: c.reshape(self.pieces, -1, *c.shape[1:]), rows)
        return jax.lax.with_sharding_constraint(stacked, split(self.mesh))


class PaddedRows(eqx.Module):
    """The first `n` rows. The rest pad them to a length for which code is already compiled."""

    n: Int[Any, ""]
    pieces = 1

    def fold[Carry](
        self, update: Update[Carry], carry: Carry, rows: PyTree, size: int, merge: Any = add_up
    ) -> Carry:
        def step(carry: Carry, chunk: Chunk) -> Carry:
            return update(carry, chunk._replace(counted=chunk.numbers < self.n))

        return DenseRows(row_count(rows)).fold(step, carry, rows, size)

    def map(self, function: Callable[[PyTree], PyTree], rows: PyTree, size: int) -> PyTree:
        return DenseRows(row_count(rows)).map(function, rows, size)

    def strip(self, column: Array) -> Array:
        """Return a column with zeros for its padding, since `n` is traced."""
        return jnp.where(jnp.arange(len(column)) < self.n, column.T, 0).T


class RowSlice(eqx.Module):
    """`n` rows from `start`, taken `block` at a time. Compiled code suits any slice."""

    start: Int[Any, "*batch"]
    n: Int[Any, "*batch"]
    block: int = eqx.field(static=True, default=32)
    pieces = 1

    def fold[Carry](
        self, update: Update[Carry], carry: Carry, rows: PyTree, size: int, merge: Any = add_up
    ) -> Carry:
        size = min(self.block, size)

        def step(index: Array, carry: Carry) -> Carry:
            numbers = index * size + jnp.arange(size)
            indices = self.start + jnp.minimum(numbers, self.n - 1)
            part = jax.tree.map(lambda c: c.at[indices].get(mode="promise_in_bounds"), rows)
            return update(carry, Chunk(part, numbers, numbers < self.n if size > 1 else None))

        return jax.lax.fori_loop(0, -(-self.n // size), step, carry)


RowLayout = DenseRows | ShardedRows | PaddedRows | RowSlice
