"""The chains of a regression that is not conjugate, whose states hold the coefficients too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from bmxjax._runtime.chunking import over_batch
from bmxjax.results.diagnostics import MIN_ESS_PER_CHAIN
from bmxjax.selection.design.matrix import Design
from bmxjax.selection.estimates import Sample
from bmxjax.selection.families import Family, Gaussian, Observations
from bmxjax.selection.gibbs import joint_sweep
from bmxjax.selection.gibbs.accumulator import InclusionAccumulator, Round, stacked
from bmxjax.selection.gibbs.indicator_moves import Noise
from bmxjax.selection.gibbs.quadratic_approximation import QuadraticApproximation
from bmxjax.selection.gibbs.screening import Quadratic, View, greedy_start
from bmxjax.selection.gibbs.slab_density import SlabDensity
from bmxjax.selection.gibbs.threads import ChainPool
from bmxjax.selection.gibbs.working_sets import Layout, Sizing
from bmxjax.selection.pooling import by_column
from bmxjax.selection.results.draws import Drawn
from bmxjax.selection.space import Models, Space, distinct

_TARGET_ACCEPTANCE = 0.85
_MAX_DIVERGENT_SHARE = 0.01
_MIN_ESS = 4 * MIN_ESS_PER_CHAIN


class JointSampler:
    sizing = Sizing(least_slots=24, least_boost=2, most_boost=5, explorers=2)

    def __init__(
        self,
        design: Design,
        family: Family,
        observations: Observations,
        slab: SlabDensity,
        space: Space,
        chains: int,
        rng: np.random.Generator,
    ) -> None:
        self.space, self.exact, self._rng = space, np.zeros_like(space.always), rng
        self._design, self._family, self._slab = design, family, slab
        self._approximation = approximation = QuadraticApproximation(
            design, family, observations, slab
        )
        # An exact fit leaves a Gaussian's noise with no posterior.
        self._most_columns = design.n - 2.0 if isinstance(family, Gaussian) else np.inf
        self._step_size, self._transitions, self._divergences = 0.5, 0, 0

        def approximate(included: np.ndarray) -> Quadratic:
            approximation.fit(np.flatnonzero(included[space.terms.of_column]))
            return approximation.quadratic()

        self.start = greedy_start(space, approximate, design.n, self._most_columns)
        self._quadratic = approximate(self.start.included)
        columns, shape = self.start.columns, slab.shape.take(self.start.columns)
        margin = np.minimum(np.sqrt(-self.start.pivots[columns]) / 4, (shape.high - shape.low) / 3)
        values = np.clip(approximation.centre[columns], shape.low + margin, shape.high - margin)
        state = columns, values, approximation.centre[-1], np.exp(approximation.log_dispersion)
        self._state = Sample(*(np.repeat([part], chains, axis=0) for part in state))
        self.models = self._state.models

    def round_length(self, requested: float, thinned: bool) -> float:
        return 1

    def advance(self, layout: Layout, sweeps: float, warming: bool, pool: ChainPool) -> Round:
        (chains, slots), rng, state = layout.columns.shape, self._rng, self._state
        values = np.zeros((chains, slots))
        values[layout.active], values[:, joint_sweep.INTERCEPT] = (
            state.values[state.models >= 0],
            state.intercepts,
        )
        tried = (layout.widths > 0) & (rng.random(values.shape) < layout.paces)
        batch = joint_sweep.Chain(
            layout,
            values,
            np.log(state.dispersions),
            tried,
            Noise.draw(rng, layout),
            rng.standard_normal(values.shape),
            self._step_size * rng.uniform(0.6, 1.2, chains),
            rng.integers(2**32, size=(chains, 2), dtype=np.uint32),
            self._family.dispersion_noise(rng, chains, self._design.n),
        )
        target = self._approximation.target(self.space.size_weights(slots + 1), self._most_columns)
        swept = pool.over_chains(partial(_sweeps, target), batch, joint_sweep.Swept)
        if warming:
            self._step_size *= np.exp(swept.acceptance.mean() - _TARGET_ACCEPTANCE)
        else:
            self._transitions += chains
            self._divergences += swept.diverged.sum()

        active = swept.active & (layout.columns >= 0)
        self.models = layout.models(active)
        values = np.zeros(self.models.shape)
        values[self.models >= 0] = swept.values[active]
        intercepts = swept.values[:, joint_sweep.INTERCEPT].astype(float)
        self._state = Sample(
            self.models, values, intercepts, np.exp(swept.log_dispersion, dtype=float)
        )
        return Round(np.ones(chains), tried, swept.probabilities, self._state)

    def view(self, model: np.ndarray) -> View | None:
        return View.of(self._quadratic, self.space, self.space.terms.included(model[None])[0])

    def review(self, accumulator: InclusionAccumulator, warming: bool) -> bool:
        """Move the stand-ins of the slab and the likelihood to where the chains are."""
        state, sample = self._state, stacked(accumulator.states)
        matrix = by_column(self._design.p, sample.models, sample.values)
        columns, counts = np.unique(matrix.indices, return_counts=True)
        self._approximation.set_slab(
            self._slab.stretched(columns, matrix.sum(axis=0)[columns] / counts)
        )
        mean = by_column(self._design.p, state.models, state.values).mean(axis=0)
        self._approximation.expand(
            np.append(mean, state.intercepts.mean()), np.log(state.dispersions).mean()
        )
        self._quadratic = self._approximation.quadratic()
        if not warming and self._divergences > _MAX_DIVERGENT_SHARE * self._transitions:
            self._step_size, self._transitions, self._divergences = self._step_size / 2, 0, 0
            return True
        return False

    def problems(self, sample: Sample, inclusion: np.ndarray) -> list[str]:
        """Check the coefficients' convergence by how much their chains' means differ."""
        terms, chains, problems = self.space.terms, len(self.models), []
        (columns,) = np.nonzero(
            inclusion[terms.of_column] + self.space.always[terms.of_column] > 0.2
        )
        values = by_column(self._design.p, sample.models, sample.values)[:, columns].toarray()
        values = np.column_stack([values, sample.intercepts, np.log(sample.dispersions)])
        between = values.reshape(chains, -1, values.shape[1]).mean(axis=1).var(axis=0, ddof=1)
        sizes = np.where(
            between > 0, chains * values.var(axis=0) / np.maximum(between, 1e-300), np.inf
        )
        if sizes.min() < _MIN_ESS:
            names = [
                *(terms.columns[c] for c in columns),
                "Intercept",
                self._family.dispersion_name,
            ]
            problems.append(
                f"The ESS of {names[sizes.argmin()]!r} is {sizes.min():.0f}, below {_MIN_ESS}."
            )
        if (share := self._divergences / self._transitions) > _MAX_DIVERGENT_SHARE:
            problems.append(f"{share:.1%} of NUTS transitions diverged; try a narrower slab.")
        return problems

    def results(self, sample: Sample, inclusion: np.ndarray) -> tuple[Callable[[int], Any], Drawn]:
        def top(count: int) -> tuple[Models, np.ndarray]:
            models, indices = distinct(sample.models)
            shares = np.bincount(indices) / len(indices)
            order = np.argsort(-shares, kind="stable")[:count]
            return models[order], shares[order]

        if isinstance(self._family, Gaussian):
            sds = sample.dispersions / self._design.weight**0.5
            sample = sample._replace(intercepts=self._rng.normal(0, sds))
        return top, Drawn(sample, self._design.p)


@jax.jit
def _sweeps(target: joint_sweep.Target, chains: joint_sweep.Chain) -> joint_sweep.Swept:
    # NumPyro's kinetic energy and users' slabs have products that take the default precision.
    with jax.default_matmul_precision("highest"):
        return over_batch(partial(joint_sweep.sweep_once, target), chains, len(chains.values))
