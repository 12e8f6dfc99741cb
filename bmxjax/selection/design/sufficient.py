"""All that a Gaussian regression needs of its rows."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from bmxjax.models.data.labels import get_column_labels, get_labels
from bmxjax.models.data.tables import is_table, read_array, require_unique_names
from bmxjax.models.data.validation import listing, not_finite, refuse, require_count, unknown_name


@dataclass(frozen=True, kw_only=True)
class SufficientStatistics:
    """The means and the covariance (with divisor n - 1) of n rows of predictors and response.

    The response is the last variable, or the one that `select` names as `y`. For a data frame,
    this is `SufficientStatistics(n=len(frame), mean=frame.mean(), covariance=frame.cov())`.
    """

    n: int
    mean: Any
    covariance: Any

    def __post_init__(self) -> None:
        require_count("n", self.n, 2)

    @property
    def _labels(self) -> tuple[Hashable, ...] | None:
        """The labels of the columns of `covariance`, if it has any."""
        return get_column_labels(self.covariance)

    def arranged(
        self, response: Hashable | None
    ) -> tuple[list[Hashable], Float[np.ndarray, " p+1"], Float[np.ndarray, "p+1 p+1"]]:
        """Return the names, means and covariance, with the response last."""
        names = self._labels
        mean = _read_in_order(self.mean, "mean", names)
        covariance = _read_in_order(self.covariance, "covariance", names)
        if mean.ndim != 1 or covariance.shape != (len(mean), len(mean)):
            raise ValueError(
                f"mean has shape {mean.shape} and covariance {covariance.shape}; with the "
                "response, they must be (p + 1,) and (p + 1, p + 1)."
            )
        refuse(not_finite, mean, "mean", "it must be finite")
        refuse(not_finite, covariance, "covariance", "it must be finite")
        refuse(lambda v: v < 0, np.diag(covariance), "A variance", "it cannot be negative")
        names = names or (*(f"x{index}" for index in range(len(mean) - 1)), "y")
        if response is not None and not (isinstance(response, Hashable) and response in names):
            raise ValueError(f"In y: {unknown_name(response, 'variable', names)}")
        order = np.argsort([name == response for name in names], kind="stable")
        return [names[i] for i in order], mean[order], covariance[np.ix_(order, order)]


def _read_in_order(values: Any, label: str, names: tuple[Hashable, ...] | None) -> np.ndarray:
    """Return the rows of `values` in the order of `names`, if both have labels."""
    array, index = np.asarray(read_array(values, label), float), get_labels(values, 0)
    if label == "mean" and is_table(values) and len(array) == 1:  # As polars gives it.
        array, index = array[0], get_column_labels(values)
    if names is None or index is None:
        return array
    require_unique_names(names, "covariance")
    if len(index) != len(names) or set(index) != set(names):
        raise ValueError(
            f"{label} has the labels {listing(index)}, but the columns of covariance are "
            f"{listing(names)}. Give both the same labels."
        )
    positions = {name: position for position, name in enumerate(index)}
    return array[[positions[name] for name in names]]
