"""How to enumerate: list the models of the awkward terms, and branch on the plain ones."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from bmxjax.selection.conjugate.least_squares import fit_models
from bmxjax.selection.conjugate.posterior import Conjugate
from bmxjax.selection.space import Models, Space, packed, widened

MAX_COLUMNS = 512
MAX_LISTED = 2**20
_SHALLOW, _FEW_LISTED, _MAX_BRANCHED = (0, 4, 9), 2**11, 14
# In seconds of one core, for choosing a method.
_LISTED_COST, _BRANCHED_COST = 2e-5, 2.5e-8


class Plan(NamedTuple):
    """Every model is one of `listed`, with a subset of the `branched` columns."""

    listed: Models
    branched: Int[np.ndarray, " columns"]

    @property
    def seconds(self) -> float:
        each = _LISTED_COST * max(1, self.listed.shape[1] / 16) ** 2
        return len(self.listed) * (each + _BRANCHED_COST * 2 ** len(self.branched))


def plan(problem: Conjugate, space: Space, seconds: float, once: bool = True) -> Plan | None:
    """Return the quickest plan, or None if it would pass `seconds` or a limit.

    Compilation counts only for a plan that is run `once`.
    """
    if problem.design.p > MAX_COLUMNS:
        return None
    plain = np.flatnonzero(_plain_terms(problem, space))[::-1]

    def attempt(count: int, most: float) -> Plan | None:
        listed_terms, branched = space.optional.copy(), np.sort(plain[:count])
        listed_terms[branched] = False
        most = min(most, seconds / (_LISTED_COST + _BRANCHED_COST * 2 ** len(branched)))
        listed = list_models(space, listed_terms, problem.evidence().most_columns, most)
        return None if listed is None else Plan(listed, space.terms.starts[branched])

    # A deeper tree takes longer to compile, so a small problem gets the shallowest that will do.
    for count in _SHALLOW if once else ():
        if found := attempt(count, _FEW_LISTED):
            return found
    best = attempt(_MAX_BRANCHED, MAX_LISTED)
    # With a max_size, most of a tree is wasted.
    unbranched = attempt(0, min(MAX_LISTED, best.seconds / _LISTED_COST if best else np.inf))
    return min(filter(None, [best, unbranched]), key=lambda plan: plan.seconds, default=None)


def _plain_terms(problem: Conjugate, space: Space) -> Bool[np.ndarray, " terms"]:
    """Return the single columns that nothing needs, and whose products lose little precision."""
    design, terms = problem.design, space.terms
    full = fit_models(design.root, problem.evidence().ridge or 1e-24, np.arange(design.p)[None])
    inflation = np.sum(full.scale[0] ** 2, axis=1)
    gain = full.coefficients[0] ** 2 / inflation / max(full.unexplained[0], design.floor)
    plain = space.optional & (terms.widths == 1) & ((inflation < 1e6) & (gain < 1e4))[terms.starts]
    plain[terms.needs[:, 1]] = False
    return plain


def list_models(
    space: Space, chosen: Bool[np.ndarray, " terms"], most_columns: float, most: float
) -> Models | None:
    """Return the models of the `chosen` terms that the prior allows, or None if over `most`."""
    terms, options = space.terms, np.flatnonzero(chosen)
    (forced,) = np.nonzero(space.always[terms.of_column])
    needs = np.zeros((len(chosen), len(chosen)), bool)
    needs[*terms.needs.T] = ~space.always[terms.needs[:, 1]]
    # Each level holds the models of one size, as increasing indices among the options.
    levels, total = [np.zeros((1, 0), np.int16)], 1
    while len(levels) <= space.largest and len(level := levels[-1]):
        first = level[:, -1] + 1 if level.shape[1] else np.zeros(1, int)
        counts = (len(options) - first).astype(int)
        if total + counts.sum() > most * (16 if needs.any() else 1):
            return None
        added = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts - first, counts)
        level = np.column_stack([np.repeat(level, counts, axis=0), added.astype(np.int16)])
        members = options[level]
        allowed = terms.widths[members].sum(axis=1) + len(forced) <= most_columns
        if needs.any():
            present = needs[members[:, -1:], members].sum(axis=1)
            allowed &= present == needs.sum(axis=1)[members[:, -1]]
        levels.append(level[allowed])
        if (total := total + int(allowed.sum())) > most:
            return None
    models = [_columns(space, options[level], forced) for level in levels if len(level)]
    width = max(model.shape[1] for model in models)
    return np.concatenate([widened(model, width) for model in models])


def _columns(space: Space, members: np.ndarray, forced: np.ndarray) -> Models:
    widths = space.terms.widths[members].ravel()
    within = np.arange(widths.sum()) - np.repeat(widths.cumsum() - widths, widths)
    sizes = widths.reshape(members.shape).sum(axis=1)
    columns = np.full((len(members), sizes.max()), -1, np.int32)
    columns[np.arange(sizes.max()) < sizes[:, None]] = (
        np.repeat(space.terms.starts[members].ravel(), widths) + within
    )
    return packed(np.hstack([columns, np.broadcast_to(forced, (len(members), len(forced)))]))
