"""Find columns that are too nearly dependent to compute with, and yet are not dependent.

A model with dependent columns gets probability 0. That is right for copies and sums of columns,
also if they were rounded, and wrong for the powers of a calendar year.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import linalg

from bmxjax.models.data.validation import listing
from bmxjax.selection.design.matrix import Design

Indices = Int[np.ndarray, " columns"]

# Up to this many columns are factorised together. Of more, only groups of nearly equal ones are.
_MAX_GROUP_SIZE = 256
_PARALLEL_DISTANCE, _NEIGHBOR_COUNT = 0.01, 32
# A residual this many times its rounding error is no exact dependence.
_ROUNDING_FACTOR = 30
# A response depends on a residual if that has this squared t statistic, and explains this many
# times more of it than the rounding of the columns could.
_MIN_T_SQUARED, _MIN_GAIN_FACTOR = 16.0, 100.0


class _Residual(NamedTuple):
    """What the other `members` leave of one column. `basis` spans them all, with it last."""

    members: Indices
    basis: Float[np.ndarray, "rows rank"]


def require_resolvable(
    design: Design,
    names: Sequence[Hashable],
    min_pivot: float,
    is_used: Bool[np.ndarray, " p"] | bool = True,
) -> None:
    """Raise if a real part of a used column is under the share `min_pivot` of its variance."""
    for group in _group_columns(design, np.flatnonzero(np.broadcast_to(is_used, design.p))):
        sets = [*_find_dependent_powers(design, group, min_pivot)] or [
            residual.members
            for residual in _find_residuals(design, group, min_pivot)
            if _is_significant(design, residual, design.root[-1:], min_pivot)
        ]
        for members in sets:
            raise ValueError(
                f"The columns {listing(names[member] for member in sorted(members))} are so nearly "
                f"dependent that the others explain all but {min_pivot:.0e} of one's variance, so "
                "a model with all of them cannot be computed. Subtract a variable's mean before "
                "taking its powers, as in I(center(x) ** 2), or replace a near copy by its "
                "difference from the original."
            )


def find_unresolvable_responses(
    design: Design, responses: Float[np.ndarray, "responses rows"], min_pivot: float
) -> Bool[np.ndarray, " responses"]:
    """Return which rows of `responses`, as the design's last, `require_resolvable` would refuse."""
    flags = np.zeros(len(responses), bool)
    for group in _group_columns(design, np.arange(design.p)):
        for residual in _find_residuals(design, group, min_pivot):
            flags |= _is_significant(design, residual, responses, min_pivot)
    return flags


def _find_dependent_powers(design: Design, group: Indices, min_pivot: float) -> Iterator[Indices]:
    """Yield the powers of a column whose mean is so far from 0 that they seem to be dependent.

    Rounding may have erased their residuals, so they are recognised by their moments: the mean of
    x ** k is nearly that of x to the k, and its relative sd nearly k times that of x.
    """
    means, sds = np.abs(design.means[group]), design.norms[group] / design.weight**0.5
    is_offset = sds < 0.2 * means
    group, log_means = group[is_offset], np.log(means[is_offset])
    relative_sds = sds[is_offset] / means[is_offset]
    for log_mean, relative_sd in zip(log_means, relative_sds):
        ratios = relative_sds / relative_sd
        exponents = np.maximum(np.round(ratios), 1)
        tolerances = exponents**2 * max(relative_sd, 1e-6)
        is_power = np.abs(ratios - exponents) < tolerances
        is_power &= np.abs(log_means - exponents * log_mean) < tolerances * relative_sd + 1e-9
        members = group[is_power][np.unique(exponents[is_power], return_index=True)[1]]
        if len(members) > 1:
            factor = linalg.qr(design.root[members].T, mode="r", pivoting=True)[0]
            if np.diag(factor)[-1] ** 2 <= min_pivot:
                yield members


def _find_residuals(design: Design, group: Indices, min_pivot: float) -> Iterator[_Residual]:
    """Yield the residuals that count as 0, although they are above their rounding error."""
    basis, factor, order = linalg.qr(design.root[group].T, mode="economic", pivoting=True)
    columns, lengths = group[order], np.abs(np.diag(factor))
    offsets = np.abs(design.means[columns]) * design.weight**0.5 / design.norms[columns]
    rounding = _ROUNDING_FACTOR * np.finfo(float).eps * (offsets + np.sqrt(len(group)))
    for index in range(np.sum(lengths**2 > min_pivot), len(lengths)):
        slopes = linalg.solve_triangular(factor[:index, :index], factor[:index, index])
        slopes = np.abs(np.append(slopes, 1))
        if lengths[index] <= slopes @ rounding[: index + 1]:
            return
        yield _Residual(columns[: index + 1][slopes > 0.01 * slopes.max()], basis[:, : index + 1])


def _is_significant(
    design: Design,
    residual: _Residual,
    responses: Float[np.ndarray, "responses rows"],
    min_pivot: float,
) -> Bool[np.ndarray, " responses"]:
    shares = (responses @ residual.basis) ** 2
    noise = (1 - shares.sum(axis=1)) / max(design.n - shares.shape[1] - 1, 1)
    return shares[:, -1] > np.maximum(_MIN_T_SQUARED * noise, _MIN_GAIN_FACTOR * min_pivot)


def _group_columns(design: Design, columns: Indices) -> Iterator[Indices]:
    """Yield sets of columns that the rows leave room to be independent."""
    max_size = min(_MAX_GROUP_SIZE, design.n - 2)
    if len(columns) <= max_size:
        yield from [columns] if len(columns) > 1 else []
        return
    # Nearly equal columns have nearly equal projections, and so are neighbours when sorted.
    directions = np.random.default_rng(0).standard_normal((design.root.shape[1], 8))
    sketches = (design.root @ directions)[columns]
    sketches *= np.sign(sketches[:, :1])
    order = np.argsort(sketches[:, 0], kind="stable")
    sketches, leaders = sketches[order], np.arange(len(columns))
    for shift in range(1, min(len(columns), _NEIGHBOR_COUNT)):
        distances = np.abs(sketches[shift:] - sketches[:-shift]).max(axis=1)
        for index in np.flatnonzero(distances < _PARALLEL_DISTANCE):
            leaders[index + shift] = leaders[index]
    for leader in np.flatnonzero(np.bincount(leaders) > 1):
        yield columns[order[leaders == leader][:max_size]]
