"""The terms of a regression, and the prior over the models that they make."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax.models.data.validation import unknown_name
from bmxjax.selection.model_priors import ModelPrior

# A model is a row of column indices, in order, padded with -1.
Models = Int[np.ndarray, "models width"]


@dataclass(frozen=True)
class Terms:
    """Runs of adjacent columns that enter or leave together.

    Each row of `needs` is an interaction and a term within it, which comes before it.
    """

    names: list[Any]
    columns: list[Any]
    widths: Int[np.ndarray, " terms"]
    needs: Int[np.ndarray, "pairs 2"] = field(default_factory=lambda: np.zeros((0, 2), int))

    @cached_property
    def starts(self) -> Int[np.ndarray, " terms"]:
        return np.cumsum(self.widths) - self.widths

    @cached_property
    def of_column(self) -> Int[np.ndarray, " columns"]:
        return np.repeat(np.arange(len(self.widths)), self.widths)

    def mask(self, names: Any, label: str) -> Bool[np.ndarray, " terms"]:
        """Return which terms are named. An integer that names no term is a position."""
        indices = {name: index for index, name in enumerate(self.names)}
        mask, several = np.zeros(len(self.names), bool), isinstance(names, Iterable)
        for name in names if several and not isinstance(names, str) else [names]:
            is_flag = isinstance(name, bool | np.bool_)  # True would pass for the name 1.
            if isinstance(name, Hashable) and not is_flag and name in indices:
                mask[indices[name]] = True
            elif str(name) in indices:
                mask[indices[str(name)]] = True
            elif isinstance(name, int | np.integer) and not is_flag and 0 <= name < len(mask):
                mask[name] = True
            else:
                raise ValueError(f"In {label}: {unknown_name(name, 'term', self.names)}")
        return mask

    def named(self, mask: Bool[np.ndarray, " terms"]) -> list[Any]:
        return [name for name, chosen in zip(self.names, mask) if chosen]

    def with_parents(self, values: np.ndarray) -> np.ndarray:
        """Raise each term's value to the largest among the interactions that need it."""
        values = values.copy()
        np.maximum.at(values, self.needs[:, 1], values[self.needs[:, 0]])
        return values

    def models(self, included: Bool[np.ndarray, "models terms"]) -> Models:
        return padded_indices(included[:, self.of_column])

    def included(self, models: Models) -> Bool[np.ndarray, "models terms"]:
        included = np.zeros((len(models), len(self.names) + 1), bool)
        np.put_along_axis(included, np.where(models < 0, -1, self.of_column[models]), True, axis=1)
        return included[:, :-1]


@dataclass(frozen=True)
class Space:
    """The prior over models, up to a constant. A term that never enters has log odds of -inf."""

    terms: Terms
    always: Bool[np.ndarray, " terms"]
    log_odds: Float[np.ndarray, " terms"]
    log_size_weights: Float[np.ndarray, " sizes"]

    @classmethod
    def of(cls, terms: Terms, prior: ModelPrior, always: Any) -> Space:
        forced = terms.with_parents(terms.mask(() if always is None else always, "always"))
        log_odds = prior.log_odds(terms.names, terms.named(forced))
        forced = terms.with_parents(forced | (log_odds == np.inf))
        log_odds = np.where(forced, 0.0, log_odds)
        children, parents = terms.needs.T
        log_odds[children[log_odds[parents] == -np.inf]] = -np.inf
        weights = prior.log_size_weights(int(np.sum(~forced)))
        most = len(weights) if prior.max_size is None else prior.max_size
        return cls(terms, forced, log_odds, weights[: most + 1] - weights[0])

    @cached_property
    def optional(self) -> Bool[np.ndarray, " terms"]:
        return ~self.always & (self.log_odds > -np.inf)

    @property
    def largest(self) -> int:
        """The most optional terms in a model."""
        return min(len(self.log_size_weights) - 1, int(self.optional.sum()))

    def size_weights(self, length: int) -> Float[np.ndarray, " length"]:
        """Return the log weight of each number of optional terms below `length`."""
        weights = self.log_size_weights[:length]
        return np.append(weights, np.full(length - len(weights), -np.inf))

    def count(self, models: Models) -> Int[np.ndarray, " models"]:
        """Return each model's number of optional terms."""
        return self._sum_over_terms(self.optional, models).astype(int)

    def sum_of_log_odds(self, models: Models) -> Float[np.ndarray, " models"]:
        return self._sum_over_terms(self.log_odds, models)

    def log_prior(self, models: Models) -> Float[np.ndarray, " models"]:
        return self.sum_of_log_odds(models) + self.log_size_weights[self.count(models)]

    def given(self, included: Bool[np.ndarray, " terms"]) -> Space:
        """Return the space that holds only this model."""
        return replace(self, always=included, log_odds=np.where(included, 0.0, -np.inf))

    def pinning(self, pinned: Bool[np.ndarray, " terms"]) -> Space:
        """Return the part of this space in which some optional terms are always in."""
        log_odds = np.where(pinned, 0.0, self.log_odds)
        return Space(
            self.terms, self.always | pinned, log_odds, self.log_size_weights[pinned.sum() :]
        )

    def _sum_over_terms(self, values: np.ndarray, models: Models) -> np.ndarray:
        by_column = np.zeros(len(self.terms.columns) + 1)
        by_column[self.terms.starts] = values
        return by_column[models].sum(axis=1)


def padded_indices(mask: Bool[np.ndarray, "rows n"], width: int | None = None) -> Models:
    """Return the indices of True in each row, then -1."""
    counts = mask.sum(axis=1)
    indices = np.full((len(mask), counts.max(initial=0) if width is None else width), -1, np.int32)
    indices[np.arange(indices.shape[1]) < counts[:, None]] = np.flatnonzero(mask) % mask.shape[1]
    return indices


def packed(models: Models) -> Models:
    """Return the models with their columns in order, and no more padding than they need."""
    ordered = np.sort(models.astype(np.int32).view(np.uint32), axis=1).view(np.int32)
    return ordered[:, : np.sum(models >= 0, axis=1).max(initial=0)]


def widened(models: Models, width: int) -> Models:
    return np.pad(models, [(0, 0), (0, width - models.shape[1])], constant_values=-1)


def distinct(models: Models) -> tuple[Models, Int[np.ndarray, " models"]]:
    """Return the different models, and each given model's index among them."""
    rows = widened(models, models.shape[1] + 1)
    keys = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    _, first, indices = np.unique(keys, return_index=True, return_inverse=True)
    return models[first], indices


def rounded_up(size: int) -> int:
    """Return the next of 8, 12, 16, 24, 32, ..., so that few shapes are compiled."""
    power = 1 << (max(int(size), 8) - 1).bit_length()
    return power * 3 // 4 if 8 < size <= power * 3 // 4 else power
