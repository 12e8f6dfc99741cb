"""What a posterior knows of its declaration without the models' code, which no file can hold."""

from typing import Any, NamedTuple

import numpy as np

from bmxjax.models.combination import Combination


class ModelMetadata(NamedTuple):
    """`kind` is "Average", "Fusion" or "Mixture". `probabilities` are the submodels' priors."""

    kind: str
    names: tuple[str, ...]
    has_candidates: bool
    probabilities: tuple[float, ...]
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, combination: Combination | ModelMetadata) -> ModelMetadata:
        if isinstance(combination, ModelMetadata):
            return combination
        return cls(
            type(combination).__name__,
            combination.names,
            combination.has_candidates,
            tuple(np.asarray(combination.probabilities, float).tolist()),
            combination.prior.shapes,
        )


def require_model(combination: Combination | ModelMetadata, purpose: str) -> Combination:
    if isinstance(combination, ModelMetadata):
        raise ValueError(
            f"{purpose} needs the models' code, which a file does not hold, nor a pickle if a "
            "function is a lambda or a local one. Save the result, and give load the "
            f"{combination.kind} that was fitted: load(path, model=...)."
        )
    return combination


class Named(NamedTuple):
    """Stands for the likelihood of a component that was loaded without its models."""

    names: list[str]
    probe: dict[str, Any] | None  # The stored predictions, kept for the next save.
