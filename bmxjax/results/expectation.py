"""The mean of a user's function over draws."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bmxjax._compiler.precision import use_full_precision
from bmxjax.models.data.validation import Explaining, unknown_name
from bmxjax.models.priors.prior import Params


def mean_over_draws(function: Callable[[Any], Any], draws: Params, count: int) -> Any:
    def explained(p: Params) -> Any:
        try:
            return function(p)
        except KeyError:
            return function(
                Explaining(p, lambda key: ValueError(unknown_name(key, "parameter", p)))
            )

    try:
        with use_full_precision():
            values = jax.vmap(explained, axis_size=count)(draws)
    except jax.errors.JAXTypeError:
        # The function uses NumPy or Python's control flow, so it gets one draw at a time.
        each = [explained({name: v[index] for name, v in draws.items()}) for index in range(count)]
        values = jax.tree.map(lambda *results: np.array(results), *each)
    return jax.tree.map(lambda value: np.asarray(value, float).mean(axis=0), values)
