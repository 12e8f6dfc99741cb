"""A function of the parameters and one row of data, traced once and held as a pytree."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Bool, PyTree

from bmxjax._compiler.graph import Equation, Graph, Path, Runner, Source, VariableId
from bmxjax._compiler.polynomial_degree import (
    AFFINE_OPERATIONS,
    BILINEAR_OPERATIONS,
    compute_degree,
)
from bmxjax._compiler.precision import use_full_precision

COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
# Operations that are defined, continuous and differentiable by JAX, except at poles.
CONTINUOUS_OPERATIONS = AFFINE_OPERATIONS | BILINEAR_OPERATIONS
CONTINUOUS_OPERATIONS |= {"div", "integer_pow", "square", "stop_gradient"}
CONTINUOUS_OPERATIONS |= {"exp", "exp2", "expm1", "logistic", "erf", "erfc", "sin", "cos", "atan"}
CONTINUOUS_OPERATIONS |= {"sinh", "cosh", "tanh", "asinh", "abs", "min", "max"}
CONTINUOUS_OPERATIONS |= {"reduce_min", "reduce_max"}
_DIFFERENTIABLE = CONTINUOUS_OPERATIONS | {"log", "log1p", "sqrt", "rsqrt", "pow"}
# Operations through which a row can touch a large array without making a copy of it.
_LOOKUPS = {"dot_general", "dynamic_slice", "gather"}
# Operations whose derivative is zero wherever it exists.
_FLAT = {"floor", "ceil", "round", "sign"}
_EXPLICIT_MODES = (jax.lax.GatherScatterMode.CLIP, jax.lax.GatherScatterMode.FILL_OR_DROP)


class TracedFunction(eqx.Module):
    """A traced `function(params, row)`. The arrays that it closed over are its leaves."""

    graph: Graph = eqx.field(static=True)
    structure: PyTreeDef = eqx.field(static=True)
    constants: dict[VariableId, Array]

    @classmethod
    def trace(
        cls,
        function: Callable[..., PyTree],
        params: PyTree,
        row: PyTree,
        *arrays: PyTree,
        optimize: bool = True,
    ) -> TracedFunction:
        """Trace `function(params, row, *arrays)`; only the types of `params` and `row` matter."""
        # JAX caches traces by function, which would hide a change in what it closes over.
        make_jaxpr = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)
        given = dict(_labelled(Source.CONSTANTS, arrays))
        labels = [*dict(_labelled(Source.PARAMETERS, params)), *dict(_labelled(Source.ROW, row))]
        with use_full_precision():
            traced, result = make_jaxpr(params, row, *arrays)
            # This traces the custom derivative rules, which JAX then keeps.
            graph, captured = Graph.of(traced, [*labels, *given], optimize)
        given.update({(Source.CONSTANTS, (index,)): value for index, value in enumerate(captured)})
        constants = {
            variable: given[label] for variable, label in graph.inputs.items() if label in given
        }
        # The caller may overwrite a NumPy array while a result still holds this program.
        copies: Any = {
            variable: np.array(c) for variable, c in constants.items() if isinstance(c, np.ndarray)
        }
        return cls(graph, jax.tree.structure(result), constants | copies)

    def __call__(self, params: PyTree, row: PyTree, run: Runner = Equation.run) -> PyTree:
        outputs = self.graph.evaluate(self.graph.outputs, self.known(params, row), run)
        return jax.tree.unflatten(self.structure, map(jnp.asarray, outputs))

    def known(self, params: PyTree = None, row: PyTree = None) -> dict[VariableId, Array]:
        """Return the constants and the given inputs, in the dtypes that were traced."""
        values = (
            self.constants
            | self.bind_inputs(Source.PARAMETERS, params)
            | self.bind_inputs(Source.ROW, row)
        )
        return {variable: self.cast(variable, value) for variable, value in values.items()}

    def cast(self, variable: VariableId, value: Array) -> Array:
        dtype = self.graph.types[variable].dtype
        return value if getattr(value, "dtype", None) == dtype else jnp.asarray(value, dtype)

    def bind_inputs(self, source: Source, tree: PyTree) -> dict[VariableId, Any]:
        """Return the leaves of `tree` that the program reads, by variable."""
        leaves = dict(_labelled(source, tree))
        return {
            variable: leaves[label]
            for variable, label in self.graph.inputs.items()
            if label in leaves
        }

    def inputs(self, source: Source) -> dict[Path, Any]:
        """Return the type of each leaf that the program reads from `source`."""
        labels = self.graph.inputs.items()
        return {
            path: self.graph.types[variable] for variable, (kind, path) in labels if kind == source
        }

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first output."""
        return self.graph.types[self.graph.outputs[0]].shape

    def is_affine(self) -> bool:
        """Return whether the equations prove the output to be affine in the parameters."""
        return max(compute_degree(self.graph), default=0) <= 1

    def differentiable_inputs(self) -> set[Path]:
        """Return the parameters that reach the output other than through steps and comparisons."""
        reached = set(self.graph.outputs)
        for equation in reversed(self.graph.equations):
            outputs = (
                self.graph.types[variable] for variable in reached.intersection(equation.outputs)
            )
            if equation.name not in _FLAT and any(map(_is_float, outputs)):
                reached.update(equation.inputs)
        labels = (label for variable, label in self.graph.inputs.items() if variable in reached)
        return {path for source, path in labels if source == Source.PARAMETERS}

    def find_gradient_obstacle(self) -> str | None:
        """Return why JAX has no reverse derivative in the parameters, or None if it has one."""
        return _find_gradient_obstacle(self.graph)

    @property
    def lookups(self) -> list[Equation]:
        """The equations that index an array, but for those that say what lies outside it."""
        equations = (
            equation
            for equation in self.graph.equations
            if equation.name in ("dynamic_slice", "gather")
        )
        return [
            equation
            for equation in equations
            if equation.options.get("mode") not in _EXPLICIT_MODES
        ]

    def reads_out_of_bounds(self, params: PyTree, row: PyTree) -> Bool[Array, ""]:
        """Return whether an index falls outside its array, which JAX would clamp in silence."""
        outside = jnp.asarray(False)
        for equation in self.lookups:
            starts = self.graph.evaluate(equation.inputs[1:], self.known(params, row))
            lengths, sizes = (
                self.graph.types[equation.inputs[0]].shape,
                equation.options["slice_sizes"],
            )
            axes = range(len(lengths))
            if equation.name == "gather":
                starts, axes = (
                    list(jnp.moveaxis(starts[0], -1, 0)),
                    equation.options["dimension_numbers"].start_index_map,
                )
            for start, axis in zip(starts, axes):
                outside |= jnp.any((start < 0) | (start + sizes[axis] > lengths[axis]))
        return outside

    def call_masked(
        self, params: PyTree, row: PyTree, active: Bool[Array, ""], sources: Source
    ) -> PyTree:
        """Call the program so that, unless `active`, no derivative reaches `sources`.

        Masking the result is not enough: in reverse mode, a zero times a NaN derivative is NaN.
        The masks go where shared values first meet the row, so that work on the parameters alone
        is still done once, and a matrix product stays a matrix product.
        """
        graph = self.graph

        def is_exposed(variable: VariableId) -> bool:
            shared = not graph.reads(variable, Source.ROW)
            return (
                shared
                and bool(graph.sources[variable] & sources)
                and _is_float(graph.types[variable])
            )

        def run(equation: Equation, arguments: Sequence[Any]) -> Sequence[Any]:
            exposed = list(map(is_exposed, equation.inputs))
            if not (any(exposed) and graph.reads(equation.outputs[0], Source.ROW)):
                return equation.run(arguments)
            if equation.name not in _LOOKUPS:
                return equation.run(
                    [_gate(active, a) if e else a for a, e in zip(arguments, exposed)]
                )
            arguments = [
                jnp.where(active | jnp.isfinite(a), a, 0)
                if _is_float(graph.types[s]) and not e
                else a
                for a, e, s in zip(arguments, exposed, equation.inputs)
            ]
            return [_gate(active, output) for output in equation.run(arguments)]

        if Source.ROW in sources:
            row = gate(active, row)
        return gate(active, self(params, row, run))


def gate(active: Bool[Array, ""], tree: PyTree) -> PyTree:
    """Return `tree`, with derivatives of 0 unless `active`."""
    return jax.tree.map(lambda leaf: _gate(active, leaf) if _is_float(leaf) else leaf, tree)


@lru_cache(maxsize=256)
def _find_gradient_obstacle(graph: Graph) -> str | None:
    equations = (
        equation
        for equation in graph.equations
        if graph.reads(equation.outputs[0], Source.PARAMETERS)
    )
    if all(equation.name in _DIFFERENTIABLE for equation in equations):
        return None

    def compute_floats(
        params: dict[VariableId, Array], others: dict[VariableId, Array]
    ) -> list[Array]:
        outputs = map(jnp.asarray, graph.evaluate(graph.outputs, params | others))
        return [output for output in outputs if _is_float(output)]

    def compute_cotangents(inputs: dict[VariableId, Array]) -> PyTree:
        params = {
            variable: v
            for variable, v in inputs.items()
            if graph.reads(variable, Source.PARAMETERS)
        }
        others = {variable: value for variable, value in inputs.items() if variable not in params}
        outputs, pull_back = jax.vjp(lambda params: compute_floats(params, others), params)
        return pull_back(outputs)

    try:
        jax.make_jaxpr(compute_cotangents)(
            {variable: graph.types[variable] for variable in graph.inputs}
        )
    except (NotImplementedError, TypeError, ValueError) as error:
        return re.split(r"\.(?:\s|$)|\n", str(error))[0]
    return None


def _labelled(source: Source, tree: PyTree) -> list[tuple[tuple[Source, Path], Any]]:
    return [((source, path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _gate(active: Bool[Array, ""], value: Array) -> Array:
    return jnp.where(active, value, jax.lax.stop_gradient(value))
