"""Gaussian responses that share one design, and are enumerated together where that is accurate."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from bmxjax._runtime.checkpoints.store import CheckpointStore
from bmxjax.kernels.sweep import least_pivot
from bmxjax.selection import slabs
from bmxjax.selection.design.collinearity import find_unresolvable_responses
from bmxjax.selection.design.projections import Projections
from bmxjax.selection.enumeration.batched import Sums, sum_models
from bmxjax.selection.enumeration.blocks import Blocks
from bmxjax.selection.regression import Regression
from bmxjax.selection.space import Space

if TYPE_CHECKING:
    from bmxjax.selection.design.reading import Table

Indices = Int[np.ndarray, " responses"]

# Covariances are stored up to this many numbers. Past that, `predict` enumerates again.
_MAX_STORED = 2**24
_ELEMENT_CHUNK_SIZE = 2**22


@dataclass
class MultiResponseEnumeration:
    """`regression` has the shared design. `stored` has the sums of `enumerate`, if they are few."""

    regression: Regression
    projections: Projections
    space: Space
    method: str
    checkpoint_store: CheckpointStore
    stored: list[tuple[Indices, Sums]] = field(default_factory=list)

    def enumerate(self, advance: Callable[[float], Any]) -> Iterator[tuple[Indices, Sums]]:
        """Yield the sums of the responses that allow it, some at a time."""
        if self._blocks is None:
            return
        projections = self.projections
        are_few = len(projections.norms) * projections.shared.p**2 <= _MAX_STORED
        is_shared = projections.usable
        if not isinstance(self.regression.slab, slabs.Normal):
            # Such a response is left to be fitted alone, and refused with the reason.
            limit = least_pivot(np.dtype(float))
            is_shared &= ~find_unresolvable_responses(
                projections.shared, projections.coordinates, limit
            )
        for indices, sums in self._sum(np.flatnonzero(is_shared), advance):
            # A nearly exact fit needs the QR of every model with its response, as it gets alone.
            accurate = sums.least > 100 * projections.floors(indices)
            part = indices[accurate], Sums(*(array[accurate] for array in sums))
            if are_few:
                self.stored.append(part)
            yield part

    def recalled(self, enumerated: Indices) -> Iterable[tuple[Indices, Sums]]:
        """Return again what `enumerate` yielded for these responses."""
        return self.stored or self._sum(enumerated, lambda _: None)

    def table(self, index: int) -> "Table":
        return self.regression.table._replace(design=self.projections.design(index))

    def predictive_moments(
        self, indices: Indices, sums: Sums, kind: str, *new: np.ndarray
    ) -> tuple[Float[np.ndarray, "m responses"], Float[np.ndarray, "m responses"]]:
        """Return the mean and sd at `new` rows, weights and offsets."""
        (rows, weights, offset), table = new, self.regression.table
        rows, norms = table.design.standardised(rows), self.projections.norms[indices]
        share = 1 / table.design.weight + (kind == "observed") * table.mean_weight / weights
        variance, size = (
            np.outer(share, sums.noise),
            max(1, _ELEMENT_CHUNK_SIZE // table.design.p**2),
        )
        flat = sums.covariance.reshape(len(indices), table.design.p**2)
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            squares = (part[:, :, None] * part[:, None, :]).reshape(len(part), -1)
            variance[start : start + size] += np.maximum(squares @ flat.T, 0)
        mean = self.projections.means[indices] + offset[:, None] + norms * (rows @ sums.mean.T)
        return mean, norms * np.sqrt(variance)

    @cached_property
    def _blocks(self) -> Blocks | None:
        plan, problem = (
            self.regression.shared_plan(self.space, self.method),
            self.regression.conjugate,
        )
        return None if plan is None or problem is None else Blocks(problem, self.space, plan)

    def _sum(
        self, indices: Indices, advance: Callable[[float], Any]
    ) -> Iterator[tuple[Indices, Sums]]:
        assert self._blocks is not None
        size = max(1, _ELEMENT_CHUNK_SIZE // self._blocks.design.p**2)
        for start in range(0, len(indices), size):
            part = indices[start : start + size]
            yield (
                part,
                sum_models(
                    self._blocks, self.projections.coordinates[part], advance, self.checkpoint_store
                ),
            )
