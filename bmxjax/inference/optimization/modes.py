"""Local maxima of a log density, with the normal approximation about each."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from bmxjax._runtime.backends import Tensor, get_backend, take
from bmxjax.inference.samplers.proposals import Normal, Proposal
from bmxjax.kernels.resampling import normalize_weights

# The modes' dense matrices may hold about this many numbers.
_CAPACITY, _MAX_NUMBERS = 16, 2**22
# Optima closer than this many standard deviations are one mode.
_SAME_MODE = 1.0
# A mode with less than this share of the heaviest one's mass is left out.
_MIN_MASS = 1e-3


class Modes(NamedTuple):
    """One mode, or a fixed number along a first axis. An unused entry has a `log_mass` of -inf."""

    position: Float[Tensor, "*modes d"]
    log_density: Float[Tensor, "*modes"]
    normal: Normal
    log_mass: Float[Tensor, "*modes"]

    @classmethod
    def allocate(cls, placeholder: Normal, capacity: int = _CAPACITY) -> Modes:
        """Return a table with no mode in it."""
        xp, d = placeholder.backend.xp, len(placeholder.center)
        capacity, none = min(capacity, max(2, _MAX_NUMBERS // d**2)), xp.asarray(-xp.inf)
        unused = cls(placeholder.center, none, placeholder, none)
        return jax.tree.map(lambda part: xp.broadcast_to(part, (capacity, *part.shape)), unused)

    @classmethod
    def from_normal(cls, position: Tensor, log_density: Tensor, normal: Normal) -> Modes:
        """Return one mode, with the mass of Laplace's approximation."""
        log_volume = normal.log_volume + len(position) / 2 * math.log(2 * math.pi)
        return cls(position, log_density, normal, log_density + log_volume)

    @property
    def is_used(self) -> Bool[Tensor, "*modes"]:
        return self.log_mass > -math.inf

    @property
    def is_resolved(self) -> Bool[Tensor, "*modes"]:
        """Whether it is wider than rounding. Optimisers follow a funnel until it is not."""
        eps = float(jnp.finfo(jnp.result_type(float)).eps)
        shifts = self.normal.whitener * (eps * abs(self.position[..., None, :]))
        # The most that rounding a position may move it, in standard deviations.
        limit = 1e-3 if eps < 1e-10 else 0.3
        return self.is_used & ((shifts**2).sum(axis=(-2, -1)) < limit**2)

    @property
    def shares(self) -> Float[Tensor, "*modes"]:
        """The posterior mass of each. Unresolved modes have none, unless there is no other."""
        xp, is_resolved = get_backend(self.log_mass).xp, self.is_resolved
        is_counted = is_resolved | ~is_resolved.any(axis=-1, keepdims=True)
        return normalize_weights(xp.where(is_counted, self.log_mass, -xp.inf))[0]

    def to_proposal(self) -> Proposal:
        return Proposal(self.normal, self.shares)

    def contains(self, positions: Float[Tensor, "*modes d count"]) -> Bool[Tensor, "*modes count"]:
        standard = self.normal._replace(center=self.position).standardize(positions)
        return self.is_used[..., None] & ((standard**2).sum(axis=-2) < _SAME_MODE**2)

    def insert(self, mode: Modes) -> Modes:
        """Add a mode unless it is already there."""
        is_known = self.contains(mode.position[None, :, None]).any()
        is_known |= (mode.contains(self.position.T) & self.is_used).any()
        return self.replace_lightest(mode, ~is_known)

    def replace_lightest(self, mode: Modes, is_allowed: Tensor = True) -> Modes:
        """Put `mode` in an unused entry, or in a full table in that of a lighter mode."""
        backend, index = get_backend(self.log_mass), self.log_mass.argmin()
        is_added = (mode.log_mass > self.log_mass[index]) & is_allowed
        return backend.put(self, index, backend.select(is_added, mode, take(self, index)))

    def enlarge(self, capacity: int) -> Modes:
        """Return a table with the same modes, and room for at least `capacity`."""
        xp, unused = get_backend(self.log_mass).xp, Modes.allocate(take(self.normal, 0), capacity)
        return jax.tree.map(lambda old, new: xp.concatenate([old, new[len(old) :]]), self, unused)

    def sort(self) -> Modes:
        return take(self, get_backend(self.log_mass).xp.argsort(-self.log_mass, stable=True))

    def prune(self) -> Modes:
        """Return the modes that carry mass, the heaviest first."""
        xp, modes = get_backend(self.log_mass).xp, self.sort()
        least = modes.log_mass[modes.shares.argmax()] + math.log(_MIN_MASS)
        return modes._replace(log_mass=xp.where(modes.log_mass > least, modes.log_mass, -xp.inf))


def refine_distinct[Table](
    table: Table,
    values: Float[Tensor, " ends"],
    refine: Callable[[Table, Tensor, Tensor], tuple[Table, Bool[Tensor, " ends"]]],
    is_promising: Callable[[Table, Tensor, Tensor], Tensor],
) -> Table:
    """Refine the ends of optimisations into a table of modes, the highest first.

    `refine(table, index, count)` also returns the ends that its mode accounts for. The loop goes
    on while `is_promising(table, value, count)`, where `count` ends have been refined so far.
    """
    backend = get_backend(values)

    def refine_highest(state: tuple[Table, Tensor, Tensor]) -> tuple[Table, Tensor, Tensor]:
        (table, values, count), xp = state, backend.xp
        table, is_covered = refine(table, values.argmax(), count)
        is_covered |= xp.arange(len(values)) == values.argmax()
        return table, xp.where(is_covered, -xp.inf, values), count + 1

    return backend.while_loop(
        lambda state: is_promising(state[0], state[1].max(), state[2]),
        refine_highest,
        (table, values, 0),
    )[0]
