"""NumPyro's NUTS transition, run in loops whose compiled code suits any schedule."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32
from numpyro.infer import hmc_util

from bmxjax._runtime.backends import TRACED, Key, Tensor, get_backend, take
from bmxjax._runtime.chunking import over_batch
from bmxjax._runtime.meshes import shard_batch
from bmxjax._runtime.threads import Pool
from bmxjax.inference.engine.drivers import Driver, EagerDriver, TracedDriver
from bmxjax.inference.engine.evaluation import Points, compile_for_problem
from bmxjax.inference.engine.problem import Problem
from bmxjax.inference.samplers.proposals import Normal

_BLOCK_LENGTH, _DISTRIBUTED_BLOCK_LENGTH = 256, 16
# Python regains control this often, for the progress bar and for Ctrl-C.
_BLOCK_SECONDS = 0.2
# A chain that has used up its budget finishes with short trajectories.
_MAX_DOUBLINGS, _DOUBLINGS_OVER_BUDGET = 10, 2


class Phase(NamedTuple):
    """Transitions under one metric. With a `target` acceptance above 0, the step size adapts."""

    metric: Normal
    step_size: Float[Tensor, ""]
    length: Int[Tensor, ""]
    target: Float[Tensor, ""] = 0.0
    thinning: Int[Tensor, ""] = 1
    budget: Float[Tensor, ""] = np.inf  # Of gradients, for each chain.


class Trace(NamedTuple):
    """The kept draws, the step size that the chains ended on, and totals over all transitions."""

    points: Points  # With the axes (chains, draws).
    step_size: Float[Tensor, ""]
    divergence_count: Int[Tensor, ""]
    gradient_count: Int[Tensor, ""]


class _State(NamedTuple):
    """One chain, or several along a first axis, in the standard coordinates of the metric."""

    standard: Float[Tensor, " d"]
    potential: Float[Tensor, ""]
    gradient: Float[Tensor, " d"]
    log_step: Float[Tensor, ""]
    averaging: tuple[Tensor, ...]
    divergence_count: Int[Tensor, ""]
    gradient_count: Int[Tensor, ""]


def run_chains(driver: Driver, key: Key, starts: Points, phase: Phase, capacity: int) -> Trace:
    """Run a phase from each start. Compiled code pads the draws to `capacity`."""
    xp, metric, state = driver.xp, phase.metric, _initialize(starts, phase)
    if isinstance(driver, EagerDriver):
        state, kept = _run_in_threads(driver, key, state, phase)
    else:
        assert isinstance(driver, TracedDriver)
        problem = driver.problem.with_row_block(driver.get_row_block(1))
        chains = state, jnp.arange(len(state.potential))
        run_chain = partial(_run_traced_chain, problem, key, phase, capacity)
        state, kept = over_batch(run_chain, chains, len(state.potential))
    standard, potential, gradient = (part.astype(float) for part in kept)
    shape = driver.size, *potential.shape
    position = metric.transform(standard.reshape(-1, driver.size).T).reshape(shape)
    gradient = -driver.matmul(metric.whitener.T, gradient.reshape(-1, driver.size).T).reshape(shape)
    step_size = xp.where(phase.target > 0, xp.exp(state.averaging[1].mean()), phase.step_size)
    counts = state.divergence_count.sum(), state.gradient_count.sum()
    return Trace(Points(position, -potential, gradient), step_size, *counts)


def compile_ahead(problem: Problem, chains: int) -> None:
    """Compile the eager driver's block of transitions."""
    size, count = problem.size, 1 if problem.plan.is_threaded else chains
    phase = Phase(Normal.from_sds(np.zeros(size), np.ones(size)), 1.0, 0)
    state = _initialize(
        Points(np.zeros((size, count)), np.zeros(count), np.zeros((size, count))), phase
    )
    _run_block(EagerDriver(problem), state, phase, [np.random.default_rng(0).spawn(2)] * count, 0)


def transition(
    key: UInt32[Array, 2],
    potential: Callable[[Array], Array],
    start: hmc_util.IntegratorState,
    step_size: Float[Array, ""],
    max_doublings: Int[Array, ""] | int = _MAX_DOUBLINGS,
) -> hmc_util.TreeInfo:
    """Return one tree of NUTS with a unit mass matrix, from a start that has its momentum."""
    _, leapfrog = hmc_util.velocity_verlet(potential, hmc_util.euclidean_kinetic_energy)

    def mark_support_boundaries(*arguments: Any) -> hmc_util.IntegratorState:
        # A step out of the model's domain ends the tree like a divergence, but biases nothing.
        end = leapfrog(*arguments)
        return end._replace(z_grad=jnp.where(end.potential_energy == jnp.inf, jnp.inf, end.z_grad))

    build_tree = jax.default_matmul_precision("highest")(hmc_util.build_tree)
    tree = build_tree(
        mark_support_boundaries,
        hmc_util.euclidean_kinetic_energy,
        start,
        jnp.ones_like(start.z),
        step_size,
        jax.random.wrap_key_data(key, impl="threefry2x32"),
        max_tree_depth=(max_doublings, _MAX_DOUBLINGS),
    )
    hit_support_boundary = (tree.z_left_grad[0] == jnp.inf) | (tree.z_right_grad[0] == jnp.inf)
    return tree._replace(diverging=tree.diverging & ~hit_support_boundary)


def _initialize(starts: Points, phase: Phase) -> _State:
    backend, metric = get_backend(starts.position), phase.metric
    zeros = backend.xp.zeros(len(starts.log_density))
    log_step, counts = zeros + backend.xp.log(phase.step_size), zeros.astype(int)
    standard, gradient = (
        metric.standardize(starts.position),
        backend.matmul(metric.scale.T, starts.gradient),
    )
    averaging = zeros, log_step, zeros, counts, log_step
    return _State(standard.T, -starts.log_density, -gradient.T, log_step, averaging, counts, counts)


def _run_transitions(
    problem: Problem,
    phase: Phase,
    get_noise: Callable[[Array], tuple[Array, Array]],
    capacity: int,
    state: _State,
) -> tuple[_State, list[Array]]:
    """Run one chain. `get_noise(index)` gives a transition's momentum and key."""
    center, scale = phase.metric[:2]
    _, update_averaging = hmc_util.dual_averaging()

    def potential(standard: Array) -> Array:
        return -problem(center + jnp.dot(scale, standard, precision="highest"))

    def step(index: Array, carry: tuple[_State, list[Array]]) -> tuple[_State, list[Array]]:
        (state, kept), (momentum, key) = carry, get_noise(index)
        start = hmc_util.IntegratorState(state.standard, momentum, state.potential, state.gradient)
        depth = jnp.where(
            state.gradient_count < phase.budget, _MAX_DOUBLINGS, _DOUBLINGS_OVER_BUDGET
        )
        tree = transition(key, potential, start, jnp.exp(state.log_step), depth)
        shortfall = phase.target - tree.sum_accept_probs / tree.num_proposals
        averaging = update_averaging(shortfall, state.averaging)
        point = tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad
        state = _State(
            *point,
            log_step=jnp.where(phase.target > 0, averaging[0], state.log_step),
            averaging=averaging,
            divergence_count=state.divergence_count + tree.diverging,
            gradient_count=state.gradient_count + tree.num_proposals,
        )
        return state, TRACED.put(kept, index // phase.thinning, list(point))

    kept = [jnp.zeros((capacity, *part.shape)) for part in state[:3]]
    return jax.lax.fori_loop(0, phase.length * phase.thinning, step, (state, kept))


def _run_traced_chain(
    problem: Problem, key: Key, phase: Phase, capacity: int, chain: tuple[_State, Array]
) -> tuple[_State, list[Array]]:
    state, key = chain[0], TRACED.fold_in(key, chain[1])

    def get_noise(index: Array) -> tuple[Array, Array]:
        momentum = TRACED.normal(TRACED.fold_in(key, 2 * index), state.standard.shape)
        return momentum, jnp.stack(TRACED.fold_in(key, 2 * index + 1))

    return _run_transitions(problem, phase, get_noise, capacity, state)


def _run_in_threads(
    driver: EagerDriver, rng: np.random.Generator, state: _State, phase: Phase
) -> tuple[_State, list[np.ndarray]]:
    """On a CPU, each chain is faster in a thread of its own."""
    chains, stop = len(state.potential), threading.Event()
    run, rngs = partial(_run_in_blocks, driver, phase, stop), rng.spawn(chains)
    if chains == 1 or not driver.problem.plan.is_threaded:
        return run(state, rngs)
    with Pool(chains) as pool:
        try:
            states = [take(state, [chain]) for chain in range(chains)]
            results = list(pool.map(run, states, [[rng] for rng in rngs]))
        finally:
            stop.set()
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


def _run_in_blocks(
    driver: EagerDriver,
    phase: Phase,
    stop: threading.Event,
    state: _State,
    rngs: list[np.random.Generator],
) -> tuple[_State, list[np.ndarray]]:
    # One stream for each kind of number, so that the draws do not depend on the blocks' lengths.
    plan, streams, blocks = driver.problem.plan, [rng.spawn(2) for rng in rngs], []
    done, total, count = 0, int(phase.length * phase.thinning), 2 if plan.use_fast_math else 32
    while done < total and not stop.is_set():
        count, began = min(count, total - done), time.perf_counter()
        # A run that resumes finds its blocks only if it cuts them as it did before.
        count = int(
            driver.checkpoint_store.load_or_compute(("cut", state, phase), partial(int, count))
        )
        earlier_count = state.gradient_count.sum()
        state, block = _run_block(driver, state, phase, streams, count)
        first = (phase.thinning - 1 - done) % phase.thinning
        blocks.append([part[:, first : count : phase.thinning] for part in block])
        done += count
        driver.monitor(int(state.gradient_count.sum() - earlier_count))
        affordable = count * _BLOCK_SECONDS / max(time.perf_counter() - began, 1e-6)
        # Hosts must make the same calls, so they cannot go by their own clocks.
        affordable = _DISTRIBUTED_BLOCK_LENGTH if plan.is_distributed else affordable
        count = int(np.clip(affordable, 1, min(_BLOCK_LENGTH, 8 * count)))
    return state, [np.concatenate(part, axis=1) for part in zip(*blocks)]


def _run_block(
    driver: EagerDriver,
    state: _State,
    phase: Phase,
    streams: list[list[np.random.Generator]],
    count: int,
) -> tuple[_State, list[np.ndarray]]:
    chains, d = state.standard.shape
    momenta = np.zeros((chains, _BLOCK_LENGTH, d))
    keys = np.zeros((chains, _BLOCK_LENGTH, 2), np.uint32)
    for chain, (for_momenta, for_keys) in enumerate(streams):
        momenta[chain, :count] = for_momenta.standard_normal((count, d))
        keys[chain, :count] = for_keys.integers(2**32, size=(count, 2))
    metric = phase.metric._replace(whitener=None, log_volume=None)
    inputs = (
        Phase(metric, None, count, float(phase.target), 1, float(phase.budget)),
        (state, momenta, keys),
    )

    def run() -> tuple[_State, list[np.ndarray]]:
        end, block = jax.device_get(_compiled_block(driver.problem, *inputs))
        return end, [part[:, :count] for part in block]

    return driver.checkpoint_store.load_or_compute(inputs, run, (state, [0, 0, 0]))


@compile_for_problem
def _compiled_block(
    problem: Problem, phase: Phase, chains: tuple[_State, Array, Array]
) -> tuple[_State, list[Array]]:
    def run_shard(shared: tuple[Problem, Phase], chains: tuple[_State, Array, Array]) -> Any:
        def run_chain(chain: tuple[_State, Array, Array]) -> tuple[_State, list[Array]]:
            return _run_transitions(*shared, partial(take, chain[1:]), _BLOCK_LENGTH, chain[0])

        if len(chains[1]) > 1:
            return jax.vmap(run_chain)(chains)
        return take(run_chain(take(chains, 0)), None)

    return shard_batch(run_shard, (problem, phase), chains, problem.plan.mesh)
