"""Prove that a graph's outputs are polynomials in some of its parameters."""

import math
from collections.abc import Collection
from functools import lru_cache

import jax.numpy as jnp

from bmxjax._compiler.graph import Equation, Graph, Source

# Operations that only copy or rearrange elements.
SHAPE_OPERATIONS = {"copy", "broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "pad"}
SHAPE_OPERATIONS |= {"slice", "dynamic_slice", "gather", "split", "concatenate", "stack", "unstack"}
# Operations that are affine in all their inputs at once, and in any one input at a time.
AFFINE_OPERATIONS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n"}
AFFINE_OPERATIONS |= {"convert_element_type", *SHAPE_OPERATIONS}
BILINEAR_OPERATIONS = {"mul", "dot_general"}
_UPDATES = {"dynamic_update_slice", "scatter-add"}
# Of a polynomial, these are constant almost everywhere.
_EQUALITY_TESTS = {"eq", "ne", "is_finite"}


def compute_degree(
    graph: Graph, names: Collection[str] | None = None, almost_everywhere: bool = False
) -> list[float]:
    """Return a bound on each output's joint degree in the named parameters, or in them all."""
    return _compute_degree(graph, None if names is None else frozenset(names), almost_everywhere)


@lru_cache(maxsize=1024)
def _compute_degree(
    graph: Graph, names: frozenset[str] | None, almost_everywhere: bool
) -> list[float]:
    degrees = {
        variable: 1.0
        for variable, (source, path) in graph.inputs.items()
        if source == Source.PARAMETERS and (names is None or path[0].key in names)
    }
    for equation in graph.equations:
        inputs = [degrees.get(variable, 0.0) for variable in equation.inputs]
        if not any(inputs):
            continue
        if almost_everywhere and equation.name in _EQUALITY_TESTS and max(inputs) < math.inf:
            continue
        is_float = jnp.issubdtype(graph.types[equation.outputs[0]].dtype, jnp.inexact)
        degree = _propagate_degree(equation, inputs) if is_float else math.inf
        degrees |= dict.fromkeys(equation.outputs, degree)
    return [degrees.get(variable, 0.0) for variable in graph.outputs]


def _propagate_degree(equation: Equation, inputs: list[float]) -> float:
    """An index or a predicate is no float, so its degree is 0 or infinite."""
    match equation.name:
        case name if name in AFFINE_OPERATIONS or name in _UPDATES:
            return max(inputs)
        case name if name in BILINEAR_OPERATIONS:
            return sum(inputs)
        case "scatter" if equation.options["update_jaxpr"] is None:
            return max(inputs)
        case "div" if not inputs[1]:
            return inputs[0]
        case "triangular_solve" if not inputs[0]:
            return inputs[1]
        case "custom_jvp_call" if equation.options["call_jaxpr"].debug_info.func_name == "_weigh":
            return sum(inputs)  # The product in `weighted_mean`.
        case "square":
            return 2 * inputs[0]
        case "integer_pow" if equation.options["y"] > 0:
            return equation.options["y"] * inputs[0]
    return math.inf
