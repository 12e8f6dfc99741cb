"""Draw regressions, and their responses, from the priors that `select` uses.

The Gaussian family's priors on the intercept and the log of sigma are flat, and cannot be drawn
from. But under them a statistic that shifts or scales with y is flat too, and independent of the
standardised noise. So fixing y's mean and residual sd, and solving for the intercept and sigma, is
an exact draw from the joint distribution given those two statistics, which any fit conditions on.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float
from numpyro import distributions as dist
from scipy.special import log_expit, softmax

from bmxjax.calibration.simulation import random_key
from bmxjax.selection import slabs
from bmxjax.selection.families import FAMILIES, INTERCEPT_SD, LOG_DISPERSION_SD, Counts
from bmxjax.selection.model_priors import ModelPrior

Values = dict[str, Any]  # As in `Selection.draws`: "beta", "intercept" and any dispersion.
_LOG_G = np.linspace(-30, 60, 90_001)


@dataclass(frozen=True)
class RegressionPrior:
    X: Float[np.ndarray, "n p"]
    terms: list[str]
    family: str
    slab: slabs.Slab | dist.Distribution
    model_prior: ModelPrior
    trials: Float[np.ndarray, " n"]
    residual_sd: float

    def draw(self, rng: np.random.Generator) -> tuple[Values, Float[np.ndarray, " n"]]:
        """Return the true values, and y."""
        X, included = self.X, self._included(rng)
        beta, means = self._coefficients(included, rng), X.mean(axis=0)
        if self.family != "gaussian":
            values = {"beta": beta, "intercept": rng.normal(0, INTERCEPT_SD) - means @ beta}
            if name := FAMILIES[self.family].dispersion_name:
                values[name] = rng.lognormal(0, LOG_DISPERSION_SD)
            return values, self.response(values).rvs(random_state=rng)
        noise = rng.standard_normal(len(X))
        # A slab that scales with sigma makes the whole problem scale, so any sigma will do.
        if isinstance(self.slab, slabs.Slab):
            sigma, beta = self.residual_sd, self.residual_sd * beta
        else:
            design = np.column_stack([np.ones(len(X)), X - means])
            residuals = noise - design @ np.linalg.lstsq(design, noise)[0]
            sigma = self.residual_sd / np.sqrt(residuals @ residuals / (len(X) - design.shape[1]))
        y = X @ beta + sigma * noise
        return {"beta": beta, "intercept": -y.mean(), "sigma": sigma}, y - y.mean()

    def response(self, values: Values) -> Any:
        """Return SciPy's distribution of y. The values may have a first axis of draws."""
        family = FAMILIES[self.family]
        linear = np.expand_dims(values["intercept"], -1) + values["beta"] @ self.X.T
        dispersion = np.expand_dims(values.get(family.dispersion_name or "", 1.0), -1)
        if isinstance(family, Counts):
            return family.distribution(family.mean(linear, self.trials), self.trials, dispersion)
        return scipy.stats.norm(linear, dispersion)

    def log_likelihoods(self, draws: Values, y: np.ndarray) -> Float[np.ndarray, " draws"]:
        response = self.response(draws)
        return (response.logpdf if self.family == "gaussian" else response.logpmf)(y).sum(axis=-1)

    def _included(self, rng: np.random.Generator) -> Bool[np.ndarray, " p"]:
        """Draw the terms in turn, each given the weight of all the ways to complete the model."""
        prior, p = self.model_prior, len(self.terms)
        log_odds = prior.log_odds(self.terms, [])
        inside, outside = log_expit(log_odds), log_expit(-log_odds)
        allowed = np.arange(p + 1) <= (p if prior.max_size is None else prior.max_size)
        rests = [np.where(allowed, prior.log_size_weights(p), -np.inf)]
        for term in range(p - 1, 0, -1):
            rests.append(np.logaddexp(outside[term] + rests[-1][:-1], inside[term] + rests[-1][1:]))
        included, size = np.zeros(p, bool), 0
        for term, rest in enumerate(reversed(rests)):
            weights = np.array([outside[term], inside[term]]) + rest[size : size + 2]
            included[term] = np.argmax(weights + rng.gumbel(size=2))
            size += int(included[term])
        return included

    def _coefficients(
        self, included: Bool[np.ndarray, " p"], rng: np.random.Generator
    ) -> Float[np.ndarray, " p"]:
        """Return coefficients in the data's units; for one of `slabs`, at a sigma of 1."""
        slab, (n, p) = self.slab, self.X.shape
        if isinstance(slab, dist.Distribution):
            return np.where(included, slab.expand((p,)).sample(random_key(rng)), 0.0)
        if isinstance(slab, slabs.Normal):
            return np.where(included, rng.normal(0, slab.scale / self.X.std(axis=0, ddof=1)), 0.0)
        if isinstance(slab, slabs.GPrior):
            g = n if slab.g == "n" else float(slab.g)
        else:
            assert isinstance(slab, slabs.MixtureOverG)
            g = np.exp(rng.choice(_LOG_G, p=softmax(slab.log_density(_LOG_G, n))))
        # The least-squares coefficients of pure noise have the covariance (X'X)^-1.
        beta, centred = np.zeros(p), (self.X - self.X.mean(axis=0))[:, included]
        beta[included] = np.linalg.lstsq(centred, rng.normal(0, g**0.5, n))[0]
        return beta
