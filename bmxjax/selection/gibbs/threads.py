"""Chains on every core."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from bmxjax._compiler.platform import on_cpu
from bmxjax._runtime.checkpoints.store import CheckpointStore
from bmxjax._runtime.cores import get_core_count
from bmxjax._runtime.threads import Threads


class ChainPool(Threads):
    """Splits the chains between the CPU's cores. Their results do not depend on how."""

    def __init__(self, chains: int, checkpoint_store: CheckpointStore) -> None:
        cores = get_core_count() if on_cpu() else 1
        self.parts = max(count for count in range(1, cores + 1) if chains % count == 0)
        self.size, self.checkpoint_store = chains // self.parts, checkpoint_store
        super().__init__(self.parts)

    def over_chains(self, function: Callable[[Any], Any], batch: PyTree, result: Any) -> Any:
        """Return the named tuple of class `result`. The batch's random keys mark the round."""

        def run(part: int) -> Any:
            mine = slice(part * self.size, (part + 1) * self.size)
            return jax.tree.map(np.asarray, function(jax.tree.map(lambda a: a[mine], batch)))

        def joined() -> Any:
            parts = self.map(run, range(self.parts))
            return jax.tree.map(lambda *each: np.concatenate(each), *parts)

        return self.checkpoint_store.load_or_compute(batch, joined, result._make(result._fields))
