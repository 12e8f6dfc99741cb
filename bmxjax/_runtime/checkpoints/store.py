"""Checkpoints, as a store of costly results.

A run is a function of its seed. So one that resumes starts again from the top, and finds in the
checkpoint every result that it had already reached. No sampler has state to save.
"""

import io
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from bmxjax._runtime.checkpoints.database import Database, Path
from bmxjax._runtime.checkpoints.digests import Fingerprint, compute_digest

# Raise this when a stored result changes its meaning and the package's version does not change.
_REVISION = 3


class CheckpointStore:
    """Results by their inputs, within a scope. With no store, everything is computed."""

    def __init__(self, store: Database | None = None, scope: PyTree = ()) -> None:
        self._store, self._scope = store, scope

    @property
    def is_open(self) -> bool:
        return self._store is not None

    def within(self, *scope: Any) -> CheckpointStore:
        return CheckpointStore(self._store, (self._scope, scope))

    def load_or_compute(
        self, inputs: PyTree, compute: Callable[[], PyTree], like: PyTree = 0
    ) -> PyTree:
        """Return what `compute` gives, as NumPy arrays in a tree like `like`.

        The scope and `inputs` must determine it.
        """
        if self._store is None:
            return jax.device_get(compute())
        key = compute_digest((self._scope, inputs))
        if content := self._store.load(key):
            # A result that fails its checksum is computed again.
            with suppress(zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError):
                with zipfile.ZipFile(io.BytesIO(content)) as archive:
                    arrays = [np.load(io.BytesIO(archive.read(k))) for k in archive.namelist()]
                return jax.tree.unflatten(jax.tree.structure(like), arrays)
        result, buffer = jax.device_get(compute()), io.BytesIO()
        np.savez(buffer, *jax.tree.leaves(result))
        self._store.store(key, buffer.getvalue())
        return result


# Compiled code sees no checkpoint, and so is the same with or without one.
jax.tree_util.register_pytree_node(
    CheckpointStore, lambda _: ((), None), lambda *_: CheckpointStore()
)


@contextmanager
def open_checkpoint(
    path: Path | None, identity: Callable[[], dict[str, PyTree]]
) -> Iterator[CheckpointStore]:
    """Open or start a checkpoint. `identity` describes the run, by the names of its parts."""
    if path is None:
        yield CheckpointStore()
        return
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a file; got {path!r}.")
    if jax.process_count() > 1:
        raise ValueError(
            "checkpoint= works in one process only, since hosts that resumed at different points "
            "would wait for each other. Leave it out."
        )
    fingerprints = {part: Fingerprint.of(tree) for part, tree in identity().items()}
    # Other versions trace a model differently, and may mean other things by the same inputs.
    versions = f"{_REVISION} {' '.join(map(version, ('bmxjax', 'jax', 'numpyro')))}"
    with closing(Database(path)) as database:
        database.register_run(versions, fingerprints)
        yield CheckpointStore(database, versions)
