"""How many rows to take at once on each kind of device, so that memory does not grow with n."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from bmxjax._compiler.platform import on_cpu
from bmxjax._runtime.threads import map_batches

_MAX_ROWS = 2**16
_CACHED_NUMBERS = 2**17
_ACCELERATOR_FACTOR = 2**6


def chunk_size(width: int) -> int:
    """Return how many rows to take at once when each needs an array of `width` numbers."""
    rows = max(8, min(_MAX_ROWS, _CACHED_NUMBERS // max(width, 1)) // 8 * 8)
    return rows if on_cpu() else rows * _ACCELERATOR_FACTOR


def row_count(rows: PyTree) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def row_types(rows: PyTree) -> PyTree:
    """Return the shapes and dtypes of one row."""
    return jax.tree.map(lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), rows)


def map_in_chunks(
    function: Callable[[PyTree], PyTree], rows: PyTree, size: int, count: Array | int | None = None
) -> PyTree:
    """Map over at most `size` rows at once, in compiled code. It compiles no remainder.

    With a `count`, the loop stops after that many rows, and later results mean nothing.
    """
    n = row_count(rows)
    if n <= size and size > 1:
        return jax.vmap(function)(rows)
    chunk_count = -(-n // size)
    padding = -n % chunk_count

    def split(column: Array) -> Array:
        padded = jnp.concatenate([column, column[:padding]]) if padding else column
        return padded.reshape(chunk_count, len(padded) // chunk_count, *column.shape[1:])

    def join(column: Array) -> Array:
        return column.reshape(n + padding, *column.shape[1 + (size > 1) :])[:n]

    # Single rows are not vmapped, so that a `cond` in the function still skips a branch.
    chunks = jax.tree.map(split, rows) if size > 1 else rows
    map_chunk = jax.vmap(function) if size > 1 else function
    if count is None:
        return jax.tree.map(join, jax.lax.map(map_chunk, chunks))
    map_chunk = jax.jit(map_chunk)  # Traced once, for its types and for the loop.

    def store(index: Array, results: PyTree) -> PyTree:
        result = map_chunk(jax.tree.map(lambda column: column[index], chunks))
        return jax.tree.map(lambda column, value: column.at[index].set(value), results, result)

    types = jax.eval_shape(map_chunk, row_types(chunks))
    empty = jax.tree.map(lambda t: jnp.zeros((chunk_count, *t.shape), t.dtype), types)
    needed = -(-count // ((n + padding) // chunk_count))
    return jax.tree.map(join, jax.lax.fori_loop(0, needed, store, empty))


def map_active(
    function: Callable[[PyTree], PyTree], rows: PyTree, size: int, active: Array | None
) -> PyTree:
    """Map in chunks of `size`, skipping most rows that are not `active`."""
    if active is None or row_count(rows) <= size:
        return map_in_chunks(function, rows, size)
    order = jnp.argsort(~active, stable=True)
    results = map_in_chunks(function, jax.tree.map(lambda c: c[order], rows), size, active.sum())
    return jax.tree.map(lambda column: column[jnp.argsort(order)], results)


def over_batch(
    function: Callable[[PyTree], PyTree], batch: PyTree, count: Array | int, block: int = 1
) -> PyTree:
    """Map a large function over the first `count` rows: on a CPU, `block` at a time, in cache."""
    return map_in_chunks(function, batch, block if on_cpu() else row_count(batch), count)


def map_chunks_on_host(
    function: Callable[[PyTree, int], PyTree], rows: PyTree, size: int, is_threaded: bool = False
) -> PyTree:
    """Call `function(chunk, count)` on chunks of `size` rows, and join the results' real rows.

    The last chunk repeats its `count` rows up to that size, so that one compiled form serves all.
    """

    def map_chunk(indices: np.ndarray) -> PyTree:
        count = len(indices)
        padded = (
            np.s_[indices[0] : indices[0] + size] if count == size else np.resize(indices, size)
        )
        result = function(jax.tree.map(lambda column: column[padded], rows), count)
        return jax.tree.map(lambda column: np.asarray(column)[:count], result)

    results = map_batches(is_threaded, map_chunk, np.arange(row_count(rows)), size)
    return (
        jax.tree.map(lambda *parts: np.concatenate(parts), *results) if results[1:] else results[0]
    )
