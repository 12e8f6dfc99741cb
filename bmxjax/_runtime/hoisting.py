"""Move the work that does not involve the parameters out of a sum, and do it once."""

import dataclasses

from bmxjax._compiler.graph import Graph, Source, VariableId
from bmxjax._compiler.traced_function import COMPARISONS
from bmxjax._runtime.chunking import chunk_size, row_count
from bmxjax._runtime.row_layouts import RowSlice
from bmxjax._runtime.summation import Sum, Values

# Stored columns may take as much memory as the data or a few numbers a row, and this much more.
_SPARE_BYTES, _ROW_BYTES = 2**28, 32
# A few of these on one column of the data cost less than reading another column.
_CHEAP = {"add", "sub", "mul", "neg", "abs", "square", "integer_pow", "min", "max"}
_CHEAP |= {"convert_element_type", *COMPARISONS}
_MAX_CHEAP_EQUATIONS = 3


def hoist(total: Sum) -> Sum:
    """Return an equal sum that stores what the parameters do not change.

    That covers fixed fusion weights, normalising constants, and features such as sin(x). Terms
    with no parameter in them are summed into the offset.
    """
    dependent, fixed = separate(total)
    return dataclasses.replace(dependent, offset=fixed(None))


def separate(total: Sum) -> tuple[Sum, Sum]:
    """Return the part of a sum that involves the parameters, with stored columns, and the rest."""
    graph = total.program.graph
    addends = [part for variable in total.addends for part in _split_addition(graph, variable)]
    dependent = tuple(variable for variable in addends if graph.reads(variable, Source.PARAMETERS))
    fixed = tuple(variable for variable in addends if variable not in dependent)
    columns = total.columns | _compute_columns(total, _worth_storing(total, dependent))
    _, needed = graph.plan(dependent, columns)
    columns = {variable: column for variable, column in columns.items() if variable in needed}
    return (
        dataclasses.replace(total, columns=columns, addends=dependent, offset=0.0),
        dataclasses.replace(total, addends=fixed),
    )


def _split_addition(graph: Graph, variable: VariableId) -> list[VariableId]:
    for equation in graph.equations:
        if equation.outputs == (variable,) and equation.name == "add":
            return [part for addend in equation.inputs for part in _split_addition(graph, addend)]
    return [variable]


def _worth_storing(total: Sum, addends: tuple[VariableId, ...]) -> list[VariableId]:
    graph = total.program.graph

    def is_cheap(variable: VariableId) -> bool:
        equations, needed = graph.plan([variable], total.columns)
        names = [
            equation.name for equation in equations if graph.reads(equation.outputs[0], Source.ROW)
        ]
        one_column = len(needed & total.columns.keys()) == 1
        return one_column and len(names) <= _MAX_CHEAP_EQUATIONS and _CHEAP.issuperset(names)

    def size(variable: VariableId) -> int:
        return (
            row_count(total.columns)
            * graph.types[variable].size
            * graph.types[variable].dtype.itemsize
        )

    boundary = graph.boundary(addends, total.columns, Source.PARAMETERS)
    candidates = [
        variable
        for variable in boundary
        if graph.reads(variable, Source.ROW) and not is_cheap(variable)
    ]
    if not candidates:
        return []
    data = max(sum(map(size, total.columns)), _ROW_BYTES * row_count(total.columns))
    budget, chosen = _SPARE_BYTES + data, []
    for variable in sorted(candidates, key=size):
        budget -= size(variable)
        if budget >= 0:
            chosen.append(variable)
    return chosen


def _compute_columns(total: Sum, variables: list[VariableId]) -> Values:
    if not variables:
        return {}
    program = total.program

    def of_row(row: Values) -> Values:
        row = {variable: program.cast(variable, value) for variable, value in row.items()}
        return dict(zip(variables, program.graph.evaluate(variables, program.known() | row)))

    # A batch stores its columns for every data set.
    assert not isinstance(total.row_layout, RowSlice)
    return total.row_layout.map(of_row, total.columns, chunk_size(program.graph.row_width))
