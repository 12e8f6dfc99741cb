"""Importance weights, and systematic resampling."""

from jaxtyping import Float, Int

from bmxjax._runtime.backends import Tensor, get_backend


def normalize_weights(log_weights: Float[Tensor, "*batch count"]) -> tuple[Tensor, Tensor]:
    """Return weights that sum to 1 along the last axis, and the log of their former sum.

    If every log weight is -inf, the weights are equal.
    """
    xp = get_backend(log_weights).xp
    largest = log_weights.max(axis=-1, keepdims=True)
    has_weight = largest > -xp.inf
    offsets = xp.where(has_weight, log_weights - xp.where(has_weight, largest, 0.0), 0.0)
    # Subnormal numbers are very slow.
    weights = xp.where(offsets > -80, xp.exp(xp.maximum(offsets, -80)), 0.0)
    total = weights.sum(axis=-1, keepdims=True)
    return weights / total, (largest + xp.log(total))[..., 0]


def resample(weights: Float[Tensor, " points"], count: int, uniform: Tensor) -> Int[Tensor, " n"]:
    """Return `count` indices in increasing order, by systematic resampling from one `uniform`."""
    xp, edges = get_backend(weights).xp, weights.cumsum()
    positions = (xp.arange(count) + uniform) * (edges[-1] / count)
    # A position that rounds to the end must still meet a point that has weight.
    return xp.minimum(xp.searchsorted(edges, positions, side="right"), edges.argmax())
