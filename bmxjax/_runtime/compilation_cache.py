"""Keep a long-lived process from filling up with compiled code.

Each compiled kernel takes memory mappings, and XLA crashes when Linux has no more to give. That
can be after a hundred fits of different shapes.
"""

import gc
import time
from functools import lru_cache
from pathlib import Path

import jax

_MAPPINGS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_MAX_SHARE = 0.6
# Counting takes milliseconds, and little can be compiled in this time.
_SECONDS_BETWEEN = 2.0


def evict_compiled_code() -> None:
    """Drop JAX's compiled code if the process is nearing its limit of mappings."""
    _evict_once(time.monotonic() // _SECONDS_BETWEEN)


@lru_cache(maxsize=1)
def _evict_once(_period: float) -> None:
    if not _LIMIT.exists():
        return
    if _MAPPINGS.read_bytes().count(b"\n") > _MAX_SHARE * int(_LIMIT.read_text()):
        jax.clear_caches()
        gc.collect()
