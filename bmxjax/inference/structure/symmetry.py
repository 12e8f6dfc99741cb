"""Detect exchangeable components, verify the symmetry, and restore it to the draws."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import Key, Tensor, take
from bmxjax.inference.engine.coordinates import Ordering, Rotation
from bmxjax.inference.engine.drivers import Driver
from bmxjax.inference.engine.executor import Executor
from bmxjax.inference.engine.marginalization import Collapsed
from bmxjax.inference.engine.prior_draws import draw_positions
from bmxjax.inference.engine.problem import Problem, constrain
from bmxjax.inference.optimization.modes import Modes
from bmxjax.inference.optimization.survey import Axes, Survey
from bmxjax.inference.samplers.proposals import Normal
from bmxjax.models.priors.distributions import free_shape, unwrapped
from bmxjax.models.priors.prior import Params, Prior

# A parameter's name and a flat index into it.
Element = tuple[str, int]

# Components are distinct if a coordinate differs between them by this many sds.
_MIN_SEPARATION = 2.0
_CHECK_COUNT = 8
# With more features, they are only tried all together.
_MAX_SPLIT_FEATURES = 6


class Symmetry(NamedTuple):
    """Permuting the k elements of every feature in the same way leaves the likelihood unchanged.

    Attributes:
        features: Those that best tell the components apart come first.
        widths: For each feature that has a coordinate for each element, its least posterior sd.
        is_exact: Whether the prior is unchanged too.
        is_collapsed: Whether it is that of a collapsed problem, whose linear parameters must be
            solved for after a permutation.
    """

    features: list[list[Element]]
    widths: list[float]
    is_exact: bool = False
    is_collapsed: bool = False

    def locate(self, problem: Problem) -> list[tuple[float, list[int]]]:
        """Return the width and the coordinates of each feature that a problem samples directly."""
        coordinates = {element: index for index, element in _list_elements(problem).items()}
        return [
            (width, [coordinates[element] for element in feature])
            for width, feature in zip(self.widths, self.features)
            if coordinates.keys() >= set(feature) and feature[0][0] not in problem.projected
        ]

    def build_ordering(self, problem: Problem) -> Ordering | None:
        if not (self.is_exact and (located := self.locate(problem))):
            return None
        return Ordering(np.array([row for _, row in located]), np.asarray(located[0][0]))

    def permute(self, params: Params, orders: Int[np.ndarray, "*points k"]) -> Params:
        """Return the parameters with the components of each point in the given order."""
        shape = orders.shape[:-1]
        flat = {name: np.array(values).reshape(*shape, -1) for name, values in params.items()}
        for feature in self.features:
            values = np.stack([flat[name][..., index] for name, index in feature], axis=-1)
            for (name, index), moved in zip(feature, np.take_along_axis(values, orders, -1).T):
                flat[name][..., index] = moved.T
        return {name: flat[name].reshape(values.shape) for name, values in params.items()}

    def shuffle(self, params: Params, shape: tuple[int, ...], rng: np.random.Generator) -> Params:
        return self.permute(params, rng.random((*shape, len(self.features[0]))).argsort(axis=-1))

    @property
    def mirror_count(self) -> int:
        return math.factorial(len(self.features[0]))

    def list_mirrors(self, problem: Problem, mode: Modes) -> Iterator[Modes]:
        """Yield the other images of one mode, as guesses for further modes."""
        rows = np.array([row for _, row in self.locate(problem)])
        rotation = problem.rotation or Rotation(np.zeros(problem.size))
        position, (_, scale, whitener, log_volume) = (
            rotation.apply(mode.position[:, None])[0],
            mode.normal,
        )
        orders = itertools.permutations(range(len(self.features[0])))
        for order in itertools.islice(orders, 1, None if rows.size else 1):
            index = np.arange(problem.size)
            index[rows] = rows[:, order]
            center = rotation.invert().apply(position[index])[0][:, 0]
            normal = Normal(center, scale[index], whitener[:, index], log_volume)
            yield mode._replace(position=center, normal=normal)


def label_coordinates(prior: Prior) -> Int[np.ndarray, "2 d"]:
    """Label them by their parameter's prior, and by its family alone; a simplex's by -1."""
    labels: dict[object, int] = {}
    columns = []
    for packed, distribution in zip(prior.packed, prior.distributions):
        family = type(unwrapped(distribution))
        arguments = family, *(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(packed))
        pair = [labels.setdefault(key, len(labels)) for key in (arguments, family)]
        is_simplex = free_shape(distribution) != distribution.shape()
        columns += [[-1, -1] if is_simplex else pair] * math.prod(free_shape(distribution))
    return np.array(columns).T


def suspect_symmetry(survey: Survey, axes: Axes) -> Bool[np.ndarray, " sets"]:
    """Return whether two coordinates respond alike, though they differ at the best mode."""
    is_tied, is_distinct = _compare_responses(survey)[0], _measure_separations(survey, axes)[0]
    return (is_tied & (is_distinct > _MIN_SEPARATION)[:, None]).any(axis=(1, 2, 3))


def find_symmetries(executor: Executor, survey: Survey, axes: Axes) -> list[Symmetry]:
    """Return independent, verified symmetries that move a lone data set's best mode."""
    if not suspect_symmetry(survey, axes)[0]:
        return []
    problem, store = executor.problem, executor.settings.checkpoint_store
    positions = draw_positions(problem.prior, np.random.default_rng(0), _CHECK_COUNT, store).T
    positions = np.vstack([survey.modes.position[0, 0], positions[1:]])
    params = constrain(problem, np.tile(positions, (3, 1)))[0]
    found, is_collapsed = list[Symmetry](), isinstance(problem.log_likelihood, Collapsed)
    for symmetry in _list_candidates(problem, survey, axes):
        if any(feature in known.features for feature in symmetry.features for known in found):
            continue
        # A swap and a cycle generate every permutation.
        identity = np.arange(len(symmetry.features[0]))
        orders = np.repeat([identity, [1, 0, *identity[2:]], np.roll(identity, 1)], _CHECK_COUNT, 0)
        moved = symmetry.permute(params, orders)
        images, log_priors = _unconstrain(problem.prior, problem.anonymize(moved))
        inputs = (np.asarray(images).T[None],)
        log_likelihoods = executor.run("symmetry", _evaluate, executor.members, inputs)[0]
        if _is_invariant(log_likelihoods):
            is_exact = _is_invariant(np.asarray(log_priors))
            found.append(symmetry._replace(is_exact=is_exact, is_collapsed=is_collapsed))
    return sorted(found, key=lambda symmetry: (not symmetry.is_exact, -symmetry.mirror_count))


def _list_candidates(problem: Problem, survey: Survey, axes: Axes) -> Iterator[Symmetry]:
    """The i-th of each group of tied coordinates is taken to belong to the i-th component.

    Where the components coincide their weights have no effect, so those are tried besides.
    Fewer features come first, which separates groups of components that are independent.
    """
    elements, shapes = _list_elements(problem), problem.shapes
    separations, sds = take(_measure_separations(survey, axes), 0)
    for is_tied, is_inert in zip(*take(_compare_responses(survey), 0)):
        groups = {tuple(np.flatnonzero(row)) for row in is_tied if row.sum() > 1}
        groups_by_separation = sorted(
            groups, key=lambda group: -np.median(separations[np.ix_(group, group)].sum(axis=0))
        )
        for k in {len(group) for group in groups}:
            chosen = [list(group) for group in groups_by_separation if len(group) == k]
            inert = [list(np.flatnonzero(is_inert))] if is_inert.sum() == k else []
            simplices = [
                [(name, start + index) for index in range(k)]
                for name in shapes.keys() - {name for name, _ in elements.values()}
                if shapes[name][-1] == k
                for start in range(0, math.prod(shapes[name]), k)
            ]
            sizes = range(1 if len(chosen) <= _MAX_SPLIT_FEATURES else len(chosen), len(chosen) + 1)
            for subset in (list(s) for size in sizes for s in itertools.combinations(chosen, size)):
                if separations[np.ix_(subset[0], subset[0])].max() <= _MIN_SEPARATION:
                    continue
                versions = [(subset + inert, simplices)] if inert or simplices else []
                for tied, weights in [(subset, []), *versions]:
                    features = [[elements[axes.comparable[i]] for i in group] for group in tied]
                    yield Symmetry(features + weights, [sds[group].min() for group in tied])


def _compare_responses(survey: Survey) -> tuple[np.ndarray, np.ndarray]:
    """Return which pairs of coordinates have equal responses, and which have none at all."""
    base, responses = survey.responses[..., :1], survey.responses[..., 1:]
    is_inert = _is_close(responses, base)
    is_tied = _is_close(responses[..., None], responses[..., None, :])
    return is_tied & ~is_inert[..., None], is_inert


def _measure_separations(survey: Survey, axes: Axes) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance in sds between each two coordinates of the best mode, and the sds."""
    mode, index = take(survey.modes, np.s_[:, 0]), list(axes.comparable)
    position, sds = mode.position[:, index], np.linalg.norm(mode.normal.scale[:, index], axis=2)
    gaps = abs(position[:, :, None] - position[:, None])
    return gaps / np.hypot(sds[:, :, None], sds[:, None]), sds


def _list_elements(problem: Problem) -> dict[int, Element]:
    """Return the element behind each coordinate, except in parameters such as a simplex."""
    elements, start = dict[int, Element](), 0
    for name, distribution in zip(problem.shapes, problem.prior.distributions):
        size = math.prod(free_shape(distribution))
        if free_shape(distribution) == distribution.shape():
            elements |= {start + index: (name, index) for index in range(size)}
        start += size
    return elements


def _is_invariant(values: Float[np.ndarray, " 3*checks"]) -> bool:
    original, *images = values.reshape(3, -1)
    is_equal = _is_close(np.array(images), original, 1e3)
    return bool(is_equal[:, 0].all() and (is_equal | ~np.isfinite(original)).all())


@np.errstate(invalid="ignore")
def _is_close(first: np.ndarray, second: np.ndarray, slack: float = 1.0) -> np.ndarray:
    precision = np.finfo(jax.numpy.result_type(float)).eps
    return abs(first - second) < min(slack * precision**0.8, 1e-5) * (1 + abs(first))


def _evaluate(driver: Driver, key: Key, positions: Tensor) -> Tensor:
    values, priors = driver.compute_with_prior(positions)
    return values - priors


@jax.jit
def _unconstrain(prior: Prior, params: Params) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(lambda p: (prior.unconstrain(p), prior.log_density(p, float)))(params)
