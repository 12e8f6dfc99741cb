"""How well a prediction did on held-out values."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from bmxjax.kernels.scores import Outcome

PerValue = Float[np.ndarray, " n *shape"]


@dataclass(frozen=True)
class Scores:
    """Means over the held-out values, and the arrays behind them.

    Attributes:
        rmse: The root mean square error of the predictive mean.
        log_score: The mean log predictive density; higher is better. NaN if the prediction is
            only draws of a curve, which have no density.
        crps: The mean continuous ranked probability score, in the units of y; lower is better.
        coverage: The share of values inside the central interval.
        pit: The predictive CDF at each value, which is uniform if the prediction is calibrated.
            For counts it is spread evenly over the CDF's jump.
        pointwise_log_score: The log predictive density of each value.
        pointwise_crps: The score of each value.
    """

    rmse: float
    log_score: float
    crps: float
    coverage: float
    pit: PerValue = field(repr=False)
    pointwise_log_score: PerValue = field(repr=False)
    pointwise_crps: PerValue = field(repr=False)

    @classmethod
    def of(cls, errors: PerValue, outcome: Outcome, tails: tuple[float, float]) -> Scores:
        log_densities, crps, below, up_to = (np.asarray(array, float) for array in outcome)
        covered = np.where(np.isnan(below), np.nan, (up_to >= tails[0]) & (below < tails[1]))
        pit = below + (up_to - below) * np.random.default_rng(0).random(below.shape)
        return cls(
            rmse=float(np.sqrt(np.mean(errors**2))),
            log_score=float(log_densities.mean()),
            crps=float(crps.mean()),
            coverage=float(covered.mean()),
            pit=np.clip(pit, 0, 1),
            pointwise_log_score=log_densities,
            pointwise_crps=crps,
        )
