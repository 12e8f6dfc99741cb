"""Find what is wrong with a likelihood on the data, before any sampling."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from bmxjax._compiler.graph import Source
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.chunking import row_types
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.black_box import with_outputs
from bmxjax.likelihoods.correlated import Joint, is_correlated
from bmxjax.likelihoods.densities import DistributionLikelihood
from bmxjax.likelihoods.normal import Fused, NormalLikelihood
from bmxjax.likelihoods.row_validation import inspect, inspect_slices
from bmxjax.likelihoods.validation_errors import ALWAYS, EVER, UNDEFINED
from bmxjax.models.data.dataset import Data, DataBatch, Row
from bmxjax.models.data.matrices import require_valid_kernel
from bmxjax.models.data.validation import listing, shown
from bmxjax.models.priors.distributions import is_supported
from bmxjax.models.priors.prior import Params

_MAX_CHECKED_ROWS = 2**24
_MAX_CHECKED_ENTRIES = 2**23


class ZeroEvidenceError(ValueError):
    """The data have probability 0 under a likelihood, whatever its parameters."""


class ValidationReport:
    """The first row at which each fault occurs, for each of some draws from the prior."""

    def __init__(self, likelihood: Likelihood, data: Data, draws: list[Params]) -> None:
        self.likelihood, self.data = likelihood, data
        self.draws = [
            with_outputs(likelihood.host_functions, p, data.all_inputs, float) for p in draws
        ]
        rows = Row(data.x, data.y, data.sigma)
        report = inspect(likelihood, self.draws, rows, data.row_layout)
        self.rows = dict(zip(report.faults, report.rows.T))
        self.log_likelihoods: list[float] = report.log_likelihood.tolist()

    def occurs(self, kind: str) -> bool:
        return self._first({kind: ""}, np.any) is not None

    def raise_errors(self) -> None:
        """Raise for the faults that no choice of start can mend."""
        likelihood = self.likelihood
        if message := self._first(EVER, np.any) or self._first(ALWAYS, np.all):
            raise ValueError(message)
        if isinstance(likelihood, NormalLikelihood) and likelihood.has_fixed_variances:
            self._raise_if_infinite_variance()
        if isinstance(likelihood, DistributionLikelihood) and not _support_moves(
            likelihood, self.draws[0], self.data
        ):
            self._rule_out({"support": UNDEFINED["support"] + "."})
        if is_correlated(likelihood, self.data):
            count = max(1, _MAX_CHECKED_ENTRIES // self.data.y.size**2)
            joint, draws = Joint.of(likelihood, self.data), self.draws[:count]
            require_valid_kernel((_covariance(joint, p) for p in draws), describe(likelihood))

    def explain_failure(self) -> ValueError:
        """Return the error for a density that is not finite at any start."""
        self._raise_if_infinite_variance()
        cause = self._first(UNDEFINED, np.all) or self._first(UNDEFINED, np.any)
        if cause is None:
            cause = f"The log density of {describe(self.likelihood)} or its gradient is not finite"
        if not self.likelihood.parameters:
            return ValueError(f"{cause}. Correct the model, or drop that row.")
        return ValueError(
            f"{cause}, at every start that was tried. Check the model's domain and its priors, "
            "or pass init= with values that work."
        )

    def _raise_if_infinite_variance(self) -> None:
        models = describe(self.likelihood).replace("{", "{{").replace("}", "}}")
        self._rule_out(
            {"infinite_variance": f"The variance of {models} is infinite at row {{row}}."}
        )

    def _rule_out(self, messages: dict[str, str]) -> None:
        if message := self._first(messages, np.all):
            raise ZeroEvidenceError(message)

    def _first(self, messages: dict[str, str], quantifier: Callable[..., Any]) -> str | None:
        for kind, message in messages.items():
            for fault, rows in self.rows.items():
                if fault.kind == kind and quantifier(rows < len(self.data)):
                    # If every draw fails, the one that gets furthest shows the binding row.
                    draw = rows.argmax() if rows.max() < len(self.data) else rows.argmin()
                    params, row = self.draws[draw], int(rows[draw])
                    read = {k: v for k, v in params.items() if k in self.likelihood.parameters}
                    at = f" for {shown(read)}" if np.ptp(rows) else ""
                    exact = self._exact_models(params, row) if "{exact}" in message else ""
                    return message.format(**fault._asdict(), row=row, at=at, exact=exact)
        return None

    def _exact_models(self, params: Params, row: int) -> str:
        x = jax.tree.map(lambda column: column[row], self.data.gathered().x)
        parts, params = self.likelihood.parts("latent"), self.likelihood.local(params, row)
        components = [
            e for part in parts if isinstance(part, NormalLikelihood) for e in part.components
        ]
        exact = [
            component for component in components if np.any(component.variance(params, x) == 0)
        ]
        return listing(component.name or "prior_variance" for component in exact)


def check(likelihood: Likelihood, data: Data, trials: list[Params]) -> ValidationReport:
    """Look for faults at as many of the trial parameters as is useful, and raise the fatal ones."""
    validation_report = ValidationReport(
        likelihood, data, _limit_trials(likelihood, len(data), trials)
    )
    validation_report.raise_errors()
    return validation_report


def screen_batch(
    likelihood: Likelihood, batch: DataBatch, trials: list[Params]
) -> tuple[Bool[np.ndarray, " sets"], Float[np.ndarray, " sets"]]:
    """Return which data sets `check` would find no fault in, and the first log likelihoods."""
    data, row_slices = batch.joined, batch.row_slices
    rows, trials = Row(data.x, data.y, data.sigma), _limit_trials(likelihood, 1, trials)
    reports = jax.device_get(
        [inspect_slices(likelihood, trial, rows, row_slices) for trial in trials]
    )
    found = np.array([report.rows for report in reports]) < row_slices.n[:, None]
    kinds = [fault.kind for fault in reports[0].faults]
    is_faulty = found.any(axis=0) & np.isin(kinds, list(EVER))
    is_faulty |= found.all(axis=0) & np.isin(kinds, [*ALWAYS, "infinite_variance", "support"])
    return ~is_faulty.any(axis=1), np.asarray(reports[0].log_likelihood, float)


def _limit_trials(likelihood: Likelihood, n: int, trials: list[Params]) -> list[Params]:
    fixed = isinstance(likelihood, Fused) and likelihood.has_fixed_variances
    count = 2 if fixed else max(4, min(32, _MAX_CHECKED_ROWS // n))
    return trials[: min(count, 8) if likelihood.host_functions else count]


def describe(likelihood: Likelihood) -> str:
    names, kind = likelihood.names, "fusion" if isinstance(likelihood, Fused) else "mixture"
    return f"model {names[0]!r}" if len(names) == 1 else f"the {kind} of {listing(names)}"


def _support_moves(likelihood: DistributionLikelihood, params: Params, data: Data) -> bool:
    inside = TracedFunction.trace(
        lambda params, row: is_supported(likelihood.distribution(params, row.x), row.y),
        params,
        row_types(data.rows),
    )
    return bool(inside.inputs(Source.PARAMETERS))


_covariance = jax.jit(Joint.covariance)
