"""The result of a calibration."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from bmxjax.calibration import checks
from bmxjax.models.data.validation import require_count, require_number
from bmxjax.results.notebook import as_html
from bmxjax.results.summary import element_names

if TYPE_CHECKING:
    import pandas as pd

LOG_LIKELIHOOD = "log likelihood"
_MEANINGS = {
    "rank": "The ranks of {!r} are not uniform",
    "probability": "{!r} is not true as often as its probabilities say",
    "evidence": "The evidence errors of {!r} do not match the real ones",
}


@dataclass
class Record:
    """What the simulations have shown so far. The dicts have a list for each name."""

    rng: np.random.Generator
    ranks: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    forecasts: dict[str, list[tuple[float, bool]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    evidence_scores: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    methods: Counter[str] = field(default_factory=Counter)
    converged: list[bool] = field(default_factory=list)
    refused: dict[int, str] = field(default_factory=dict)
    draws: int = 0

    def add_ranks(self, name: str, values: np.ndarray) -> None:
        """Rank the truth, which comes first along the first axis, among the draws that follow."""
        if self.draws not in (0, len(values) - 1):
            raise ValueError("The fits differ in chains or draws; give every fit the same.")
        self.draws, ranks = len(values) - 1, checks.rank(values[0], values[1:], self.rng)
        for element, rank in zip(element_names(name, values.shape[1:]), np.ravel(ranks)):
            self.ranks[element].append(rank)


class Calibration:
    """How fits to simulated data sets compare with the truths behind them.

    Attributes:
        ranks: For each number, how many of `draws` thinned draws lay below its true value.
        draws: The largest possible rank.
        converged: For each data set that was fitted, whether the fit said that it had converged.
        refused: For each data set that was not, by its index, the error.
        methods: How many posteriors each method gave.
        false_alarm: An upper bound on the family-wise type I error rate.
    """

    def __init__(self, record: Record, false_alarm: float) -> None:
        if not record.converged:
            reason = next(iter(record.refused.values()))
            raise ValueError(f"No simulated data set could be fitted. The first: {reason}")
        self.ranks: dict[str, Int[np.ndarray, " size"]] = {
            name: np.array(values) for name, values in record.ranks.items()
        }
        self.draws, self.false_alarm = record.draws, float(false_alarm)
        self.converged, self.refused = np.array(record.converged), record.refused
        self.methods = dict(record.methods)
        self._forecasts = {name: np.array(pairs).T for name, pairs in record.forecasts.items()}
        found = {}
        for name, ranks in self.ranks.items():
            found["rank", name] = checks.check_ranks(ranks, self.draws, record.rng)
        for name, (chances, happened) in self._forecasts.items():
            found["probability", name] = checks.check_probabilities(chances, happened == 1)
        for name, scores in record.evidence_scores.items():
            found["evidence", name] = checks.check_errors(np.array(scores))
        if not found:
            raise ValueError(
                "There is nothing to calibrate: give the models a parameter, or add a model."
            )
        self._checks = {
            key: check._replace(p_value=min(1.0, check.p_value * len(found)))
            for key, check in found.items()
        }

    @property
    def passed(self) -> bool:
        """Whether every check passes."""
        return not self.problems

    @property
    def problems(self) -> list[str]:
        """The checks that fail, in words."""
        failures = [
            f"{_MEANINGS[kind].format(name)}: bias {check.bias:.2g}, spread {check.spread:.3g}, "
            f"p = {check.p_value:.1g}."
            for (kind, name), check in self._checks.items()
            if not check.p_value > self.false_alarm
        ]
        if len(self.refused) > len(self.converged):
            failures.append(f"Most data sets were refused: {next(iter(self.refused.values()))}")
        return failures

    def summary(self) -> "pd.DataFrame":
        """Return a row for each check and name. The p-values are adjusted for the number of rows.

        A `bias` above 0 means that the truth tends to lie above the fit's answer, and a `spread`
        above 1 that the fits are overconfident by about that factor.
        """
        import pandas as pd  # Slow to import, and only needed here.

        index = pd.MultiIndex.from_tuples(list(self._checks), names=["check", "name"])
        table = pd.DataFrame(list(self._checks.values()), index)
        return table.assign(passed=table["p_value"] > self.false_alarm)

    def reliability(self) -> "pd.DataFrame":
        """Return, by bins of probability, the share of the models or terms that were true."""
        import pandas as pd

        if not self._forecasts:
            raise TypeError("reliability belongs to an Average of several models, or a selection.")
        chances, happened = np.hstack(list(self._forecasts.values()))
        edges = checks.BIN_EDGES
        bins = pd.DataFrame({"probability": chances, "true": happened}).groupby(
            checks.bin_of(chances)
        )
        table = bins.mean().assign(size=bins.size())
        return table.rename(index=lambda index: f"{edges[index]:g} to {edges[index + 1]:g}")

    def __repr__(self) -> str:
        return "\n  ".join(self._heading)

    def _repr_html_(self) -> str:
        return as_html(self._heading, self.summary())

    @property
    def _heading(self) -> list[str]:
        status, fitted = "passed" if self.passed else "FAILED", len(self.converged)
        return [
            f"Calibration: {status}, at a false-alarm rate of {self.false_alarm:g}",
            f"{len(self._checks)} checks on {fitted} data sets; {np.sum(~self.converged)} had not "
            f"converged, and {len(self.refused)} more were refused",
            *self.problems,
        ]


def require_plan(simulations: Any, false_alarm: Any) -> None:
    require_count("simulations", simulations, 2)
    require_number("false_alarm", false_alarm, above=0)
    if false_alarm >= 1:
        raise ValueError(f"false_alarm is {false_alarm}; it must be below 1, such as 0.01.")
