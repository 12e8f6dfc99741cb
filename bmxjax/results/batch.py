"""The result of `fit_batch`."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax._runtime.pickling import register_pickling
from bmxjax._runtime.pytree import HostOnly
from bmxjax.likelihoods.base import Kind
from bmxjax.models.combination import Combination
from bmxjax.models.data.dataset import DataBatch, default_sigma
from bmxjax.models.data.inputs import as_inputs
from bmxjax.models.data.schema import PredictionSchema, Schema
from bmxjax.models.data.validation import listing
from bmxjax.models.prediction import Prediction
from bmxjax.results.batch_prediction import predict_each
from bmxjax.results.metadata import ModelMetadata, require_model
from bmxjax.results.posterior import Posterior
from bmxjax.results.submodel import SubmodelFits, SubmodelPosterior

if TYPE_CHECKING:
    import pandas as pd


@register_pickling
class PosteriorBatch:
    """One `Posterior` for each data set. Arrays have the data sets along a first axis.

    A data set that could not be fitted is NaN in all of them, and `problems` says why.

    Attributes:
        labels: The keys of the dict of data sets, or else their indices from 0.
    """

    def __init__(
        self,
        combination: Combination | ModelMetadata,
        fits: Sequence[SubmodelFits | Sequence[SubmodelPosterior | str]],
        batch: DataBatch,
        entropy: list[int],
    ) -> None:
        """`fits` has an entry for each submodel, which is indexed by data set."""
        self._combination, self._fits = combination, fits
        self._batch, self._entropy = batch, entropy
        self.labels, self._metadata = batch.labels, ModelMetadata.of(combination)

    def __len__(self) -> int:
        return len(self._batch)

    def __getitem__(self, index: int) -> Posterior:
        """Return the posterior of the data set at an index."""
        if not hasattr(index, "__index__"):
            raise TypeError(
                f"A batch is indexed by position, from 0; got {index!r}. For a label, use "
                "fits[fits.labels.index(label)]."
            )
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no index {index} in a batch of {len(self)} data sets.")
        index = operator.index(index) % len(self)
        rng = np.random.default_rng([*self._entropy, 2, index])
        fits, data = [submodel[index] for submodel in self._fits], self._batch[index]
        return Posterior(self._combination, fits, data, rng, metadata=self._metadata)

    def __iter__(self) -> Iterator[Posterior]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def problems(self) -> dict[Hashable, list[str]]:
        """For each data set that has not converged, by its label: why, and what to do."""
        return {label: post.problems for label, post in zip(self.labels, self) if post.problems}

    @property
    def converged(self) -> Bool[np.ndarray, " sets"]:
        """Whether each data set was fitted, and passes the diagnostics."""
        return np.array([label not in self.problems for label in self.labels])

    @cached_property
    def draws(self) -> dict[str, Float[np.ndarray, "sets chain draw *shape"]]:
        """Equally weighted draws of each parameter."""
        draws = {k: np.empty((len(self), *v.shape), v.dtype) for k, v in self[0].draws.items()}
        for index, posterior in enumerate(self):
            for name, values in posterior.draws.items():
                draws[name][index] = values
        return draws

    @cached_property
    def model_index(self) -> Int[np.ndarray, "sets chain draw"]:
        """For each of an Average's `draws`, its model's index in the declaration."""
        return self._stacked(lambda post: post.model_index)

    @cached_property
    def log_evidence(self) -> Float[np.ndarray, " sets"]:
        """Each data set's log marginal likelihood."""
        return self._stacked(lambda post: post.log_evidence)

    @cached_property
    def log_evidence_error(self) -> Float[np.ndarray, " sets"]:
        """The Monte Carlo standard errors of `log_evidence`."""
        return self._stacked(lambda post: post.log_evidence_error)

    @cached_property
    def model_probabilities(self) -> dict[str, Float[np.ndarray, " sets"]]:
        """For each model of an Average, its posterior probability in each data set."""
        return self._by_model(lambda post: post.model_probabilities)

    @cached_property
    def model_probability_errors(self) -> dict[str, Float[np.ndarray, " sets"]]:
        """The Monte Carlo standard errors of `model_probabilities`."""
        return self._by_model(lambda post: post.model_probability_errors)

    @cached_property
    def best_model(self) -> list[str | None]:
        """The most probable model of an Average for each data set, or None where the fit failed."""
        return [None if post.failed else post.best_model for post in self]

    def expect(self, function: Callable[[dict[str, Any]], Any]) -> Any:
        """Return the posterior mean of `function(p)` for each data set."""
        means = [None if post.failed else post.expect(function) for post in self]
        missing = jax.tree.map(lambda v: v * np.nan, next(m for m in means if m is not None))
        return jax.tree.map(lambda *v: np.array(v), *(missing if m is None else m for m in means))

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Return the rows of each `Posterior.summary`, indexed by data set and parameter."""
        import pandas as pd  # Slow to import, and only needed here.

        first = self[0].summary(level)
        table = np.concatenate([post.summary_table(level) for post in self])
        labels = pd.Index(self.labels, tupleize_cols=False)
        index = pd.MultiIndex.from_product([labels, first.index], names=["dataset", "parameter"])
        return pd.DataFrame(table, index, first.columns)

    def predict(self, x: Any, *, kind: Kind = "latent", sigma: Any = None) -> Prediction:
        """Predict at the same new inputs for every data set; see `Posterior.predict`.

        The result's arrays have shape (sets, n).
        """
        require_model(self._combination, "predict")
        sigma = default_sigma(list(self._batch)) if kind == "observed" and sigma is None else sigma
        schema = PredictionSchema.of(
            (data.schema for data in self._batch), x, "x", {"sigma": sigma}
        )
        prediction = predict_each(self._combination.names, list(self), as_inputs(x)[0], kind, sigma)
        # Held-out values have the data sets along their first axis, so only their unit is checked.
        units = [Schema(y_units=((None, member.y_unit),)) for member in schema.schemas]
        return dataclasses.replace(prediction, _schema=HostOnly(PredictionSchema(units)))

    def __repr__(self) -> str:
        title = f"{self._metadata.kind} of {listing(self._combination.names)}"
        return (
            f"PosteriorBatch: {title}\n  {self.converged.sum()} of {len(self)} data sets converged"
        )

    def _stacked(self, value: Callable[[Posterior], Any]) -> np.ndarray:
        return np.array([value(posterior) for posterior in self])

    def _by_model(self, values: Callable[[Posterior], dict[str, float]]) -> dict[str, np.ndarray]:
        table = self._stacked(lambda post: list(values(post).values()))
        return dict(zip(self._combination.names, table.T))
