"""The dataflow of a traced function, as a flat list of equations that can be analysed and rerun.

Two graphs are equal when they compute the same thing, so a graph is a valid key for compiled
code: a function that is defined anew reuses it, and one whose closure has changed does not.
"""

import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from jax.extend import core
from jax.tree_util import DictKey

from bmxjax._compiler.fingerprints import compute_fingerprint
from bmxjax._compiler.opaque import OpaqueCall, is_optimizable, is_ref, iterate_equations

VariableId = int  # Names one value in a graph.
Path = tuple[Any, ...]  # Names one leaf of a pytree.


class Source(enum.Flag):
    """The kinds of input that a value can depend on."""

    NONE = 0
    CONSTANTS = enum.auto()
    PARAMETERS = enum.auto()
    ROW = enum.auto()


class Equation(NamedTuple):
    """One primitive operation."""

    primitive: Any  # A JAX primitive, or an OpaqueCall.
    options: dict[str, Any]
    inputs: tuple[VariableId, ...]
    outputs: tuple[VariableId, ...]

    @property
    def name(self) -> str:
        return self.primitive.name

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        result = self.primitive.bind(*arguments, **self.primitive.get_bind_params(self.options))
        return result if self.primitive.multiple_results else [result]


Runner = Callable[[Equation, Sequence[Any]], Sequence[Any]]


class Graph:
    """A jaxpr with its nested `jit` calls inlined, repeats merged and unused equations dropped.

    A jaxpr that cannot be optimised, such as one with effects, is a single opaque equation.
    """

    def __init__(self) -> None:
        self.types: list[Any] = []
        self.sources: list[Source] = []
        self.literals: dict[VariableId, Any] = {}
        self.inputs: dict[VariableId, tuple[Source, Path]] = {}
        self.equations: list[Equation] = []
        self.outputs: tuple[VariableId, ...] = ()
        self.is_opaque = False
        self._seen: dict[Hashable, tuple[VariableId, ...]] = {}

    @classmethod
    def of(
        cls, traced: core.ClosedJaxpr, inputs: Sequence[tuple[Source, Path]], optimize: bool = True
    ) -> tuple[Graph, list[Any]]:
        """Return the graph of a jaxpr whose inputs are labelled, and the arrays it closes over."""
        graph = cls()
        constants: list[Any] = []
        variables = [graph._add_input(aval, *label) for aval, label in zip(traced.in_avals, inputs)]
        graph.is_opaque = not (optimize and is_optimizable(traced.jaxpr))
        add = graph._add_opaque_call if graph.is_opaque else graph._add_jaxpr
        graph.outputs = add(traced, variables, constants)
        graph.equations, needed = graph.plan(graph.outputs, graph.inputs)
        graph.inputs = {
            variable: label for variable, label in graph.inputs.items() if variable in needed
        }
        # Compiled code is looked up on every call, and one object is quicker to match than two.
        return _GRAPHS.setdefault(graph.signature, graph), constants

    def rename_parameters(self, aliases: Mapping[str, str]) -> Graph:
        """Return the same function of a dict of parameters with other keys."""

        def rename(source: Source, path: Path) -> tuple[Source, Path]:
            if source == Source.PARAMETERS and path[0].key in aliases:
                return source, (DictKey(aliases[path[0].key]), *path[1:])
            return source, path

        return _relabel(
            self, tuple((variable, rename(*label)) for variable, label in self.inputs.items())
        )

    def plan(
        self, requested: Iterable[VariableId], known: Collection[VariableId]
    ) -> tuple[list[Equation], set[VariableId]]:
        """Return the equations that compute `requested` from `known`, and their variables."""
        needed, equations = set(requested), []
        for equation in reversed(self.equations):
            if any(variable in needed and variable not in known for variable in equation.outputs):
                equations.append(equation)
                needed.update(equation.inputs)
        return equations[::-1], needed

    def evaluate(
        self,
        requested: Sequence[VariableId],
        known: Mapping[VariableId, Any],
        run: Runner = Equation.run,
    ) -> list[Any]:
        """Compute the `requested` variables from `known` ones, running each equation by `run`."""
        values = {**self.literals, **known}
        for equation in self.plan(requested, known)[0]:
            values.update(
                zip(
                    equation.outputs,
                    run(equation, [values[variable] for variable in equation.inputs]),
                )
            )
        return [values[variable] for variable in requested]

    def boundary(
        self, requested: Sequence[VariableId], known: Collection[VariableId], source: Source
    ) -> list[VariableId]:
        """Return the last values free of `source` on the way from `known` to `requested`."""
        equations, _ = self.plan(requested, known)
        used = [
            variable
            for equation in equations
            if self.reads(equation.outputs[0], source)
            for variable in equation.inputs
        ]
        free = {variable for variable in (*used, *requested) if not self.reads(variable, source)}
        return sorted(free - self.literals.keys())

    def reads(self, variable: VariableId, source: Source) -> bool:
        return source in self.sources[variable]

    @cached_property
    def row_width(self) -> int:
        """The size of the largest value that is computed for each row."""
        sizes = [
            aval.size
            for variable, aval in enumerate(self.types)
            if self.reads(variable, Source.ROW)
        ]
        if self.is_opaque and sizes:
            nested = iterate_equations(self.equations[0].primitive.jaxpr)
            sizes += [
                getattr(var.aval, "size", 1) for equation in nested for var in equation.outvars
            ]
        return max(sizes, default=1)

    def _add_variable(self, aval: Any, source: Source) -> VariableId:
        self.types.append(aval)
        self.sources.append(source)
        return len(self.types) - 1

    def _add_input(self, aval: Any, source: Source, path: Path) -> VariableId:
        variable = self._add_variable(aval, source)
        self.inputs[variable] = (source, path)
        return variable

    def _bind_variables(
        self, traced: core.ClosedJaxpr, arguments: Sequence[VariableId], constants: list[Any]
    ) -> dict[core.Var, VariableId]:
        variables = dict(zip(traced.jaxpr.invars, arguments))
        for var, value in zip(traced.jaxpr.constvars, traced.consts):
            aval: Any = var.aval
            aval, value = (aval.inner_aval, value[...]) if is_ref(var) else (aval, value)
            variables[var] = self._add_input(aval, Source.CONSTANTS, (len(constants),))
            constants.append(value)
        return variables

    def _add_opaque_call(
        self, traced: core.ClosedJaxpr, arguments: Sequence[VariableId], constants: list[Any]
    ) -> tuple[VariableId, ...]:
        variables = self._bind_variables(traced, arguments, constants)
        # The constants are operands, and no part of the key of compiled code.
        call = OpaqueCall.of(traced.jaxpr.replace(consts=[], constvars=[], invars=[*variables]))
        inputs = tuple(variables[var] for var in call.variables)
        key = compute_fingerprint(call.jaxpr), inputs
        return self._append_equation(key, Equation(call, {}, inputs, ()), traced.out_avals)

    def _add_jaxpr(
        self, traced: core.ClosedJaxpr, arguments: Sequence[VariableId], constants: list[Any]
    ) -> tuple[VariableId, ...]:
        jaxpr, variables = traced.jaxpr, self._bind_variables(traced, arguments, constants)

        def read(atom: Any) -> VariableId:
            return self._add_literal(atom) if isinstance(atom, core.Literal) else variables[atom]

        for source_equation in jaxpr.eqns:
            inputs = tuple(map(read, source_equation.invars))
            if source_equation.primitive.name == "jit":
                outputs = self._add_jaxpr(source_equation.params["jaxpr"], inputs, constants)
            else:
                outputs = self._add_equation(source_equation, inputs)
            variables.update(zip(source_equation.outvars, outputs))
        return tuple(map(read, jaxpr.outvars))

    def _add_literal(self, literal: core.Literal) -> VariableId:
        key = compute_fingerprint(literal)
        if key not in self._seen:
            self._seen[key] = (self._add_variable(literal.aval, Source.NONE),)
            self.literals[self._seen[key][0]] = literal.val
        return self._seen[key][0]

    def _add_equation(
        self, source_equation: core.JaxprEqn, inputs: tuple[VariableId, ...]
    ) -> tuple[VariableId, ...]:
        equation = Equation(source_equation.primitive, source_equation.params, inputs, ())
        avals = [var.aval for var in source_equation.outvars]
        return self._append_equation(
            (compute_fingerprint(source_equation), inputs), equation, avals
        )

    def _append_equation(
        self, key: Hashable, equation: Equation, avals: Sequence[Any]
    ) -> tuple[VariableId, ...]:
        if key not in self._seen:
            source = Source.NONE
            for variable in equation.inputs:
                source |= self.sources[variable]
            self._seen[key] = tuple(self._add_variable(aval, source) for aval in avals)
            self.equations.append(equation._replace(outputs=self._seen[key]))
        return self._seen[key]

    @cached_property
    def signature(self) -> Hashable:
        """Everything that determines the function, in nested tuples."""
        inputs = tuple(
            (variable, label, self.types[variable]) for variable, label in self.inputs.items()
        )
        return inputs, tuple(self._seen.items()), self.outputs

    @cached_property
    def _hash(self) -> int:
        return hash(self.signature)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self.signature == other.signature)


_GRAPHS = WeakValueDictionary[Hashable, Graph]()


@lru_cache(maxsize=256)
def _relabel(graph: Graph, inputs: tuple[tuple[VariableId, tuple[Source, Path]], ...]) -> Graph:
    relabelled = Graph()
    vars(relabelled).update(
        {name: vars(graph)[name] for name in vars(relabelled)}, inputs=dict(inputs)
    )
    return _GRAPHS.setdefault(relabelled.signature, relabelled)
