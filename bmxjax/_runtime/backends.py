"""Control flow, products and random numbers, so that one algorithm runs in NumPy or under `jit`.

NumPy compiles nothing, which suits one small fit. JAX keeps a whole stage on the device.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from bmxjax._compiler.platform import on_cpu

Tensor = Any  # A NumPy array or a JAX tracer; one algorithm sees only one kind.
Key = Any  # A NumPy generator, or two uint32 words.
Shape = tuple[int, ...]

# Up to this inner dimension a product is written out, so that XLA fuses it with its neighbours.
_MAX_UNROLLED = 8
_GOLDEN_RATIO = np.uint32(0x9E3779B9)


class Backend:
    """The NumPy implementation. Loops run in Python, and a key is a stateful generator."""

    xp: Any = np

    def while_loop[State](
        self, condition: Callable[[State], Tensor], body: Callable[[State], State], state: State
    ) -> State:
        while condition(state):
            state = body(state)
        return state

    def fori_loop[State](
        self, count: Tensor, body: Callable[[Tensor, State], State], state: State
    ) -> State:
        for index in range(count):
            state = body(index, state)
        return state

    def cond[Result](
        self, predicate: Tensor, if_true: Callable[[], Result], if_false: Callable[[], Result]
    ) -> Result:
        return if_true() if predicate else if_false()

    def select[Tree](self, mask: Tensor, if_true: Tree, if_false: Tree) -> Tree:
        """Return `where(mask, ...)` of every leaf. `mask` broadcasts along the last axes."""
        if isinstance(if_true, np.ndarray):
            return self.xp.where(mask, if_true, if_false)
        return jax.tree.map(partial(self.xp.where, mask), if_true, if_false)

    def put[Tree](
        self, tree: Tree, index: Tensor, values: PyTree, may_overwrite: bool = False
    ) -> Tree:
        """Return `tree` with `values` at `index` of every leaf's first axis."""
        put_leaf = partial(self._put, index, may_overwrite)
        return jax.tree.map(put_leaf, tree, values)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def bincount(self, indices: Tensor, weights: Tensor, length: int) -> Tensor:
        return np.bincount(indices, weights, length)

    def fold_in(self, key: Key, index: Tensor) -> Key:
        """Return a key that is independent of those for other indices."""
        return key

    def uniform(self, key: Key, shape: Shape) -> Tensor:
        return key.random(shape)

    def normal(self, key: Key, shape: Shape) -> Tensor:
        return key.standard_normal(shape)

    def chisquare(self, key: Key, degrees: int, shape: Shape) -> Tensor:
        return key.chisquare(degrees, shape)

    def _put(self, index: Tensor, may_overwrite: bool, array: Tensor, value: Tensor) -> Tensor:
        array = array if may_overwrite else array.copy()
        array[index] = value
        return array


class TracedBackend(Backend):
    """The JAX implementation."""

    xp = jnp

    def while_loop[State](
        self, condition: Callable[[State], Tensor], body: Callable[[State], State], state: State
    ) -> State:
        return jax.lax.while_loop(condition, body, _as_strong_types(state))

    def fori_loop[State](
        self, count: Tensor, body: Callable[[Tensor, State], State], state: State
    ) -> State:
        return jax.lax.fori_loop(0, count, body, _as_strong_types(state))

    def cond[Result](
        self, predicate: Tensor, if_true: Callable[[], Result], if_false: Callable[[], Result]
    ) -> Result:
        return jax.lax.cond(predicate, if_true, if_false)

    def select[Tree](self, mask: Tensor, if_true: Tree, if_false: Tree) -> Tree:
        with jax.numpy_rank_promotion("allow"):
            return super().select(mask, if_true, if_false)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if not on_cpu():
            return jnp.matmul(left, right, precision="highest")
        if min(left.ndim, right.ndim) > 1 and 0 < left.shape[-1] <= _MAX_UNROLLED:
            columns = jnp.unstack(left[..., None], axis=-2)
            rows = jnp.unstack(right[..., None, :, :], axis=-2)
            return reduce(jnp.add, map(jnp.multiply, columns, rows))
        if left.ndim == right.ndim == 3 and len(left) == 2:
            # XLA would hand a batched product to its thread pool, which takes far longer.
            return jnp.stack([*map(jnp.matmul, left, right)])
        return jnp.matmul(left, right)

    def bincount(self, indices: Tensor, weights: Tensor, length: int) -> Tensor:
        return jnp.bincount(indices, weights, length=length)

    def fold_in(self, key: Key, index: Tensor) -> Key:
        mixed = _hash(key[1] + jnp.asarray(index + 1, jnp.uint32) * _GOLDEN_RATIO)
        return jax.lax.optimization_barrier(jnp.stack([mixed, key[0] + _hash(~mixed)]))

    def uniform(self, key: Key, shape: Shape) -> Tensor:
        return _materialize(_draw_uniform(key, shape))

    def normal(self, key: Key, shape: Shape) -> Tensor:
        return _materialize(2**0.5 * jax.lax.erf_inv(2 * _draw_uniform(key, shape) - 1))

    def chisquare(self, key: Key, degrees: int, shape: Shape) -> Tensor:
        uniforms = _draw_uniform(key, (-(-degrees // 2), *shape))
        odd_part = 2 * jax.lax.erf_inv(uniforms[-1]) ** 2 if degrees % 2 else 0
        return _materialize(odd_part - 2 * jnp.log(uniforms[: degrees // 2]).sum(axis=0))

    def _put(self, index: Tensor, may_overwrite: bool, array: Tensor, value: Tensor) -> Tensor:
        return jax.lax.dynamic_update_index_in_dim(array, jnp.asarray(value, array.dtype), index, 0)


NUMPY, TRACED = Backend(), TracedBackend()


def get_backend(array: Tensor) -> Backend:
    return TRACED if isinstance(array, jax.Array) else NUMPY


def take[Tree](tree: Tree, index: Any) -> Tree:
    """Return `leaf[index]` of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _draw_uniform(key: Key, shape: Shape) -> jax.Array:
    """Return values strictly between 0 and 1, in float32, by hashing their indices with the key.

    This is one loop that fuses with its reader. JAX's generators would take a third of a stage's
    compilation, and XLA's own ignores most keys under `vmap`.
    """
    indices = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits = _hash(_hash(indices * _GOLDEN_RATIO + key[0]) ^ key[1])
    return ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


@jax.jit
def _hash(words: jax.Array) -> jax.Array:
    """A bijection of uint32 with full avalanche; the constants are Wellons's `lowbias32`."""
    words = (words ^ (words >> 16)) * np.uint32(0x7FEB352D)
    words = (words ^ (words >> 15)) * np.uint32(0x846CA68B)
    return words ^ (words >> 16)


def _materialize(noise: jax.Array) -> jax.Array:
    """XLA would otherwise generate the numbers again in every loop that reads them."""
    return jax.lax.optimization_barrier(noise.astype(float))


def _as_strong_types[Tree](state: Tree) -> Tree:
    """JAX traces a loop's body twice if a weak type changes in it."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
