"""Run the functions that JAX cannot trace, for a batch of parameter values at a time."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from bmxjax._runtime.chunking import row_count
from bmxjax.likelihoods.host_inputs import HostInputs
from bmxjax.likelihoods.lookup_errors import no_column, no_prior
from bmxjax.models.data.inputs import Inputs
from bmxjax.models.data.schema import Schema
from bmxjax.models.data.tables import read_array
from bmxjax.models.data.units import get_unit
from bmxjax.models.data.validation import Explaining, is_traced, shown
from bmxjax.models.priors.prior import Params

# How far a result may move before its function counts as changed: relative to the largest result,
# as a solver's tolerance allows, and relative to the difference between two calls, if it is random.
_RELATIVE_TOLERANCE, _NOISE_FACTOR = 1e-7, 20


def _absent(x: Any, p: Params) -> Any:
    raise AssertionError(
        "A host function that has been through a JAX transformation cannot be run."
    )


class Reference(NamedTuple):
    """The results of a function at a few draws, by which a later change in it is detected."""

    draws: Params
    x: Inputs
    results: Float[np.ndarray, "count n *shape"]
    tolerance: float


class HostFunction(NamedTuple):
    """The mean or the variance of a model from `Model.from_numpy`.

    Its results, one for each row, join the parameters under its label. `visible` pairs the bare
    and the full name of each parameter that it sees.
    """

    label: str
    model: str
    visible: tuple[tuple[str, str], ...]
    is_variance: bool
    shape: tuple[int, ...] | None  # Of one observation; None until that is known.
    # Compiled code does not see the remaining fields.
    function: Callable[[Any, Params], Any] = _absent
    columns: tuple[Hashable, ...] = ()  # The order of the data's table.
    schema: Schema = Schema()
    reference: Reference | None = None

    def run(self, draws: Params, x: Inputs, count: int) -> Float[np.ndarray, "count n *shape"]:
        """Call the function for each of `count` draws, which lie along a first axis."""
        self.require_unchanged()
        inputs = HostInputs(x, self.columns, lambda name: no_column(self.label, name, x))
        draws = {bare: np.asarray(draws[full], float) for bare, full in self.visible}
        missing = partial(no_prior, self.label, visible=dict(self.visible))
        results: list[np.ndarray] = []
        while len(results) < count:
            p = {bare: values[len(results)].copy() for bare, values in draws.items()}
            try:
                result = self.function(inputs.copy(), Explaining(p, missing))
            except Exception as error:
                if inputs.keep_more_integers():
                    continue
                error.add_note(f"{self.label} was called with all of x, for {shown(p) or 'no p'}.")
                raise
            results.append(self._checked(result, inputs.row_count))
        return (
            np.stack(results) if results else np.zeros((0, inputs.row_count, *(self.shape or ())))
        )

    def with_reference(self, draws: Params, x: Inputs, count: int) -> HostFunction:
        """Return a copy that raises, instead of running, once its results at `draws` change."""
        host_function = self._replace(reference=None)
        first, second = (host_function.run(draws, x, count) for _ in range(2))
        is_finite = np.isfinite(first) & np.isfinite(second)
        noise = np.abs(first[is_finite] - second[is_finite]).max(initial=0)
        tolerance = _NOISE_FACTOR * noise + _RELATIVE_TOLERANCE * np.abs(first[is_finite]).max(
            initial=0
        )
        return self._replace(reference=Reference(draws, x, first, float(tolerance)))

    def require_unchanged(self) -> None:
        if self.reference is None:
            return
        draws, x, expected, tolerance = self.reference
        actual = self._replace(reference=None).run(draws, x, len(expected))
        for index in np.argwhere(~np.isclose(actual, expected, 0, tolerance, equal_nan=True))[:1]:
            params = shown({bare: draws[full][index[0]] for bare, full in self.visible})
            raise ValueError(
                f"{self.label} has changed since the fit: at row {index[1]}, for "
                f"{params or 'no p'}, it gave {expected[*index]:.8g} and now gives "
                f"{actual[*index]:.8g}. Restore the variables or files that it reads, or fit again."
            )

    def _checked(self, result: Any, n: int) -> np.ndarray:
        if result is None:
            raise TypeError(f"{self.label} returned None; it must return a number for each row.")
        # A quick model takes less time than the general conversion.
        if type(result) is not np.ndarray or result.dtype != float:
            if self.is_variance:
                self.schema.require_variance_unit(get_unit(result), self.label)
            else:
                self.schema.require_like_y(result, self.label, "y")
            result = read_array(result, self.label)
        values = np.array(result, float)
        expected = (n, *(values.shape[1:] if self.shape is None else self.shape))
        if values.shape == expected:
            return values
        if self.is_variance and values.shape in ((), (n,)):
            return np.broadcast_to(values.T, expected[::-1]).T
        raise ValueError(
            f"{self.label} has shape {values.shape}; it must be {expected}. A model from "
            "Model.from_numpy gets all the rows of x at once."
        )


# Compiled code sees no callable. Otherwise each new function would compile anew,
# and JAX's caches would keep it alive, with all that it holds.
jax.tree_util.register_pytree_node(
    HostFunction,
    lambda host_function: ((), host_function[: HostFunction._fields.index("function")]),
    lambda fields, _: HostFunction(*fields),
)


def outputs(host_functions: Sequence[HostFunction], draws: Params, x: Inputs, count: int) -> Params:
    """Return each host function's results by its label, with the draws along a first axis."""
    return {
        host_function.label: host_function.run(draws, x, count) for host_function in host_functions
    }


def with_outputs(
    host_functions: Sequence[HostFunction], params: Params, x: Inputs, dtype: DTypeLike
) -> Params:
    """Return one value of the parameters with the host functions' results, traced or not."""
    if not host_functions:
        return params
    if not any(map(is_traced, jax.tree.leaves((params, x)))):
        results = outputs(
            host_functions, {name: np.asarray(v)[None] for name, v in params.items()}, x, 1
        )
        return params | {label: jnp.asarray(values[0], dtype) for label, values in results.items()}
    return params | {
        host_function.label: _called_back(host_function, params, x, dtype)
        for host_function in host_functions
    }


def _called_back(
    host_function: HostFunction, params: Params, x: Inputs, dtype: DTypeLike
) -> jax.Array:
    seen = {full: params[full] for _, full in host_function.visible}
    result = jax.ShapeDtypeStruct((row_count(x), *(host_function.shape or ())), dtype)
    known = host_function._replace(shape=result.shape[1:])

    def on_host(marker: np.ndarray, *arguments: Any) -> np.ndarray:
        """One call serves a whole `vmap`, whose axes are the marker's."""
        results = np.empty((*marker.shape, *result.shape), dtype)
        arguments = jax.tree.map(np.asarray, arguments)
        for index in np.ndindex(marker.shape):
            p, inputs = jax.tree.map(lambda leaf, index=index: leaf[index], arguments)
            results[index] = known.run({name: v[None] for name, v in p.items()}, inputs, 1)[0]
        return results

    @jax.custom_jvp
    def call(*arguments: Any) -> jax.Array:
        return jax.pure_callback(on_host, result, 0, *arguments, vmap_method="broadcast_all")

    @call.defjvp
    def refuse_derivative(primals: Any, tangents: Any) -> Any:
        raise TypeError(
            f"{host_function.label} comes from Model.from_numpy, and has no derivative."
        )

    return call(seen, x)
