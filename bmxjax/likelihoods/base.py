"""The likelihood of one observation under one submodel.

A submodel is a fusion, a mixture, or one model of an average.
"""

import abc
import dataclasses
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from bmxjax._compiler.graph import Source
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.summation import Sum
from bmxjax.likelihoods.black_box import HostFunction
from bmxjax.models.data.dataset import Data, Row
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.data.validation import listing
from bmxjax.models.priors.prior import Params, list_aliases

Kind = Literal["mean", "latent", "observed"]
ANONYMOUS = "\0"
Active = Bool[Array, ""] | bool


class Moments(NamedTuple):
    """A prediction at one input for one value of the parameters.

    The squares of a fusion's `residuals` sum to its models' reduced chi-squared.
    """

    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]
    weights: dict[str, Array]
    residuals: Float[Array, " models *shape"] | None = None


class Likelihood(eqx.Module):
    """Users' functions, traced for the shapes at hand.

    `gradient_masks` are the inputs whose derivatives stay finite where a model with no weight is
    NaN. Masks take time, so `fit` drops those that it does not need. `scales` name the parameters
    that set the size or smoothness of many others.
    """

    host_functions: tuple[HostFunction, ...] = eqx.field(default=(), kw_only=True)
    scales: tuple[str, ...] = eqx.field(static=True, default=(), kw_only=True)
    gradient_masks: Source = eqx.field(static=True, default=~Source.NONE, kw_only=True)

    @property
    @abc.abstractmethod
    def names(self) -> list[str]:
        """The names of its models."""

    @property
    @abc.abstractmethod
    def programs(self) -> list[TracedFunction]:
        """The functions of one observation."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one observation."""

    @abc.abstractmethod
    def log_density(self, params: Params, row: Row, active: Active = True) -> Float[Array, ""]:
        """Return the log density of one row. Unless `active`, its derivatives are masked."""

    @abc.abstractmethod
    def moments(self, params: Params, x: Inputs, sigma: Array | None, kind: Kind) -> Moments: ...

    def pieces(self, params: Params, x: Inputs, kind: Kind) -> list[Any]:
        """Return the share of each of `parts(kind)` in the prediction."""
        return [1.0]

    def parts(self, kind: Kind) -> list[Likelihood]:
        """Return the likelihoods, each normal or one distribution, that make up a prediction."""
        return [self]

    @property
    def kernels(self) -> list[TracedFunction]:
        """The functions of two observations."""
        return []

    @property
    def is_linear(self) -> bool:
        """Whether it is normal, with an affine mean and a fixed covariance."""
        return False

    @property
    def parameters(self) -> set[str]:
        """The full names of the parameters that it reads."""
        programs = *self.programs, *self.kernels
        read = {path[0].key for program in programs for path in program.inputs(Source.PARAMETERS)}
        seen = {full for host_function in self.host_functions for _, full in host_function.visible}
        return read - {host_function.label for host_function in self.host_functions} | seen

    @property
    def columns(self) -> set[Hashable]:
        """The names of the columns of a table x that its JAX functions read."""
        paths = [path for program in self.programs for path in program.inputs(Source.ROW)]
        paths += [path[1:] for kernel in self.kernels for path in kernel.inputs(Source.ROW)]
        return {path[0].key for path in paths if path}

    @property
    def without_gradient(self) -> str | None:
        """Why the gradient cannot guide a sampler, if it cannot."""
        programs = *self.programs, *self.kernels
        if self.host_functions:
            return f"Model {self.host_functions[0].model!r} comes from Model.from_numpy"
        for program in programs:
            if obstacle := program.find_gradient_obstacle():
                return f"JAX cannot differentiate {listing(self.names)} ({obstacle})"
        flat = sorted(self.parameters - self.smooth_parameters)
        return f"The parameter {flat[0]!r} enters only through steps" if flat else None

    @property
    def is_opaque(self) -> bool:
        """Whether a function has effects, and so is summed by plain JAX."""
        return any(program.graph.is_opaque for program in self.programs)

    @property
    def smooth_parameters(self) -> set[str]:
        """Those that enter other than through steps and comparisons."""
        programs = *self.programs, *self.kernels
        return {path[0].key for program in programs for path in program.differentiable_inputs()}

    @property
    def row_width(self) -> int:
        """The size of the largest array that one observation needs."""
        return max(program.graph.row_width for program in self.programs)

    def anonymous(self, parameters: Iterable[str] = ()) -> Self:
        """Return it with aliases for `parameters`, so that like ones share compiled code."""
        aliases = list_aliases(parameters)

        def rename(node: Any) -> Any:
            if not isinstance(node, TracedFunction):
                return node
            return dataclasses.replace(node, graph=node.graph.rename_parameters(aliases))

        likelihood = self._hide_model_name()
        if not aliases:
            return likelihood
        return jax.tree.map(
            rename, likelihood, is_leaf=lambda n: isinstance(n, TracedFunction | HostFunction)
        )

    def _hide_model_name(self) -> Self:
        """Return it with a lone model named `ANONYMOUS`."""
        return self

    def split_models(self) -> list[Likelihood]:
        """Return the likelihood of each of its models alone."""
        return [self]

    def _assign_host_functions(self, likelihoods: Iterable[Likelihood]) -> list[Likelihood]:
        return [
            dataclasses.replace(
                likelihood,
                host_functions=tuple(b for b in self.host_functions if b.model in likelihood.names),
            )
            for likelihood in likelihoods
        ]

    def with_gradient_masks(self, gradient_masks: Source) -> Self:
        return dataclasses.replace(self, gradient_masks=gradient_masks)

    def rows(self, data: Data) -> Row:
        return (
            data.rows._replace(number=jnp.arange(len(data))) if self.host_functions else data.rows
        )

    def local(self, params: Params, number: Array | int | None) -> Params:
        """Return the parameters with the black boxes' results cut down to one row."""
        return params | {
            host_function.label: jnp.asarray(params[host_function.label])[number]
            for host_function in self.host_functions
        }

    def term(self, data: Data, params: Params, row: Row) -> Float[Array, ""]:
        """Return the log density of one of `rows(data)`."""
        return self.log_density(self.local(params, row.number), data.complete(row))

    def total(self, params: Params, data: Data) -> Sum:
        """Return the sum over observations, as a function of parameters shaped like `params`."""
        term = partial(self.term, data)
        return Sum.of(term, params, self.rows(data), data.row_layout, self.programs)

    def call(self, program: TracedFunction, params: Params, x: PyTree, active: Active) -> PyTree:
        """Call one of its programs, with its derivatives masked unless `active`."""
        if not self.gradient_masks or active is True:
            return program(params, x)
        return program.call_masked(params, x, jnp.any(active), self.gradient_masks)


def collect_columns(likelihoods: Iterable[Likelihood]) -> set[Hashable]:
    return set().union(*(likelihood.columns for likelihood in likelihoods))
