"""What the chains have seen, and the inclusion probabilities and errors that it gives."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax.selection.estimates import Sample

_UNSEEN = 8


class Round(NamedTuple):
    """The mean conditional probability of each `tried` slot, and the chains' new states."""

    weights: Float[np.ndarray, " chains"]
    tried: Bool[np.ndarray, "chains slots"]
    probabilities: Float[np.ndarray, "chains slots"]
    state: Sample


class InclusionAccumulator:
    """For each chain and term, a weighted sum of conditional probabilities, and its weight."""

    def __init__(self, chains: int, chances: Float[np.ndarray, " terms"]) -> None:
        """`chances` are those of being in a working set."""
        self.sums, self.weights = np.zeros((2, chains, len(chances)))
        self.chances = chances
        self.sweeps, self.states = 0.0, list[Sample]()

    def add(self, result: Round, terms: Int[np.ndarray, "chains slots"], sweeps: float) -> None:
        """Undo the working set's boost: in it, a term that is out stands for 1 / chance."""
        chains, terms = np.nonzero(result.tried)[0], terms[result.tried]
        inside = result.probabilities[result.tried].astype(float)
        unboosted = inside * self.chances[terms]
        self.sums[chains, terms] += result.weights[chains] * unboosted
        self.weights[chains, terms] += result.weights[chains] * (unboosted + 1 - inside)
        self.sweeps += sweeps

    def joined(self, later: InclusionAccumulator, most_states: int) -> InclusionAccumulator:
        both = InclusionAccumulator(0, later.chances)
        both.sums, both.weights = self.sums + later.sums, self.weights + later.weights
        both.sweeps = self.sweeps + later.sweeps
        both.states = _spaced(self.states + later.states, most_states)
        return both

    def estimates(self) -> tuple[Float[np.ndarray, " terms"], Float[np.ndarray, " terms"]]:
        """Return the inclusion probabilities, and their standard errors across the chains."""
        chains, total = len(self.sums), np.maximum(self.weights.sum(axis=0), 1e-300)
        inclusion = self.sums.sum(axis=0) / total
        squares = (self.sums - inclusion * self.weights) ** 2
        # Chains that met few rare states understate their variance, so add its standard error.
        variance = squares.sum(axis=0) + np.sqrt(np.einsum("ct,ct->t", squares, squares))
        # States too rare to have been seen may hold a sweep's worth, or a few for a term that is
        # seldom in a working set, and the chains cannot disagree about them.
        sweeps, rarer = chains * self.sweeps, np.minimum(inclusion, 1 - inclusion).clip(0)
        unseen = np.sqrt(rarer) / 2 / sweeps + (1 - self.chances) ** 4 * np.minimum(
            rarer, _UNSEEN / sweeps
        )
        return inclusion, np.hypot(np.sqrt(variance) / total, unseen)


def _spaced(states: list[Sample], most: int) -> list[Sample]:
    return [states[i * len(states) // most] for i in range(most)] if len(states) > most else states


def stacked(states: list[Sample]) -> Sample:
    """Return the states as one sample, chain after chain."""
    width = max(state.models.shape[1] for state in states)
    models = np.full((len(states[0].models), len(states), width), -1, np.int32)
    values = np.zeros(models.shape)
    for index, state in enumerate(states):
        models[:, index, : state.models.shape[1]] = state.models
        values[:, index, : state.values.shape[1]] = state.values
    rest = (np.stack(part, axis=1).ravel() for part in list(zip(*states))[2:])
    count = models.shape[0] * models.shape[1]
    return Sample(models.reshape(count, width), values.reshape(count, width), *rest)
