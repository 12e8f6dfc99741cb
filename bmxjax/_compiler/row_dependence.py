"""Find equations that carry values from one row to another, in a function of all the rows.

Running it on altered data misses a link that vanishes at the parameters tried, such as the
blurring of a peak that lies outside the data there. The equations show it at any parameters.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from bmxjax._compiler.graph import Equation, Graph, Source
from bmxjax._compiler.traced_function import TracedFunction

# A prime, so that the rows can be told by an array's size however it is reshaped.
_ROWS = 10_007


def stretched(columns: PyTree) -> PyTree:
    """Return the types of some columns, with the number of rows that `crosses_rows` looks for."""
    return jax.tree.map(lambda c: jax.ShapeDtypeStruct((_ROWS, *c.shape[1:]), c.dtype), columns)


def crosses_rows(
    function: Callable[[PyTree, PyTree], Any],
    others: PyTree,
    rows: PyTree,
    or_indices: bool = False,
) -> bool:
    """Return whether `function(others, rows)` mixes its `stretched` rows, or reads row indices."""
    try:
        program = TracedFunction.trace(function, others, rows)
    except Exception:
        return False  # A function that needs concrete data, or a fixed length, shows nothing.
    mixes = any(_crosses(program.graph, equation) for equation in program.graph.equations)
    return mixes or (or_indices and _reads_row_indices(program))


def _reads_row_indices(program: TracedFunction) -> bool:
    """Return whether a count such as `arange(n)` does more than pick from each row's own values."""
    graph = program.graph
    placed = {
        variable
        for variable, values in program.constants.items()
        for axis, length in enumerate(values.shape)
        if length == _ROWS and np.diff(np.asarray(values), axis=axis).any()
    }
    for equation in graph.equations:
        picks = equation.name == "gather" and _ROWS in graph.types[equation.inputs[0]].shape
        counts = (
            equation.name == "iota"
            and equation.options["shape"][equation.options["dimension"]] == _ROWS
        )
        if counts or placed.intersection(equation.inputs[:1] if picks else equation.inputs):
            placed.update(equation.outputs)
    return not placed.isdisjoint(graph.outputs)


def _crosses(graph: Graph, equation: Equation) -> bool:
    inputs, outputs = (
        [graph.types[variable] for variable in part] for part in (equation.inputs, equation.outputs)
    )
    pairs = zip(equation.inputs, inputs)
    if not any(
        graph.reads(variable, Source.ROW) and not aval.size % _ROWS for variable, aval in pairs
    ):
        return False
    if any(aval.size and not aval.size % _ROWS**2 for aval in inputs + outputs):
        return True
    loses_rows = [output.size % _ROWS for output in outputs]
    # What a loop over the rows carries along has no rows of its own.
    is_loop = equation.name == "scan" and equation.options["length"] == _ROWS
    if any(loses_rows) if is_loop else all(loses_rows):
        return True
    return any(inputs[0].shape[axis] == _ROWS for axis in _axes_along(equation))


def _axes_along(equation: Equation) -> Any:
    """Return the axes along which an equation moves values, although it keeps their length."""
    if equation.name.startswith("cum"):
        return [equation.options["axis"]]
    match equation.name:
        case "sort":
            return [equation.options["dimension"]]
        case "rev":
            return equation.options["dimensions"]
        case "fft":
            return range(-len(equation.options["fft_lengths"]), 0)
        case "conv_general_dilated":
            return equation.options["dimension_numbers"].lhs_spec[2:]
    return []
