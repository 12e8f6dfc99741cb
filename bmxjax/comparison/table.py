"""The data frame that `compare` returns."""

from typing import Any, ClassVar, Literal

import pandas as pd

from bmxjax.comparison.candidates import CandidateModels
from bmxjax.comparison.stacking import Stack
from bmxjax.likelihoods.base import Kind
from bmxjax.models.data.validation import require_choice
from bmxjax.models.prediction import Prediction


class Comparison(pd.DataFrame):
    """A data frame that keeps its fits. What is derived from it is a plain data frame."""

    _metadata: ClassVar[list[str]] = ["_candidate_models"]
    _candidate_models: CandidateModels

    @property
    def pointwise(self) -> pd.DataFrame:
        """For each observation, the columns ("elpd_loo", fit) and ("pareto_k", fit)."""
        named = list(zip(self._candidate_models.fits, self._candidate_models.left_out))
        return pd.DataFrame(
            {("elpd_loo", name): scores.log_density for name, scores in named}
            | {("pareto_k", name): scores.pareto_k for name, scores in named}
        )

    def predict(
        self,
        x: Any,
        *,
        weights: Literal["stacking", "pseudo_bma", "evidence"] = "stacking",
        kind: Kind = "latent",
        sigma: Any = None,
    ) -> Prediction:
        """Predict with the mixture of the fits under one of the three kinds of `weights`."""
        require_choice("weights", weights, ("stacking", "pseudo_bma", "evidence"))
        fits, column = self._candidate_models.fits, self[f"{weights}_weight"]
        return Stack(fits, {name: column[name] for name in fits}).predict(x, kind=kind, sigma=sigma)
