"""A running sum whose rounding does not grow with the number of its terms."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array


class KahanSum(NamedTuple):
    """Kahan's sum. In float32, a plain one rounds like terms the same way at every step."""

    rounded: Array
    compensation: Array

    @classmethod
    def starting(cls, value: Array) -> KahanSum:
        return cls(value, jnp.zeros_like(value))

    def plus(self, term: Array) -> KahanSum:
        term = term + self.compensation
        rounded = self.rounded + term
        compensation = term - (rounded - self.rounded)
        return KahanSum(rounded, jnp.where(jnp.isfinite(compensation), compensation, 0))

    @property
    def value(self) -> Array:
        return self.rounded + self.compensation
