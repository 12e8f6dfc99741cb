"""Search a problem for modes, as thoroughly as its structure demands."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from bmxjax._runtime.backends import take
from bmxjax._runtime.threads import Pool
from bmxjax.inference.engine.coordinates import Rotation
from bmxjax.inference.engine.executor import Executor, Members
from bmxjax.inference.engine.marginalization import Collapsed, LinearParameters
from bmxjax.inference.engine.problem import Problem
from bmxjax.inference.optimization.dense_search import search_densely
from bmxjax.inference.optimization.mode_search import refine_modes
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.optimization.survey import Axes, Survey, survey_posterior
from bmxjax.inference.samplers.runs import measure_rounding
from bmxjax.inference.structure.linear import list_nonlinear_parameters
from bmxjax.inference.structure.symmetry import Symmetry, find_symmetries, label_coordinates
from bmxjax.likelihoods.base import Likelihood

# The survey covers so many coordinates, of the smallest parameters.
_MAX_SURVEYED = 64
# An angle reaches its cut if so many sds take its logit past this.
_CUT_DISTANCE, _CUT_LOGIT = 4.0, 4.0
_MAX_REFLECTIONS = 16
_MAX_ROUNDING = 1e-3
# The modes of a dense search, and the mirror images that may be listed besides. The budget
# multiplies both.
_DENSE_CAPACITY, _MAX_MIRRORS, _MAX_CAPACITY_MULTIPLE = 32, 120, 64
# Rounds of refinement. A search that needs more than the first may do better on another form.
_TRIAL_ROUNDS, _MAX_ROUNDS = 24, 192


class Search(NamedTuple):
    """An executor's problem, and what is known of each member's modes.

    `peak_counts` exist after a dense search. The `symmetries` are those of a lone data set, and
    the problem's ordering, if it has one, is that of the first.
    """

    executor: Executor
    axes: Axes
    survey: Survey
    symmetries: Sequence[Symmetry] = ()
    peak_counts: Float[np.ndarray, "sets d"] | None = None

    @classmethod
    def run(cls, executor: Executor, axes: Axes, init: Float[np.ndarray, " d"]) -> Search:
        inits = np.tile(init, (len(executor.members), 1))
        return cls(executor, axes, _run_survey(executor, axes, executor.members, inits, True))

    @property
    def modes(self) -> Modes:
        return self.survey.modes

    @property
    def angles(self) -> Bool[np.ndarray, " d"]:
        """The coordinates whose interval's ends join, in any member."""
        periodic = np.array(self.axes.nonlinear, int)[self.survey.is_periodic.any(axis=0)]
        return np.isin(np.arange(self.executor.problem.size), periodic)

    @property
    def is_far_from_cuts(self) -> bool:
        """Whether a lone data set's angles are many sds from their ends, in every mode."""
        modes = take(self.modes, (0, self.modes.is_used[0]))
        reach = abs(modes.position) + _CUT_DISTANCE * np.linalg.norm(modes.normal.scale, axis=2)
        return bool((reach[:, self.angles] < _CUT_LOGIT).all())

    @property
    def is_precise(self) -> bool:
        """Whether rounding leaves a lone data set's density intact, if that is collapsed."""
        problem, position = self.executor.problem, self.modes.position[0, 0]
        if not isinstance(problem.log_likelihood, Collapsed):
            return True
        return (
            bool(self.modes.is_used.any()) and measure_rounding(problem, position) < _MAX_ROUNDING
        )

    def with_modes(self, modes: Modes) -> Search:
        return self._replace(survey=self.survey._replace(modes=modes))

    def with_symmetries(self) -> Search:
        return self._replace(symmetries=find_symmetries(self.executor, self.survey, self.axes))

    def extend(self, members: Members, starts: Float[np.ndarray, "members d"]) -> Search:
        """Search again, independently and in full, with one more start for each of some members."""
        found = _run_survey(self.executor, self.axes, members, starts, False)
        modes, is_open = jax.tree.map(np.array, (self.modes, self.survey.is_open))
        is_open[members] = found.is_open
        for row, member in enumerate(members):
            merged = _merge(take(modes, member), take(found.modes, row))
            for table, entries in zip(*map(jax.tree.leaves, (modes, merged))):
                table[member] = entries
        return self._replace(survey=self.survey._replace(modes=modes, is_open=is_open))

    def resume(self) -> Search:
        """Finish the searches that stopped at the trial limit, where no dense one will follow."""
        members = np.flatnonzero(self.survey.is_open & ~self.survey.is_rough)
        return self.extend(members, self.modes.position[members, 0]) if members.size else self

    def reformulate(
        self,
        likelihood: Likelihood,
        linear: LinearParameters | None,
        compile_ahead: Callable[[Executor], None],
    ) -> Search | None:
        """Search a lone data set again: collapsed, ordered and rotated, if any of those applies."""
        old, start, angles = self.executor.problem, self.modes.position[0, 0], self.angles
        problem = old if linear is None else old.collapse(linear)
        is_kept, is_offset = old.prior.mask(problem.prior.names), problem.is_offset
        start, angles = np.where(is_offset, 0.0, start[is_kept]), angles[is_kept] & ~is_offset
        if ordering := self.symmetries[0].build_ordering(problem) if self.symmetries else None:
            uniforms = np.full((ordering.coordinates.shape[1], 1), 0.5)
            start = ordering.sort(start[:, None], uniforms)[:, 0]
        if not (linear or ordering or angles.any()):
            return None
        rotation = Rotation.from_center(start, angles) if angles.any() else None
        problem = dataclasses.replace(problem, ordering=ordering, rotation=rotation)
        executor, axes = self.executor.with_problem(problem), choose_axes(problem, likelihood)
        axes = axes if linear else self.axes
        with Pool(1) as pool:
            compiling = pool.submit(compile_ahead, executor)
            search = Search.run(executor, axes, np.where(angles, 0.0, start))
            compiling.result()
        if not search.is_precise:
            return self.reformulate(likelihood, None, compile_ahead) if linear else None
        return search._replace(symmetries=self.symmetries) if search.modes.is_used.any() else None

    def complete(self) -> Search:
        """Add a lone data set's narrow and mirror modes, and center its angles on the best."""
        search, executor, problem = self.resume(), self.executor, self.executor.problem
        unordered = self.symmetries[problem.ordering is not None :]
        mirror_count = math.prod(symmetry.mirror_count for symmetry in unordered)
        multiple = min(math.ceil(executor.settings.budget), _MAX_CAPACITY_MULTIPLE)
        max_capacity = _MAX_MIRRORS * multiple
        capacity = _DENSE_CAPACITY * multiple + min(mirror_count, max_capacity) // 4 * 4
        if search.survey.is_rough[0] or search.survey.is_open[0]:
            counts = np.ones((1, problem.size))
            counts[:, list(self.axes.nonlinear)] = np.maximum(self.survey.peak_counts, 1)
            inputs = search.modes, counts, executor.get_remaining(executor.members)
            dense = executor.run("dense search", search_densely, executor.members, inputs, capacity)
            survey = self.survey._replace(modes=dense.modes, is_open=dense.is_open)
            search = self._replace(survey=survey, peak_counts=dense.peak_counts)
        modes = take(search.modes, 0)
        if (rotation := problem.rotation) is not None:
            if search.peak_counts is not None:
                positions = rotation.apply(modes.position.T)[0]
                rotation = Rotation.from_center(positions[:, 0], rotation.turns != 0)
                executor.problem = dataclasses.replace(problem, rotation=rotation)
                positions = rotation.invert().apply(positions)[0].T
                modes = search._refine(modes._replace(position=positions))
            modes = search._add(modes, _reflect_at_cuts(modes, rotation.turns != 0))
        # Each group of components multiplies the images of the best mode.
        images = [take(modes, 0)]
        for symmetry in unordered if mirror_count <= max_capacity else ():
            images += [m for mode in images for m in symmetry.list_mirrors(executor.problem, mode)]
        modes = search._add(modes.enlarge(capacity) if images[1:] else modes, images[1:])
        is_open = search.survey.is_open | (mirror_count > max_capacity)
        survey = search.survey._replace(modes=take(modes, None), is_open=is_open)
        return search._replace(survey=survey)

    def _add(self, modes: Modes, guesses: list[Modes]) -> Modes:
        """The known modes are not refined again, which would lose a plateau."""
        if not guesses:
            return modes
        table = Modes.allocate(guesses[0].normal, len(modes.log_mass))
        return _merge(modes, self._refine(reduce(Modes.replace_lightest, guesses, table)))

    def _refine(self, guesses: Modes) -> Modes:
        options = "finding modes", refine_modes, self.executor.members
        return take(self.executor.run(*options, (take(guesses, None),)), 0)


def choose_axes(problem: Problem, likelihood: Likelihood, held: Collection[str] = ()) -> Axes:
    """`held` names the scales that the search holds at their prior medians."""

    def mask(names: Collection[str]) -> Bool[np.ndarray, " d"]:
        return problem.prior.mask(problem.anonymize(dict.fromkeys(names)))

    shapes = problem.shapes
    names = sorted(shapes, key=lambda name: math.prod(shapes[name]))
    totals = np.cumsum([math.prod(shapes[name]) for name in names])
    surveyed = [name for name, total in zip(names, totals) if total <= _MAX_SURVEYED]
    is_nonlinear = mask(list_nonlinear_parameters(likelihood, surveyed))
    is_comparable = mask(surveyed) & (label_coordinates(problem.prior)[0] >= 0)
    nonlinear, comparable = (np.flatnonzero(m).tolist() for m in (is_nonlinear, is_comparable))
    return Axes(tuple(nonlinear), tuple(comparable), tuple(mask(held).tolist()))


def _run_survey(
    executor: Executor, axes: Axes, members: Members, inits: np.ndarray, is_trial: bool
) -> Survey:
    # A black box may fail at the values of another parameter's prior.
    rows = [0, 0] if executor.problem.host_functions else [0, 1]
    labels = np.tile(label_coordinates(executor.problem.prior)[rows], (len(members), 1, 1))
    limit = _TRIAL_ROUNDS if is_trial else _MAX_ROUNDS * min(executor.settings.budget, 1e6)
    inputs = inits, labels, np.full(len(members), math.ceil(limit))
    return executor.run("finding modes", survey_posterior, members, inputs, axes)


def _reflect_at_cuts(modes: Modes, is_angle: Bool[np.ndarray, " d"]) -> list[Modes]:
    """Return guesses for the mass just across the cuts that the modes are near."""
    guesses = []
    for mode in (take(modes, index) for index in np.flatnonzero(modes.is_used)):
        near = np.flatnonzero(is_angle & (abs(mode.position) > _CUT_LOGIT / 2))
        for count in (1, 2):
            for flipped in itertools.combinations(near, count):
                signs = np.where(np.isin(np.arange(len(is_angle)), flipped), -1, 1)
                guesses.append(mode._replace(position=signs * mode.position))
    return guesses[:_MAX_REFLECTIONS]


def _merge(modes: Modes, others: Modes) -> Modes:
    used = (take(others, index) for index in np.flatnonzero(others.is_used))
    return reduce(Modes.insert, used, modes).prune()
