"""What tells one selection from another, so that a checkpoint is not resumed by the wrong one."""

from typing import Any

import numpy as np
from jaxtyping import PyTree
from numpyro import distributions as dist

from bmxjax._compiler.traced_function import TracedFunction
from bmxjax._runtime.checkpoints.digests import describe_program
from bmxjax.inference.fingerprint import describe_platform
from bmxjax.models.priors.packed import Packed
from bmxjax.selection.slabs import Slab
from bmxjax.selection.space import Space


def identity(
    contents: PyTree, slab: Slab | dist.Distribution, space: Space, options: PyTree
) -> dict[str, Any]:
    return {
        "data": (contents, space.terms.widths, space.terms.needs),
        "slab": _describe_slab(slab),
        "model prior": (space.always, space.log_odds, space.log_size_weights),
        "options": (options, *describe_platform()),
    }


def _describe_slab(slab: Slab | dist.Distribution) -> PyTree:
    if not isinstance(slab, dist.Distribution):
        return repr(slab)
    slab = Packed.of(slab, floats=True).unpack()
    program = TracedFunction.trace(
        lambda value, _: slab.log_prob(value), np.zeros(slab.shape()), None
    )
    return describe_program(program)
