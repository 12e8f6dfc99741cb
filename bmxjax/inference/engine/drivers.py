"""The two ways to run an algorithm, each of which is a function of a driver and a key.

The eager driver runs it in NumPy around compiled batches of the log density. That serves black
boxes, progress bars and checkpoints, and compiles little. The traced driver runs it inside `jit`.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bmxjax._runtime.backends import Backend, Key, Tensor, TracedBackend
from bmxjax._runtime.checkpoints.store import CheckpointStore
from bmxjax._runtime.chunking import map_active, map_chunks_on_host
from bmxjax.inference.engine import evaluation
from bmxjax.inference.engine.evaluation import Points
from bmxjax.inference.engine.prior_draws import draw_positions
from bmxjax.inference.engine.problem import Problem

Positions = Float[Tensor, "d count"]
Mask = Bool[Tensor, " count"] | None
# It is told of each batch of evaluations, for the progress bar.
Monitor = Callable[[int], Any]

# Work of this many numbers repays threads.
_MIN_THREADED_WORK = 2**21
# With so little work, computing needless gradients is quicker than compiling the values alone.
_MAX_SHARED_WORK = 64
# A batch's loop over rows has about this many positions times rows in each iteration.
_CPU_LANES, _ACCELERATOR_ROW_BLOCK = 64, 64


class Driver(Backend):
    """A backend that also evaluates a problem. Results where `active` is False mean nothing."""

    problem: Problem

    @property
    def size(self) -> int:
        """The number of unconstrained parameters."""
        return self.problem.size

    def with_problem(self, problem: Problem) -> Driver:
        driver = copy.copy(self)
        driver.problem = problem
        return driver

    def compute_log_density(self, positions: Positions, active: Mask = None) -> Tensor:
        return self.compute_with_prior(positions, active)[0]

    def compute_with_prior(self, positions: Positions, active: Mask = None) -> tuple[Any, Any]:
        """Return the log density at each position, and the prior's part of it."""
        table = self._tabulate(False, positions, active)
        return table[0], table[1]

    def compute_gradient(self, positions: Positions, active: Mask = None) -> Points:
        table = self._tabulate(True, positions, active)
        return Points(positions, table[0], table[2:])

    def draw_prior(self, key: Key, count: int) -> Positions:
        """Return draws of the prior, ordered and rotated as the problem is."""
        ordering, rotation = self.problem.ordering, self.problem.rotation
        positions = self._draw_plain_prior(key, count)
        if ordering is not None:
            shape = ordering.coordinates.shape[1], count
            positions = ordering.sort(positions, self.uniform(self.fold_in(key, 0), shape))
        return positions if rotation is None else rotation.invert().apply(positions)[0]

    def _draw_plain_prior(self, key: Key, count: int) -> Positions:
        raise NotImplementedError

    def _tabulate(self, with_gradients: bool, positions: Positions, active: Mask) -> Tensor:
        raise NotImplementedError


def hold_coordinates(driver: Driver, mask: np.ndarray, center: Tensor, sds: Tensor) -> Driver:
    """Return a driver whose density takes the masked coordinates at `center`.

    It is multiplied by a normal density in those, so that it still has modes.
    """
    xp, held = driver.xp, copy.copy(driver)

    def tabulate(with_gradients: bool, positions: Positions, active: Mask) -> Tensor:
        standard = xp.where(mask[:, None], (positions - center[:, None]) / sds[:, None], 0.0)
        moved = xp.where(mask[:, None], center[:, None], positions)
        table = driver._tabulate(with_gradients, moved, active)
        values = table[:2] - (standard**2).sum(axis=0) / 2
        if not with_gradients:
            return values
        return xp.concatenate(
            [values, xp.where(mask[:, None], -standard / sds[:, None], table[2:])]
        )

    held._tabulate = tabulate  # type: ignore[method-assign]
    return held


class EagerDriver(Driver):
    def __init__(
        self,
        problem: Problem,
        checkpoint_store: CheckpointStore | None = None,
        monitor: Monitor = lambda count: None,
    ) -> None:
        self.problem, self.monitor = problem, monitor
        self._store = checkpoint_store or CheckpointStore()

    @property
    def checkpoint_store(self) -> CheckpointStore:
        """The scope that keeps the results of this form of the problem."""
        if not self._store.is_open:
            return self._store
        problem = self.problem
        form = problem.plan.use_fast_math, problem.log_density_offset, problem.coordinates
        return self._store.within(*form)

    def compute_log_density(self, positions: Positions, active: Mask = None) -> Tensor:
        is_tiny = self.problem.is_differentiable and self.problem.plan.work <= _MAX_SHARED_WORK
        return self._tabulate(is_tiny, positions, active)[0]

    def _draw_plain_prior(self, key: Key, count: int) -> Positions:
        return draw_positions(self.problem.prior, key, count, self._store)

    def _tabulate(self, with_gradients: bool, positions: Positions, active: Mask) -> Tensor:
        problem, plan, store = self.problem, self.problem.plan, self.checkpoint_store
        indices = np.s_[:] if active is None else np.flatnonzero(active)
        chosen = np.ascontiguousarray(positions.T[indices])
        tabulate = evaluation.tabulate_gradients if with_gradients else evaluation.tabulate_values

        def compute(padded: np.ndarray, count: int) -> Array:
            outputs = problem.run_host_functions(padded, count) if problem.host_functions else {}
            return tabulate(problem, (padded, outputs), count)

        def load_or_compute(padded: np.ndarray, count: int) -> np.ndarray:
            inputs = with_gradients, padded[:count]
            result = store.load_or_compute(inputs, partial(compute, padded, count))
            self.monitor(count)
            return result

        table = np.full((2 + with_gradients * len(positions), positions.shape[1]), -np.inf)
        if len(chosen):
            is_long = plan.use_fast_math or len(chosen) * plan.work > _MIN_THREADED_WORK
            size, is_threaded = plan.get_call_size(with_gradients), plan.is_threaded and is_long
            table[:, indices] = map_chunks_on_host(load_or_compute, chosen, size, is_threaded).T
        return table


class TracedDriver(TracedBackend, Driver):
    """`prior_pool` holds draws from the prior, since sampling one is slow to compile and to run."""

    def __init__(self, problem: Problem, prior_pool: Float[Array, "d pool"]) -> None:
        self.problem, self._prior_pool = problem, prior_pool

    def _draw_plain_prior(self, key: Key, count: int) -> Positions:
        pool = jnp.tile(self._prior_pool, (1, -(-count // self._prior_pool.shape[1])))
        start = (self.uniform(key, ()) * (pool.shape[1] - count)).astype(int)
        return jax.lax.dynamic_slice_in_dim(pool, start, count, axis=1)

    def get_row_block(self, position_count: int) -> int:
        """Return how many of a batch's rows to take at once. A CPU vectorises over positions."""
        if self.problem.plan.is_cpu:
            return max(1, _CPU_LANES // position_count)
        return _ACCELERATOR_ROW_BLOCK

    def _tabulate(self, with_gradients: bool, positions: Positions, active: Mask) -> Tensor:
        plan, count = self.problem.plan, positions.shape[1]
        problem = self.problem.with_row_block(self.get_row_block(count))
        function = evaluation.tabulate_gradient if with_gradients else evaluation.tabulate_value

        def tabulate(position: Array) -> Array:
            return function(problem, (position, {}))

        if plan.is_cheap:
            return jax.vmap(tabulate, 1, 1)(positions)
        return map_active(tabulate, positions.T, plan.get_call_size(with_gradients), active).T
