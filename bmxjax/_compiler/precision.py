"""The precision of matrix products in users' code."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

from bmxjax._compiler.platform import on_cpu


def use_full_precision() -> AbstractContextManager[Any]:
    """Trace float32 matrix products at full precision, unless the user has set a precision.

    By default a GPU rounds their operands to TF32, and a TPU to bfloat16. A CPU never does, but
    XLA counts a "highest" product as costlier, and splits a small one between threads at a loss.
    """
    if on_cpu():
        return nullcontext()
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")
