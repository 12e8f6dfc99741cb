"""What every way of combining models has in common."""

import abc
import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from bmxjax._runtime.chunking import row_count
from bmxjax._runtime.pytree import Pytree
from bmxjax.likelihoods import totals
from bmxjax.likelihoods.base import Kind, Likelihood, collect_columns
from bmxjax.likelihoods.black_box import HostFunction, with_outputs
from bmxjax.likelihoods.correlated import require_joint
from bmxjax.models import embedding
from bmxjax.models.assembly import Assembler, label_of
from bmxjax.models.data.dataset import Data, DataBatch, require_data
from bmxjax.models.data.inputs import Inputs, as_inputs, find_large_integers
from bmxjax.models.data.schema import PredictionSchema, Schema
from bmxjax.models.data.units import require_unit
from bmxjax.models.data.validation import Numbers, is_traced, listing
from bmxjax.models.imported.numpyro_model import read_model, require_same_observations
from bmxjax.models.input_validation import require_valid
from bmxjax.models.model import Function, HostCallable, Model, NumPyroModel, Priors, RowFunction
from bmxjax.models.prediction import Prediction, predict
from bmxjax.models.predictive_distribution import PredictiveDistribution
from bmxjax.models.priors.prior import Params, Prior
from bmxjax.models.tracing import Signature
from bmxjax.models.weighting.coordinates import Coordinates

_NO_SCHEMA = Schema()


class Combination(Pytree, abc.ABC):
    """Named models with shared parameters. A combination is a pytree and its methods are pure."""

    _static: ClassVar[tuple[str, ...]] = ("names",)
    has_candidates: ClassVar[bool] = False  # Whether each model is a submodel of its own.

    names: tuple[str, ...]
    models: tuple[Model, ...]
    shared: Prior
    noise_variance: Function

    def __init__(
        self, models: Mapping[str, Model], prior: Priors, noise_variance: RowFunction | ArrayLike
    ) -> None:
        if not isinstance(models, Mapping) or not all(isinstance(name, str) for name in models):
            raise TypeError(
                "models must be a dict from names to models, such as {'f1': Model(...)}."
            )
        if not models:
            raise ValueError("models is empty; give at least one Model.")
        self.names, self.models = tuple(models), tuple(models.values())
        self.shared = Prior.of(prior)
        self.noise_variance = Function.of_variance(noise_variance, "noise_variance")
        for name, model in models.items():
            if not isinstance(model, Model):
                raise TypeError(
                    f"models[{name!r}] is a {type(model).__name__}; declare it with Model(mean), "
                    "Model.from_columns or Model.from_distribution."
                )
            if isinstance(model, NumPyroModel) and not self.has_candidates:
                raise TypeError(
                    f"Model {name!r} comes from Model.from_numpyro, which is for an Average. For "
                    f"a {type(self).__name__}, declare it as Model(mean, variance)."
                )
        self._require_distinct_names()

    def _require_distinct_names(self) -> None:
        for name, model in zip(self.names, self.models):
            if shadowing := [bare for bare in model.prior.names if bare in self.shared.names]:
                raise ValueError(
                    f"Model {name!r} has its own parameter {shadowing[0]!r}, which shadows the "
                    "shared one. Rename it, or keep only one of the two priors."
                )
        counts = Counter(self._declared_prior.names)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ValueError(f"Two parameters have the full name {repeated[0]!r}; rename one.")

    @property
    def prior(self) -> Prior:
        """The prior of every parameter, by its full name."""
        for name, model in zip(self.names, self.models):
            if isinstance(model, NumPyroModel):
                model.require_read(name)
        return self._declared_prior

    @property
    def _declared_prior(self) -> Prior:
        model_priors = [
            model.prior.prefixed(f"{name}.") for name, model in zip(self.names, self.models)
        ]
        return Prior.joined([self.shared, *model_priors])

    def for_data(self, data: Data) -> Self:
        """Return the combination with the parameters that its NumPyro models have for these data.

        `fit` and the methods that take concrete data do this themselves.
        """
        require_data(data)
        models = [
            read_model(model, data, name) if isinstance(model, NumPyroModel) else model
            for name, model in zip(self.names, self.models)
        ]
        if all(new is old for new, old in zip(models, self.models)):
            return self
        require_same_observations(self.names, models, data)
        return self.replaced(models, self.shared)

    def _for_batch(
        self, batch: DataBatch, validate: Callable[[Self], None]
    ) -> tuple[list[Self | None], dict[int, str]]:
        """Return `for_data` of each data set, or None; and by index, why some were refused."""
        if not any(isinstance(model, NumPyroModel) for model in self.models):
            return [self] * len(batch), {}
        combinations, errors, first = list[Self | None](), {}, None
        for index, (label, data) in enumerate(zip(batch.labels, batch)):
            try:
                validate(combination := self.for_data(data))
                combinations.append(combination)
            except ValueError as error:
                combinations.append(None)
                errors[index] = str(error)
                continue
            if (shapes := combination.prior.shapes) != (first := first or (label, shapes))[1]:
                raise ValueError(
                    f"The NumPyro models have parameters of shapes {shapes} on data set {label!r}, "
                    f"but {first[1]} on data set {first[0]!r}. Fit each structure in its own batch."
                )
        if first is None:
            raise ValueError(
                f"No data set could be read. Data set {batch.labels[0]!r}: {errors[0]}"
            )
        return combinations, errors

    def replaced(self, models: Sequence[Model], shared: Prior) -> Self:
        combination = copy.copy(self)
        combination.models, combination.shared = tuple(models), shared
        combination._require_distinct_names()
        return combination

    def observe(
        self, data: Data, params: Mapping[str, ArrayLike] | None = None, *, name: str = "y"
    ) -> Params:
        """Inside a NumPyro model, add the log likelihood as the factor `name`.

        `params` are values that the NumPyro model sampled or computed. They need no prior here,
        and any that they have is ignored. The other parameters become sites with their own
        priors, by their full names. Returns every parameter.
        """
        declared, given = self.for_data(data), {} if params is None else params
        models, known = dict(zip(self.names, declared.models)), declared.prior.shapes
        extended = declared.replaced(
            *embedding.declare_parameters(models, self.shared, known, given)
        )
        accepted = extended.prior.accept(given, "params", complete=False)
        read = {
            k for likelihood in extended.likelihoods(data, float) for k in likelihood.parameters
        }
        for extra in sorted(given.keys() - known.keys() - read):
            raise ValueError(f"params has {extra!r}, which has no prior and which no model reads.")
        return embedding.add_sites(
            extended.prior, accepted, name, lambda p: extended.log_likelihood(p, data)
        )

    def log_prior(self, params: Mapping[str, ArrayLike]) -> Float[Array, ""]:
        """Return the log prior density, which is -inf outside the support."""
        accepted = self.prior.accept(params, "params")
        return _log_prior(self.prior, accepted, _working_dtype(accepted))

    def log_likelihood(self, params: Mapping[str, ArrayLike], data: Data) -> Float[Array, ""]:
        """Return the normalised log likelihood."""
        return self.for_data(data)._evaluate(self._combine, params, data)

    def log_density(self, params: Mapping[str, ArrayLike], data: Data) -> Float[Array, ""]:
        """Return the log prior plus the log likelihood, with no Jacobian."""
        combination = self.for_data(data)
        log_likelihood = combination.log_likelihood(params, data)
        return log_likelihood + combination.log_prior(params).astype(log_likelihood.dtype)

    def pointwise_log_likelihood(
        self, params: Mapping[str, ArrayLike], data: Data
    ) -> Float[Array, "*models n"]:
        """Return each observation's log likelihood: shape (n,), or (models, n) for an Average.

        Correlated observations are each conditioned on all the others.
        """
        values = self.for_data(data)._evaluate(_pointwise, params, data)
        return values if self.has_candidates else values[0]

    def sample_prior(self, key: PRNGKeyArray | int) -> Params:
        """Return one draw of every parameter."""
        return self.prior.sample(jax.random.key(key) if isinstance(key, int) else key)

    def predict(
        self, params: Mapping[str, ArrayLike], x: Any, *, kind: Kind = "latent", sigma: Any = None
    ) -> Prediction:
        """Predict at `x` for one value of the parameters. See `Posterior.predict` for the kinds.

        No data enter, so an Average weights its models by their prior probabilities.
        """
        self._require_units(Schema.of(x))
        schema, (x, _) = PredictionSchema.of([], x, "x", {"sigma": sigma}), as_inputs(x)
        accepted = self.prior.accept(params, "params")
        dtype = _working_dtype(accepted, x)
        accepted = {name: jnp.asarray(value, dtype) for name, value in accepted.items()}
        accepted, likelihoods = self._without_y(accepted, x, dtype)
        for likelihood in likelihoods:
            require_valid(likelihood, accepted, x)
        draws = {name: value[None] for name, value in accepted.items()}
        predictives = [PredictiveDistribution(likelihood, draws, 1) for likelihood in likelihoods]
        return predict(self.names, predictives, self.probabilities, x, kind, sigma, schema)

    def observation_shape(self, x: Inputs) -> tuple[int, ...]:
        """Return the shape that the models give. Black boxes run once, to show theirs."""
        params = self.sample_prior(0) if self._host_functions(None, x) else {}
        return self._without_y(params, x, jnp.result_type(float))[1][0].shape

    def _without_y(
        self, params: Params, x: Inputs, dtype: DTypeLike
    ) -> tuple[Params, list[Likelihood]]:
        """Return the parameters joined by the black boxes' results, and the likelihoods."""
        means = [
            host_function
            for host_function in self._host_functions(None, x)
            if not host_function.is_variance
        ]
        params = with_outputs(means, params, x, dtype)
        shape = params[means[0].label].shape[1:] if means else ()
        variances = [
            host_function
            for host_function in self._host_functions(shape, x)
            if host_function.is_variance
        ]
        params = with_outputs(variances, params, x, dtype)
        schema = Schema(large_integers=find_large_integers(x))
        return params, self._traced(Signature(self.prior.shapes, x, dtype, shape, schema), None)

    def __repr__(self) -> str:
        parameters = listing(self._declared_prior.names)
        return f"{type(self).__name__}(models: {listing(self.names)}; parameters: {parameters})"

    @property
    def probabilities(self) -> Float[Numbers, " submodels"]:
        """The prior probability of each of the `likelihoods`."""
        return np.ones(1)

    def likelihoods(self, data: Data, dtype: DTypeLike) -> list[Likelihood]:
        """Trace the models for these data; return one likelihood for each submodel."""
        signature = Signature(self.prior.shapes, data.x, dtype, data.y.shape[1:], data.schema)
        self._require_units(data.schema)
        likelihoods = self._traced(signature, data.y)
        for likelihood in likelihoods:
            require_joint(likelihood, data)
        return likelihoods

    def _require_units(self, schema: Schema) -> None:
        """Raise if tabulated models, or weights' inputs, have other units than the data."""
        if not schema.x_units:
            return
        units, unit, source = dict(schema.x_units), schema.y_unit, "y"
        for mean, variance in (model.get_column_names() for model in self.models):
            if mean in units:
                require_unit(units[mean], unit, f"x[{mean!r}]", source)
                unit, source = (units[mean], f"x[{mean!r}]") if unit is None else (unit, source)
            if variance in units:
                schema.require_variance_unit(units[variance], f"x[{variance!r}]")
        for node in jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Coordinates)):
            if isinstance(node, Coordinates):
                node.schema.require_compatible(schema, "x", "weights")

    def _traced(self, signature: Signature, y: Array | None) -> list[Likelihood]:
        likelihoods, shapes = self._trace(Assembler(signature, self.visible, self.noise_variance))
        first = self.names[0]
        shape, source = (
            (shapes[first], f"model {first!r} gives") if y is None else (y.shape[1:], "")
        )
        for name, found in shapes.items():
            if found != shape:
                source = (
                    source or f"y has shape {(row_count(signature.x), *shape)}, so each must have"
                )
                raise ValueError(
                    f"Model {name!r} gives shape {found} for one observation, but {source} shape "
                    f"{shape}. Models are written for ONE observation; flatten an (n, 1) array "
                    "with .ravel(), and put anything that varies by row into x."
                )
        host_functions = self._host_functions(signature.shape, signature.x, signature.schema)
        return [
            dataclasses.replace(
                likelihood,
                host_functions=tuple(
                    host_function
                    for host_function in host_functions
                    if host_function.model in likelihood.names
                ),
            )
            for likelihood in likelihoods
        ]

    def visible(self, name: str | None) -> dict[str, str]:
        """Return the full name of each parameter that a model's functions see, by its bare name."""
        bare_names = () if name is None else self.models[self.names.index(name)].prior.names
        return {bare: bare for bare in self.shared.names} | {
            bare: f"{name}.{bare}" for bare in bare_names
        }

    @abc.abstractmethod
    def _trace(self, assembler: Assembler) -> tuple[list[Likelihood], dict[str, tuple[int, ...]]]:
        """Return the likelihoods, and the shape that each model gives."""

    def _combine(
        self, likelihoods: list[Likelihood], params: Params, data: Data
    ) -> Float[Array, ""]:
        return totals.each(likelihoods, params, data)[0]

    def _host_functions(
        self, shape: tuple[int, ...] | None, x: Inputs, schema: Schema = _NO_SCHEMA
    ) -> list[HostFunction]:
        return [
            HostFunction(
                label_of(part, name),
                name,
                (*self.visible(name).items(),),
                part == "variance",
                shape,
                function.rest,
                tuple(x) if isinstance(x, dict) else (),
                schema,
            )
            for name, model in zip(self.names, self.models)
            for part, function in [("mean", model.mean), ("variance", model.variance)]
            if function is not None and isinstance(function.rest, HostCallable)
        ]

    def _require_normal(self, purpose: str, remedy: str) -> None:
        for name, model in zip(self.names, self.models):
            if model.variance is None:
                raise TypeError(
                    f"Model {name!r} comes from Model.from_distribution, but {purpose} needs a "
                    f"mean and a variance. Declare it as Model(mean, variance), or use {remedy}."
                )

    def _evaluate(
        self, function: Callable[..., Array], params: Mapping[str, ArrayLike], data: Data
    ) -> Array:
        accepted = self.prior.accept(params, "params")
        dtype = _working_dtype(accepted, data.x, data.y)
        accepted = {name: jnp.asarray(value, dtype) for name, value in accepted.items()}
        host_functions = self._host_functions(data.y.shape[1:], data.x, data.schema)
        accepted = with_outputs(host_functions, accepted, data.x, dtype)
        likelihoods = self.likelihoods(data, dtype)
        data = data.select_columns(collect_columns(likelihoods))
        result = function(likelihoods, accepted, data)
        if not is_traced(result) and np.isnan(np.asarray(result)).any():
            for likelihood in likelihoods:
                require_valid(
                    likelihood, accepted, data.x, ("negative weight", "sum", "correlation")
                )
        return result


def require_combination(caller: str, combination: Any) -> None:
    if not isinstance(combination, Combination):
        raise TypeError(
            f"{caller} takes an Average, a Fusion or a Mixture; got {type(combination).__name__}. "
            "For a single model, use Average({'name': model}, prior)."
        )


def _working_dtype(*trees: PyTree) -> jnp.dtype:
    # One leaf of each type stands for the many columns of a wide table.
    leaves = {
        (type(x), getattr(x, "dtype", None), getattr(x, "weak_type", None)): x
        for x in jax.tree.leaves(trees)
    }
    floats = [x for x in leaves.values() if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    return jnp.result_type(float, *floats)


_log_prior = jax.jit(Prior.log_density, static_argnums=2)


@jax.jit
def _pointwise(
    likelihoods: list[Likelihood], params: Params, data: Data
) -> Float[Array, "submodels n"]:
    return jnp.stack([totals.pointwise(likelihood, params, data) for likelihood in likelihoods])
