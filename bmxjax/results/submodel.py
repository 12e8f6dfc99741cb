"""The posterior of one likelihood: a fusion, a mixture, or one model of an average."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bmxjax._runtime.backends import take
from bmxjax._runtime.chunking import row_count
from bmxjax.likelihoods.base import Likelihood
from bmxjax.likelihoods.black_box import outputs
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.input_validation import require_columns, require_valid
from bmxjax.models.predictive_distribution import PredictiveDistribution
from bmxjax.results.diagnostics import ConvergenceReport, Diagnostics

Arrays = dict[str, np.ndarray]

# Past this many results of a black box, a prediction uses fewer draws.
_MAX_STORED_OUTPUTS = 2**26
_REFERENCE_DRAWS = 3


class Evidence(NamedTuple):
    """The log of the marginal likelihood, and its Monte Carlo standard error; or arrays of them."""

    log: Any
    error: Any


class ExactNormal(NamedTuple):
    """Parameters distributed as `mean` plus standard normal multiples of the `directions`."""

    mean: Arrays
    directions: Arrays

    @property
    def rank(self) -> int:
        return max(map(len, self.directions.values()), default=0)

    def at(self, standard: Float[np.ndarray, "*points rank"]) -> Arrays:
        return {
            name: mean + np.tensordot(standard, self.directions[name], 1)
            for name, mean in self.mean.items()
        }


@dataclass(frozen=True)
class SubmodelPosterior:
    """Draws with shape (chain, draw, ...), and what is known beyond them."""

    likelihood: Likelihood
    method: str
    draws: Arrays
    evidence: Callable[[], Evidence]
    shape: tuple[int, int]
    normal: ExactNormal | None = None
    convergence: ConvergenceReport | None = None
    # The draws, then values that reach further into the tails, with masses for them all.
    weighted: Callable[[], tuple[Arrays, np.ndarray]] | None = None

    @property
    def problems(self) -> list[str]:
        return self.convergence.problems if self.convergence else []

    @property
    def flat_draws(self) -> Arrays:
        return {name: _flat(values) for name, values in self.draws.items()}

    def take(self, chosen: Bool[np.ndarray, "chain draw"]) -> SubmodelPosterior:
        """Return some of the draws as one chain, without an exact form, diagnostics or tails."""
        draws = {name: values[chosen][None] for name, values in self.draws.items()}
        shape = 1, int(chosen.sum())
        return replace(self, draws=draws, shape=shape, normal=None, convergence=None, weighted=None)

    def with_host_references(self, x: Inputs) -> SubmodelPosterior:
        """Return it with black boxes that raise if their results at the data's `x` ever change."""
        if not self.likelihood.host_functions or self.method == "failed":
            return self
        indices = np.linspace(0, math.prod(self.shape) - 1, _REFERENCE_DRAWS).astype(int)
        draws = {name: values[indices] for name, values in self.flat_draws.items()}
        host_functions = tuple(
            host_function.with_reference(draws, x, len(indices))
            for host_function in self.likelihood.host_functions
        )
        return replace(self, likelihood=replace(self.likelihood, host_functions=host_functions))

    def marginal(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and sds of equally weighted normals that make up a parameter."""
        if self.normal and name in self.normal.mean:
            sd = np.sqrt(np.sum(self.normal.directions[name] ** 2, axis=0))
            return np.asarray(self.normal.mean[name])[None], np.asarray(sd)[None]
        values = _flat(self.draws[name])
        return values, np.zeros_like(values)

    def diagnostics(self, name: str) -> Diagnostics:
        if self.convergence and name in self.convergence.diagnostics:
            return self.convergence.diagnostics[name]
        # The draws are independent, and exact moments carry no error at all.
        count, spread = math.prod(self.shape), self.marginal(name)[0].std(axis=0)
        ones = np.ones_like(spread)
        return Diagnostics(spread / math.sqrt(count), count * ones, count * ones, ones)

    def predictive(self, x: Inputs) -> PredictiveDistribution:
        """Return what predicts at `x`, after checking that `x` suits the models."""
        likelihood, read = self.likelihood, self.likelihood.parameters
        require_columns(likelihood, x)
        draws, masses = self.weighted() if self.weighted else (self.flat_draws, None)
        draws, directions = {name: draws[name] for name in read}, None
        if self.normal:
            draws = {name: np.asarray(self.normal.mean[name])[None] for name in read}
            directions = {name: self.normal.directions[name] for name in read}
        count = row_count(draws) if draws else 1
        if likelihood.host_functions:
            numbers = count * row_count(x) * math.prod(likelihood.shape)
            stride = math.ceil(numbers / _MAX_STORED_OUTPUTS)
            draws, count = {k: v[::stride] for k, v in draws.items()}, math.ceil(count / stride)
            draws |= outputs(likelihood.host_functions, draws, x, count)
        require_valid(likelihood, {name: values[0] for name, values in draws.items()}, x)
        plain = math.prod(self.shape) if self.weighted else None
        return PredictiveDistribution(likelihood, draws, count, directions, masses, plain)


@dataclass(frozen=True)
class SubmodelBatch:
    """The posteriors that one method gave some data sets, with those along each array's first axis.

    `indices` are theirs in the user's batch, and the other fields are as in `SubmodelPosterior`.
    """

    indices: Int[np.ndarray, " sets"]
    likelihood: Likelihood
    method: str
    draws: Arrays
    evidence: Callable[[], Evidence]
    shape: tuple[int, int]
    normal: ExactNormal | None = None
    convergence: ConvergenceReport | None = None
    weighted: Callable[[int], tuple[Arrays, np.ndarray]] | None = None

    def __getitem__(self, row: int) -> SubmodelPosterior:
        """Return a view of one row."""
        return SubmodelPosterior(
            self.likelihood,
            self.method,
            {name: values[row] for name, values in self.draws.items()},
            lambda: Evidence(*(float(part[row]) for part in self.evidence())),
            self.shape,
            take(self.normal, row),
            take(self.convergence, row),
            self.weighted and partial(self.weighted, row),
        )


class SubmodelFits:
    """One submodel on every data set of a batch.

    `replacements` has, by index, the reason why a data set rules it out, or a failed fit.
    """

    def __init__(self, count: int, parts: Iterable[SubmodelBatch]) -> None:
        self.parts: list[SubmodelBatch] = []
        self.replacements: dict[int, SubmodelPosterior | str] = {}
        self._locations = np.full((2, count), -1)
        for part in parts:
            self.add(part)

    def add(self, part: SubmodelBatch) -> None:
        self._locations[0, part.indices] = len(self.parts)
        self._locations[1, part.indices] = np.arange(len(part.indices))
        self.parts.append(part)

    def __contains__(self, index: int) -> bool:
        return self._locations[0, index] >= 0

    def __getitem__(self, index: int) -> SubmodelPosterior | str:
        part, row = self._locations[:, index]
        return self.replacements.get(index) or self.parts[part][row]


def _flat(values: Float[np.ndarray, "chain draw *shape"]) -> Float[np.ndarray, " draws *shape"]:
    return values.reshape(-1, *values.shape[2:])
