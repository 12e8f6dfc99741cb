"""The families of response: their likelihoods, dispersions and predictive distributions."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float
from scipy.special import betaincc, expit, gammaincc

from bmxjax.kernels import families, gaussian_log_density
from bmxjax.selection.space import rounded_up

Scalar = Float[Array, ""]
Rows = Float[Array, " rows"]

# Prior sds: of the linear predictor at the columns' means, and of the log dispersion.
INTERCEPT_SD, LOG_DISPERSION_SD = 5.0, 3.0
_WALKS = 3


class Observations(NamedTuple):
    y: Float[Any, " rows"]
    weights: Float[Any, " rows"]
    offset: Float[Any, " rows"]
    trials: Float[Any, " rows"]


@dataclass(frozen=True)
class Family:
    """`summary` is whatever a family needs of the observations to update its dispersion."""

    dispersion_name: ClassVar[str | None] = None
    # The intercept's column. A Gaussian intercept is integrated out, which leaves a dummy.
    constant: ClassVar[float] = 1.0

    def term(self, row: Observations, predictor: Array, log_dispersion: Scalar) -> Array:
        raise NotImplementedError

    def log_likelihood(self, rows: Observations, linear: Rows, log_dispersion: Scalar) -> Scalar:
        terms = self.term(rows, linear + rows.offset, log_dispersion)
        return jnp.dot(rows.weights, terms, precision="highest")

    def derivatives(
        self, rows: Observations, linear: Rows, log_dispersion: Any
    ) -> tuple[Scalar, Rows, Rows]:
        """Return the log likelihood, and its slope and curvature in each row's predictor."""
        gradient = jax.value_and_grad(
            lambda predictor: self.log_likelihood(rows, predictor, log_dispersion)
        )
        (value, slope), (_, bend) = jax.jvp(gradient, (linear,), (jnp.ones_like(linear),))
        return value, slope, -bend

    def precision(self, log_dispersion: Scalar) -> Scalar | float:
        """The factor by which the dispersion scales the curvature at a dispersion of 1."""
        return 1.0

    def summary(self, rows: Observations, n: int, floor: float) -> Any:
        return ()

    def dispersion_noise(self, rng: np.random.Generator, chains: int, n: int) -> np.ndarray:
        return np.zeros(chains)

    def next_dispersion(
        self, noise: Array, rows: Observations, summary: Any, linear: Rows, log_dispersion: Scalar
    ) -> Scalar:
        return log_dispersion

    def best_dispersion(self, rows: Observations, summary: Any, linear: Rows) -> Scalar:
        return jnp.zeros(())


@dataclass(frozen=True)
class Gaussian(Family):
    """The dispersion is the noise sd, with a flat prior on its log. Rows are a design's root."""

    dispersion_name: ClassVar[str] = "sigma"
    constant: ClassVar[float] = 0.0

    def term(self, row: Observations, predictor: Array, log_dispersion: Scalar) -> Array:
        return gaussian_log_density(row.y, predictor, jnp.exp(2 * log_dispersion))

    def precision(self, log_dispersion: Scalar) -> Scalar:
        return jnp.exp(-2 * log_dispersion)

    def summary(self, rows: Observations, n: int, floor: float) -> Any:
        return float(n), floor

    def dispersion_noise(self, rng: np.random.Generator, chains: int, n: int) -> np.ndarray:
        return rng.chisquare(n - 1, chains)

    def next_dispersion(
        self, noise: Array, rows: Observations, summary: Any, linear: Rows, log_dispersion: Scalar
    ) -> Scalar:
        return jnp.log(jnp.maximum(jnp.sum((rows.y - linear) ** 2), summary[1]) / noise) / 2

    def best_dispersion(self, rows: Observations, summary: Any, linear: Rows) -> Scalar:
        return self.next_dispersion(summary[0] - 1, rows, summary, linear, jnp.zeros(()))


@dataclass(frozen=True)
class Counts(Family):
    """A family whose predictions are on the scale of an inverse link."""

    def mean(self, predictor: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return np.exp(predictor)

    def variance(self, mean: np.ndarray, trials: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def cdf(self, count: np.ndarray, mean: np.ndarray, trials: Any, dispersion: Any) -> np.ndarray:
        raise NotImplementedError

    def distribution(self, mean: np.ndarray, trials: np.ndarray, dispersion: np.ndarray) -> Any:
        """Return SciPy's frozen distribution. Its module is slow to import."""
        raise NotImplementedError


@dataclass(frozen=True)
class Binomial(Counts):
    def term(self, row: Observations, predictor: Array, log_dispersion: Scalar) -> Array:
        return families.binomial_log_likelihood(row.y, row.trials, predictor)

    def mean(self, predictor: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return trials * expit(predictor)

    def variance(self, mean: np.ndarray, trials: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        return mean * (1 - mean / np.maximum(trials, 1))

    def cdf(self, count: np.ndarray, mean: np.ndarray, trials: Any, dispersion: Any) -> np.ndarray:
        below = betaincc(count + 1, np.maximum(trials - count, 1), mean / np.maximum(trials, 1))
        return np.where(count >= trials, 1.0, below)

    def distribution(self, mean: np.ndarray, trials: np.ndarray, dispersion: np.ndarray) -> Any:
        return scipy.stats.binom(trials.astype(int), mean / np.maximum(trials, 1))


@dataclass(frozen=True)
class Poisson(Counts):
    def term(self, row: Observations, predictor: Array, log_dispersion: Scalar) -> Array:
        return families.poisson_log_likelihood(row.y, predictor)

    def variance(self, mean: np.ndarray, trials: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        return mean

    def cdf(self, count: np.ndarray, mean: np.ndarray, trials: Any, dispersion: Any) -> np.ndarray:
        return gammaincc(count + 1, mean)

    def distribution(self, mean: np.ndarray, trials: np.ndarray, dispersion: np.ndarray) -> Any:
        return scipy.stats.poisson(mean)


@dataclass(frozen=True)
class NegativeBinomial(Counts):
    """The variance is mean + mean^2 / dispersion."""

    dispersion_name: ClassVar[str] = "dispersion"

    def term(self, row: Observations, predictor: Array, log_dispersion: Scalar) -> Array:
        return families.negative_binomial_log_likelihood(row.y, predictor, log_dispersion)

    def summary(self, rows: Observations, n: int, floor: float) -> Any:
        """Return the distinct counts and their weights, since log gamma is slow."""
        counts, indices = np.unique(rows.y, return_inverse=True)
        padding = (0, rounded_up(len(counts)) - len(counts))
        return np.pad(counts, padding), np.pad(np.bincount(indices, rows.weights), padding)

    def dispersion_noise(self, rng: np.random.Generator, chains: int, n: int) -> np.ndarray:
        """Return random-walk steps of every scale that the posterior may have, and thresholds."""
        scales = np.exp(rng.uniform(np.log(3 / n**0.5), np.log(3), (chains, _WALKS)))
        return np.stack([rng.normal(0, scales), -rng.exponential(size=scales.shape)], axis=2)

    def next_dispersion(
        self, noise: Array, rows: Observations, summary: Any, linear: Rows, log_dispersion: Scalar
    ) -> Scalar:
        def walk(state: tuple[Scalar, Scalar], noise: Array) -> tuple[Any, None]:
            proposal = state[0] + noise[0]
            density = self._log_density(rows, summary, linear, proposal)
            accepted = density - state[1] > noise[1]
            return (
                jnp.where(accepted, proposal, state[0]),
                jnp.where(accepted, density, state[1]),
            ), None

        # A first step of 0, from a density of 0, evaluates the current value.
        steps = jnp.concatenate([jnp.zeros((1, 2)), noise])
        return jax.lax.scan(walk, (log_dispersion, jnp.array(-jnp.inf, noise.dtype)), steps)[0][0]

    def best_dispersion(self, rows: Observations, summary: Any, linear: Rows) -> Scalar:
        grid = jnp.linspace(-6, 10, 65)
        return grid[
            jax.lax.map(lambda v: self._log_density(rows, summary, linear, v), grid).argmax()
        ]

    def variance(self, mean: np.ndarray, trials: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        return mean + mean**2 / dispersion

    def cdf(self, count: np.ndarray, mean: np.ndarray, trials: Any, dispersion: Any) -> np.ndarray:
        return betaincc(count + 1, dispersion, mean / (mean + dispersion))

    def distribution(self, mean: np.ndarray, trials: np.ndarray, dispersion: np.ndarray) -> Any:
        return scipy.stats.nbinom(dispersion, dispersion / (mean + dispersion))

    def _log_density(self, rows: Observations, summary: Any, linear: Rows, value: Scalar) -> Scalar:
        counts, weights = summary
        terms = families.negative_binomial_normaliser(counts, value)
        normaliser = jnp.dot(weights, terms, precision="highest")
        prior = gaussian_log_density(value, 0.0, LOG_DISPERSION_SD**2)
        return self.log_likelihood(rows, linear, value) + normaliser + prior


FAMILIES: dict[str, Family] = {
    "gaussian": Gaussian(),
    "bernoulli": Binomial(),
    "binomial": Binomial(),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
}
