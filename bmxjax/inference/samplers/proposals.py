"""Normal approximations to a posterior, and the mixtures of them that samplers propose from.

Points lie along the last axis, so that compiled code vectorises over them.
"""

import math
from typing import NamedTuple

import jax
from jaxtyping import Float

from bmxjax._runtime.backends import Backend, Key, Tensor, get_backend

Positions = Float[Tensor, "*batch d count"]
PerPoint = Float[Tensor, "*batch count"]

# The heavy part of each component is Student's t with these degrees of freedom.
HEAVY_DEGREES = 3
DEFAULT_HEAVY_SHARE = 0.06
_MAX_SQUARED_DISTANCE, _MIN_SHARE = 1e30, 1e-30


class Normal(NamedTuple):
    """The distribution of `center + scale @ u`, for standard normal u.

    `whitener` is the inverse of `scale`, and `log_volume` the log of its absolute determinant.
    """

    center: Float[Tensor, "*batch d"]
    scale: Float[Tensor, "*batch d d"]
    whitener: Float[Tensor, "*batch d d"]
    log_volume: Float[Tensor, "*batch"]

    @classmethod
    def from_sds(cls, center: Float[Tensor, " d"], sds: Float[Tensor, " d"]) -> Normal:
        xp = get_backend(center).xp
        return cls(center, xp.diag(sds), xp.diag(1 / sds), xp.log(sds).sum())

    @property
    def backend(self) -> Backend:
        return get_backend(self.center)

    def transform(self, standard: Positions) -> Positions:
        return self.center[..., None] + self.backend.matmul(self.scale, standard)

    def standardize(self, positions: Positions) -> Positions:
        return self.backend.matmul(self.whitener, positions - self.center[..., None])

    def widen(self, factor: Tensor) -> Normal:
        log_volume = self.log_volume + self.center.shape[-1] * self.backend.xp.log(factor)
        return Normal(self.center, self.scale * factor, self.whitener / factor, log_volume)

    def stretch(self, axes: Float[Tensor, "*batch d d"], sds: Float[Tensor, "*batch d"]) -> Normal:
        """Return it with `sds` along the orthonormal columns of `axes`, in its standard units."""
        backend, factor = self.backend, sds[..., None, :]
        return Normal(
            self.center,
            backend.matmul(self.scale, axes * factor),
            backend.matmul((axes / factor).mT, self.whitener),
            self.log_volume + backend.xp.log(sds).sum(axis=-1),
        )

    def match_moments(self, positions: Positions, weights: Float[Tensor, " count"]) -> Normal:
        """Return the normal with some points' weighted moments, shrunk a little toward this one."""
        backend, standard, count = self.backend, self.standardize(positions), 1 / (weights**2).sum()
        offsets = standard - (standard * weights[None]).sum(axis=1, keepdims=True)
        scatter = count * backend.matmul(offsets * weights[None], offsets.T)
        values, vectors = decompose((scatter + backend.xp.eye(len(scatter))) / (count + 1))
        center = (positions * weights[None]).sum(axis=1)
        return self.stretch(vectors, backend.xp.sqrt(values))._replace(center=center)


class Proposal(NamedTuple):
    """A mixture of normals, each with a heavy-tailed part that probes past where it ends.

    Loops over the components stop after the last with a positive share, so padding is free.
    """

    normals: Normal  # With the components along a first axis.
    shares: Float[Tensor, " components *batch"]
    heavy_share: Float[Tensor, ""] | float = DEFAULT_HEAVY_SHARE

    @classmethod
    def from_normals(cls, *normals: Normal) -> Proposal:
        """Return the mixture with equal shares."""
        xp = normals[0].backend.xp
        stacked = jax.tree.map(lambda *parts: xp.stack(parts), *normals)
        return cls(stacked, xp.full(len(normals), 1 / len(normals)))

    @property
    def component_count(self) -> Tensor:
        is_used = (self.shares > 0).reshape(len(self.shares), -1).any(axis=1)
        return len(is_used) - is_used[::-1].argmax()

    def get_normal(self, index: Tensor) -> Normal:
        return Normal(*(part[index] for part in self.normals))

    def widen(self, *factors: Tensor) -> Proposal:
        """Return the even mixture of copies that are wider by each of the `factors`."""
        xp, shares = self.normals.backend.xp, self.shares / len(factors)
        copies = [(self.normals.widen(factor), shares) for factor in factors]

        def interleave(*parts: Tensor) -> Tensor:
            return xp.stack(parts, axis=1).reshape(-1, *parts[0].shape[1:])

        normals, shares = jax.tree.map(interleave, *copies)
        return Proposal(normals, shares, self.heavy_share)

    def join(self, other: Proposal, share: Tensor) -> Proposal:
        """Return the mixture of this and `other`, which gets `share`."""
        xp = self.normals.backend.xp
        parts = (self.normals, (1 - share) * self.shares), (other.normals, share * other.shares)
        normals, shares = jax.tree.map(lambda *p: xp.concatenate(p), *parts)
        return Proposal(normals, shares, self.heavy_share)

    def sample(self, key: Key, count: int) -> Positions:
        backend, (*batch, d) = self.normals.backend, self.normals.center.shape[1:]
        xp, keys = backend.xp, [backend.fold_in(key, index) for index in range(3)]
        choices, tails = backend.uniform(keys[0], (2, *batch, 1, count))
        stretch = xp.sqrt(HEAVY_DEGREES / backend.chisquare(keys[1], HEAVY_DEGREES, tails.shape))
        standard = backend.normal(keys[2], (*batch, d, count))
        standard = standard * xp.where(tails < self.heavy_share, stretch, 1.0)
        starts = xp.where(self.shares > 0, self.shares.cumsum(axis=0) - self.shares, 2.0)

        def draw_component(index: Tensor, positions: Positions) -> Positions:
            is_chosen = choices >= starts[index][..., None, None]
            return xp.where(is_chosen, self.get_normal(index).transform(standard), positions)

        return backend.fori_loop(self.component_count, draw_component, standard)

    def log_density(self, positions: Positions) -> PerPoint:
        backend, xp = self.normals.backend, self.normals.backend.xp
        log_heights, log_factor = self.get_log_heights()

        def add_component(index: Tensor, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            light, heavy = self.compute_terms(index, log_heights, positions)[2:]
            largest = xp.maximum(carry[0], xp.maximum(light, heavy))
            total = carry[1] * xp.exp(carry[0] - largest)
            return largest, total + xp.exp(light - largest) + xp.exp(heavy - largest)

        zeros = xp.zeros(positions[..., 0, :].shape, xp.float32)
        carry = backend.fori_loop(self.component_count, add_component, (zeros - 1e35, zeros))
        return log_factor + carry[0] + xp.log(carry[1])

    def perturb(
        self, key: Key, positions: Positions, log_densities: PerPoint, steps: PerPoint
    ) -> Positions:
        """Return nearby positions, by a move that is reversible for this distribution.

        It draws the part that each came from, and takes a Crank-Nicolson step within that.
        """
        backend, xp, d = self.normals.backend, self.normals.backend.xp, positions.shape[-2]
        keys = [backend.fold_in(key, index) for index in range(3)]
        noise = backend.normal(keys[0], positions.shape)
        chisquares = backend.chisquare(keys[1], HEAVY_DEGREES + d, steps.shape)
        log_heights, log_factor = self.get_log_heights()
        log_totals = (log_densities - log_factor).astype(xp.float32)
        retained = xp.sqrt(1 - steps**2)[..., None, :]

        def move_component(index: Tensor, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            choices, moved = carry
            standard, squares, light, heavy = self.compute_terms(index, log_heights, positions)
            after_light = choices - xp.exp(light - log_totals)
            after_heavy = after_light - xp.exp(heavy - log_totals)
            stretch = xp.where(
                after_light < 0, 1.0, xp.sqrt((HEAVY_DEGREES + squares) / chisquares)
            )
            standard = retained * standard + (steps * stretch)[..., None, :] * noise
            is_chosen = ((choices >= 0) & (after_heavy < 0))[..., None, :]
            return after_heavy, xp.where(
                is_chosen, self.get_normal(index).transform(standard), moved
            )

        carry = backend.uniform(keys[2], steps.shape), positions
        return backend.fori_loop(self.component_count, move_component, carry)[1]

    def get_log_heights(self) -> tuple[Float[Tensor, "components 2 *batch 1"], Tensor]:
        """Return the log density of each light and heavy part at its center, less the largest.

        They are in float32, in which exp and log vectorise. The second result is that largest.
        """
        xp, d, degrees = self.normals.backend.xp, self.normals.center.shape[-1], HEAVY_DEGREES
        light = xp.log1p(-self.heavy_share) - d / 2 * math.log(2 * math.pi)
        heavy = xp.log(self.heavy_share) - d / 2 * math.log(degrees * math.pi)
        heavy += math.lgamma((degrees + d) / 2) - math.lgamma(degrees / 2)
        heights = xp.log(xp.maximum(self.shares, _MIN_SHARE)) - self.normals.log_volume
        largest = xp.where(self.shares > 0, heights, -xp.inf).max(axis=0)
        heights = xp.where(self.shares > 0, heights - largest[None], -1e35)
        heights = xp.stack([heights, heights + heavy - light], axis=1)
        return heights.astype(xp.float32)[..., None], largest[..., None] + light

    def compute_terms(
        self, index: Tensor, log_heights: Tensor, positions: Positions
    ) -> tuple[Positions, PerPoint, PerPoint, PerPoint]:
        """Return a component's standard coordinates, their squared length, and its parts' logs."""
        xp, d, (light, heavy) = self.normals.backend.xp, positions.shape[-2], log_heights[index]
        standard = self.get_normal(index).standardize(positions)
        squares = xp.minimum((standard**2).sum(axis=-2), _MAX_SQUARED_DISTANCE).astype(xp.float32)
        tail = (HEAVY_DEGREES + d) / 2 * xp.log(1 + squares / HEAVY_DEGREES)
        return standard, squares, light - squares / 2, heavy - tail


def decompose(matrix: Float[Tensor, "d d"], floor: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return the absolute eigenvalues of a symmetric matrix, kept above 0, and its eigenvectors."""
    xp = get_backend(matrix).xp
    values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0.0))
    values = abs(values)
    return xp.maximum(values, xp.maximum(floor, 1e-12 * values.max())), vectors
