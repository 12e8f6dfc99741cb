"""Estimate the posterior mass that a run did not reach, from fresh and much wider proposals."""

import math
from typing import NamedTuple

from jaxtyping import Float

from bmxjax._runtime.backends import Key, Tensor
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.optimization.mode_search import fit_prior
from bmxjax.inference.samplers.proposals import Proposal
from bmxjax.kernels.resampling import normalize_weights

_WIDENINGS = 1.5, 4.0


class MissingMass(NamedTuple):
    """Its ratio to the mass that was reached, and the probe that had the most of it."""

    ratio: Float[Tensor, ""]
    position: Float[Tensor, " d"]


def estimate_missing_mass(
    driver: Driver, key: Key, proposal: Proposal, log_limit: Tensor, log_evidence: Tensor
) -> MissingMass:
    """Return the mass where the log of the density over `proposal`'s exceeds `log_limit`."""
    xp, reach = driver.xp, driver.size**-0.5
    count = 2048 if driver.problem.plan.is_cheap else 512
    wider = proposal.widen(*(1 + factor * reach for factor in _WIDENINGS))
    prior = Proposal.from_normals(fit_prior(driver, driver.fold_in(key, 0)))
    probe = prior.join(wider, 0.75)
    positions = probe.sample(driver.fold_in(key, 1), count)
    values = driver.compute_log_density(positions)
    is_missed = values - proposal.log_density(positions) > log_limit
    log_weights = xp.where(is_missed, values - probe.log_density(positions), -xp.inf)
    log_ratio = normalize_weights(log_weights)[1] - log_evidence - math.log(count)
    return MissingMass(xp.exp(xp.minimum(log_ratio, 50)), positions[:, log_weights.argmax()])
