"""Fit a mixture to particles, by expectation-maximisation.

Arrays have two groups of particles along a batch axis, and each group has a mixture of its own.
"""

import jax
from jaxtyping import Float

from bmxjax._runtime.backends import Tensor, take
from bmxjax.inference.samplers.proposals import HEAVY_DEGREES, Normal, Proposal

Positions = Float[Tensor, "groups d count"]

_MAX_COMPONENTS, _MIN_COMPONENT_POINTS = 12, 80
_HEAVY_SHARE = 0.15
# The current fit counts for this many particles in a refit.
_PRIOR_PARTICLES = 4.0
_MIN_SHARE = 0.02
# A refit weights each point by this power of its density over the fit's, up to this log ratio.
_TILT, _MAX_TILTED = 0.6, 3.5


def initialize_mixture(positions: Positions, normal: Normal) -> Proposal:
    """Return copies of `normal` centred on some points: as many as the points can support."""
    xp, (groups, d, count) = normal.backend.xp, positions.shape
    size = min(_MAX_COMPONENTS, max(2, count // max(_MIN_COMPONENT_POINTS, (d + 1) * (d + 2))))
    normals = jax.tree.map(lambda part: xp.broadcast_to(part, (size, groups, *part.shape)), normal)
    centers = xp.moveaxis(positions[..., :: count // size][..., :size], -1, 0)
    return Proposal(
        normals._replace(center=centers), xp.full((size, groups), 1 / size), _HEAVY_SHARE
    )


def refit_mixture(
    mixture: Proposal, positions: Positions, log_densities: Float[Tensor, "groups count"]
) -> Proposal:
    """Take one step, leaning toward points that are ill covered.

    A component that is left with too few points moves to the worst covered one.
    """
    backend, (groups, d, count) = mixture.normals.backend, positions.shape
    xp, size, (log_heights, log_factor) = backend.xp, len(mixture.shares), mixture.get_log_heights()
    log_fits = mixture.log_density(positions)
    log_ratios = log_densities - log_fits
    weights = xp.clip(log_ratios - log_ratios.mean(axis=1)[:, None], -_MAX_TILTED, _MAX_TILTED)
    weights = xp.exp(_TILT * xp.where(xp.isnan(weights), 0.0, weights))
    log_weights = xp.log(weights / weights.mean(axis=1)[:, None]) - (log_fits - log_factor)
    log_weights = log_weights.astype(xp.float32)

    def add_moments(index: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        standard, squares, light, heavy = mixture.compute_terms(index, log_heights, positions)
        light, heavy = xp.exp(light + log_weights), xp.exp(heavy + log_weights)
        precisions = light + heavy * (HEAVY_DEGREES + d) / (HEAVY_DEGREES + squares)
        # In the last fit's coordinates, the matrices stay well conditioned.
        points = xp.concatenate(
            [xp.clip(standard, -1e15, 1e15), xp.ones((groups, 1, count))], axis=1
        )
        moments = backend.matmul(points * precisions[:, None], points.mT)
        return backend.put(sums, index, (moments, (light + heavy).sum(axis=1)), True)

    sums = xp.zeros((size, groups, d + 1, d + 1)), xp.zeros((size, groups))
    moments, counts = backend.fori_loop(size, add_moments, sums)
    moments, counts = moments + _PRIOR_PARTICLES * xp.eye(d + 1), counts + _PRIOR_PARTICLES
    means = moments[..., :d, d] / moments[..., d, d:]
    scatter = moments[..., :d, :d] - means[..., None] * moments[..., None, d, :d]
    factors, old = xp.linalg.cholesky(scatter / counts[..., None, None]), mixture.normals
    normals = Normal(
        old.transform(means[..., None])[..., 0],
        backend.matmul(old.scale, factors),
        backend.matmul(xp.linalg.inv(factors), old.whitener),
        old.log_volume + xp.log(xp.diagonal(factors, 0, -2, -1)).sum(axis=-1),
    )

    shares, group_indices = counts / counts.sum(axis=0), xp.arange(groups)
    is_starved = (shares < _MIN_SHARE) & (shares == shares.min(axis=0))
    spare = take(normals, (shares.argmax(axis=0), group_indices)).widen(0.5)
    spare = spare._replace(center=positions[group_indices, :, log_ratios.argmax(axis=1)])

    def replace_starved(new: Tensor, old: Tensor) -> Tensor:
        return xp.where(is_starved.reshape(size, groups, *[1] * (old.ndim - 2)), new, old)

    shares = xp.maximum(shares, 2 * _MIN_SHARE)
    normals = jax.tree.map(replace_starved, spare, normals)
    return Proposal(normals, shares / shares.sum(axis=0), mixture.heavy_share)
