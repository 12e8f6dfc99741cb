"""Place arrays and work on a mesh of devices, which may belong to several hosts."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

_AXIS = "bmxjax"


def flattened(mesh: Any) -> Mesh:
    """Return a mesh's devices along one axis that the compiler manages, host after host."""
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh; got {type(mesh).__name__}. For every device, use "
            "jax.make_mesh((jax.device_count(),), ('devices',))."
        )
    refuse_ambient_mesh()
    devices = sorted(mesh.devices.flat, key=lambda device: device.process_index)
    return Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Auto,))


def split(mesh: Mesh) -> NamedSharding:
    """Return the sharding that divides a first axis among the devices."""
    return NamedSharding(mesh, PartitionSpec(_AXIS))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def refuse_ambient_mesh(explicit_only: bool = True) -> None:
    """JAX lets another mesh meet an ambient one only if that is automatic, and not in shard_map."""
    ambient = jax.sharding.get_abstract_mesh()
    if ambient.explicit_axes if explicit_only else ambient.axis_names:
        raise ValueError(
            "Sharded Data and mesh= bring their own mesh, which clashes with that of jax.set_mesh. "
            "Make this call outside it, or within `with jax.set_mesh(None):`."
        )


def replicate(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Copy arrays that every host holds to every device, so that later calls need not."""
    if mesh is None:
        return tree

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        return jax.make_array_from_process_local_data(replicated(mesh), np.asarray(leaf))

    return jax.tree.map(copy, tree)


def shard_batch(
    function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, batch: PyTree, mesh: Mesh | None
) -> PyTree:
    """Return `function(shared, batch)`, with each device taking a part of the batch's first axis.

    The parts must not depend on one another. Every host gets all of the results.
    """
    if mesh is None:
        return function(shared, batch)
    refuse_ambient_mesh(explicit_only=False)
    size = len(jax.tree.leaves(batch)[0])
    indices = np.arange(-(-size // mesh.size) * mesh.size) % size
    specs = {"in_specs": (PartitionSpec(), split(mesh).spec), "out_specs": split(mesh).spec}
    # Nothing is summed across devices, so there is no variance over the mesh to check.
    parts = jax.shard_map(function, mesh=mesh, check_vma=False, **specs)  # type: ignore[call-overload]
    results = parts(shared, jax.tree.map(lambda values: values[indices], batch))
    results = jax.lax.with_sharding_constraint(results, replicated(mesh))
    return jax.tree.map(lambda values: values[:size], results)
