"""Values that are equal for parts of jaxprs that compute the same function."""

import os
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

_KERNELS_DIRECTORY = os.path.dirname(__file__)


class ArrayContent(NamedTuple):
    """The hashable content of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    buffer: bytes

    @classmethod
    def of(cls, array: Any) -> ArrayContent:
        array = convert_to_numpy(array)
        return cls(array.shape, array.dtype, array.tobytes())

    def to_numpy(self) -> np.ndarray:
        return np.frombuffer(self.buffer, self.dtype).reshape(self.shape)


def convert_to_numpy(array: Any) -> np.ndarray:
    """Return `array` on the host. A PRNG key becomes its integer data."""
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            array = jax.random.key_data(array)
    return np.asarray(array)


def compute_fingerprint(part: Any, include_rules: bool = True) -> Hashable:
    """Return the fingerprint of a jaxpr, an equation, a literal or a primitive's parameter.

    `include_rules` traces custom derivative rules too. A rule may call its own function, so the
    rules inside it are left out.
    """
    if isinstance(part, core.Literal):
        return part.aval, ArrayContent.of(part.val)
    if isinstance(part, core.JaxprEqn):
        options = part.params
        if part.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            # The derivative rule is wrapped anew on each trace, and may close over anything.
            body = options["call_jaxpr"]
            is_own = _KERNELS_DIRECTORY in body.jaxpr.debug_info.func_src_info
            rule = _trace_derivative(part) if include_rules and not is_own else None
            options = {
                "body": body,
                "name": body.jaxpr.debug_info.func_name,
                "rule": compute_fingerprint(rule, include_rules=False),
            }
        return part.primitive, compute_fingerprint(sorted(options.items()), include_rules)
    if isinstance(part, core.ClosedJaxpr | core.Jaxpr):
        return _compute_jaxpr_fingerprint(part, include_rules)
    if isinstance(part, list | tuple):
        return tuple(compute_fingerprint(item, include_rules) for item in part)
    if isinstance(part, jax.core.Tracer):
        return id(part)
    if isinstance(part, np.ndarray | jax.Array):
        return ArrayContent.of(part)
    return part


def _trace_derivative(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """Trace the reverse derivative of a call with a custom rule, if the rule allows it."""
    primitive = equation.primitive

    def compute_floats(*arguments: Any) -> list[Any]:
        outputs = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
        return [output for output in outputs if output.dtype.kind == "f"]

    def compute_cotangents(*arguments: Any) -> Any:
        outputs, pull_back = jax.vjp(compute_floats, *arguments)
        return [cotangent for cotangent in pull_back(outputs) if cotangent.dtype.kind == "f"]

    avals: list[Any] = [atom.aval for atom in equation.invars]
    try:
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        return jax.make_jaxpr(compute_cotangents)(*types)
    except Exception:  # A rule may refuse some arguments, which a fit need not differentiate.
        return None


def _compute_jaxpr_fingerprint(traced: Any, include_rules: bool) -> Hashable:
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    indices: dict[core.Var, int] = {}

    def identify(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return compute_fingerprint(atom)
        return indices.setdefault(atom, len(indices)), atom.aval

    inputs = tuple(map(identify, (*jaxpr.constvars, *jaxpr.invars)))
    body = tuple(
        (compute_fingerprint(eqn, include_rules), *map(identify, (*eqn.invars, *eqn.outvars)))
        for eqn in jaxpr.eqns
    )
    return inputs, body, tuple(map(identify, jaxpr.outvars)), compute_fingerprint(list(constants))
