"""The one sum over observations that every likelihood uses."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PyTree

from bmxjax._compiler.graph import Graph, Source, VariableId
from bmxjax._compiler.platform import on_cpu
from bmxjax._compiler.rewrites import rewrite
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.chunking import chunk_size, row_count, row_types
from bmxjax._runtime.kahan_sum import KahanSum
from bmxjax._runtime.row_layouts import Chunk, DenseRows, RowLayout, RowSlice

Values = dict[VariableId, Array]

# Up to this many derivatives are summed beside the value; more are cheaper in reverse mode.
_MAX_FUSED_DERIVATIVES = 16
# A fused loop runs on one core, and its chunk should stay in that core's cache.
_MAX_FUSED_ROWS = 8192
# On an accelerator, a fused loop over scalars needs no memory, and each chunk costs a launch.
_MAX_STREAMED_ROWS = 2**30
_MIN_REWRITTEN_ROWS = 32
_MIN_FAST_MATH_ROWS = 2048


def sum_observations(
    term: Callable[[PyTree, PyTree], Float[Array, ""]], params: PyTree, rows: PyTree
) -> Float[Array, ""]:
    """Return the sum over i of `term(params, rows[i])`, where each leaf of `rows` has length n.

    The value and its gradient come from one pass over the rows, in memory that does not grow
    with n. It is differentiable to any order in `params`, `rows` and what `term` closes over.
    """
    return Sum.of(term, params, rows)(params)


def is_worth_tuning(n: int, row_cost: int = 1) -> bool:
    """Return whether the loop over rows outweighs the cost of compiling a faster form of it.

    `row_cost` is the work for one row, as a multiple of a simple model's.
    """
    return row_cost * n >= _MIN_FAST_MATH_ROWS


class Sum(eqx.Module):
    """The sum over rows of some values of a program, as a function of its parameters.

    `columns` holds, for every row, the values from which the `addends` are computed. They are the
    data, until `hoist` replaces them. `reassociates` says that XLA will be allowed to reorder sums.
    """

    program: TracedFunction
    columns: Values
    offset: Float[Array, ""] | float
    addends: tuple[VariableId, ...] = eqx.field(static=True)
    row_layout: RowLayout
    reassociates: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(
        cls,
        term: Callable[[PyTree, PyTree], Array],
        params: PyTree,
        rows: PyTree,
        row_layout: RowLayout | None = None,
        user_programs: Sequence[TracedFunction] | None = None,
        optimize: bool = True,
    ) -> Sum:
        """Trace `term`. See `rewrite` for `user_programs`.

        Without `optimize`, or if `term` has effects, the sum is a plain `vmap` over chunks.
        """
        program = TracedFunction.trace(term, params, row_types(rows), optimize=optimize)
        if program.shape != () or len(program.graph.outputs) != 1:
            raise ValueError(f"term must return one number; it returned shape {program.shape}.")
        if on_cpu() and row_count(rows) >= _MIN_REWRITTEN_ROWS:
            program = rewrite(program, params, row_types(rows), user_programs)
        columns = program.bind_inputs(Source.ROW, rows)
        return cls(
            program, columns, 0.0, program.graph.outputs, row_layout or DenseRows(row_count(rows))
        )

    def __call__(self, params: PyTree) -> Float[Array, ""]:
        graph, known = self.program.graph, self.program.known(params)
        varying = tuple(variable for variable in self.addends if graph.reads(variable, Source.ROW))
        same = [variable for variable in self.addends if variable not in varying]
        total = self.offset + self.row_layout.n * sum(map(jnp.asarray, graph.evaluate(same, known)))
        if not varying:
            return jnp.asarray(total)
        variables = graph.boundary(varying, self.columns, Source.ROW)
        shared = dict(zip(variables, map(jnp.asarray, graph.evaluate(variables, known))))
        loop = _Loop(graph, varying, self.reassociates and not graph.is_opaque)
        compute_sum = _Loop.value if graph.is_opaque else _sum
        return total + compute_sum(loop, shared, self.columns, self.row_layout)

    def accumulate(self, function: Callable[[Callable[[PyTree], Array]], PyTree]) -> PyTree:
        """Return the sum of `function(term)` in one fused pass, where `term` is a row's."""
        loop = _Loop(self.program.graph, self.addends, self.reassociates)

        def of_row(row: Chunk) -> PyTree:
            values = function(lambda params: loop.term(self.program.known(params), row.rows))
            return jax.tree.map(row.masked, values)

        types = jax.eval_shape(of_row, Chunk(row_types(self.columns), jnp.asarray(0)))
        zero, of_chunk = jax.tree.map(jnp.zeros_like, types), partial(loop.fused_sum, of_row)
        return _accumulate(of_chunk, zero, self.columns, self.row_layout, loop.size)


class _Loop:
    """The part of a graph that runs for every row."""

    def __init__(self, graph: Graph, addends: Sequence[VariableId], reassociates: bool) -> None:
        self.graph, self.addends, self.reassociates = graph, addends, reassociates
        self.size = self.fused_size = chunk_size(graph.row_width)
        if reassociates and on_cpu():
            self.size = self.fused_size = min(self.size, _MAX_FUSED_ROWS)
        elif reassociates and graph.row_width == 1:
            self.fused_size = _MAX_STREAMED_ROWS
        self.zero = partial(jnp.zeros, (), graph.types[addends[0]].dtype)

    def term(self, shared: Values, row: Values) -> Float[Array, ""]:
        row = {
            variable: value.astype(self.graph.types[variable].dtype)
            for variable, value in row.items()
        }
        return reduce(jnp.add, self.graph.evaluate(self.addends, shared | row))

    def counted_term(self, shared: Values, row: Chunk) -> Float[Array, ""]:
        return row.masked(self.term(shared, row.rows))

    def chunk_value(self, shared: Values, chunk: Chunk) -> Float[Array, ""]:
        return jax.vmap(self.counted_term, (None, 0))(shared, chunk).sum()

    def value(self, shared: Values, columns: Values, row_layout: RowLayout) -> Float[Array, ""]:
        def fused(chunk: Chunk) -> Float[Array, ""]:
            # On a CPU, XLA fuses a reduction with its input only if it has several results.
            twice = self.fused_sum(lambda row: [self.counted_term(shared, row)] * 2, chunk)
            return jnp.add(*twice) / 2

        of_chunk = fused if self.reassociates and on_cpu() else partial(self.chunk_value, shared)
        return _accumulate(of_chunk, self.zero(), columns, row_layout, self.size)

    def value_and_gradient(
        self, dependent: Values, fixed: Values, columns: Values, row_layout: RowLayout
    ) -> tuple[Float[Array, ""], Values]:
        """Return the sum and its gradient in the `dependent` shared values, from one pass."""
        derivatives = sum(value.size for value in dependent.values())
        if self.reassociates and derivatives <= _MAX_FUSED_DERIVATIVES:
            of_row = jax.value_and_grad(
                lambda dependent, row: self.counted_term(dependent | fixed, row)
            )
            of_chunk, size = partial(self.fused_sum, partial(of_row, dependent)), self.fused_size
        else:
            of_rows = jax.value_and_grad(
                lambda dependent, rows: self.chunk_value(dependent | fixed, rows)
            )
            of_chunk, size = partial(of_rows, dependent), self.size
        zero = self.zero(), jax.tree.map(jnp.zeros_like, dependent)
        return _accumulate(of_chunk, zero, columns, row_layout, size)

    def fused_sum(self, of_row: Callable[[Chunk], PyTree], chunk: Chunk) -> PyTree:
        """Sum every number that `of_row` returns in one reduction, with no array in between."""
        leaves, structure = jax.tree.flatten(jax.vmap(of_row)(chunk))
        terms = [column for leaf in leaves for column in leaf.reshape(len(leaf), -1).T]
        zeros = [term.dtype.type(0) for term in terms]
        sums = iter(jax.lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (0,)))
        totals = [
            jnp.array([next(sums) for _ in range(leaf.size // len(leaf))]).reshape(leaf.shape[1:])
            for leaf in leaves
        ]
        return jax.tree.unflatten(structure, totals)


def _accumulate(
    of_chunk: Callable[[Chunk], PyTree],
    zero: PyTree,
    columns: Values,
    row_layout: RowLayout,
    size: int,
) -> Any:
    def add(total: PyTree, chunk: Chunk) -> PyTree:
        return jax.tree.map(jnp.add, total, of_chunk(chunk))

    def add_with_care(total: KahanSum, chunk: Chunk) -> KahanSum:
        return total.plus(of_chunk(chunk))

    # A slice's chunks can be single rows.
    if isinstance(row_layout, RowSlice) and getattr(zero, "dtype", None) == jnp.float32:
        return row_layout.fold(add_with_care, KahanSum.starting(zero), columns, size).value
    return row_layout.fold(add, zero, columns, size)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum(loop: _Loop, shared: Values, columns: Values, row_layout: RowLayout) -> Float[Array, ""]:
    return loop.value(shared, columns, row_layout)


@partial(_sum.defjvp, symbolic_zeros=True)
def _sum_jvp(
    loop: _Loop, primals: tuple[Values, Values, RowLayout], tangents: tuple[Values, Values, Any]
) -> tuple[Array, Array]:
    shared, columns, row_layout = primals
    shared_change, column_change = (
        {
            variable: change
            for variable, change in changes.items()
            if not isinstance(change, SymbolicZero)
        }
        for changes in tangents[:2]
    )
    dependent = {variable: shared[variable] for variable in shared_change}
    fixed = {variable: value for variable, value in shared.items() if variable not in dependent}
    value, gradient = loop.value_and_gradient(dependent, fixed, columns, row_layout)
    change = sum(
        (jnp.sum(gradient[variable] * shared_change[variable]) for variable in dependent),
        loop.zero(),
    )
    if column_change:
        # Only samplers use slices, and the data stay fixed.
        assert not isinstance(row_layout, RowSlice)

        def of_row(row: Values) -> Values:
            moved = {variable: row[variable] for variable in column_change}
            return jax.grad(lambda moved: loop.term(shared, row | moved))(moved)

        slopes = row_layout.map(of_row, columns, loop.size)
        change += sum(
            row_layout.strip(slopes[variable] * column_change[variable]).sum()
            for variable in slopes
        )
    return value, change.astype(value.dtype)
