"""Collapsed Gibbs on the indicators, weighted and tempered, after Zanella and Roberts (2019).

It runs as a process in continuous time. A term leaves at rate 1 and enters at the rate of its
conditional odds, so a strong term is often dropped and replaced by itself or by a near-copy, and
no step is rejected. States between count for little, since they last almost no time. Every step
gives every term's conditional probability, and their average over time is the estimate.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from bmxjax.kernels.sweep import joint_sweep, least_pivot, sweep, sweep_all
from bmxjax.selection.conjugate.evidence import Evidence
from bmxjax.selection.gibbs.working_sets import Layout

Slots = Float[Array, " slots"]

_STEPS_PER_DRAW = 64
# The total rate of flips that ignore the odds. They find terms that matter only together.
_EXPLORATION = 6.0
# Sweeping a pivot this small, in or out, leaves errors that call for a fresh start.
_SAFE_PIVOT = 1e-5


class Target(NamedTuple):
    """`variables` is a design's root, or with `is_gram` its Gram matrix."""

    variables: Float[Any, "p+1 rows"]
    evidence: Evidence
    size_weights: Float[Any, " slots+2"]


class Stay(NamedTuple):
    """The last state, and each conditional probability's mean over a `weight` of time."""

    active: Bool[Array, " slots"]
    probabilities: Slots
    weight: Float[Array, ""]


class _State(NamedTuple):
    matrix: Float[Array, "slots slots"]
    active: Bool[Array, " slots"]
    size: Float[Array, ""]
    terms: Int[Array, ""]
    remaining: Float[Array, ""]
    integral: Slots
    stale: Bool[Array, ""]
    steps: Int[Array, ""]


def stay(
    key: UInt32[Array, 2], target: Target, layout: Layout, duration: Any, is_gram: bool
) -> Stay:
    """Run one chain in its working set. In a unit of time, each term in the model leaves once."""
    rows = target.variables[layout.columns] if not is_gram else None
    gram = (
        target.variables[layout.columns[:, None], layout.columns[None, :]]
        if rows is None
        else jnp.dot(rows, rows.T, precision="highest")
    )
    if (ridge := target.evidence.ridge) is not None:
        gram += jnp.diag(jnp.where(layout.columns >= 0, ridge, 0.0))

    def segment(carry: tuple[Array, _State]) -> tuple[Array, _State]:
        index, state = carry
        matrix = sweep_all(jnp.where(state.stale, gram, state.matrix), state.active & state.stale)
        stream = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), index)
        uniforms = 1 - jax.random.uniform(stream, (_STEPS_PER_DRAW, 2))
        return index + 1, jax.lax.while_loop(
            lambda s: (s.remaining > 0) & ~s.stale & (s.steps < _STEPS_PER_DRAW),
            lambda s: _step(uniforms[s.steps], target, layout, s),
            state._replace(matrix=matrix, stale=jnp.array(False), steps=jnp.int32(0)),
        )

    size, count = (
        layout.active.sum(dtype=gram.dtype),
        jnp.sum(layout.active & (layout.widths > 0), dtype=jnp.int32),
    )
    duration = jnp.asarray(duration, gram.dtype)
    start = _State(
        gram,
        layout.active,
        size,
        count,
        duration,
        jnp.zeros(len(gram)),
        jnp.array(True),
        jnp.int32(0),
    )
    _, end = jax.lax.while_loop(
        lambda carry: carry[1].remaining > 0, segment, (jnp.int32(0), start)
    )
    return Stay(end.active, end.integral / end.integral[-1], end.integral[-1])


def _step(uniforms: Float[Array, 2], target: Target, layout: Layout, state: _State) -> _State:
    log_odds, pivots = _flip_log_odds(target, layout, state)
    # Odds can pass any float, so every rate is divided by the largest.
    shift = jnp.maximum(log_odds.max(), 0)
    odds, one = jnp.exp(log_odds - shift), jnp.exp(-shift)
    rates = jnp.where(state.active, one, odds) + _EXPLORATION / len(odds) * (one + odds)
    ends = jnp.cumsum(jnp.where(log_odds > -jnp.inf, rates * layout.paces, 0))
    mean_wait = one / ends[-1]
    wait = jnp.where(ends[-1] > 0, -jnp.log(uniforms[0]) * mean_wait, jnp.inf)
    # The expected stay is a less noisy weight than the actual one.
    weight = jnp.where(
        ends[-1] > 0, -mean_wait * jnp.expm1(-state.remaining / mean_wait), state.remaining
    )
    conditional = jnp.where(state.active, one, odds) / jnp.maximum(
        one + odds, jnp.finfo(odds.dtype).tiny
    )

    conditional = jnp.where(jnp.arange(len(odds)) == len(odds) - 1, 1, conditional)  # The time.

    slot = jnp.sum(ends < uniforms[1] * ends[-1], dtype=jnp.int32)
    width = jnp.where(wait < state.remaining, layout.widths[slot], 0)
    sign, indices = jnp.where(state.active[slot], -1, 1).astype(jnp.int32), jnp.arange(len(odds))
    return _State(
        jax.lax.fori_loop(slot, slot + width, lambda column, m: sweep(m, column), state.matrix),
        state.active ^ ((indices >= slot) & (indices < slot + width)),
        state.size + sign * width,
        state.terms + sign * (width > 0),
        state.remaining - wait,
        state.integral + weight * conditional,
        (sign < 0) & (pivots[slot] > 1 / _SAFE_PIVOT),
        state.steps + 1,
    )


def _flip_log_odds(target: Target, layout: Layout, state: _State) -> tuple[Slots, Slots]:
    """Return the log of each neighbour's posterior over this model's, and the worst pivots."""
    matrix, active, evidence = state.matrix, state.active, target.evidence
    sign = jnp.where(active, -1.0, 1.0)
    pivots = sign * jnp.diagonal(matrix)
    explained, log_pivots = matrix[-1] ** 2 / pivots, jnp.log(pivots)
    if layout.groups is not None:
        leads, *values = jax.vmap(lambda slots: _group(matrix, active, slots))(layout.groups)
        pivots, explained, log_pivots = (
            buffer.at[leads].set(value)
            for buffer, value in zip((pivots, explained, log_pivots), values)
        )
    # The last slot changes nothing, and so gives this model's own evidence.
    unexplained = matrix[-1, -1] - jnp.where(layout.widths > 0, sign * explained, 0)
    log_factors = evidence.log_bayes_factor(state.size + sign * layout.widths, unexplained)
    sizes = jax.lax.dynamic_slice_in_dim(target.size_weights, state.terms, 3)
    log_odds = log_factors - log_factors[-1] + sign * layout.log_odds
    log_odds += jnp.where(active, sizes[0], sizes[2]) - sizes[1]
    if evidence.ridge is not None:
        log_odds += (sign * layout.widths * jnp.log(evidence.ridge) - log_pivots) / 2
    allowed = layout.movable(active) & (active | (pivots > least_pivot(matrix.dtype)))
    return jnp.where(allowed & (log_odds < jnp.inf), log_odds, -jnp.inf), pivots


def _group(matrix: Array, active: Array, slots: Int[Array, " widest"]) -> tuple[Array, ...]:
    present, inside = slots >= 0, active[slots[0]]
    block = jnp.where(inside, -1, 1) * matrix[slots[:, None], slots[None, :]]
    block = jnp.where(present[:, None] & present[None, :], block, jnp.eye(len(slots)))
    explained, pivots = joint_sweep(block, jnp.where(present, matrix[-1, slots], 0))
    worst = jnp.where(inside, jnp.diagonal(block).max(), pivots.min())
    return slots[0], worst, explained, jnp.log(pivots).sum()
