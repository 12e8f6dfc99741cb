"""The log likelihood of each fitted row, under draws of a regression."""

import numpy as np
import scipy
from jaxtyping import Float

from bmxjax.selection.estimates import Rows, Sample
from bmxjax.selection.families import FAMILIES, Counts, Observations
from bmxjax.selection.regression import Regression
from bmxjax.selection.results.draws import Drawn


def fitted_rows(regression: Regression) -> tuple[Rows, Observations] | None:
    """Return the standardised rows with any weight and their observations, if they were kept."""
    table = regression.table
    if table.observations is not None:
        return table.design.root[:-1].T, table.observations
    return table.kept and (table.design.standardised(table.kept[0]), table.kept[1])


def log_likelihoods(regression: Regression, sample: Sample) -> Float[np.ndarray, "draws n"]:
    if (fitted := fitted_rows(regression)) is None:
        raise ValueError(
            "This Gaussian fit kept no rows, since they were too many or came as "
            "SufficientStatistics, so it has no pointwise log likelihood. Leave out "
            "log_likelihood=, and score held-out rows with predict(X, kind='observed').score(y)."
        )
    (rows, seen), table = fitted, regression.table
    family, (origin, unit) = FAMILIES[table.family], regression.response_scale
    linear = origin + seen.offset + unit * Drawn(sample, table.design.p).linear_normals(rows)[0].T
    dispersions = sample.dispersions[:, None]
    if isinstance(family, Counts):
        means = family.mean(linear, seen.trials)
        return seen.weights * family.distribution(means, seen.trials, dispersions).logpmf(seen.y)
    sds = unit * dispersions * np.sqrt(table.mean_weight / seen.weights)
    return scipy.stats.norm.logpdf(seen.y, linear, sds)
