"""The chains of a conjugate regression, whose states are models alone."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import entr, expit, logsumexp

from bmxjax._runtime.chunking import over_batch
from bmxjax.selection.conjugate.posterior import Conjugate, Ensemble
from bmxjax.selection.estimates import Sample
from bmxjax.selection.gibbs import tempered
from bmxjax.selection.gibbs.accumulator import InclusionAccumulator, Round
from bmxjax.selection.gibbs.initialization import starting_point
from bmxjax.selection.gibbs.screening import View
from bmxjax.selection.gibbs.threads import ChainPool
from bmxjax.selection.gibbs.working_sets import Layout, Sizing
from bmxjax.selection.space import Models, Space, distinct

# A chain whose region has less than e^-this of another's mass is moved there.
_HOPELESS = 20.0
_MIN_RECAPTURES = 20
_ROUND = 4
# Python regains control between rounds, for Ctrl-C and the checkpoint.
_MAX_ROUND_LENGTH = 256


class CollapsedSampler:
    sizing = Sizing(least_slots=80, least_boost=6, most_boost=1000, explorers=4)

    def __init__(
        self, problem: Conjugate, space: Space, chains: int, rng: np.random.Generator
    ) -> None:
        self._posed, self._rng = (problem, space), rng
        self._problem, self.start = starting_point(problem, space)
        self.space, self._targets = self.start.space, dict[int, tempered.Target]()
        terms = space.terms
        self.exact = terms.widths == 1
        self.exact[terms.needs.ravel()] = False
        starts = np.where(np.arange(chains)[:, None] % 2, self.space.always, self.start.included)
        self.models, self._dispersed = terms.models(starts), False

    def round_length(self, requested: float, thinned: bool) -> float:
        # A round must outlast its setting up, but a working set should change often.
        return _ROUND if thinned else min(max(_ROUND, requested), _MAX_ROUND_LENGTH)

    def advance(self, layout: Layout, sweeps: float, warming: bool, pool: ChainPool) -> Round:
        chains, slots = layout.columns.shape
        if not self._dispersed and self._problem.design.p < min(slots, self._problem.design.n / 2):
            # Some chains start from large models, and so come upon modes from above.
            tilts = np.arange(chains)[:, None] % 4 // 3 * 30.0
            layout, self._dispersed = layout._replace(log_odds=layout.log_odds + tilts), True
        keys = self._rng.integers(2**32, size=(chains, 2), dtype=np.uint32)
        is_gram = self._problem.design.gram is not None
        run = partial(_stays, self._target(slots), float(sweeps), is_gram)
        stays = pool.over_chains(run, (keys, layout), tempered.Stay)
        self.models, nothing = layout.models(stays.active), np.zeros(chains)
        state = Sample(self.models, np.zeros((chains, 0)), nothing, nothing)
        return Round(stays.weight, layout.widths > 0, stays.probabilities, state)

    def view(self, model: np.ndarray) -> View | None:
        return View.of(self.start.quadratic, self.space, self.space.terms.included(model[None])[0])

    def review(self, accumulator: InclusionAccumulator, warming: bool) -> bool:
        """A region's log mass is its mean log weight plus an entropy, which the marginals bound."""
        log_weights = self._log_weights(self.models)
        marginals = np.clip(accumulator.sums / np.maximum(accumulator.weights, 1e-300), 0, 1)
        suspects = np.flatnonzero(log_weights < log_weights.max() - _HOPELESS)
        entropies = np.sum(entr(marginals[suspects]) + entr(1 - marginals[suspects]), axis=1)
        lost = suspects[log_weights[suspects] + 2 * entropies < log_weights.max() - _HOPELESS]
        self.models = self.models.copy()
        self.models[lost] = self.models[log_weights.argmax()]
        return len(lost) > 0

    def problems(self, sample: Sample, inclusion: np.ndarray) -> list[str]:
        return []

    def results(
        self, sample: Sample, inclusion: np.ndarray
    ) -> tuple[Callable[[int], Any], Ensemble]:
        self._visited = sample.models

        def top(count: int) -> tuple[Models, np.ndarray]:
            return self._ranked[0][:count], self._ranked[1][:count]

        rare = partial(self._rare_moments, inclusion)
        return top, Ensemble(self._posed[0], lambda: sample.models, self._rng, rare=rare)

    def _rare_moments(self, inclusion: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the columns that the chains seldom held, with moments from adding each to them."""
        scarce = inclusion * len(self._visited) < _MIN_RECAPTURES
        (terms,) = np.nonzero(self.exact & self.space.optional & scarce)
        columns, sums = self.space.terms.starts[terms], np.zeros((3, len(terms)))
        for view in filter(None, map(self.view, self.models[: 16 if len(terms) else 0])):
            weights = expit(view.inclusion_log_odds()[terms]) * ~view.included[terms]
            variances = 1 / np.where(weights > 0, view.pivots[columns], np.inf)
            fits = view.products[columns] * variances
            residuals = view.residual - view.products[columns] * fits
            sizes = np.full(len(terms), len(view.columns) + 1)
            t, t2, _, spread = self._problem.scores(sizes, residuals)[1]
            squares = (1 - 2 * t + t2) * fits**2 + spread * variances
            sums += [weights, weights * (1 - t) * fits, weights * squares]
        mean, square = inclusion[terms] * sums[1:] / np.maximum(sums[0], 1e-300)
        return columns, mean, square - mean**2

    @cached_property
    def _ranked(self) -> tuple[Models, Float[np.ndarray, " models"]]:
        """Return the visited models by their exact weights, over an estimate of all models' total.

        The models that half the chains found have a known weight, and the other half's visits to
        them say what share of the total that is.
        """
        models, indices = distinct(self._visited)
        log_weights, halves = self._log_weights(models), np.array_split(indices, 2)
        recaptures = sum(np.isin(a, b).sum() for a, b in (halves, halves[::-1]))
        known = logsumexp([logsumexp(log_weights[np.unique(half)]) for half in halves])
        log_total = known - np.log(max(recaptures, 1) / len(halves[0]))
        log_total = max(log_total, logsumexp(log_weights))
        if recaptures < _MIN_RECAPTURES:
            log_total = np.nan
        order = np.argsort(-log_weights, kind="stable")
        return models[order], np.exp(log_weights[order] - log_total)

    def _log_weights(self, models: Models) -> Float[np.ndarray, " models"]:
        problem, space = self._posed
        return problem.assess(models).log_bayes_factors + space.log_prior(models)

    def _target(self, slots: int) -> tempered.Target:
        if slots not in self._targets:
            design = self._problem.design
            self._targets[slots] = jax.device_put(
                tempered.Target(
                    design.device_root if design.gram is None else design.gram,
                    self._problem.evidence(min(slots, design.p)),
                    np.append(-np.inf, self.space.size_weights(slots + 1)),
                )
            )
        return self._targets[slots]


@partial(jax.jit, static_argnums=2)
def _stays(target: tempered.Target, duration: float, is_gram: bool, batch: Any) -> tempered.Stay:
    def stay(chain: Any) -> tempered.Stay:
        return tempered.stay(chain[0], target, chain[1], duration, is_gram)

    return over_batch(stay, batch, len(batch[0]))
