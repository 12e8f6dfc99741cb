"""Priors over which terms a regression includes. Terms in `always` do not count.

Each takes `max_size`, the most terms that a model may have. Models that it rules out, or that
have an interaction without its main effects, get probability 0, and the rest keep their ratios.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from bmxjax.models.data.validation import (
    array_module,
    as_numbers,
    listing,
    refuse,
    require_count,
    require_number,
    unknown_name,
)

__all__ = ["Bernoulli", "BetaBinomial", "ModelPrior", "Uniform"]


@dataclass(frozen=True)
class ModelPrior:
    """A model's log prior is the sum of its terms' log odds, plus a function of its size."""

    _: KW_ONLY
    max_size: int | None = None

    def __post_init__(self) -> None:
        if self.max_size is not None:
            require_count("max_size", self.max_size, 0)

    def log_odds(self, terms: Sequence[str], always: Sequence[str]) -> Float[np.ndarray, " terms"]:
        return np.zeros(len(terms))

    def log_size_weights(self, optional: int) -> Float[np.ndarray, " optional+1"]:
        return np.zeros(optional + 1)


@dataclass(frozen=True)
class Uniform(ModelPrior):
    """Every model is equally probable, so about half the terms are expected."""


@dataclass(frozen=True)
class Bernoulli(ModelPrior):
    """Terms enter independently.

    `probability` is one number, one for each term in order, or a mapping or Series by term.
    """

    probability: Any = 0.5

    def log_odds(self, terms: Sequence[str], always: Sequence[str]) -> Float[np.ndarray, " terms"]:
        values = self.probability
        if isinstance(values, Mapping) or hasattr(values, "to_dict"):
            by_name = {str(name): value for name, value in values.items()}
            for name in by_name.keys() - set(map(str, terms)):
                raise ValueError(f"In probability: {unknown_name(name, 'term', terms)}")
            by_name = dict.fromkeys(map(str, always), 1.0) | by_name
            if missing := [name for name in terms if str(name) not in by_name]:
                raise ValueError(f"probability lacks {listing(missing)}; give one for each term.")
            values = [by_name[str(name)] for name in terms]
        xp = array_module(*jax.tree.leaves(values))
        values = xp.asarray(as_numbers(values, "probability") if xp is np else values, float)
        if values.shape not in [(), (len(terms),)]:
            raise ValueError(
                f"probability has shape {values.shape}; it must be one number, or one for each "
                f"of the {len(terms)} terms."
            )
        refuse(lambda p: ~((p >= 0) & (p <= 1)), values, "probability", "it must be from 0 to 1")
        with np.errstate(divide="ignore"):
            return xp.broadcast_to(xp.log(values) - xp.log1p(-values), len(terms))


@dataclass(frozen=True)
class BetaBinomial(ModelPrior):
    """Terms share a probability with a Beta(a, b) prior. By default all sizes are alike."""

    a: float = 1.0
    b: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("a", self.a, above=0)
        require_number("b", self.b, above=0)

    def log_size_weights(self, optional: int) -> Float[np.ndarray, " optional+1"]:
        """Return log B(a + size, b + optional - size), less its first value."""
        xp, sizes = array_module(self.a, self.b), np.arange(optional)
        a, b = xp.asarray(self.a, float), xp.asarray(self.b, float)
        return xp.pad(xp.cumsum(xp.log((a + sizes) / (b + sizes[::-1]))), (1, 0))


def or_default(prior: ModelPrior | None) -> ModelPrior:
    if not isinstance(prior, ModelPrior | None):
        raise TypeError(
            f"model_prior must be from bmxjax.model_priors, like Uniform(); got {prior!r}."
        )
    return BetaBinomial() if prior is None else prior
