"""Jaxprs that must not be optimised, and run as one operation with JAX's own interpreter.

Dropping, merging or moving equations is valid only for pure functions of arrays.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core


def is_optimizable(jaxpr: core.Jaxpr) -> bool:
    """Return whether `jaxpr` has no effect, only arrays, and no PRNG configuration of its own."""
    equations = list(_iterate_inlined_equations(jaxpr))
    contexts = [
        equation.ctx for equation in equations if equation.primitive.name.startswith("random_")
    ]
    variables = (
        *jaxpr.constvars,
        *(outvar for equation in equations for outvar in equation.outvars),
    )
    return (
        not jaxpr.effects
        and all(isinstance(variable.aval, jax.core.ShapedArray) for variable in variables)
        and all(context == type(context)() for context in contexts)
    )


def iterate_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yield every equation, including those inside calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


def _iterate_inlined_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jit":
            yield from _iterate_inlined_equations(equation.params["jaxpr"].jaxpr)
        else:
            yield equation


@dataclass(frozen=True, eq=False)
class OpaqueCall:
    """A whole jaxpr with the interface of a primitive. Its operands are the `variables`."""

    jaxpr: core.Jaxpr
    variables: tuple[core.Var, ...]
    name = "opaque_call"
    multiple_results = True

    @classmethod
    def of(cls, jaxpr: core.Jaxpr) -> OpaqueCall:
        if any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in jaxpr.effects):
            raise TypeError(
                "The function writes to a jax.Ref that was created outside it, so its result would "
                "depend on the order of the calls. Create the ref inside the function; in a "
                "NumPyro model, use array.at[...] in its place."
            )
        atoms = (*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars))
        used = {atom for atom in atoms if not isinstance(atom, core.Literal)}
        return cls(jaxpr, tuple(invar for invar in jaxpr.invars if invar in used))

    def get_bind_params(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def bind(self, *operands: Any) -> Sequence[Any]:
        # A ref from outside arrives as its value at the time of tracing.
        values = {
            variable: jax.new_ref(operand) if is_ref(variable) else operand
            for variable, operand in zip(self.variables, operands)
        }
        return jax.core.eval_jaxpr(self.jaxpr, [], *map(values.get, self.jaxpr.invars))


def is_ref(variable: core.Var) -> bool:
    return isinstance(variable.aval, jax.ref.AbstractRef)
