"""Threads that Ctrl-C does not wait for, and that BLAS does not fight."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from bmxjax._compiler.platform import PLATFORM
from bmxjax._runtime.cores import get_core_count

# JAX keeps these for each thread, when a `with` block sets them.
_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_device,
    jax.default_matmul_precision,
    PLATFORM,
)
# The pools that the running task belongs to, from the outermost.
_POOLS = ContextVar[tuple["Pool", ...]]("pools", default=())


class Pool(ThreadPoolExecutor):
    """Runs each task with the JAX settings of the thread that submits it."""

    is_abandoned = False

    def submit[**P, Result](
        self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[Result]:
        values, pools = [setting.value for setting in _SETTINGS], (*_POOLS.get(), self)

        def task() -> Result:
            with ExitStack() as stack:
                stack.callback(_POOLS.reset, _POOLS.set(pools))
                for setting, value in zip(_SETTINGS, values):
                    if setting.value != value:
                        stack.enter_context(setting(value))
                return function(*args, **kwargs)

        return super().submit(task)


class Threads(Pool):
    """On leaving, drops the queue. Compiled work cannot be stopped, so it is left to run out."""

    def __exit__(self, *_: object) -> None:
        self.is_abandoned = True
        self.shutdown(wait=False, cancel_futures=True)


def one_blas_thread(applies: bool = True) -> AbstractContextManager[Any]:
    """Keep BLAS from threading small matrices. Its threads spin, and fight those of the batches."""
    return _blas().limit(limits=1) if applies else nullcontext()


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  JAX uses SciPy's BLAS, which must be loaded to be found.

    return ThreadpoolController().select(user_api="blas")


def map_batches[Result](
    threaded: bool, function: Callable[[np.ndarray], Result], positions: np.ndarray, size: int
) -> list[Result]:
    # A whole search may be running on a thread, and Python would wait for it before exiting.
    if any(pool.is_abandoned for pool in _POOLS.get()):
        raise CancelledError
    batches = [positions[start : start + size] for start in range(0, len(positions), size)]
    if not threaded or len(batches) == 1:
        return list(map(function, batches))
    with Threads(get_core_count()) as pool:
        return list(pool.map(function, batches))
