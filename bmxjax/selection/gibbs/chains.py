"""Run a sampler's chains until the inclusion probabilities are known well enough."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool
from scipy.special import expit
from tqdm.auto import tqdm

from bmxjax._runtime.checkpoints.store import CheckpointStore
from bmxjax.inference.options import progress_bar
from bmxjax.selection.estimates import Coefficients, Sample, SelectionEstimates
from bmxjax.selection.gibbs.accumulator import InclusionAccumulator, Round, stacked
from bmxjax.selection.gibbs.screening import View
from bmxjax.selection.gibbs.threads import ChainPool
from bmxjax.selection.gibbs.working_sets import Layout, Sizing, WorkingSets
from bmxjax.selection.space import Models, Space

_WARMUP_SWEEPS = (4, 8, 24)
# Up to this many times the draws asked for are kept, for the coefficients and the top models.
_KEPT = 4
# What an approximate screening counts for: it matters only for a term that no chain has tried.
_TOKEN = 1e-9
_MIN_NORMALS = 2**14


class Settings(NamedTuple):
    chains: int
    draws: int
    tolerance: float
    max_sweeps: int
    progress: bool | None
    checkpoint_store: CheckpointStore = CheckpointStore()

    @property
    def normals(self) -> int:
        """How many points stand for an enumerated posterior: a multiple of the draws."""
        return math.ceil(_MIN_NORMALS / (self.chains * self.draws)) * self.chains * self.draws


class Sampler(Protocol):
    """`exact` marks the terms whose odds in a `View` are exact. `models` has the chains' states."""

    space: Space
    sizing: Sizing
    start: View
    exact: Bool[np.ndarray, " terms"]
    models: Models

    def round_length(self, requested: float, thinned: bool) -> float:
        """Return how many sweeps to make in each working set."""

    def advance(self, layout: Layout, sweeps: float, warming: bool, pool: ChainPool) -> Round: ...

    def view(self, model: np.ndarray) -> View | None: ...

    def review(self, accumulator: InclusionAccumulator, warming: bool) -> bool:
        """Adapt to a stage's results. Return whether chains were moved, which voids their past."""

    def problems(self, sample: Sample, inclusion: np.ndarray) -> list[str]: ...

    def results(
        self, sample: Sample, inclusion: np.ndarray
    ) -> tuple[Callable[[int], Any], Coefficients]: ...


def run(sampler: Sampler, settings: Settings, rng: np.random.Generator) -> SelectionEstimates:
    pool = ChainPool(settings.chains, settings.checkpoint_store)
    with pool, progress_bar("sweeps", settings.progress) as bar:
        stages = _Stages(sampler, settings, pool, rng, bar)
        for sweeps in _WARMUP_SWEEPS:
            accumulator = stages.run(sweeps, warming=True)
            sampler.review(accumulator, warming=True)
            stages.adapt(accumulator)
        accumulator, problems = _run_to_tolerance(stages)

    space, (inclusion, errors) = sampler.space, accumulator.estimates()
    inclusion, sample = np.where(space.always, 1.0, inclusion), stacked(accumulator.states)
    sizes = np.bincount(space.count(sample.models), minlength=space.largest + 1)
    top, coefficients = sampler.results(sample, inclusion)
    return SelectionEstimates(
        "gibbs", inclusion, errors, sizes / sizes.sum(), top, coefficients, problems
    )


def _run_to_tolerance(stages: _Stages) -> tuple[InclusionAccumulator, list[str]]:
    sampler, settings = stages.sampler, stages.settings
    accumulator = stages.run(0, rounds=settings.draws)
    while True:
        inclusion, errors = accumulator.estimates()
        problems = sampler.problems(stacked(accumulator.states), inclusion)
        if errors.max() > settings.tolerance:
            name = sampler.space.terms.names[errors.argmax()]
            problems.append(
                f"The inclusion probability of {name!r} is uncertain by {errors.max():.2g}, above "
                f"tolerance={settings.tolerance}."
            )
        left = settings.max_sweeps - stages.sweeps
        if not problems:
            return accumulator, []
        if left <= 0:
            remedy = (
                f"The chains reached max_sweeps={settings.max_sweeps}; raise it, or tolerance=."
            )
            return accumulator, [*problems, remedy]
        stages.adapt(accumulator)
        if sampler.review(accumulator, warming=False):
            stages.run(_WARMUP_SWEEPS[-1], warming=True)
            accumulator = stages.run(0, rounds=settings.draws)
            continue
        growth = np.clip(1.15 * (errors.max() / settings.tolerance) ** 2 - 1, 0.3, 3)
        recent = stages.run(min(growth * accumulator.sweeps, left))
        accumulator = accumulator.joined(recent, _KEPT * settings.draws)
        # If less of the run gives a smaller error, the chains had not settled before it.
        if (
            len(recent.states) >= settings.draws
            and recent.estimates()[1].max() < 0.7 * accumulator.estimates()[1].max()
        ):
            accumulator = recent


class _Stages:
    def __init__(
        self,
        sampler: Sampler,
        settings: Settings,
        pool: ChainPool,
        rng: np.random.Generator,
        bar: tqdm,
    ) -> None:
        self.bar = bar
        self.sampler, self.settings, self.pool, self.rng = sampler, settings, pool, rng
        self.sets, self.sweeps = WorkingSets(sampler.space, sampler.sizing), 0.0
        start = sampler.start
        self.screening_score = self.pairs = np.zeros(len(start.included))
        if self.sets.thinned:
            self.screening_score = start.screening_score(start.inclusion_log_odds())
            self.pairs = start.score_pairs()
        self.sets.adapt(
            np.maximum(self.screening_score, self.pairs), 0.999 * start.included, np.ones(1)
        )

    def run(self, sweeps: float, rounds: int = 0, warming: bool = False) -> InclusionAccumulator:
        """Run for at least so many sweeps and rounds."""
        settings, sets = self.settings, self.sets
        accumulator, stride = InclusionAccumulator(settings.chains, sets.chances), 1
        length = self.sampler.round_length(sweeps / settings.draws, sets.thinned)
        rounds, done = max(rounds, math.ceil(sweeps / length)), self.bar.n
        self.bar.total = done + round(rounds * length)
        for count in range(1, rounds + 1):
            layout, terms = sets.draw(self.sampler.models, self.rng)
            result = self.sampler.advance(layout, length, warming, self.pool)
            accumulator.add(result, terms, length)
            if count % stride == 0:
                accumulator.states.append(result.state)
            if len(accumulator.states) == 2 * _KEPT * settings.draws:
                accumulator.states, stride = accumulator.states[1::2], 2 * stride
            self.bar.update(done + round(accumulator.sweeps) - self.bar.n)
        self.sweeps += 0 if warming else accumulator.sweeps
        if sets.thinned:
            self._screen(accumulator, 4 if warming else 16)
        return accumulator

    def adapt(self, accumulator: InclusionAccumulator) -> None:
        self.sets.adapt(np.maximum(self.screening_score, self.pairs), *accumulator.estimates())

    def _screen(self, accumulator: InclusionAccumulator, count: int) -> None:
        """Look at every term from some chains' states, since most are seldom in a working set."""
        sampler, space = self.sampler, self.sampler.space
        weight = np.where(sampler.exact, 1, _TOKEN) * space.optional
        chains, screening_scores = (
            self.rng.permutation(len(sampler.models))[:count],
            list[np.ndarray](),
        )
        for chain in chains:
            if (view := sampler.view(sampler.models[chain])) is not None:
                log_odds = view.inclusion_log_odds()
                accumulator.sums[chain] += weight * expit(log_odds)
                accumulator.weights[chain] += weight
                screening_scores += (
                    [view.screening_score(log_odds)] if len(screening_scores) < 4 else []
                )
        self.screening_score = np.mean([self.screening_score, *screening_scores], axis=0)
