"""One coefficient's prior: the chance that it is in the model, and its slab."""

import jax
import numpy as np
from jaxtyping import Float
from numpyro import distributions as dist
from scipy.special import betaln, expit, logsumexp

from bmxjax.selection import slabs
from bmxjax.selection.conjugate.g_mixtures import g_quantiles
from bmxjax.selection.conjugate.posterior import Conjugate
from bmxjax.selection.design.matrix import Design
from bmxjax.selection.enumeration.planning import list_models
from bmxjax.selection.estimates import Coefficients
from bmxjax.selection.gibbs.chains import Settings
from bmxjax.selection.regression import Regression, solve_conjugate
from bmxjax.selection.results.marginals import mixture_cdf
from bmxjax.selection.space import Space

Values = Float[np.ndarray, " m"]

_POINTS = 2**14


def prior_inclusion(space: Space, term: int) -> float:
    if not space.optional[term]:
        return float(space.always[term])
    if len(space.terms.needs):
        # Heredity has no formula, so find the posterior of data that say nothing.
        p = len(space.terms.columns)
        design = Design(np.eye(p + 1), p + 4, p + 4.0, np.zeros(p + 1), np.ones(p + 1), 1e-30)
        problem, settings = (
            Conjugate(design, slabs.GPrior(1e-30)),
            Settings(32, 128, 0.002, 10_000, False),
        )
        return solve_conjugate(
            problem, space, "auto", settings, np.random.default_rng(0)
        ).inclusion[term]
    weights = space.size_weights(space.largest + 2)
    if space.largest == space.optional.sum() and not weights[:-1].any():
        return expit(space.log_odds[term])
    others = np.delete(space.log_odds, term)[np.delete(space.optional, term)]
    totals = _log_odds_by_size(others, space.largest)
    without, within = (logsumexp(totals + weights[k : k + len(totals)]) for k in (0, 1))
    return expit(within + space.log_odds[term] - without)


def log_normaliser(space: Space) -> float:
    """Return the log of the sum of all the models' prior weights."""
    terms, weights, totals = space.terms, space.size_weights(2 * space.largest + 1), []
    children, parents = terms.needs.T
    # Given which of the terms that others need are in, the rest are independent but for the size.
    needed = space.optional & np.isin(np.arange(len(terms.names)), parents)
    models = list_models(space, needed, np.inf, np.inf)
    assert models is not None
    for included, count in zip(terms.included(models), space.count(models)):
        free = space.optional & ~needed
        free[children[~included[parents]]] = False
        rest = _log_odds_by_size(space.log_odds[free], space.largest)
        totals.append(logsumexp(rest + weights[count : count + len(rest)]))
    return float(logsumexp(totals + space.sum_of_log_odds(models)))


def _log_odds_by_size(terms: Values, largest: int) -> Values:
    """Return the total odds of each number of terms, built up from those that share their odds."""
    totals = np.zeros(1)
    for log_odds, count in zip(*np.unique(terms, return_counts=True)):
        sizes = np.arange(min(int(count), largest) + 1)
        alike = sizes * log_odds - np.log(count + 1) - betaln(sizes + 1, count - sizes + 1)
        shorter, longer = sorted([totals, alike], key=len)
        pads = [(i, len(shorter) - 1 - i) for i in range(len(shorter))]
        shifted = [
            np.pad(longer + v, pad, constant_values=-np.inf) for v, pad in zip(shorter, pads)
        ]
        totals = logsumexp(shifted, axis=0)[: largest + 1]
    return totals


def slab_cdf(
    regression: Regression, posterior: Coefficients, column: int, values: Values
) -> Values:
    """Return the CDF of an included coefficient that is alone in its model, in standard units."""
    design = regression.table.design
    match regression.slab:
        case dist.Distribution():
            return _distribution_cdf(regression, column, values)
        case slabs.Normal(scale):
            g = np.array([scale**2 * (design.weight - 1)])
        case slabs.GPrior(value):
            g = np.array([design.n if value == "n" else value], float)
        case slabs.MixtureOverG() as slab:
            null, points = np.zeros(_POINTS, int), (np.arange(_POINTS) + 0.5) / _POINTS
            g = g_quantiles(slab, design.n, null[:1], np.ones(1), null, points)
        case slab:
            raise ValueError(f"The slab {slab} is fitted to the data, so it has no prior CDF.")
    g, counts = np.unique(g, return_counts=True)
    sds = np.sqrt(g * (posterior.noise if regression.is_gaussian else 1))
    return mixture_cdf(values, 0 * sds, sds, counts / counts.sum())


def _distribution_cdf(regression: Regression, column: int, values: Values) -> Values:
    density = regression.density()
    slab, shape = density.distribution.unpack(), density.shape.take(column)
    inside = (values > shape.low) & (values < shape.high)
    scaled = np.where(inside, values, shape.centre) * shape.unit
    try:
        below = jax.vmap(slab.cdf)(scaled).reshape(len(scaled), -1)
    except NotImplementedError:
        draws = slab.sample(jax.random.key(0), (_POINTS,)).reshape(_POINTS, -1)
        draws = np.sort(draws[:, min(column, draws.shape[1] - 1)])
        below = np.searchsorted(draws, scaled, "right")[:, None] / _POINTS
    return np.where(inside, below[:, min(column, below.shape[1] - 1)], values >= shape.high)
