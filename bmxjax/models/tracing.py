"""Turn users' functions into programs, and say what is wrong with those that cannot be traced."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import combinations, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PyTree
from numpyro.distributions import Distribution

from bmxjax._compiler.graph import Source
from bmxjax._compiler.integer_overflow import prevent_overflow
from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.chunking import row_types
from bmxjax.likelihoods.lookup_errors import no_column, no_prior
from bmxjax.models.data.inputs import (
    Inputs,
    get_numeric_columns,
    get_row_shapes,
    select_accessed_columns,
    select_columns,
)
from bmxjax.models.data.schema import Schema
from bmxjax.models.data.validation import Explaining
from bmxjax.models.model import Function, HostCallable
from bmxjax.models.priors.packed import Packed
from bmxjax.models.priors.prior import Params

_MAX_ATTEMPTS = 100
_WRONG_DTYPE = (TypeError, ValueError, IndexError)


class Signature(NamedTuple):
    """What the functions of a combination are called with."""

    shapes: dict[str, tuple[int, ...]]  # Of every parameter, by its full name.
    x: Inputs
    dtype: DTypeLike
    shape: tuple[int, ...] = ()  # Of one observation, as far as black boxes go.
    schema: Schema = Schema()


def trace(
    function: Function,
    label: str,
    visible: Mapping[str, str],
    signature: Signature,
    result: Callable[[Any], Any] | None = None,
    pairs: bool = False,
) -> TracedFunction:
    """Trace a function for one observation; `visible` maps bare parameter names to full ones.

    Integer inputs become floats, so that x ** 6 cannot overflow, unless they are used as indices.
    `result` checks and converts what the function returns. With `pairs` the function takes two
    observations, and the program's row is a tuple of both.
    """
    dtype = signature.dtype
    if result is None and (value := function.constant) is not None:
        given = jax.ShapeDtypeStruct(jnp.shape(value), jnp.result_type(value))
        program = _constant(given, jnp.dtype(dtype))
        return dataclasses.replace(program, constants=dict.fromkeys(program.constants, value))
    if isinstance(function.rest, HostCallable):
        # The host function is run beforehand, and its results join the parameters under its label.
        function, visible = Function.of(lambda x, p: p[label]), {label: label}
        signature = signature._replace(shapes={label: signature.shape})
    # In the order of declaration, so that the graph does not depend on how the names sort.
    params = OrderedDict(
        (name, jax.ShapeDtypeStruct(signature.shapes[name], dtype)) for name in visible.values()
    )

    def readable(x: Any, explain: bool) -> Any:
        if not isinstance(x, OrderedDict):
            return x
        columns = get_numeric_columns(x)
        return Explaining(columns, lambda name: no_column(label, name, x)) if explain else columns

    def call(params: Params, row: Any, arrays: PyTree, explain: bool = False) -> Any:
        p = {bare: params[full] for bare, full in visible.items()}
        if explain:
            p = Explaining(p, lambda name: no_prior(label, name, visible))
        inputs = (readable(x, explain) for x in (row if pairs else [row]))
        returned = function.restore(arrays)(*inputs, p)
        return as_reals(returned, label, dtype) if result is None else result(returned)

    def attempt(row: PyTree) -> TracedFunction:
        row = (row, row) if pairs else row
        try:
            return prevent_overflow(
                TracedFunction.trace(call, params, row, function.arrays), params, row
            )
        except KeyError:
            # Plain dicts come first because users may pass them on as pytrees.
            jax.eval_shape(partial(call, explain=True), params, row, function.arrays)
            raise

    def probe(x: Any) -> None:
        row = (x, x) if pairs else x
        jax.eval_shape(lambda p: call(p, row, function.arrays), params)

    x = select_accessed_columns(signature.x, probe, one_row=True)
    try:
        return _with_fewest_integers(attempt, row_types(x), dtype, signature.schema.large_integers)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            f"{label} branches on x or p with Python's if, and, or, min or max, which JAX cannot "
            "trace. Use jnp.where, &, |, jnp.minimum or jnp.maximum."
        ) from error
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"{label} passes x or p to NumPy, SciPy, math or float(), which JAX cannot trace. Use "
            "jax.numpy: jnp.exp for np.exp, and jnp.asarray(table)[i] to index a NumPy array. "
            "Declare a code that cannot be rewritten with Model.from_numpy."
        ) from error
    except Exception as error:
        shapes = get_row_shapes(x)
        form = "f(x1, x2, p) for TWO observations" if pairs else "f(x, p) for ONE observation"
        error.add_note(f"{label} is called as {form}; x has shape {shapes}.")
        raise


@lru_cache(maxsize=64)
def _constant(value: jax.ShapeDtypeStruct, dtype: jnp.dtype) -> TracedFunction:
    """Most variances are constants, and all of one type have the same graph."""
    return TracedFunction.trace(lambda p, x, value: value.astype(dtype), None, None, value)


def with_diagonal(
    variance: TracedFunction, kernel: TracedFunction, signature: Signature
) -> TracedFunction:
    """Return the program for `variance(x) + kernel(x, x)`."""
    read = variance.inputs(Source.PARAMETERS) | kernel.inputs(Source.PARAMETERS)
    params = {path[0].key: jax.ShapeDtypeStruct(t.shape, t.dtype) for path, t in read.items()}
    paths = [*variance.inputs(Source.ROW), *(path[1:] for path in kernel.inputs(Source.ROW))]
    x = select_columns(signature.x, {path[0].key for path in paths if path})
    return TracedFunction.trace(
        lambda p, x: variance(p, x) + kernel(p, (x, x)), params, row_types(x)
    )


def _with_fewest_integers(
    attempt: Callable[[PyTree], TracedFunction],
    row: PyTree,
    dtype: DTypeLike,
    large: frozenset[Hashable],
) -> TracedFunction:
    """Integer columns become floats if they can, except the `large` ones."""
    columns, structure = jax.tree.flatten(row)
    names = list(get_numeric_columns(row)) if isinstance(row, dict) else [None]
    integers = {i for i, column in enumerate(columns) if jnp.issubdtype(column.dtype, jnp.integer)}
    required = {index for index in integers if names[index] in large}

    def keeping(kept: set[int]) -> TracedFunction:
        kept = kept | required
        dtypes = [
            jnp.result_type(int) if i in kept else bool if column.dtype == bool else dtype
            for i, column in enumerate(columns)
        ]
        types = [jax.ShapeDtypeStruct(column.shape, d) for column, d in zip(columns, dtypes)]
        return attempt(jax.tree.unflatten(structure, types))

    # Only tracing shows which columns are indices: find a set that works, then shrink it.
    few = (set(kept) for count in (1, 2) for kept in combinations(sorted(integers), count))
    for kept in [set(), integers, *islice(few, _MAX_ATTEMPTS)]:
        with suppress(*_WRONG_DTYPE):
            program = keeping(kept)
            break
    else:
        return keeping(integers)
    for index in sorted(kept):
        with suppress(*_WRONG_DTYPE):
            program, kept = keeping(kept - {index}), kept - {index}
    return program


def as_packed(result: Any, label: str) -> Packed:
    if not isinstance(result, Distribution):
        raise TypeError(f"{label} must be a NumPyro distribution; got {type(result).__name__}.")
    return Packed.of(result)


def as_reals(result: Any, label: str, dtype: DTypeLike) -> jax.Array:
    if isinstance(result, Distribution):
        raise TypeError(f"{label} is a distribution; declare it with Model.from_distribution.")
    if result is None or jnp.iscomplexobj(jnp.asarray(result)):
        raise TypeError(
            f"{label} must be real numbers; got {'complex ones' if result is not None else None}."
        )
    return jnp.asarray(result).astype(dtype)
