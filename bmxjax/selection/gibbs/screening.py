"""A look at all p terms from one model, under a quadratic log likelihood.

It tells the chains where to start and which terms deserve their time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

from bmxjax.kernels.sweep import least_pivot
from bmxjax.selection.space import Space

Columns = Int[np.ndarray, " k"]
Included = Bool[np.ndarray, " terms"]

_MIN_PIVOT = least_pivot(np.dtype(float))
_MAX_COLUMNS_TO_PAIR = 2048
_MAX_START_COLUMNS = 512


@dataclass(frozen=True)
class Quadratic:
    """A Gram matrix that is never formed, with the ridge of the slab already on its diagonal.

    Attributes:
        rows: Gives some rows of it.
        blocks: Gives its square block for each set of columns.
        products: Each column's product with the response.
        total: The response's product with itself.
        log_factor: The log Bayes factor of a size and a residual sum of squares.
        bonus: What each column adds to that, less half the log of its pivot; None for g-priors.
    """

    rows: Callable[[Columns], Float[np.ndarray, "k p"]]
    blocks: Callable[[Int[np.ndarray, "sets k"]], Float[np.ndarray, "sets k k"]]
    diagonal: Float[np.ndarray, " p"]
    products: Float[np.ndarray, " p"]
    total: float
    log_factor: Callable[[np.ndarray, np.ndarray], np.ndarray]
    bonus: Float[np.ndarray, " p"] | None


class View(NamedTuple):
    """A model's part of the swept matrix: its columns' rows, the diagonal and the last column."""

    quadratic: Quadratic
    space: Space
    included: Included
    columns: Columns
    slopes: Float[np.ndarray, "k p"]
    pivots: Float[np.ndarray, " p"]
    products: Float[np.ndarray, " p"]
    residual: float
    factors: _Factors

    @classmethod
    def of(cls, quadratic: Quadratic, space: Space, included: Included) -> View | None:
        """Return None for a singular model."""
        columns = np.flatnonzero(included[space.terms.of_column])
        rows, norms = quadratic.rows(columns), np.sqrt(quadratic.diagonal[columns])
        values, vectors = np.linalg.eigh(rows[:, columns] / np.outer(norms, norms))
        if np.any(values <= _MIN_PIVOT):
            return None
        inverse = (vectors / values) @ vectors.T / np.outer(norms, norms)
        slopes, fit = inverse @ rows, inverse @ quadratic.products[columns]
        pivots = quadratic.diagonal - np.einsum("kp,kp->p", rows, slopes)
        products = quadratic.products - fit @ rows
        pivots[columns], products[columns] = -np.diag(inverse), fit
        residual = quadratic.total - fit @ quadratic.products[columns]
        factors = _Factors.of(quadratic, space, columns, rows, slopes, inverse, products)
        return cls(quadratic, space, included, columns, slopes, pivots, products, residual, factors)

    def inclusion_log_odds(self) -> Float[np.ndarray, " terms"]:
        """Return each term's conditional log odds, which leave out any heredity."""
        space, sign = self.space, np.where(self.included, -1, 1)
        log_ratios = self._log_bayes_factors(sign)
        count = int(np.sum(self.included & space.optional))
        less, same, more = np.append(0, space.size_weights(count + 2))[count:]
        log_odds = sign * (log_ratios + np.where(self.included, less, more) - same)
        return np.where(space.optional, log_odds + space.log_odds, -np.inf)

    def screening_score(self, log_odds: Float[np.ndarray, " terms"]) -> Float[np.ndarray, " terms"]:
        """Return an absent term's probability at its `log_odds`, or in another's place."""
        space, best = self.space, np.full_like(self.pivots, -np.inf)
        variances, fit = -self.pivots[self.columns], self.products[self.columns]
        # Any term could replace one that is better dropped, or that only its own prior keeps in.
        odds = space.log_odds[space.optional]
        favour = np.maximum(space.log_odds - (np.median(odds) if len(odds) else 0), 0)
        earned, single = self.included & (log_odds - favour > -1), space.terms.widths == 1
        for index in np.flatnonzero((earned & single)[space.terms.of_column[self.columns]]):
            ratios = self.slopes[index] / variances[index]
            pivots = np.maximum(self.pivots + self.slopes[index] * ratios, _MIN_PIVOT)
            gains = (self.products + ratios * fit[index]) ** 2 / pivots
            best = np.maximum(best, gains - fit[index] ** 2 / variances[index])
        gains, size = np.maximum.reduceat(best, space.terms.starts), len(self.columns)
        residuals = self.residual - np.append(np.nan_to_num(gains, neginf=0), 0)
        factors = self.quadratic.log_factor(np.full(len(residuals), size), residuals)
        swaps = np.where(gains > -np.inf, factors[:-1] - factors[-1], -np.inf)
        for term in np.flatnonzero(earned & ~single):
            swaps = np.fmax(swaps, self._replacing(int(term)))
        added, swapped = expit(log_odds), expit(swaps)
        return np.fmax(added, _score_substitute(swapped, 5 * added)) * (
            space.optional & ~self.included
        )

    def score_pairs(self) -> Float[np.ndarray, " terms"]:
        """Return the like for entering together with another term, as in a difference of two."""
        others, correlations, products = self._remainder()
        screening_score = np.zeros(len(self.included))
        if len(others):
            terms, size = self.space.terms.of_column[others], np.full(2, len(self.columns) + 2)
            step = 1e-3 * (abs(self.residual) + np.max(products**2))
            slope = (
                np.diff(self.quadratic.log_factor(size, self.residual - np.array([0, step]))) / step
            )
            gains = (products - correlations * products[:, None]) ** 2
            synergy = slope * (gains / np.maximum(1 - correlations**2, 1e-9) - products**2)
            log_odds = np.minimum(self.inclusion_log_odds()[terms], 0)
            best = np.max(synergy + log_odds, axis=1, where=synergy > 1.5, initial=-np.inf)
            np.maximum.at(screening_score, terms, _score_substitute(expit(best + log_odds), 0))
        return screening_score

    def leap(self, n: int) -> Included:
        """Return terms that matter together though none does alone."""
        found, size = np.zeros_like(self.included), len(self.columns) + 2
        if 2 * len(self.pivots) >= n:
            screening_score = self.score_pairs()
            found[np.argsort(-screening_score)[:2]] = True
            return found & (np.sum(screening_score > 0.9) > 1)
        others, correlations, products = self._remainder()
        inverse = np.linalg.inv(correlations + 1e-9 * np.eye(len(others)))
        fit = inverse @ products
        residuals = self.residual - fit @ products + np.append(fit**2 / np.abs(np.diag(inverse)), 0)
        factors = self.quadratic.log_factor(np.full(len(residuals), size), residuals)
        needed = factors[-1] - factors[:-1] > np.log(len(self.pivots)) + np.log(n) / 2
        found[self.space.terms.of_column[others[needed]]] = True
        return found

    def _replacing(self, term: int) -> Float[np.ndarray, " terms"]:
        """Return the gain in log evidence from putting each term in the place of a factor.

        The factor must leave whole: any column could stand in for a level that has no effect.
        """
        others = self.included & (np.arange(len(self.included)) != term)
        without = View.of(self.quadratic, self.space, others)
        assert without is not None
        gains = without._log_bayes_factors(np.where(others, -1, 1))
        return gains - gains[term] if gains[term] > -np.inf else np.full_like(gains, -np.inf)

    def _remainder(self) -> tuple[Columns, np.ndarray, np.ndarray]:
        """Return the columns that could enter, their partial correlations and scaled products."""
        free = (self.space.optional & ~self.included)[self.space.terms.of_column]
        free &= self.pivots > _MIN_PIVOT * self.quadratic.diagonal
        (others,) = np.nonzero(free & (len(free) <= _MAX_COLUMNS_TO_PAIR))
        rows, norms = self.quadratic.rows(others), np.sqrt(self.pivots[others])
        matrix = (rows - rows[:, self.columns] @ self.slopes)[:, others]
        return others, matrix / np.outer(norms, norms), self.products[others] / norms

    def _log_bayes_factors(self, sign: Int[np.ndarray, " terms"]) -> Float[np.ndarray, " terms"]:
        """Return the log evidence after flipping each term, less this model's."""
        terms, quadratic = self.space.terms, self.quadratic
        regular = (self.pivots > _MIN_PIVOT * quadratic.diagonal) | self.included[terms.of_column]
        pivots = np.where(regular, self.pivots, 1)
        explained = np.add.reduceat(self.products**2 / pivots, terms.starts)
        log_pivots = np.add.reduceat(np.log(np.abs(pivots)), terms.starts)
        wide = self.factors.terms
        explained[wide], log_pivots[wide] = self.factors.explained, self.factors.log_pivots
        sizes = len(self.columns) + np.append(sign * terms.widths, 0)
        factors = quadratic.log_factor(sizes, self.residual - np.append(explained, 0))
        rest = np.add.reduceat(np.where(regular, 0.0, -np.inf), terms.starts)
        if quadratic.bonus is not None:
            rest += sign * np.add.reduceat(quadratic.bonus, terms.starts) - log_pivots / 2
        return factors[:-1] - factors[-1] + rest


class _Factors(NamedTuple):
    """The optional terms of several columns, what flipping each explains, and its log pivots.

    The columns must be taken together: if only the first level differs, none explains much alone.
    """

    terms: Int[np.ndarray, " factors"]
    explained: Float[np.ndarray, " factors"]
    log_pivots: Float[np.ndarray, " factors"]

    @classmethod
    def of(
        cls,
        quadratic: Quadratic,
        space: Space,
        columns: Columns,
        rows: Float[np.ndarray, "k p"],
        slopes: Float[np.ndarray, "k p"],
        inverse: Float[np.ndarray, "k k"],
        products: Float[np.ndarray, " p"],
    ) -> _Factors:
        terms = np.flatnonzero(space.optional & (space.terms.widths > 1))
        widths, (explained, log_pivots) = space.terms.widths[terms], np.zeros((2, len(terms)))
        for width in np.unique(widths):
            mine = widths == width
            sets = space.terms.starts[terms[mine], None] + np.arange(width)
            blocks = quadratic.blocks(sets) - rows.T[sets] @ slopes.T[sets].mT
            inside = np.isin(sets[:, 0], columns)
            indices = np.searchsorted(columns, sets[inside])
            blocks[inside] = inverse[indices[:, :, None], indices[:, None, :]]
            values, vectors = np.linalg.eigh(blocks)
            # A direction that the model already holds explains nothing.
            least = np.where(inside, 0, _MIN_PIVOT * quadratic.diagonal[sets].max(axis=1))
            regular = values > least[:, None]
            values = np.where(regular, values, 1)
            squares = np.einsum("si,sij->sj", products[sets], vectors) ** 2
            explained[mine] = np.where(inside, -1, 1) * np.sum(regular * squares / values, axis=1)
            log_pivots[mine] = np.log(values).sum(axis=1)
        return cls(terms, explained, log_pivots)


def _score_substitute(probability: np.ndarray, ordinary: np.ndarray | float) -> np.ndarray:
    """A term that is in for long spells or not at all needs more visits than its probability."""
    return np.fmax(probability, np.minimum(30 * (probability - ordinary), 0.04))


def greedy_start(
    space: Space, approximate: Callable[[Included], Quadratic], n: int, most_columns: float
) -> View:
    """Add terms while that helps, and return the last model.

    `approximate` gives the quadratic that suits a model.
    """
    view = View.of(approximate(space.always), space, space.always)
    if view is None:
        raise ValueError("The terms that are always in are nearly linearly dependent; drop one.")
    while True:
        log_odds = np.where(view.included, -np.inf, view.inclusion_log_odds())
        added = np.zeros_like(view.included)
        added[np.argsort(-log_odds)[: 1 + len(view.columns) // 16]] = True
        added &= log_odds > 0
        included = space.terms.with_parents(
            view.included | (added if added.any() else view.leap(n))
        )
        too_large = space.terms.widths[included].sum() > min(
            most_columns, n / 2, _MAX_START_COLUMNS
        )
        if too_large or np.sum(included & space.optional) > space.largest:
            break
        if np.array_equal(included, view.included):
            break
        if (larger := View.of(approximate(included), space, included)) is None:
            break
        view = larger
    return view
