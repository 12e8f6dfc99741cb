"""The compiled part of enumeration: sums over every subset of a block's branched columns."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bmxjax._compiler.platform import on_cpu
from bmxjax._runtime.chunking import over_batch
from bmxjax.kernels.subsets import regress_subsets, subset_members, sum_moments
from bmxjax.selection.conjugate.evidence import Evidence


class Block(NamedTuple):
    """`size_weights` is by the number of branched columns, and has the listed model's weight."""

    gram: Float[Any, "branched+1 branched+1"]
    size: Int[Any, ""]
    log_odds: Float[Any, " branched"]
    size_weights: Float[Any, " branched+1"]


class Totals(NamedTuple):
    """Sums over a block's models, of weights relative to the largest, whose log is `peak`."""

    max_log_weight: Float[Any, ""]
    features: Float[Any, "high low"]
    moments: Float[Any, "branched+2 branched+2"]
    spread: Float[Any, ""]
    noise: Float[Any, ""]


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit a function of blocks, with options for a CPU's deep trees."""
    passes = "cpu-parallel-task-assigner"  # The blocks already fill the cores.
    plain = jax.jit(function)
    with_passes_disabled = jax.jit(function, compiler_options={"xla_disable_hlo_passes": passes})

    def run(evidence: Evidence, blocks: Block, count: int) -> Any:
        deep = blocks.log_odds.shape[1] > 8 and on_cpu()
        return (with_passes_disabled if deep else plain)(evidence, blocks, count)

    return run


def _weigh(evidence: Evidence, block: Block) -> tuple[Array, Array, Any]:
    subsets = regress_subsets(block.gram, block.log_odds, evidence.ridge is not None)
    counts = subset_members(len(block.log_odds)).sum(axis=1, dtype=np.int32)
    sizes = block.size + counts.astype(block.gram.dtype)
    log_weights = subsets.log_weights + block.size_weights.take(counts, mode="clip")
    log_weights += evidence.log_bayes_factor(sizes, subsets.residuals)
    return jax.lax.optimization_barrier(log_weights), sizes, subsets


@_compiled
def log_weights_of(evidence: Evidence, blocks: Block, count: int) -> Array:
    return over_batch(lambda block: _weigh(evidence, block)[0], blocks, count)


@_compiled
def totals_of(evidence: Evidence, blocks: Block, count: int) -> Totals:
    return over_batch(partial(_block_totals, evidence), blocks, count)


def _block_totals(evidence: Evidence, block: Block) -> Totals:
    log_weights, sizes, subsets = _weigh(evidence, block)
    max_log_weight = log_weights.max()
    weights = jnp.exp(log_weights - jnp.where(max_log_weight > -jnp.inf, max_log_weight, 0))
    weights, expected = jax.lax.optimization_barrier(
        (weights, evidence.moments(sizes, subsets.residuals))
    )
    t, t2, _, spread = (weights * moment for moment in expected)
    leaves = jax.lax.optimization_barrier((jnp.array([[t2, t], [t, weights]]), spread))
    moments, spread = sum_moments(subsets.levels, *leaves)
    high, low = _features(len(block.log_odds))
    features = jnp.linalg.multi_dot(
        [high.T, weights.reshape(len(high), len(low)), low], precision="highest"
    )
    return Totals(
        max_log_weight,
        features,
        moments,
        spread,
        jnp.dot(weights, expected.noise, precision="highest"),
    )


def _features(count: int) -> list[np.ndarray]:
    """For each half of a subset's bits, return those bits and then indicators of their number."""
    halves = subset_members(count - count // 2), subset_members(count // 2)
    return [np.hstack([bits, np.eye(bits.shape[1] + 1)[bits.sum(axis=1)]]) for bits in halves]


def split_features(sums: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each block's weight on every branched column, and on every number of them."""
    high, low = count - count // 2, count // 2
    halves = sums[..., high:, :low].sum(axis=-2), sums[..., :high, low:].sum(axis=-1)
    numbers = np.add.outer(np.arange(high + 1), np.arange(low + 1))
    by_size = np.tensordot(sums[..., high:, low:], np.eye(count + 1)[numbers])
    return np.concatenate(halves, axis=-1), by_size
