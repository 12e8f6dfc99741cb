"""Where the chains of a conjugate regression start, and the problem as they see it."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from bmxjax.kernels.sweep import least_pivot
from bmxjax.selection.conjugate.least_squares import fit_models
from bmxjax.selection.conjugate.posterior import Conjugate
from bmxjax.selection.gibbs.screening import Quadratic, View, greedy_start
from bmxjax.selection.space import Space

# A term is indispensable if every way of doing without it loses this much log evidence.
_DECISIVE = 200.0


def starting_point(problem: Conjugate, space: Space) -> tuple[Conjugate, View]:
    """Return a good model, and a problem with the same posterior that sweeps can resolve.

    In a nearly exact fit, sweeping a strong term out and in again would leave more rounding error
    than there is residual. Such terms are pinned, and their part is taken from the response.
    """
    design, start = problem.design, _greedy(problem, space)
    rounding = float(jnp.finfo(jnp.result_type(float)).eps)
    if start.residual > design.n * rounding**0.75 or problem.evidence().ridge is not None:
        return problem, start
    pinned = space.terms.with_parents(_indispensable(start, 64 * rounding)) & space.optional
    kept = (pinned | space.always)[space.terms.of_column[start.columns]]
    fit, root = (
        fit_models(design.root, None, start.columns[None]).coefficients[0],
        design.root.copy(),
    )
    root[-1] -= fit[kept] @ root[start.columns[kept]]
    floor = max(design.floor, 64 * rounding * (root[-1] @ root[-1]))
    problem = replace(problem, design=replace(design, root=root, floor=floor))
    return problem, _greedy(problem, space.pinning(pinned))


def _greedy(problem: Conjugate, space: Space) -> View:
    design, evidence = problem.design, problem.evidence()
    root, gram, ridge = design.root, design.gram, evidence.ridge

    def rows(columns: np.ndarray) -> np.ndarray:
        block = root[columns] @ root[:-1].T if gram is None else gram[columns, :-1]
        block[range(len(columns)), columns] += ridge or 0
        return block

    def blocks(sets: np.ndarray) -> np.ndarray:
        chosen = root[sets]
        return chosen @ chosen.mT + (ridge or 0) * np.eye(sets.shape[1])

    quadratic = Quadratic(
        _remembering(rows) if gram is None else rows,
        blocks,
        np.full(design.p, 1 + (ridge or 0)),
        root[:-1] @ root[-1],
        root[-1] @ root[-1],
        problem.log_bayes_factors,
        None if ridge is None else np.full(design.p, np.log(ridge) / 2),
    )
    return greedy_start(space, lambda _: quadratic, design.n, evidence.most_columns)


def _indispensable(view: View, least_residual: float) -> Bool[np.ndarray, " terms"]:
    space, result = view.space, np.zeros_like(view.included)
    residual, sizes = max(view.residual, least_residual), np.full(2, len(view.columns))
    for term in np.flatnonzero(view.included & space.optional):
        without = View.of(view.quadratic, space, view.included & (np.arange(len(result)) != term))
        assert without is not None
        candidates = ~view.included[space.terms.of_column] & (
            without.pivots > least_pivot(np.dtype(float))
        )
        gain = np.max(without.products[candidates] ** 2 / without.pivots[candidates], initial=0)
        present, best = view.quadratic.log_factor(
            sizes, np.array([residual, without.residual - gain])
        )
        result[term] = present - best > _DECISIVE and without.residual - gain > 1e3 * residual
    return result


def _remembering(rows: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Keep the latest rows: each new one takes a pass over the data, and most are wanted again."""
    known: dict[int, np.ndarray] = {}

    def remembered(columns: np.ndarray) -> np.ndarray:
        if not len(columns):
            return rows(columns)
        new = np.array([column for column in columns if column not in known], int)
        known.update(zip(new, rows(new)))
        for column in columns:
            known[column] = known.pop(column)
        for column in list(known)[: -2 * len(columns) - 16]:
            del known[column]
        return np.array([known[column] for column in columns])

    return remembered
