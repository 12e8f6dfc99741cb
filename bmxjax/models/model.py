"""One model of the data."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree
from numpyro.distributions import Distribution

from bmxjax._runtime.pytree import Pytree
from bmxjax.models.data.dataset import Data
from bmxjax.models.data.validation import as_numbers, is_traced, listing, not_finite, refuse
from bmxjax.models.priors.packed import pack_all, unpack_all
from bmxjax.models.priors.prior import Params, Prior

RowFunction = Callable[[Any, Params], Any]
Kernel = Callable[[Any, Any, Params], Any]
Priors = Mapping[str, Distribution] | None


class Function(eqx.Module):
    """A user's `function(x, p)`, with any arrays inside it as leaves and the rest static."""

    arrays: PyTree
    rest: PyTree = eqx.field(static=True)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Function:
        return cls(*eqx.partition(pack_all(function), eqx.is_array))

    def restore(self, arrays: PyTree) -> Callable[..., Any]:
        """Return the function with `arrays` in place of its own."""
        return unpack_all(eqx.combine(arrays, self.rest))

    @classmethod
    def of_mean(cls, mean: RowFunction | ArrayLike, label: str) -> Function:
        if not callable(mean):
            mean = _Constant.of(mean, label)
            refuse(not_finite, mean.value, label, "it must be finite")
        return cls.of(mean)

    @classmethod
    def of_variance(cls, variance: RowFunction | ArrayLike, label: str) -> Function:
        if not callable(variance):
            variance = _Constant.of(variance, label)
            refuse(np.isnan, variance.value, label, "it must be a number from 0 to infinity")
            refuse(lambda v: v < 0, variance.value, label, "a variance cannot be negative")
        return cls.of(variance)

    @property
    def constant(self) -> Any:
        """Its value if it was given as one, or else None."""
        return self.arrays.value if isinstance(self.arrays, _Constant) else None

    @property
    def is_zero(self) -> bool:
        """Whether it is known to be the constant 0."""
        value = self.constant
        return value is not None and not is_traced(value) and not np.any(value)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class HostCallable:
    """Marks a function that takes all of x, in NumPy."""

    function: RowFunction

    def __call__(self, x: Any, p: Params) -> Any:
        return self.function(x, p)


class Model(Pytree):
    """A prediction `mean(x, p)`, and the `variance(x, p)` of its own discrepancy from the truth.

    Both functions describe ONE observation, and use `jax.numpy`. `p` is a dict of the shared
    parameters and the model's own, by their bare names.

    Args:
        mean: A function that returns the shape of one observation.
        variance: A function or a number. Exactly 0 and exactly infinity are allowed.
        prior: The model's own parameters, as a dict of NumPyro distributions. Outside the model's
            functions they are named "model.parameter".
        covariance: A function `(x1, x2, p)` of TWO observations' inputs, for a part of the
            discrepancy that is correlated along x. It adds to `variance`, which is independent.
    """

    mean: Function
    variance: Function | None  # None if `mean` returns a whole distribution.
    prior: Prior
    covariance: Function | None

    def __init__(
        self,
        mean: RowFunction,
        variance: RowFunction | ArrayLike = 0.0,
        prior: Priors = None,
        *,
        covariance: Kernel | None = None,
    ) -> None:
        self.mean = Function.of(_callable(mean, "mean", "(x, p)"))
        self.variance = Function.of_variance(variance, "variance")
        self.prior = Prior.of(prior)
        self.covariance = None
        if covariance is not None:
            if not callable(covariance):
                raise TypeError(
                    f"covariance must be a function of (x1, x2, p); got {type(covariance).__name__}"
                    ". For correlated measurements, use Data(covariance=)."
                )
            self.covariance = Function.of(covariance)

    @classmethod
    def from_columns(
        cls,
        mean: Hashable,
        variance: str | RowFunction | ArrayLike = 0.0,
        prior: Priors = None,
        *,
        covariance: Kernel | None = None,
    ) -> Model:
        """Return a model tabulated in the column `mean` of x; `variance` may be a column too."""
        if not isinstance(mean, str | int | tuple):
            raise TypeError(f"mean must name a column of x; got {type(mean).__name__}.")
        variance = _Column(variance) if isinstance(variance, str) else variance
        return cls(_Column(mean), variance, prior, covariance=covariance)

    @classmethod
    def linear(
        cls,
        features: Callable[[Any], ArrayLike],
        coefficients: str = "beta",
        variance: RowFunction | ArrayLike = 0.0,
        prior: Priors = None,
        *,
        covariance: Kernel | None = None,
    ) -> Model:
        """Return the model whose mean is `features(x) @ p[coefficients]`."""
        mean = _Linear(_callable(features, "features", "(x)"), coefficients)
        return cls(mean, variance, prior, covariance=covariance)

    @classmethod
    def from_numpy(
        cls,
        mean: RowFunction,
        variance: RowFunction | ArrayLike = 0.0,
        prior: Priors = None,
        *,
        covariance: Kernel | None = None,
    ) -> Model:
        """Return a model that JAX cannot trace, such as a physics code. It has no gradients.

        `mean(x, p)` and `variance(x, p)` get ALL the rows of x and one value of the parameters, as
        NumPy arrays, and return one result for each row. `covariance` uses `jax.numpy`.
        """
        variance = HostCallable(variance) if callable(variance) else variance
        mean = HostCallable(_callable(mean, "mean", "(x, p)"))
        return cls(mean, variance, prior, covariance=covariance)

    @classmethod
    def from_distribution(
        cls, distribution: Callable[[Any, Params], Distribution], prior: Priors = None
    ) -> Model:
        """Return a model whose `distribution(x, p)` is the whole likelihood of one observation.

        It can enter an `Average` or a `Mixture` of densities. The data's `sigma` and a
        `noise_variance` do not apply to it.
        """
        model = cls(_callable(distribution, "distribution", "(x, p)"), prior=prior)
        model.variance = None
        return model

    @classmethod
    def from_numpyro(cls, model: Callable[[Any, Any], Any]) -> Model:
        """Return an existing NumPyro `model(x, y)`, for an `Average`.

        It gets ALL the rows of the data, and observes y with `obs=y` or in a factor. Its latent
        sites are its own parameters, and must be continuous, with proper priors. The data's
        `sigma` and a `noise_variance` do not apply to it.
        """
        return NumPyroModel(_callable(model, "model", "(x, y)"))

    def get_column_names(self) -> tuple[Hashable, Hashable]:
        """Return the columns that tabulate the mean and the variance, or () for a function."""
        mean, variance = (
            getattr(function, "rest", None) for function in (self.mean, self.variance)
        )
        return (
            mean.name if isinstance(mean, _Column) else (),
            variance.name if isinstance(variance, _Column) else (),
        )

    def __repr__(self) -> str:
        return f"Model(own parameters: {listing(self.prior.names)})"


class NumPyroModel(Model):
    """`mean` holds the user's function. `data`, `layout` and `prior` come from `read_model`."""

    data: Data | None
    layout: Any

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__(model)
        self.variance = self.data = self.layout = None

    def require_read(self, name: str) -> None:
        if self.layout is None:
            raise TypeError(
                f"Model {name!r} comes from Model.from_numpyro, so its parameters depend on the "
                "data. Call average = average.for_data(data) first, outside jit."
            )

    def __repr__(self) -> str:
        return "Model(from NumPyro)" if self.layout is None else super().__repr__()

    @property
    def function(self) -> Callable[..., Any]:
        return self.mean.restore(self.mean.arrays)


def _callable(function: Any, label: str, arguments: str) -> Any:
    if not callable(function) or isinstance(function, Distribution):
        raise TypeError(
            f"{label} must be a function of {arguments}; got {type(function).__name__}. "
            "For predictions that are tabulated in x, use Model.from_columns."
        )
    return function


class _Constant(eqx.Module):
    value: Any

    @classmethod
    def of(cls, value: Any, label: str) -> _Constant:
        if value is None or isinstance(value, str | Mapping):
            raise TypeError(
                f"{label} must be a number or a function of (x, p); got {value!r}. "
                "Model.from_columns takes the name of a column, and prior= takes parameters."
            )
        value = as_numbers(value, label)
        return cls(value if is_traced(value) else np.array(value, dtype=float))

    def __call__(self, x: Any, p: Params) -> Array:
        return self.value


class _Column(eqx.Module):
    name: Hashable = eqx.field(static=True)

    def __call__(self, x: Any, p: Params) -> Array:
        if not isinstance(x, dict) and not isinstance(self.name, int):
            raise TypeError(
                f"Model.from_columns reads the column {self.name!r}, but x is an array. "
                "Pass x as a dict or a data frame."
            )
        return x[self.name]


class _Linear(eqx.Module):
    features: Callable[[Any], ArrayLike]
    coefficients: str = eqx.field(static=True)

    def __call__(self, x: Any, p: Params) -> Array:
        features, coefficients = jnp.asarray(self.features(x)), p[self.coefficients]
        if features.shape[-1:] != coefficients.shape[:1]:
            raise ValueError(
                f"features(x) has shape {features.shape}, but the prior of {self.coefficients!r} "
                f"has shape {coefficients.shape}. Give one coefficient for each feature, as in "
                f"dist.Normal(0, 1).expand({list(features.shape[-1:])})."
            )
        return jnp.dot(features.astype(coefficients.dtype), coefficients, precision="highest")
