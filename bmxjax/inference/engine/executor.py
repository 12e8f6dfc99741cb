"""Run a stage of inference on the data sets that share a problem. `fit` has one."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from bmxjax._compiler.platform import on_cpu
from bmxjax._runtime.backends import TRACED, take
from bmxjax._runtime.chunking import map_chunks_on_host, over_batch, row_count
from bmxjax._runtime.cores import get_core_count
from bmxjax._runtime.flat import Flat
from bmxjax._runtime.meshes import replicate, shard_batch
from bmxjax._runtime.row_layouts import RowSlice
from bmxjax.inference.engine.drivers import EagerDriver, TracedDriver
from bmxjax.inference.engine.prior_draws import draw_key, sample_prior
from bmxjax.inference.engine.problem import Problem
from bmxjax.inference.options import Settings

# Indices into the data sets of one executor.
Members = Int[np.ndarray, " sets"]
# A function of a driver, a key, one data set's inputs, and static options.
Stage = Callable[..., PyTree]

# A CPU takes the data sets of a chunk in turn, and Python regains control between chunks.
_CPU_CHUNK_SIZE, _CPU_CHUNK_ROWS = 8, 2**13
_ACCELERATOR_NUMBERS, _LIVE_POSITIONS = 2**27, 4096
# The default budget: so many numbers take a CPU core a minute or two. A wide row is a matrix
# product, which is quicker for each number.
_MAX_WORK, _OVERHEAD, _MAX_ROW_WORK = 2**35, 4096, 64
_MIN_EVALUATIONS_PER_DRAW, _MAX_COUNT = 128, 2**30
# Library kernels for small reductions and products take half as long again as fused loops.
_COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_experimental_ynn_fusion_type": ""}
_PRIOR_POOL_NUMBERS, _MIN_PRIOR_POOL, _MAX_PRIOR_POOL = 2**21, 1024, 2**14


class Executor:
    """A data set's random numbers depend on the entropy, its index, and its own earlier stages.

    Attributes:
        indices: The data sets' indices in the user's batch.
        row_counts: Their lengths.
        evaluation_counts: How much of its budget each has used.
        rows: Where each lies in the problem's joined rows, or None if the problem has only one.
    """

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        entropy: list[int],
        indices: Int[np.ndarray, " sets"],
        row_counts: Int[np.ndarray, " sets"],
        rows: RowSlice | None = None,
    ) -> None:
        self.problem, self.settings, self.indices = problem, settings, indices
        self.row_counts, self.rows, self._entropy = row_counts, rows, entropy
        self._stage_counts, self.evaluation_counts = np.zeros((2, len(indices)), int)

    @property
    def members(self) -> Members:
        return np.arange(len(self.indices))

    @property
    def is_traced(self) -> bool:
        """Whether a stage is one compiled program. A lone data set on a CPU is not worth that."""
        problem, has_checkpoint = self.problem, self.settings.checkpoint_store.is_open
        needs_host = problem.host_functions or problem.plan.is_distributed or has_checkpoint
        return self.rows is not None or not (problem.plan.is_cpu or needs_host)

    @property
    def budgets(self) -> Int[np.ndarray, " sets"]:
        """How many evaluations of the density each member may use in all."""
        settings, plan = self.settings, self.problem.plan
        work = plan.work * self.row_counts / self.row_counts.max()
        least = _MIN_EVALUATIONS_PER_DRAW * settings.chains * (settings.draws + settings.warmup)
        counts = np.maximum(
            _MAX_WORK / (np.minimum(work, _MAX_ROW_WORK * self.row_counts) + _OVERHEAD), least
        )
        return np.minimum(settings.budget * counts, _MAX_COUNT).astype(int) + 1

    def get_remaining(self, members: Members) -> Int[np.ndarray, " sets"]:
        return np.maximum(self.budgets - self.evaluation_counts, 0)[members]

    def with_problem(self, problem: Problem) -> Executor:
        """Return an executor for another form of the problem, which shares this one's budget."""
        settings, entropy = self.settings.within("reformulated"), [*self._entropy, 1]
        executor = Executor(problem, settings, entropy, self.indices, self.row_counts, self.rows)
        executor.evaluation_counts = self.evaluation_counts * executor.budgets // self.budgets
        return executor

    def fork(self, stream: int) -> Executor:
        """Return a copy with random numbers of its own, for work that may never be asked for."""
        executor = copy.copy(self)
        executor._stage_counts = np.full(len(self.indices), stream << 16)
        executor.evaluation_counts = self.evaluation_counts.copy()
        return executor

    def create_rng(self, member: int) -> np.random.Generator:
        self._stage_counts[member] += 1
        return np.random.default_rng(
            [*self._entropy, self.indices[member], self._stage_counts[member]]
        )

    def run(
        self,
        title: str,
        stage: Stage,
        members: Members,
        inputs: tuple[PyTree, ...],
        *options: Hashable,
    ) -> PyTree:
        """Return `stage(driver, key, *inputs, *options)` for each member, as NumPy arrays.

        The inputs and the results have the members along a first axis. A result's
        `evaluation_count`, if it has one, is charged to the budget.
        """
        settings = self.settings
        if not self.is_traced:
            (member,) = members
            monitor = settings.show_stage(title, self.budgets[0], self.evaluation_counts[0])
            driver = EagerDriver(self.problem, settings.checkpoint_store, monitor)
            # Far from a mode a density can overflow, and such steps are simply refused.
            with np.errstate(all="ignore"):
                result = stage(driver, self.create_rng(member), *take(inputs, 0), *options)
            results = jax.tree.map(lambda leaf: np.asarray(leaf)[None], result)
        else:
            self._stage_counts[members] += 1
            results = self._run_traced(title, _StageCall(stage, options), members, inputs)
        self.evaluation_counts[members] += getattr(results, "evaluation_count", 0)
        return results

    def compile_ahead(self, stage: Stage, inputs: tuple[PyTree, ...], *options: Hashable) -> None:
        """Compile a traced stage for `inputs` like those of the first member."""
        self._run_traced(None, _StageCall(stage, options), self.members[:1], inputs)

    def _run_traced(
        self, title: str | None, call: _StageCall, members: Members, inputs: tuple[PyTree, ...]
    ) -> PyTree:
        counters = np.column_stack([self.indices[members], self._stage_counts[members]])
        sets = (
            counters.astype(np.uint32),
            None if self.rows is None else take(self.rows, members),
            inputs,
        )
        shared = Flat.kept(self.problem), *self._shared_randomness
        numbers = _LIVE_POSITIONS * (self.problem.plan.work + 8 * self.problem.size)
        return map_datasets(title, call, shared, sets, self.settings, self.row_counts, numbers)

    @cached_property
    def _shared_randomness(self) -> tuple[Any, Array]:
        """A key, and a pool of draws from the prior."""
        rng, prior = np.random.default_rng(self._entropy), self.problem.prior
        count = int(np.clip(_PRIOR_POOL_NUMBERS // prior.size, _MIN_PRIOR_POOL, _MAX_PRIOR_POOL))
        pool = sample_prior(prior, draw_key(rng), count)[1]
        return draw_key(rng), replicate(pool, self.settings.mesh)


@dataclass(frozen=True)
class _StageCall:
    """A stage and its options, as a function of one data set that compares by value."""

    stage: Stage
    options: tuple[Hashable, ...]

    def __call__(self, shared: tuple[Flat, Array, Array], dataset: PyTree) -> PyTree:
        (flat, key, pool), (counters, rows, inputs) = shared, dataset
        problem = flat.tree()
        driver = TracedDriver(problem if rows is None else problem.select_rows(rows), pool)
        key = TRACED.fold_in(TRACED.fold_in(key, counters[0]), counters[1])
        return jax.tree.map(jnp.asarray, self.stage(driver, key, *inputs, *self.options))


def map_datasets(
    title: str | None,
    function: Callable[[PyTree, PyTree], PyTree],
    shared: PyTree,
    sets: PyTree,
    settings: Settings,
    row_counts: Int[np.ndarray, " batch"],
    numbers: int,
) -> PyTree:
    """Return the compiled `function(shared, one of sets)`, a chunk of data sets at a time.

    The chunks' size follows the whole batch's `row_counts`, so that later tiers compile nothing
    new, and the `numbers` of memory that a data set needs. With no `title` for the progress bar,
    it only compiles.
    """
    mesh, store = settings.mesh, settings.checkpoint_store.within(title)
    devices, total = mesh.size if mesh else 1, len(row_counts)
    default = _ACCELERATOR_NUMBERS // numbers
    if on_cpu():
        default = min(
            _CPU_CHUNK_SIZE, _CPU_CHUNK_ROWS // row_counts.max(), total // get_core_count()
        )
    chunk_count = -(-total // (max(1, settings.chunk_size or default) * devices))
    size = int(devices * -(-total // (chunk_count * devices)))
    arguments = function, mesh, shared, take(sets, np.zeros(size, int)), 0
    is_threaded = on_cpu() and mesh is None and row_count(sets) > size
    if is_threaded or title is None:
        _map_chunk(*arguments)  # Or else every thread would compile it.
    if title is None:
        return None
    advance = settings.show_stage(title, row_count(sets))
    like = _map_chunk.eval_shape(*arguments) if store.is_open else None

    def load_or_compute(chunk: PyTree, count: int) -> PyTree:
        compute = partial(_map_chunk, function, mesh, shared, chunk, count)
        result = store.load_or_compute(chunk, compute, like)
        advance(count)
        return result

    return map_chunks_on_host(load_or_compute, sets, size, is_threaded)


@partial(jax.jit, static_argnums=(0, 1), compiler_options=_COMPILER_OPTIONS)
def _map_chunk(
    function: Callable[[PyTree, PyTree], PyTree],
    mesh: Mesh | None,
    shared: PyTree,
    chunk: PyTree,
    count: int,
) -> PyTree:
    def map_shard(shared: PyTree, shard: PyTree) -> PyTree:
        return over_batch(partial(function, shared), shard, row_count(shard) if mesh else count)

    # Masks and per-point values broadcast along the last axes throughout the algorithms.
    with jax.numpy_rank_promotion("allow"):
        return shard_batch(map_shard, shared, chunk, mesh)
