"""The kind of device that a call's arrays are on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

# Where it is set, it stands for JAX's default backend. It is part of the key of compiled code.
PLATFORM = jax.make_user_context(None)


def get_platform() -> str:
    return PLATFORM.value or jax.default_backend()


def on_cpu() -> bool:
    return get_platform() == "cpu"


@contextmanager
def use_platform_of(array: Any) -> Iterator[None]:
    """Plan work for the device that holds `array`, and put new arrays there."""
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    devices = array.sharding.addressable_devices if is_concrete else ()
    if not devices or (device := min(devices, key=str)).platform == jax.default_backend():
        yield
        return
    with PLATFORM(device.platform), jax.default_device(device):
        yield
