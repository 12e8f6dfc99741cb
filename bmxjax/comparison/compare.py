"""Compare several fits to the same data."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.special import softmax

from bmxjax.comparison.candidates import MAX_PARETO_K, CandidateModels
from bmxjax.comparison.weights import pseudo_bma_weights, stacking_weights
from bmxjax.inference.options import seed_entropy
from bmxjax.results.posterior import Posterior

if TYPE_CHECKING:
    from bmxjax.comparison.table import Comparison


def compare(
    fits: Mapping[str, Posterior] | Posterior, *, seed: int | PRNGKeyArray = 0
) -> "Comparison":
    """Return a data frame with a row for each fit, in the order given. It can also `predict`.

    | Column | Meaning |
    |---|---|
    | log_evidence, log_evidence_error | The log marginal likelihood, and its Monte Carlo error |
    | elpd_loo, elpd_loo_error | The total leave-one-out log density, and its standard error |
    | elpd_difference, elpd_difference_error | The same, less the best fit's |
    | p_loo | The effective number of parameters |
    | pareto_k, high_pareto_k | The largest Pareto k, and how many rows have one above 0.7 |
    | evidence_weight, stacking_weight, pseudo_bma_weight | Three ways to weight the fits |

    Args:
        fits: Posteriors for the same data, by name; or that of an Average, for its models.
        seed: For the Bayesian bootstrap of the pseudo-BMA+ weights.
    """
    from bmxjax.comparison.table import Comparison  # It needs pandas.

    rng, candidates = np.random.default_rng(seed_entropy(seed)), CandidateModels(fits)
    left_out, in_sample, pareto_k = np.stack(candidates.left_out, axis=2)
    differences = left_out - left_out[:, [left_out.sum(axis=0).argmax()]]
    log_evidences = [posterior.log_evidence for posterior in candidates.fits.values()]
    table = Comparison(
        {
            "log_evidence": log_evidences,
            "log_evidence_error": [fit.log_evidence_error for fit in candidates.fits.values()],
            "elpd_loo": left_out.sum(axis=0),
            "elpd_loo_error": np.sqrt(len(left_out) * left_out.var(axis=0)),
            "elpd_difference": differences.sum(axis=0),
            "elpd_difference_error": np.sqrt(len(left_out) * differences.var(axis=0)),
            "p_loo": np.sum(in_sample - left_out, axis=0),
            "pareto_k": pareto_k.max(axis=0),
            "high_pareto_k": np.sum(pareto_k > MAX_PARETO_K, axis=0),
            "evidence_weight": softmax(log_evidences),
            "stacking_weight": stacking_weights(left_out),
            "pseudo_bma_weight": pseudo_bma_weights(left_out, rng),
        },
        index=list(candidates.fits),
    )
    table._candidate_models = candidates
    return table
