"""Rank-normalised R-hat and ESS (Vehtari et al. 2021), and the convergence check.

Importing ArviZ takes as long as a small fit, and its diagnostics as long as a batch's sampling.
"""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import fft
from scipy.special import ndtri

from bmxjax.models.data.validation import listing

MAX_R_HAT = 1.01
MIN_ESS_PER_CHAIN = 100
MAX_DIVERGENT_SHARE = 0.001

Draws = Float[np.ndarray, "chains draws *shape"]
Halves = Float[np.ndarray, "size halves draws"]


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior."""


class Diagnostics(NamedTuple):
    """For each element of a parameter; NaN for one that its support holds constant."""

    mcse: Float[np.ndarray, "*shape"]
    ess_bulk: Float[np.ndarray, "*shape"]
    ess_tail: Float[np.ndarray, "*shape"]
    r_hat: Float[np.ndarray, "*shape"]


class ConvergenceReport(NamedTuple):
    """The diagnostics of some draws, and what is wrong with them if anything.

    For a batch, every array has the data sets along a first axis, and `problems` holds lists.
    """

    diagnostics: dict[str, Diagnostics]
    smallest_ess: Any
    problems: Any


def warn_of_members(
    problems: Mapping[Hashable, list[str]], count: int, members: str, stacklevel: int
) -> None:
    """Warn once for all data sets or responses with problems. `stacklevel` is the caller's."""
    if problems:
        name, first = next(iter(problems.items()))
        warnings.warn(
            f"{len(problems)} of {count} {members} failed or have not converged: "
            f"{listing(problems)}. See .converged and .problems. For {name!r}: {' '.join(first)}",
            ConvergenceWarning,
            stacklevel=stacklevel + 1,
        )


def check_convergence(
    draws: dict[str, Float[np.ndarray, "sets chains draws *shape"]],
    divergent_shares: Float[np.ndarray, " sets"],
) -> ConvergenceReport:
    """Diagnose the chains of every parameter in each data set, and say what falls short."""
    diagnostics = {name: diagnose_batch(values) for name, values in draws.items()}
    names, (sets, chains, length) = list(draws), next(iter(draws.values())).shape[:3]
    r_hats = np.array(
        [_reduce(diagnostic.r_hat, np.fmax, np.inf) for diagnostic in diagnostics.values()]
    )
    sizes = np.array(
        [_reduce(np.fmin(e.ess_bulk, e.ess_tail), np.fmin, 0) for e in diagnostics.values()]
    )
    problems, min_ess = np.empty(sets, object), MIN_ESS_PER_CHAIN * chains
    for index, (r_hat, ess, share) in enumerate(zip(r_hats.T, sizes.T, divergent_shares)):
        problems[index] = messages = []
        if r_hat.max() > MAX_R_HAT:
            name = names[r_hat.argmax()]
            messages.append(f"R-hat of {name!r} is {r_hat.max():.3f}, above {MAX_R_HAT}.")
        if ess.min() < min_ess:
            name = names[ess.argmin()]
            messages.append(f"The ESS of {name!r} is {ess.min():.0f}, below {min_ess}.")
        if messages:
            messages.append(f"Raise draws= (now {length}) and warmup=, or tighten the priors.")
        if share > MAX_DIVERGENT_SHARE:
            messages.append(
                f"{share:.1%} of NUTS transitions diverged, which can bias the draws. "
                "Reparametrise the model, or tighten the priors of its scales."
            )
    return ConvergenceReport(diagnostics, sizes.min(axis=0), problems)


def diagnose_batch(draws: Float[np.ndarray, "sets chains draws *shape"]) -> Diagnostics:
    return diagnose(np.moveaxis(draws, 0, 2))


@np.errstate(all="ignore")
def diagnose(draws: Draws) -> Diagnostics:
    """Return the Monte Carlo error of the mean, the bulk and tail ESS, and the rank R-hat."""
    halves = _split(draws)
    scores, ordered = _normal_scores(halves)
    indices = np.multiply([0.05, 0.5, 0.95], ordered.shape[1] - 1)
    low, median, high = (ordered[:, int(index), None, None] for index in indices)
    median = (median + ordered[:, ordered.shape[1] // 2, None, None]) / 2
    # The folded values of an indicator can all be equal, and then have no R-hat.
    r_hat = np.fmax(_r_hat(scores), _r_hat(_normal_scores(np.abs(halves - median))[0]))
    standard, sd = _standardised(halves)
    series = standard, scores, halves <= low, halves <= high
    mean, bulk, lower, upper = (_effective_size(values.astype(np.float32)) for values in series)
    results = sd / np.sqrt(mean), bulk, np.fmin(lower, upper), r_hat
    constant = ordered[:, -1] - ordered[:, 0] <= 8 * np.finfo(draws.dtype).eps * abs(median.ravel())
    return Diagnostics(*(np.where(constant, np.nan, v).reshape(draws.shape[2:]) for v in results))


@np.errstate(all="ignore")
def effective_size(draws: Draws) -> Float[np.ndarray, "*shape"]:
    """Return the effective sample size of the mean."""
    return _effective_size(_standardised(_split(draws))[0]).reshape(draws.shape[2:])


def _effective_size(halves: Halves) -> Float[np.ndarray, " size"]:
    """Sum the autocorrelations over Geyer's initial monotone sequence."""
    chains, length = halves.shape[1:]
    offsets, within, total = _variances(halves)
    padded = 2 * fft.next_fast_len(length, real=True)
    spectra = fft.rfft(offsets, padded).view(offsets.dtype)
    power = np.einsum("scf,scf->sf", spectra, spectra)
    covariances = fft.irfft(power[:, ::2] + power[:, 1::2], padded)[:, :length] / (chains * length)
    correlations = 1 - (within[:, None] - covariances) / total[:, None]
    correlations[:, 0] = 1
    pairs = correlations[:, :-1:2] + correlations[:, 1::2]
    later = np.minimum.accumulate(np.maximum(pairs[:, 1:], 0), axis=1).sum(axis=1)
    size = chains * length / (2 * (pairs[:, 0] + later).astype(float) - 1)
    # Antithetic chains can make the estimate huge or negative; Stan caps it here.
    most = chains * length * np.log10(chains * length)
    return np.where((size < 0) | (size > most), most, size)


def _r_hat(halves: Halves) -> Float[np.ndarray, " size"]:
    _, within, total = _variances(halves)
    return np.sqrt(total / within)


def _variances(halves: Halves) -> tuple[Halves, np.ndarray, np.ndarray]:
    """Return offsets from each chain's mean, the variance within chains, and that over all."""
    chains, length = halves.shape[1:]
    means = halves.mean(axis=2, keepdims=True)
    offsets = halves - means
    flat = offsets.reshape(len(halves), -1)
    squares = np.vecdot(flat, flat).astype(float) / chains
    return offsets, squares / (length - 1), squares / length + means[..., 0].var(axis=1, ddof=1)


def _standardised(halves: Halves) -> tuple[Halves, Float[np.ndarray, " size"]]:
    """Return values that float32 holds well, and their sd."""
    offsets = halves - halves.mean(axis=(1, 2), keepdims=True)
    flat = offsets.reshape(len(halves), -1)
    sd = np.sqrt(np.vecdot(flat, flat) / (flat.shape[1] - 1))
    return (offsets / sd[:, None, None]).astype(np.float32), sd


def _split(draws: Draws) -> Halves:
    chains, half = len(draws), draws.shape[1] // 2
    draws = np.moveaxis(draws, (0, 1), (-2, -1))
    halves = np.empty((*draws.shape[:-2], 2 * chains, half))
    halves[..., :chains, :], halves[..., chains:, :] = draws[..., :half], draws[..., -half:]
    return halves.reshape(-1, 2 * chains, half)


def _normal_scores(halves: Halves) -> tuple[Halves, Float[np.ndarray, "size count"]]:
    """Return the normal score of each value's rank, with ties averaged, and the sorted values."""
    size, count = len(halves), halves.shape[1] * halves.shape[2]
    order = halves.reshape(size, count).argsort(axis=1) + count * np.arange(size)[:, None]
    ordered, is_first = halves.take(order), np.ones((size, count), bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=is_first[:, 1:])
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=size * count)
    # The average rank of a run of ties is a multiple of 1/2.
    table = ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4)).astype(np.float32)
    scores = np.empty(size * count, np.float32)
    scores[order.ravel()] = np.repeat(table[2 * (starts % count) + lengths - 1], lengths)
    return scores.reshape(halves.shape), ordered


def _reduce(values: np.ndarray, function: np.ufunc, if_all_constant: float) -> np.ndarray:
    """Return each data set's extreme over the elements of a parameter that vary."""
    extremes = function.reduce(values.reshape(len(values), -1), axis=1, initial=np.nan)
    return np.where(np.isnan(extremes), if_all_constant, extremes)
