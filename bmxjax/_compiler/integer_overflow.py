"""Integer arithmetic that does not wrap around, for a column that is also an index.

Each signed integer that is computed from the row has a floating-point shadow. Where the integer
has overflowed, conversions to a float and comparisons use the shadow instead.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from bmxjax._compiler.graph import Equation, Graph, Source, VariableId
from bmxjax._compiler.polynomial_degree import SHAPE_OPERATIONS
from bmxjax._compiler.traced_function import COMPARISONS, TracedFunction

_PRODUCTS = {"mul", "integer_pow", "square", "reduce_prod", "cumprod", "dot_general"}
_ARITHMETIC = _PRODUCTS | {"add", "sub", "neg", "abs", "min", "max", "reduce_sum", "cumsum"}
_ARITHMETIC |= {"sign", *SHAPE_OPERATIONS} - {"dynamic_slice", "gather"}
# A hash wraps around on purpose, and then goes through one of these.
_MODULAR = {
    "rem",
    "and",
    "or",
    "xor",
    "shift_left",
    "shift_right_logical",
    "shift_right_arithmetic",
}
_MODULAR |= {"convert_element_type", "bitcast_convert_type"}


def can_overflow(graph: Graph) -> bool:
    """Return whether the graph multiplies integers that come from the row."""
    return any(
        equation.name in _PRODUCTS
        and _is_signed(graph, equation.outputs[0])
        and graph.reads(equation.outputs[0], Source.ROW)
        for equation in graph.equations
    )


def prevent_overflow(program: TracedFunction, params: PyTree, row: PyTree) -> TracedFunction:
    """Return a program that is equal to `program` wherever its integers do not overflow."""
    if not can_overflow(program.graph):
        return program

    def evaluate(params: PyTree, row: PyTree) -> PyTree:
        return program(params, row, partial(_run_with_shadows, program.graph, {}))

    return TracedFunction.trace(evaluate, params, row)


def _run_with_shadows(
    graph: Graph, shadows: dict[VariableId, Array], equation: Equation, operands: Sequence[Any]
) -> Sequence[Any]:
    results, output = equation.run(operands), equation.outputs[0]
    is_shadowed = any(variable in shadows for variable in equation.inputs)
    is_product = equation.name in _PRODUCTS and _is_signed(graph, output)
    if not (is_shadowed or (is_product and graph.reads(output, Source.ROW))):
        return results

    floats, overflowed = list(operands), []
    for index, variable in enumerate(equation.inputs):
        if _is_signed(graph, variable):
            floats[index] = jnp.asarray(operands[index], float)
        if variable in shadows:
            # Wrapped arithmetic is exact whenever the true result is in range.
            limit = jnp.iinfo(graph.types[variable].dtype).max * (1 - 1e-6)
            overflowed.append(~(jnp.abs(shadows[variable]) < limit))
            floats[index] = jnp.where(overflowed[-1], shadows[variable], floats[index])
    if equation.name in ("convert_element_type", "select_n") and _is_signed(graph, output):
        is_select = equation.name == "select_n"
        shadows[output] = equation.run([operands[0], *floats[1:]])[0] if is_select else floats[0]
    elif equation.name in _ARITHMETIC:
        dtypes = dict.fromkeys(equation.options.keys() & {"out_dtype", "preferred_element_type"})
        shadows.update(
            zip(equation.outputs, equation._replace(options=equation.options | dtypes).run(floats))
        )
    elif equation.name in COMPARISONS:
        return [jnp.where(overflowed[0] | overflowed[-1], equation.run(floats)[0], results[0])]
    elif equation.name == "convert_element_type" and graph.types[output].dtype.kind == "f":
        return equation.run(floats)
    elif equation.name not in _MODULAR:
        # Any other result is unknown if an operand has overflowed.
        is_unknown, results = reduce(jnp.logical_or, map(jnp.any, overflowed)), list(results)
        for index, variable in enumerate(equation.outputs):
            if _is_signed(graph, variable):
                shadows[variable] = jnp.where(is_unknown, jnp.nan, results[index].astype(float))
            elif jnp.issubdtype(graph.types[variable].dtype, jnp.floating):
                results[index] = jnp.where(is_unknown, jnp.nan, results[index])
    return results


def _is_signed(graph: Graph, variable: VariableId) -> bool:
    return jnp.issubdtype(graph.types[variable].dtype, jnp.signedinteger)
