"""Log likelihoods of one count, as functions of the linear predictor.

Each is up to terms that do not involve the predictor. In float32, those would round away the
differences between models of large counts, so there they are chosen to keep the result near 0.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln, gammaln
from jaxtyping import Array, Float

Values = Float[Array, "*shape"]

# Past this many log odds above the observed ones, the binomial log likelihood is a straight line.
_LINEAR = 50.0


def binomial_log_likelihood(successes: Values, trials: Values, log_odds: Values) -> Values:
    if not _is_narrow(log_odds):
        return successes * log_odds - trials * softplus(log_odds)
    flipped = 2 * successes > trials
    rarer = jnp.where(flipped, trials - successes, successes)
    log_odds = jnp.where(flipped, -log_odds, log_odds)
    share = jnp.where(rarer > 0, rarer / jnp.maximum(trials, 1), 0.5)
    excess = log_odds - jnp.log(share / (1 - share))
    bounded = jnp.minimum(excess, _LINEAR)
    bend = jnp.log1p(share * jnp.expm1(bounded)) + (excess - bounded)
    return jnp.where(rarer > 0, rarer * excess - trials * bend, -trials * softplus(log_odds))


def poisson_log_likelihood(count: Values, log_mean: Values) -> Values:
    if not _is_narrow(log_mean):
        return count * log_mean - jnp.exp(log_mean)
    excess = log_mean - jnp.log(jnp.maximum(count, 1))
    return count * excess - jnp.maximum(count, 1) * jnp.expm1(excess)


def negative_binomial_log_likelihood(
    count: Values, log_mean: Values, log_dispersion: Float[Array, ""]
) -> Values:
    """The variance is mean + mean^2 / dispersion.

    Add `negative_binomial_normaliser` to compare dispersions.
    """
    log_odds, dispersion = log_mean - log_dispersion, jnp.exp(log_dispersion)
    if not _is_narrow(log_odds):
        return binomial_log_likelihood(count, count + dispersion, log_odds)
    return -count * softplus(-log_odds) - dispersion * softplus(log_odds)


def negative_binomial_normaliser(count: Values, log_dispersion: Float[Array, ""]) -> Values:
    """Return lgamma(count + dispersion) - lgamma(dispersion), up to terms in the count alone."""
    dispersion = jnp.exp(log_dispersion)
    if not _is_narrow(dispersion):
        return gammaln(count + dispersion) - gammaln(dispersion)
    return -betaln(count + 1, dispersion) - jnp.log(count + dispersion)


def _is_narrow(values: Values) -> bool:
    return jnp.result_type(values) != jnp.float64


@jax.custom_jvp
def softplus(x: Values) -> Values:
    """Return log(1 + e^x) by the series of atanh, which vectorises where `log1p` does not."""
    small = jnp.exp(-jnp.abs(x))
    ratio = small / (2 + small)
    square, series = ratio * ratio, jnp.zeros_like(x)
    for k in reversed(range(16)):
        series = series * square + 2 / (2 * k + 1)
    return jnp.maximum(x, 0) + ratio * series


softplus.defjvps(lambda change, _, x: change * jax.nn.sigmoid(x))
