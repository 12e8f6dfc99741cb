"""Compiled evaluation of a problem at many positions."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from bmxjax._runtime.backends import Tensor, get_backend
from bmxjax._runtime.chunking import over_batch, row_count
from bmxjax._runtime.flat import Flat
from bmxjax._runtime.meshes import shard_batch
from bmxjax.inference.engine.marginalization import Collapsed
from bmxjax.inference.engine.problem import Problem
from bmxjax.models.data.validation import Numbers
from bmxjax.models.priors.prior import Params

# XLA vectorises a sum only when it may reorder it. NaN, infinity and division stay exact.
FAST_MATH_OPTIONS = {
    "xla_backend_optimization_level": 3,
    "xla_cpu_enable_fast_math": True,
    "xla_cpu_fast_math_honor_nans": True,
    "xla_cpu_fast_math_honor_infs": True,
    "xla_cpu_fast_math_honor_division": True,
    "xla_cpu_fast_math_honor_functions": True,
    "xla_cpu_prefer_vector_width": 512,
}


class Points(NamedTuple):
    """Positions, with the log density and its gradient at each. Points lie along the last axis."""

    position: Float[Tensor, " d *points"]
    log_density: Float[Tensor, "*points"]
    gradient: Float[Tensor, " d *points"]

    def take(self, index: Any) -> Points:
        return Points(*(part[..., index] for part in self))

    @property
    def is_finite(self) -> Bool[Tensor, "*points"]:
        xp = get_backend(self.log_density).xp
        return xp.isfinite(self.log_density) & xp.isfinite(self.gradient).all(axis=0)


def is_same_sum(reassociated: float, plain: Numbers, n: int) -> bool:
    """Reordering touches the user's formula too, and could undo a careful cancellation."""
    rounding = 64 * np.finfo(plain.dtype).eps * (abs(float(plain)) + n)
    return abs(reassociated - float(plain)) < 1e-3 + rounding


def compile_for_problem(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit a function whose first argument is a `Problem`, with the options of its plan."""

    @wraps(function)
    def call_flat(flat: Flat, *arguments: Any) -> Any:
        return function(flat.tree(), *arguments)

    plain, fast = jax.jit(call_flat), jax.jit(call_flat, compiler_options=FAST_MATH_OPTIONS)

    @wraps(function)
    def call(problem: Problem, *arguments: Any) -> Any:
        plan = problem.plan
        compiled = fast if plan.use_fast_math and plan.is_cpu else plain
        result = compiled(Flat.kept(problem), *arguments)
        # Reading a result waits for one device only, and the next call could overtake the others.
        return jax.block_until_ready(result) if plan.is_distributed else result

    return call


def tabulate_value(problem: Problem, point: tuple[Array, PyTree]) -> Float[Array, " 2"]:
    """Return the log density and the log prior, at a position and its black boxes' results."""
    return jnp.stack(problem.evaluate(*point))


def tabulate_gradient(problem: Problem, point: tuple[Array, PyTree]) -> Float[Array, " 2+d"]:
    """Return those two values, and the gradient."""
    values, gradient = jax.value_and_grad(problem.evaluate, has_aux=True)(*point)
    return jnp.concatenate([jnp.stack(values), gradient])


def _tabulate(with_gradients: bool, problem: Problem, points: PyTree, count: int) -> Array:
    plan, function = problem.plan, tabulate_gradient if with_gradients else tabulate_value

    def tabulate_shard(problem: Problem, shard: PyTree) -> Any:
        needed, block = (
            row_count(shard) if plan.mesh else count,
            plan.get_block_size(with_gradients),
        )
        return over_batch(partial(function, problem), shard, needed, block)

    return shard_batch(tabulate_shard, problem, points, plan.mesh)


@compile_for_problem
def tabulate_values(problem: Problem, points: PyTree, count: int) -> Float[Array, "points 2"]:
    return _tabulate(False, problem, points, count)


@compile_for_problem
def tabulate_gradients(problem: Problem, points: PyTree, count: int) -> Float[Array, "points 2+d"]:
    return _tabulate(True, problem, points, count)


@compile_for_problem
def solve_linear_parameters(problem: Problem, points: PyTree, count: int) -> tuple[Params, Array]:
    """Return a collapsed problem's parameters and rounding error, given some and normal noise."""
    collapsed, block = problem.log_likelihood, problem.plan.get_block_size(False)
    assert isinstance(collapsed, Collapsed)
    return over_batch(lambda point: collapsed.solve(*point)[::2], points, count, block)
