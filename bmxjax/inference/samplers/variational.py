"""The normal distribution that maximises the evidence lower bound about a mode.

The bound is averaged over fixed points, which makes it deterministic, and maximised by natural
gradients. Those need only the density's compiled gradient, and a handful of steps.
"""

import math
from typing import NamedTuple

from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import Key, Tensor, take
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.samplers.proposals import Normal, Proposal
from bmxjax.kernels.resampling import normalize_weights

_MIN_PAIRS, _PAIRS_PER_PARAMETER = 128, 4
_MAX_STEPS = 100
_MIN_STEP_SIZE, _MIN_GAIN = 1e-3, 1e-3
# A fit can slide from a minor mode into a major one, so the modes themselves keep this share.
_KEPT_SHARE = 0.1


class _State(NamedTuple):
    """The best normal so far, with its bound and its gradients in its own units."""

    normal: Normal
    bound: Float[Tensor, ""]
    gradients: Float[Tensor, "d points"]
    trial: Normal
    step_size: Float[Tensor, ""]
    count: Int[Tensor, ""]
    is_active: Bool[Tensor, ""]


def fit_variational(driver: Driver, key: Key, modes: Modes) -> Proposal:
    """Return one normal for each mode, with shares that follow their bounds."""
    xp, laplace = driver.xp, modes.to_proposal()
    half = driver.normal(key, (max(_MIN_PAIRS, _PAIRS_PER_PARAMETER * driver.size), driver.size))
    # With exact first and second moments, a normal posterior is fitted exactly.
    half = xp.linalg.qr(half)[0].T * math.sqrt(len(half))
    standard = xp.concatenate([half, -half], axis=1)

    def fit_mode(index: Tensor, fits: tuple[Normal, Tensor]) -> tuple[Normal, Tensor]:
        return driver.put(fits, index, maximize_bound(driver, take(modes.normal, index), standard))

    normals, bounds = driver.fori_loop(
        laplace.component_count, fit_mode, (modes.normal, modes.log_mass)
    )
    shares = normalize_weights(xp.where(laplace.shares > 0, bounds, -xp.inf))[0]
    # A normal that crosses a support boundary has no bound to maximise.
    has_bounds = ((bounds > -xp.inf) | (laplace.shares == 0)).all()
    kept_share = xp.where(has_bounds, _KEPT_SHARE * ((laplace.shares > 0).sum() > 1), 1.0)
    return Proposal(normals, shares).join(laplace, kept_share)


def maximize_bound(
    driver: Driver, normal: Normal, standard: Float[Tensor, "d points"]
) -> tuple[Normal, Float[Tensor, ""]]:
    """Return the best normal from a start, and its bound up to a constant."""
    xp = driver.xp

    def advance(state: _State) -> _State:
        points = driver.compute_gradient(state.trial.transform(standard))
        bound = points.log_density.mean() + state.trial.log_volume
        is_gain = points.is_finite.all() & (bound > state.bound)
        tried = state.trial, bound, driver.matmul(state.trial.scale.T, points.gradient)
        normal, bound, gradients = driver.select(is_gain, tried, state[:3])
        step = xp.where(is_gain, xp.minimum(1.0, 1.5 * state.step_size), state.step_size / 3)
        # By Stein's identity this is the mean curvature, which is the identity at the best normal.
        curvature = -driver.matmul(gradients, standard.T) / standard.shape[1]
        values, vectors = xp.linalg.eigh((curvature + curvature.T) / 2)
        slope = driver.matmul(gradients.mean(axis=1), vectors)
        gain = step * ((slope**2).sum() + ((values - 1) ** 2).sum() / 2)
        precisions = xp.maximum(1 + step * (values - 1), 0.25)
        # The symmetric root does not turn the points, so the bound stays the same function.
        trial = normal.stretch(vectors, precisions**-0.5).stretch(vectors.T, xp.ones_like(values))
        shift = driver.matmul(normal.scale, driver.matmul(vectors, step * slope / precisions))
        is_active = (bound > -xp.inf) & (gain > _MIN_GAIN) & (step > _MIN_STEP_SIZE)
        is_active &= state.count < _MAX_STEPS
        trial = trial._replace(center=normal.center + shift)
        return _State(normal, bound, gradients, trial, step, state.count + 1, is_active)

    first = _State(normal, -xp.inf, xp.zeros_like(standard), normal, 1.0, 0, True)
    return driver.while_loop(lambda state: state.is_active, advance, first)[:2]
