"""Cheaper forms of the operations that dominate a loop over observations on a CPU.

Each agrees with the original to a few units in the last place of its inputs. That is enough to
change the result of a later `floor` or comparison, or to leave the domain of `sqrt`, so a kind of
operation is rewritten only if all its results pass through continuous functions alone.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from bmxjax._compiler.graph import Equation, Graph, Source, VariableId
from bmxjax._compiler.traced_function import COMPARISONS, CONTINUOUS_OPERATIONS, TracedFunction

_REWRITTEN = {"div", "pow", "sin", "cos"}
_DISCONTINUOUS = {"floor", "ceil", "round", "sign", "rem"}


def rewrite(
    program: TracedFunction,
    params: PyTree,
    row: PyTree,
    user_programs: Sequence[TracedFunction] | None = None,
) -> TracedFunction:
    """Return the program with cheaper forms of the equations that involve a row and the parameters.

    If `program` is a likelihood's formula around some `user_programs`, its own guards against
    zero and infinity do not count as discontinuities.
    """
    graph = program.graph
    names = {equation.name for equation in graph.equations if _is_candidate(graph, equation)}
    names -= _find_sensitive_operations(graph, is_formula=user_programs is not None)
    for user_program in user_programs or ():
        names -= _find_sensitive_operations(user_program.graph, is_formula=False)
    if not names:
        return program
    return TracedFunction.trace(
        partial(program, run=partial(_run_cheaply, graph, names)), params, row
    )


def _is_candidate(graph: Graph, equation: Equation) -> bool:
    result = equation.outputs[0]
    return (
        equation.name in _REWRITTEN
        and graph.reads(result, Source.ROW | Source.PARAMETERS)
        and graph.types[result].dtype == "float64"
        and (equation.name != "pow" or graph.reads(equation.inputs[1], Source.PARAMETERS))
    )


def _find_sensitive_operations(graph: Graph, is_formula: bool) -> set[str]:
    """Return the names of the candidates whose rounding can change a result by more than that."""
    sensitive: set[VariableId] = set()
    divisors: set[VariableId] = set()
    names = set()
    for equation in reversed(graph.equations):
        # A divisor is sensitive where it can be 0, as a difference or a sine can.
        is_divisor = not divisors.isdisjoint(equation.outputs)
        is_reached = not sensitive.isdisjoint(equation.outputs)
        is_reached |= is_divisor and equation.name in ("sub", "sin", "cos")
        is_reciprocal = equation.name == "integer_pow" and equation.options["y"] < 0
        if (is_divisor and equation.name != "exp") or (is_reciprocal and not is_formula):
            divisors.update(equation.inputs)
        elif equation.name == "div" and not is_formula:
            divisors.add(equation.inputs[1])
        if is_reached and _is_candidate(graph, equation):
            names.add(equation.name)
        if is_reached or not _is_continuous(graph, equation, is_formula):
            sensitive.update(equation.inputs)
    return names


def _is_continuous(graph: Graph, equation: Equation, is_formula: bool) -> bool:
    if equation.name == "convert_element_type":
        before, after = (
            graph.types[variables[0]].dtype for variables in (equation.inputs, equation.outputs)
        )
        return after == "float64" or not jnp.issubdtype(before, jnp.floating)
    if not is_formula:
        return equation.name in CONTINUOUS_OPERATIONS
    if equation.name in COMPARISONS:
        return len({variable for variable in equation.inputs if graph.sources[variable]}) <= 1
    return equation.name not in _DISCONTINUOUS


def _run_cheaply(
    graph: Graph, names: set[str], equation: Equation, arguments: Sequence[Any]
) -> Sequence[Any]:
    if not (equation.name in names and _is_candidate(graph, equation)):
        return equation.run(arguments)
    if equation.name == "div":
        return [arguments[0] * reciprocal(jnp.asarray(arguments[1], float))]
    if equation.name == "pow":
        return [_power(*(jnp.asarray(argument, float) for argument in arguments))]
    return [_sine(equation.name == "cos", arguments[0])]


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """Return 1 / x. JAX's derivative divides again by x squared, which is slow and can overflow."""
    return 1 / x


reciprocal.defjvps(lambda change, result, _: -(change * result) * result)


def _power(base: Array, exponent: Array) -> Array:
    """Unlike `pow`, `exp` is vectorised, and the log of a fixed base can be stored."""
    size, huge = jnp.abs(base), 1e150  # A finite log keeps 0 ** 0 and the gradients defined.
    ordinary = (size != 0) & (size != jnp.inf)
    log_size = jnp.where(ordinary, jnp.log(jnp.where(ordinary, size, 1)), jnp.sign(size - 1) * huge)
    parity = exponent - 2 * jnp.floor(0.5 * exponent)
    sign = jnp.where((base >= 0) | (parity == 0), 1.0, jnp.where(parity == 1, -1.0, jnp.nan))
    return sign * jnp.exp(exponent * log_size)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sine(cosine: bool, x: Array) -> Array:
    """Sine or cosine as a polynomial, which vectorises where the C library's does not."""
    half_turns = jnp.floor(x * (1 / math.pi) + 0.5)
    # Past 1e15 the reduction has no correct digit, and the series must still stay bounded.
    angle = jax.lax.clamp(-2.0, x - half_turns * math.pi, 2.0)
    odd = half_turns - 2 * jnp.floor(0.5 * half_turns)
    # Taylor's series reaches rounding error on [-pi/2, pi/2] with these terms.
    square, series = angle * angle, jnp.zeros_like(x)
    for k in reversed(range(11)):
        series = series * square + (-1) ** k / math.factorial(2 * k + (not cosine))
    return (1 - 2 * odd) * (series if cosine else series * angle)


@_sine.defjvp
def _sine_jvp(cosine: bool, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    slope = _sine(not cosine, *primals)
    return _sine(cosine, *primals), (-slope if cosine else slope) * tangents[0]
