"""Divide columns among the devices of a mesh, and gather them again."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from bmxjax._runtime.meshes import flattened, replicate, split
from bmxjax._runtime.row_layouts import ShardedRows
from bmxjax.models.data.validation import is_traced


def shard(x: PyTree, y: Array, sigma: Array, mesh: Mesh) -> tuple[PyTree, ShardedRows]:
    """Return this host's columns as its part of global arrays, and where their real rows are."""
    mesh = flattened(mesh)
    devices = len(mesh.local_devices)
    if not devices:
        raise ValueError("mesh has no device of this host; build it from jax.devices().")
    counts = np.diff(np.arange(devices + 1) * len(y) // devices)
    # Hosts that each have one sigma need not have the same one.
    common = _checksum(np.asarray(sigma).tobytes()) if sigma.ndim == 0 else -1
    layout = _checksum(repr(jax.tree.map(lambda c: (c.shape[1:], c.dtype.name), (x, y))).encode())
    facts = np.array([[count, common, sigma.ndim, layout] for count in counts], np.int32)
    all_counts, commons, ranks, layouts = np.asarray(
        _everywhere(_distribute_rows(facts, mesh), mesh)
    ).T
    if np.ptp(layouts):
        raise ValueError(
            "The hosts' data differ in the names, shapes or dtypes of their columns; only the "
            "number of rows may differ."
        )
    if np.ptp(commons) or ranks.max():
        shape = y.shape[: max(1, ranks.max())]
        sigma = jnp.broadcast_to(sigma.T, shape[::-1]).T
    # Padding repeats a real row, at which the models are as finite as anywhere.
    indices = np.minimum(
        (counts.cumsum() - counts)[:, None] + np.arange(all_counts.max()), len(y) - 1
    )

    def distribute_column(column: Array) -> Array:
        if column.ndim == 0:
            return replicate(column, mesh)
        return _distribute_rows(np.asarray(column)[indices.ravel()], mesh)

    return jax.tree.map(distribute_column, (x, y, sigma)), ShardedRows(
        mesh, tuple(all_counts.tolist())
    )


def mesh_of(column: Any) -> Mesh | None:
    """Return the mesh over which a user has already divided an array."""
    if not isinstance(column, jax.Array) or is_traced(column) or column.is_fully_replicated:
        return None
    return getattr(column.sharding, "mesh", None)


def gather(shards: ShardedRows, column: Array) -> Array:
    return jnp.asarray(
        np.asarray(_strip(shards, column).block_until_ready() if column.ndim else column)
    )


def _distribute_rows(local: np.ndarray, mesh: Mesh) -> Array:
    shape = (len(local) // len(mesh.local_devices) * mesh.size, *local.shape[1:])
    return jax.make_array_from_process_local_data(split(mesh), local, shape)


def _everywhere(facts: Array, mesh: Mesh) -> Array:
    return _strip(ShardedRows(mesh, (1,) * mesh.size), facts)


def _checksum(content: bytes) -> int:
    return zlib.crc32(content) >> 1


_strip = jax.jit(ShardedRows.strip)
