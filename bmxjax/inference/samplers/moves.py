"""Metropolis-Hastings moves that refresh a population of particles, with no gradients.

Both kinds are reversible for a proposal that was fitted to other particles. An independence move
is a fresh draw from it, and can cross between modes. Random-walk moves serve when few of those
are accepted.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import Key, Tensor, get_backend
from bmxjax.inference.samplers.proposals import Proposal

PerParticle = Float[Tensor, "groups count"]
Features = Float[Tensor, "groups d+1 count"]

# Most moves are independent above the first acceptance rate, and random walks below the second.
_GOOD_ACCEPTANCE, _POOR_ACCEPTANCE = 0.3, 0.05
_RANDOM_WALK_ACCEPTANCE = 0.42
_DRIFT_ERRORS = 4.5
# Features are cut off at this many mean absolute deviations.
_MAX_FEATURE = 5.0


class Particles(NamedTuple):
    """Positions, with the log density of the posterior and of the reference at each."""

    positions: Float[Tensor, "groups d count"]
    log_density: PerParticle
    log_reference: PerParticle

    def temper(self, inverse_temperature: Tensor) -> PerParticle:
        xp = get_backend(self.log_density).xp
        values = self.log_reference + inverse_temperature * (self.log_density - self.log_reference)
        return xp.where(xp.isfinite(values), values, -xp.inf)

    def replace_where(self, mask: Bool[Tensor, "groups count"], other: Particles) -> Particles:
        xp, masks = get_backend(mask).xp, (mask[:, None], mask, mask)
        return Particles(*map(xp.where, masks, other, self))

    def take(self, indices: Int[Tensor, " all"]) -> Particles:
        """Return the particles at indices that count through both groups."""
        xp, (groups, d, _) = get_backend(indices).xp, self.positions.shape
        positions = xp.moveaxis(self.positions, 1, 0).reshape(d, -1)[:, indices]
        values = (part.ravel()[indices].reshape(groups, -1) for part in self[1:])
        return Particles(xp.moveaxis(positions.reshape(d, groups, -1), 0, 1), *values)


class MoveState(NamedTuple):
    """`log_weights` are of the tempered density over the proposal's, at the last fresh draws."""

    particles: Particles
    log_proposal: PerParticle
    log_weights: PerParticle
    step_size: Float[Tensor, ""]
    acceptance: Float[Tensor, ""]  # Of the last independence move.
    correlation: Float[Tensor, ""]
    count: Int[Tensor, ""]


def move_particles(
    evaluate: Callable[[Tensor], Particles],
    key: Key,
    start: Particles,
    inverse_temperature: Tensor,
    proposal: Proposal,
    step_size: Tensor,
    limits: tuple[Tensor, Tensor],
) -> MoveState:
    """Move until the correlation with `start` is under `limits[0]`, or `limits[1]` times."""
    backend, shape = get_backend(start.positions), start.log_density.shape
    xp, measure = backend.xp, _prepare_features(start)
    before = _standardize(measure(start))

    def move(state: MoveState) -> MoveState:
        particles, count, acceptance = state.particles, state.count, state.acceptance
        keys = [backend.fold_in(key, 3 * count + index) for index in range(3)]
        period = xp.where(acceptance > _POOR_ACCEPTANCE, 2, 6)
        is_independent = xp.where(
            acceptance > _GOOD_ACCEPTANCE, count % 4 != 3, count % period == 0
        )

        def walk() -> Tensor:
            # Some steps are far shorter, for particles in a narrow mode that the proposal lacks.
            exponents = xp.minimum(0, 12 * backend.uniform(keys[1], shape) - 3)
            steps = state.step_size * xp.exp(2.3 * exponents)
            return proposal.perturb(keys[0], particles.positions, state.log_proposal, steps)

        positions = backend.cond(is_independent, lambda: proposal.sample(keys[0], shape[1]), walk)
        tried, log_proposal = evaluate(positions), proposal.log_density(positions)
        log_weights = tried.temper(inverse_temperature) - log_proposal
        gains = log_weights - (particles.temper(inverse_temperature) - state.log_proposal)
        is_accepted = xp.exp(xp.clip(gains, -80, 0)) > backend.uniform(keys[2], shape)
        particles, rate = particles.replace_where(is_accepted, tried), is_accepted.mean(dtype=float)
        adapted = xp.minimum(1.0, state.step_size * xp.exp(2.5 * (rate - _RANDOM_WALK_ACCEPTANCE)))
        return MoveState(
            particles,
            xp.where(is_accepted, log_proposal, state.log_proposal),
            xp.where(is_independent, log_weights, state.log_weights),
            xp.where(is_independent, state.step_size, adapted),
            xp.where(is_independent, rate, acceptance),
            _average(before * _standardize(measure(particles))).max(),
            count + 1,
        )

    def is_open(state: MoveState) -> Bool[Tensor, ""]:
        return (state.correlation > limits[0]) & (state.count < limits[1])

    log_proposal = proposal.log_density(start.positions)
    first = MoveState(start, log_proposal, log_proposal, step_size, 1.0, 1.0, 0)
    return backend.while_loop(is_open, move, first)


def has_drifted(before: Particles, after: Particles) -> Bool[Tensor, ""]:
    """Return whether moves changed the particles' distribution, which they must keep."""
    measure = _prepare_features(after)
    changes = measure(after) - measure(before)
    errors = (_average(changes**2) / after.log_density.size) ** 0.5
    return (abs(_average(changes)) > _DRIFT_ERRORS * errors).any()


def _prepare_features(reference: Particles) -> Callable[[Particles], Features]:
    """Return a function for the coordinates and the log density, with outliers cut off."""
    xp = get_backend(reference.positions).xp

    def stack(particles: Particles) -> Features:
        return xp.concatenate([particles.positions, particles.log_density[:, None]], axis=1)

    values = stack(reference)
    center = _average(values)
    spread = _average(abs(values - center))
    factor = 1 / xp.where(spread > 0, spread, 1.0)
    return lambda particles: xp.clip(
        (stack(particles) - center) * factor, -_MAX_FEATURE, _MAX_FEATURE
    )


def _standardize(features: Features) -> Features:
    offsets = features - _average(features)
    return offsets / (_average(offsets**2) + 1e-24) ** 0.5


def _average(features: Features) -> Float[Tensor, "1 d+1 1"]:
    return (features.sum(axis=2).sum(axis=0) / features[:, 0].size)[None, :, None]
