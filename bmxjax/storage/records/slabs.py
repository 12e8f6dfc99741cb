"""The record of a slab: the name of its class, and its arguments."""

import inspect
from typing import Any, NoReturn

import jax
import numpy as np
from numpyro import distributions as dist

from bmxjax.selection import slabs
from bmxjax.storage.encoding import Record
from bmxjax.storage.keys import Keys

_SLABS: dict[str, tuple[type, Keys]] = {
    "BIC": (slabs.BIC, Keys()),
    "EmpiricalBayes": (slabs.EmpiricalBayes, Keys()),
    "GPrior": (slabs.GPrior, Keys(g="g")),
    "HyperG": (slabs.HyperG, Keys(a="a")),
    "HyperGN": (slabs.HyperGN, Keys(a="a")),
    "Normal": (slabs.Normal, Keys(scale="scale")),
    "ZellnerSiow": (slabs.ZellnerSiow, Keys()),
}
_DISTRIBUTIONS = {
    name: kind
    for name, kind in vars(dist).items()
    if isinstance(kind, type) and issubclass(kind, dist.Distribution)
}


class _Unstored(dist.Distribution):
    """Stands for a distribution that holds code. A sampler's results do not need it."""

    def __init__(self) -> None:
        pass

    @property
    def event_shape(self) -> NoReturn:
        raise ValueError(
            "given and prior_cdf need the slab, which was a distribution that a file cannot hold. "
            "Call them on the result of select, and save what given returns."
        )


def pack(slab: Any) -> Record | None:
    if isinstance(slab, dist.Distribution):
        return _pack_distribution(slab)
    for name, (kind, keys) in _SLABS.items():
        if type(slab) is kind:
            return {"slab": name, "arguments": keys.pack(slab)}
    raise TypeError(f"A file cannot hold the slab {slab!r}; use one of bmxjax.slabs.")


def unpack(record: Record | None) -> slabs.Slab | dist.Distribution:
    if record is None:
        return _Unstored()
    if "slab" in record:
        kind, keys = _SLABS[record["slab"]]
        return kind(**keys.unpack(record["arguments"]))
    kind, arguments = _DISTRIBUTIONS[record["distribution"]], record["arguments"].items()
    return kind(**{name: unpack(v) if isinstance(v, dict) else v for name, v in arguments})


def _pack_distribution(distribution: dist.Distribution) -> Record | None:
    """Return None unless it is NumPyro's own, and made of numbers and other such distributions."""
    kind, arguments = type(distribution), {}
    if _DISTRIBUTIONS.get(kind.__name__) is not kind:
        return None
    for name in inspect.signature(kind.__init__).parameters.keys() - {"self", "validate_args"}:
        value = getattr(distribution, name, None)
        arguments[name] = value = (
            _pack_distribution(value) if isinstance(value, dist.Distribution) else value
        )
        if not isinstance(value, dict | tuple | int | float | np.number | np.ndarray | jax.Array):
            return None
    return {"distribution": kind.__name__, "arguments": dict(sorted(arguments.items()))}
