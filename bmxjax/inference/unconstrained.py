"""The posterior density as a function of one real vector, for other samplers and optimisers."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bmxjax._runtime.pytree import Pytree
from bmxjax.inference.engine.problem import build_log_likelihood
from bmxjax.kernels.average import average_log_density
from bmxjax.likelihoods import totals
from bmxjax.likelihoods.base import Likelihood, collect_columns
from bmxjax.models.combination import Combination, require_combination
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.validation import as_numbers, unknown_name
from bmxjax.models.priors.prior import Params, Prior

Total = Callable[[Params], Array]


class Unconstrained(Pytree):
    """The log of prior times likelihood times Jacobian, on vectors of length `size`.

    It is a pytree and its methods are pure. Its integral is the evidence.
    """

    def __init__(
        self, prior: Prior, likelihoods: Sequence[Total], probabilities: Float[ArrayLike, " models"]
    ) -> None:
        self._prior, self._likelihoods = prior, tuple(likelihoods)
        self._probabilities = jnp.asarray(probabilities)

    @property
    def size(self) -> int:
        """The length of a position. A simplex has one element fewer here than in `params`."""
        return self._prior.size

    def log_density(self, position: Float[ArrayLike, " size"]) -> Float[Array, ""]:
        """Return the log density with the Jacobian; it is -inf wherever a model is undefined."""
        if (position := self._accept(position)).ndim > 1:
            raise ValueError(f"position has shape {position.shape}; use jax.vmap for a batch.")
        return self.objective(position, jacobian=True)

    def constrain(self, position: Float[ArrayLike, "*batch size"]) -> Params:
        """Return the parameters at a position, or at each of a batch such as (chain, draw)."""
        position = self._accept(position)
        if position.ndim > 1:
            return jax.vmap(self.constrain)(position)
        return self._prior.constrain(position)[0]

    def unconstrain(self, params: Mapping[str, ArrayLike]) -> Float[Array, " size"]:
        """Return the position of the parameters. Those of an Average's other models are ignored."""
        if isinstance(params, Mapping):
            params = {name: params[name] for name in self._prior.names if name in params}
        accepted = self._prior.accept(params, "params")
        accepted = {name: jnp.asarray(value, float) for name, value in accepted.items()}
        return self._prior.unconstrain(accepted) if accepted else jnp.zeros(0)

    def objective(
        self,
        position: Float[Array, " size"],
        jacobian: Bool[Array, ""] | bool,
        model: Int[Array, ""] | None = None,
        weight: float = 1.0,
    ) -> Float[Array, ""]:
        """Return the log density, perhaps of one `model`, with each row counted `weight` times."""
        params, log_prior = self._prior.constrain(position)
        if jacobian is not True:
            log_prior = jnp.where(jacobian, log_prior, self._prior.log_density(params, float))
        if model is None or len(self._likelihoods) == 1:
            values = [weight * total(params) for total in self._likelihoods]
            value = average_log_density(values, self._probabilities) if values[1:] else values[0]
        else:
            branches = [lambda p, total=total: total(p) for total in self._likelihoods]
            value = weight * jax.lax.switch(model, branches, params)
        value += log_prior
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def __repr__(self) -> str:
        return f"Unconstrained(size={self.size}, parameters={list(self._prior.names)})"

    def _accept(self, position: ArrayLike) -> Array:
        if isinstance(position, Mapping):
            raise TypeError("position must be a vector; convert parameters with unconstrain.")
        array = jnp.asarray(as_numbers(position, "position"), float)
        if array.shape[-1:] != (self.size,):
            raise ValueError(f"position has shape {array.shape}; it must be ({self.size},).")
        return array


def unconstrained(
    combination: Combination, data: Data, *, model: str | None = None
) -> Unconstrained:
    """Return the posterior's log density on unconstrained vectors, with the maps to and from them.

    Work that does not involve the parameters is done once, here.

    Args:
        combination: The models and their priors.
        data: The observations.
        model: One model of an Average, with the parameters that it sees. Sample an Average model
            by model: a chain rarely crosses between them.
    """
    combination, likelihoods, data = traced(combination, data, "unconstrained")
    prior, probabilities = combination.prior, combination.probabilities
    if model is not None:
        if not combination.has_candidates:
            raise TypeError(f"model= belongs to an Average, not a {type(combination).__name__}.")
        if model not in combination.names:
            raise ValueError(unknown_name(model, "model", combination.names))
        likelihoods, probabilities = [likelihoods[combination.names.index(model)]], jnp.ones(1)
        prior = prior.subset(combination.visible(model).values())
    return hoisted(prior, likelihoods, probabilities, data)


def traced(
    combination: Combination, data: Data, caller: str
) -> tuple[Combination, list[Likelihood], Data]:
    """Return the combination for these data, its JAX likelihoods, and the data that they read."""
    require_combination(caller, combination)
    combination = combination.for_data(data)
    likelihoods = combination.likelihoods(data, jnp.result_type(float))
    if host_functions := [
        host_function for likelihood in likelihoods for host_function in likelihood.host_functions
    ]:
        raise ValueError(
            f"Model {host_functions[0].model!r} comes from Model.from_numpy, but {caller} needs "
            "models in jax.numpy. Use fit, which needs no gradient."
        )
    return combination, likelihoods, data.select_columns(collect_columns(likelihoods))


def hoisted(
    prior: Prior,
    likelihoods: Sequence[Likelihood],
    probabilities: Float[ArrayLike, " models"],
    data: Data,
    use_fast_math: bool = False,
) -> Unconstrained:
    """Return the form that is fastest when only the position varies."""
    sums = [
        build_log_likelihood(prior, likelihood, data, use_fast_math, True)
        for likelihood in likelihoods
    ]
    return Unconstrained(prior, sums, probabilities)


def plain(
    prior: Prior,
    likelihoods: Sequence[Likelihood],
    probabilities: Float[ArrayLike, " models"],
    data: Data,
) -> Unconstrained:
    """Return the form that stores nothing, and has correct derivatives in everything."""
    params = {name: jnp.zeros(shape) for name, shape in prior.shapes.items()}
    sums = [totals.total(likelihood, params, data) for likelihood in likelihoods]
    return Unconstrained(prior, sums, probabilities)
