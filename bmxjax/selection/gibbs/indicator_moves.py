"""Discrete Gibbs on the indicators, each of which moves together with the coefficients.

A quadratic approximation to the log posterior says where an entering coefficient should be, and how
the others should make room for it. That shear has a Jacobian of 1, and the exact density decides
every move, so the approximation affects only the speed. With collinear columns and a wide slab a
term neither enters beside its near-copy nor leaves alone, so terms also swap.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bmxjax.kernels import gaussian_log_density
from bmxjax.kernels.sweep import sweep
from bmxjax.selection.gibbs.slab_density import Shape, SlabDensity
from bmxjax.selection.gibbs.working_sets import Layout

Scalar = Float[Array, ""]
Slots = Float[Array, " slots"]

# This share of proposals has any magnitude, for where the approximation is far off.
_DEFENSIVE, _DEFENSIVE_WIDTH = 0.04, 1.2


class Point(NamedTuple):
    """Coefficients, the approximation's matrix swept on their columns, and their log density."""

    values: Slots
    active: Bool[Array, " slots"]
    matrix: Float[Array, "slots slots"]
    log_density: Scalar


class Noise(NamedTuple):
    """A sweep's random numbers: for each entering column, and for each move."""

    normals: Float[Any, " columns"]
    uniforms: Float[Any, "columns 2"]
    moves: Float[Any, "moves 3"]

    @classmethod
    def draw(cls, rng: np.random.Generator, layout: Layout) -> Noise:
        chains, slots = layout.columns.shape
        widest = 1 if layout.groups is None else layout.groups.shape[-1]
        shape = chains, slots + slots // 2 * widest
        moves = 1 - rng.random((chains, slots + slots // 2, 3))
        return cls(rng.standard_normal(shape), 1 - rng.random((*shape, 2)), moves)


class Jumps(NamedTuple):
    """One chain's moves in a working set. `ridge` is the slab's precision in the approximation."""

    layout: Layout
    slab: SlabDensity
    shape: Shape
    ridge: Slots
    size_weights: Float[Array, " slots+1"]
    most_columns: float
    log_density: Callable[[Slots, Array], Scalar]
    noise: Noise

    def run(self, point: Point, tried: Bool[Array, " slots"]) -> tuple[Point, Slots]:
        """Flip each `tried` term, then swap. Return each flipped term's conditional probability."""
        (order,), flips = jnp.nonzero(tried, size=len(tried)), tried.sum()

        def unfinished(carry: tuple[Any, ...]) -> Array:
            # Swaps keep the number of terms, so the number of swaps may depend on it.
            return carry[0] < flips + (self._count(carry[1].active) + 1) // 2

        def move(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            index, point, used, probabilities = carry
            swapping, (threshold, *picks) = index >= flips, self.noise.moves[index]
            leads = jnp.cumsum(point.active & (self.layout.widths > 0))
            slot = jnp.where(swapping, jnp.sum(leads < picks[0] * leads[-1]), order[index])
            proposal, log_ratio, used = self._propose(point, slot, swapping, picks[1], used)
            inside = jax.nn.sigmoid(jnp.where(point.active[slot], -log_ratio, log_ratio))
            probabilities = probabilities.at[jnp.where(swapping, -1, slot)].set(inside)
            accepted = jnp.log(threshold) < log_ratio
            point = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), proposal, point)
            return index + 1, point, used, probabilities

        start = 0, point, 0, jnp.zeros_like(point.values)
        _, point, _, probabilities = jax.lax.while_loop(unfinished, move, start)
        return point, probabilities

    def _propose(
        self, point: Point, slot: Array, swapping: Array, pick: Scalar, used: Array
    ) -> tuple[Point, Scalar, Array]:
        layout, leaving = self.layout, point.active[slot]
        allowed = layout.movable(point.active)[slot]
        width = jnp.where(leaving & allowed, layout.widths[slot], 0)
        between, log_ratio = jax.lax.fori_loop(
            0, width, lambda i, carry: self._drop(slot + width - 1 - i, *carry), (point, 0.0)
        )
        entering, log_chances = jax.lax.cond(
            swapping,
            lambda: self._partner(between, slot, pick),
            lambda: (jnp.where(leaving, len(point.values) - 1, slot), 0.0),
        )
        width = jnp.where(allowed, layout.widths[entering], 0)
        proposal, log_ratio = jax.lax.fori_loop(
            0,
            width,
            lambda i, carry: self._add(entering + i, used + i, *carry),
            (between, log_ratio),
        )
        log_ratio += log_chances + self._log_prior(proposal.active) - self._log_prior(point.active)
        log_density = jax.lax.cond(
            allowed & (log_ratio > -jnp.inf),
            lambda: self.log_density(proposal.values, proposal.active),
            lambda: -jnp.inf,
        )
        log_ratio += log_density - point.log_density
        log_ratio = jnp.where(jnp.isnan(log_ratio), -jnp.inf, log_ratio)
        return proposal._replace(log_density=log_density), log_ratio, used + width

    def _drop(self, slot: Array, point: Point, log_ratio: Scalar) -> tuple[Point, Scalar]:
        matrix, active = sweep(point.matrix, slot), point.active.at[slot].set(False)
        values = jnp.where(active, point.values + matrix[slot] * point.values[slot], 0)
        log_ratio += _log_proposal(point.values[slot], *self._normal(matrix, slot))
        return Point(values, active, matrix, point.log_density), log_ratio

    def _add(
        self, slot: Array, index: Array, point: Point, log_ratio: Scalar
    ) -> tuple[Point, Scalar]:
        mean, sd = self._normal(point.matrix, slot)
        choice, quantile = self.noise.uniforms[index]
        wild = _typical(mean, sd) * (quantile / (1 - quantile)) ** _DEFENSIVE_WIDTH
        normal = self.noise.normals[index]
        value = jnp.where(choice < _DEFENSIVE, jnp.sign(normal) * wild, mean + sd * normal)
        values = jnp.where(point.active, point.values - point.matrix[slot] * value, 0)
        point = Point(
            values.at[slot].set(value),
            point.active.at[slot].set(True),
            sweep(point.matrix, slot),
            point.log_density,
        )
        return point, log_ratio - _log_proposal(value, mean, sd)

    def _normal(self, matrix: Array, slot: Array) -> tuple[Scalar, Scalar]:
        """Return a mean and sd for an entering coefficient."""
        shape, ridge = self.shape.take(slot[None]), self.ridge[slot]
        precision, pull = matrix[slot, slot], matrix[slot, -1]
        # A slab with heavy tails shrinks a large effect less than its approximation does.
        precisions = jnp.array([precision, jnp.maximum(precision - ridge, 1e-3 * precision)])
        pulls = jnp.array([pull, pull - ridge * shape.centre[0]])
        means, sds = pulls / precisions, jax.lax.rsqrt(precisions)
        if self.slab.bounded:
            beyond = jnp.maximum(jnp.maximum(shape.low - means, means - shape.high), 0)
            sds = jnp.minimum(sds / (1 + beyond / sds), (shape.high - shape.low) / 3)
            means = jnp.clip(means, shape.low + sds / 2, shape.high - sds / 2)
        column = self.layout.columns[slot][None]
        heights = jax.vmap(lambda mean: self.slab.log_density(mean[None], column, shape)[0])(means)
        heights -= precisions[1] * (means - pulls[1] / precisions[1]) ** 2 / 2
        unshrunk = heights[1] > heights[0] + 0.5
        return jnp.where(unshrunk, means[1], means[0]), jnp.where(unshrunk, sds[1], sds[0])

    def _partner(self, between: Point, slot: Array, pick: Scalar) -> tuple[Array, Scalar]:
        """Pick a term like the one that left, or none. Return the log of the reverse's odds too."""
        layout, indices = self.layout, jnp.arange(len(between.values))
        diagonal = jnp.diagonal(between.matrix)
        # Entry (i, j) says whether slot j belongs to the term at slot i.
        members = (indices >= indices[:, None]) & (indices < (indices + layout.widths)[:, None])

        def affinities(lead: Array) -> tuple[Slots, Scalar]:
            """Return weights that grow with the partial correlations, and their normaliser."""
            if layout.groups is None:
                squares = between.matrix[lead] ** 2 / (diagonal[lead] * diagonal)
            else:
                dot = partial(jnp.dot, precision="highest")
                by_slot = dot(jnp.where(members[lead], 1 / diagonal, 0), between.matrix**2)
                squares = dot(members, jnp.where(members.any(axis=0), by_slot / diagonal, 0))
                squares = jnp.minimum(squares / jnp.sqrt(layout.widths * layout.widths[lead]), 1)
            eligible = layout.movable(between.active) & ~between.active & (indices != lead)
            weights = jnp.where(eligible, squares**2 / (1.02 - squares), 0)
            return weights, jnp.maximum(weights.sum(), 0.1)

        weights, total = affinities(slot)
        partner = jnp.minimum(jnp.sum(jnp.cumsum(weights) < pick * total), len(indices) - 1)
        found = weights[partner] > 0
        return partner, jnp.where(found, jnp.log(total / affinities(partner)[1]), -jnp.inf)

    def _count(self, active: Array) -> Int[Array, ""]:
        return jnp.sum(active & (self.layout.widths > 0))

    def _log_prior(self, active: Array) -> Scalar:
        value = self.size_weights[self._count(active)] + jnp.sum(active * self.layout.log_odds)
        return jnp.where(active.sum() - 1 > self.most_columns, -jnp.inf, value)


def _typical(mean: Scalar, sd: Scalar) -> Scalar:
    return jnp.maximum(jnp.abs(mean), sd) / 2


def _log_proposal(value: Scalar, mean: Scalar, sd: Scalar) -> Scalar:
    """A normal, and a little of a distribution in which the log of the magnitude is logistic."""
    log_size = jnp.log(jnp.abs(value))
    z = (log_size - jnp.log(_typical(mean, sd))) / _DEFENSIVE_WIDTH
    wild = -2 * jnp.logaddexp(z / 2, -z / 2) - log_size + np.log(_DEFENSIVE / 2 / _DEFENSIVE_WIDTH)
    return jnp.logaddexp(gaussian_log_density(value, mean, sd**2) + np.log1p(-_DEFENSIVE), wild)
