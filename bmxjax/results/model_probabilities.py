"""The posterior probabilities of candidate submodels, and how far they can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from scipy.special import softmax

from bmxjax.kernels.resampling import resample
from bmxjax.models.data.validation import listing
from bmxjax.results.submodel import SubmodelPosterior
from bmxjax.results.summary import MIN_WEIGHT

PerComponent = Float[np.ndarray, " components"]

UNCERTAIN = "The log evidence of {} is uncertain by {:.2g} or more. Raise draws= and warmup=."
_MAX_PROBABILITY_ERROR = 0.01


@dataclass(frozen=True)
class ModelProbabilities:
    """A lone component has a weight of 1, for which its evidence is not computed."""

    components: Sequence[SubmodelPosterior]
    priors: PerComponent

    @cached_property
    def log_masses(self) -> PerComponent:
        """The log of each prior probability times its evidence."""
        with np.errstate(divide="ignore"):
            log_priors = np.log(self.priors)
        return log_priors + [component.evidence().log for component in self.components]

    @property
    def log_weights(self) -> PerComponent:
        return self.log_masses if len(self.components) > 1 else np.zeros(1)

    @cached_property
    def weights(self) -> PerComponent:
        return softmax(self.log_weights)

    @property
    def weighted_errors(self) -> PerComponent:
        """Each component's part in the standard error of the whole log evidence."""
        return np.array(
            [w * c.evidence().error if w else 0 for c, w in zip(self.components, self.weights)]
        )

    @property
    def weight_errors(self) -> PerComponent:
        slopes = np.eye(len(self.weights)) - self.weights[:, None]
        return np.linalg.norm(slopes * np.minimum(self.weighted_errors, 1e100), axis=1)

    def problems(self) -> list[str]:
        problems = []
        for component, weight in zip(self.components, self.weights):
            # An evidence from draws that have not converged may be far too low.
            if component.problems and weight > MIN_WEIGHT**2:
                subject = f"The fit of {listing(component.likelihood.names)} has not converged."
                problems.append(" ".join([subject, *component.problems]))
        if len(self.components) > 1:
            # With no overlap an error stops growing, and the weight that it multiplies is wrong.
            for component in self.components:
                if not component.problems and not (error := component.evidence().error) < 0.3:
                    problems.append(UNCERTAIN.format(listing(component.likelihood.names), error))
            error = self.weight_errors.max()
            if not error <= _MAX_PROBABILITY_ERROR:
                problems.append(
                    f"The model probabilities are uncertain by {error:.2g}. Raise draws=."
                )
        return problems

    def resample(self, rng: np.random.Generator) -> Int[np.ndarray, "chain draw"]:
        """Systematic resampling gives each component its share of the draws to within one."""
        shape = self.components[0].shape
        if len(self.components) == 1:
            return np.zeros(shape, int)
        return rng.permutation(resample(self.weights, math.prod(shape), 0.5)).reshape(shape)
