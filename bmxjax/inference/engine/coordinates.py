"""Changes to a problem that remove repeated modes: mirror images, and the two ends of an angle."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bmxjax._runtime.backends import Tensor, get_backend

Positions = Float[Tensor, "d count"]


class Ordering(NamedTuple):
    """A soft constraint that the first coordinate of exchangeable components increases.

    Its weight is the Plackett-Luce probability of that ranking, which sums to 1 over the k!
    permutations. The weight times k! therefore leaves the evidence as it is, and a random
    permutation of each draw restores the whole posterior.
    """

    coordinates: Int[Tensor, "features k"]
    temperature: Float[Tensor, ""]

    def compute_log_weight(self, position: Float[Array, " d"]) -> Float[Array, ""]:
        scores = -position[self.coordinates[0]] / self.temperature
        is_later = jnp.triu(jnp.ones((len(scores), len(scores)), bool))
        gaps = jnp.where(is_later, scores[None] - scores[:, None], -jnp.inf)
        largest = gaps.max(axis=1)
        log_totals = largest + jnp.log(jnp.exp(gaps - largest[:, None]).sum(axis=1))
        return math.lgamma(len(scores) + 1) - log_totals.sum()

    def sort(self, positions: Positions, uniforms: Float[Tensor, "k count"]) -> Positions:
        """Permute the components with probabilities in proportion to the weight."""
        backend, parts = get_backend(positions), positions[self.coordinates]
        xp = backend.xp
        order = xp.argsort(parts[0] / self.temperature + xp.log(-xp.log(uniforms)), axis=0)
        moved = xp.take_along_axis(parts, order[None], axis=1).reshape(-1, positions.shape[1])
        is_source = xp.arange(len(positions))[:, None] == self.coordinates.ravel()[None]
        return xp.where(is_source.any(axis=1)[:, None], moved[is_source.argmax(axis=1)], positions)


class Rotation(NamedTuple):
    """Moves the cut of each angle, which has a logit scale, by a share of a full turn."""

    turns: Float[Tensor, " d"]

    @classmethod
    def from_center(cls, center: Float[Tensor, " d"], is_angle: Tensor) -> Rotation:
        """Return the rotation that puts the cuts opposite to `center`."""
        xp = get_backend(center).xp
        return cls(xp.where(is_angle, xp.tanh(center / 2) / 2, 0.0))

    def invert(self) -> Rotation:
        return Rotation(-self.turns)

    def apply(self, positions: Positions) -> tuple[Positions, Float[Tensor, " count"]]:
        """Return the positions in the prior's unconstrained space, and the log Jacobian."""
        xp, turns = get_backend(positions).xp, self.turns[:, None]
        share = (1 + xp.tanh(xp.where(turns != 0, positions, 0.0) / 2)) / 2
        moved = (share + turns) % 1
        log_slopes = xp.log(share * (1 - share)) - xp.log(moved * (1 - moved))
        return xp.where(turns != 0, xp.log(moved / (1 - moved)), positions), log_slopes.sum(axis=0)
